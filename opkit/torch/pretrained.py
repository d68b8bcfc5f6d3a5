"""Marks the folders that transformers' `save_pretrained` writes for a sparse model.

`from_pretrained` fills missing weights with random ones, and only warns. The mark makes it raise,
unless `opkit.transformers` is there to build the layers. It is an entry in the config's
`fusion_config`, since transformers refuses a name there that it does not know, and prints it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..util import patches

# Saved folders hold these words, so they must stay.
MARK = "opkit's sparse layers, format 1; call opkit.transformers.register() before loading"
_FUSED = "opkit's sparse layers with an activation; build the model and use load_state_dict"


def patch_models(float8: bool) -> None:
    """If transformers is in use. Models with no sparse layer behave as before."""
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        patches.wrap(base, "save_pretrained", _save)
        if float8:
            patches.wrap(base, "dtype", _dtype)


def _dtype(first: Callable[[Any], Any], model: Any) -> Any:
    """A model's dtype is its first parameter's, but no model can be built or run in 8 bits."""
    from .linear import BlockSparseLinear

    if (dtype := first(model)).itemsize > 1:
        return dtype
    return next((x._dtype for x in model.modules() if isinstance(x, BlockSparseLinear)), dtype)


def set_mark(config: Any, mark: str | None, old: tuple[str, ...] = (MARK, _FUSED)) -> None:
    """Puts `mark` in place of any `old` one."""
    before = getattr(config, "fusion_config", None) or {}
    after = {name: value for name, value in before.items() if name not in old}
    if after := after | ({mark: True} if mark else {}):
        config.fusion_config = after
    elif before:
        del config.fusion_config


def _save(save: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    from .linear import BlockSparseLinear  # which imports this module

    layers = [layer for layer in model.modules() if isinstance(layer, BlockSparseLinear)]
    mark = None
    if layers:
        mark = _FUSED if any(layer.activation for layer in layers) else MARK
        # The original format renames, splits and joins weights, by rules made for dense ones.
        options.setdefault("save_original_format", False)
    set_mark(model.config, mark)
    try:
        return save(model, *arguments, **options)
    finally:
        set_mark(model.config, None)
