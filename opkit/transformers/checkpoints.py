"""Has `from_pretrained` build the sparse layers that a checkpoint's tensors describe.

transformers makes a model on the meta device, places it and then fills it. The layers go in before
it is placed, so no dense weight is allocated or counted. The hook for quantised layers comes at
that point too, but a model that it loads can no longer be cast, or trained by `Trainer`.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import modeling_utils
from transformers.pytorch_utils import Conv1D

from ..backends.common.errors import ArgumentError, prefixed
from ..sparsity.layout import BlockLayout
from ..torch import pretrained, state
from ..torch.linear import BlockSparseLinear
from ..util import patches

_LAYOUTS = "_opkit_layouts"  # on the config, which is all that reaches the new model


def register() -> None:
    patches.wrap(modeling_utils.PreTrainedModel, "_finalize_model_loading", _finish)
    patches.wrap(modeling_utils.PreTrainedModel, "_get_dtype_plan", _build_layers)
    patches.wrap(modeling_utils, "_get_dtype", _read_layouts)
    pretrained.patch_models(float8=False)


def _layouts_in(files: list[str], given: dict[str, Any]) -> dict[str, tuple[BlockLayout, bool]]:
    """By the layer's name, with whether it has 8 bits. This reads only the layouts' tensors."""
    with contextlib.ExitStack() as stack:
        entries = dict(given)
        for path in files:
            if path.endswith(".safetensors"):
                file: Any = stack.enter_context(safe_open(path, "pt"))
                entries |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        layouts = {}
        for key in entries:
            name, _, last = key.rpartition(".")
            if last == "values" and f"{name}.header" in entries and f"{name}.indptr" in entries:
                parts = [entries.get(f"{name}.{part}") for part in state.NAMES]
                with prefixed(f"cannot load {name}"):
                    tensors = [p if p is None else p[...] for p in parts]
                    layouts[name] = state.layout_in(tensors), state.is_float8(tensors[0])
        return layouts


def _read_layouts(get_dtype: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    given = inspect.signature(get_dtype).bind(*arguments, **options).arguments
    config, dtype = get_dtype(*arguments, **options)
    files = [str(path) for path in given["checkpoint_files"] or ()]
    pretrained.set_mark(config, None, old=(pretrained.MARK,))
    if layouts := _layouts_in(files, given["state_dict"] or {}):
        setattr(config, _LAYOUTS, layouts)
    return config, dtype


def _build_layers(get_plan: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    if layouts := vars(model.config).pop(_LAYOUTS, None):
        modules, base = dict(model.named_modules()), f"{model.base_model_prefix}."
        for stored, (layout, is_float8) in layouts.items():
            # A model with a head loads its base model's checkpoint, and the other way round.
            names = stored, base + stored, stored.removeprefix(base)
            if name := next((name for name in names if name in modules), None):
                with prefixed(f"cannot load {name}"):
                    layer = _layer_for(modules[name], layout)
                    model.set_submodule(name, layer.to_float8() if is_float8 else layer)
    return get_plan(model, *arguments, **options)


def _layer_for(dense: nn.Module, layout: BlockLayout) -> BlockSparseLinear:
    if not isinstance(dense, nn.Linear | Conv1D):
        raise ArgumentError(f"it is sparse in the checkpoint, but a {type(dense).__name__} here")
    weight = dense.weight.T if isinstance(dense, Conv1D) else dense.weight
    if (shape := tuple(weight.shape)) != layout.shape:
        raise ArgumentError(f"expected a weight of shape {shape}, got {layout.shape}")
    layer = BlockSparseLinear(shape[1], shape[0], False, "meta", weight.dtype, mask=layout)
    layer.bias = dense.bias
    return layer


def _finish(finish: Callable[..., Any], model: Any, load_config: Any, report: Any) -> Any:
    layers = {n: m for n, m in model.named_modules() if isinstance(m, BlockSparseLinear)}
    # The layers were built from the stored layouts. Those may not fit the buffers, being of format
    # 1, or may have been truncated, being an average.
    own = {f"{name}.{part}" for name in layers for part in state.NAMES}
    report.mismatched_keys = {entry for entry in report.mismatched_keys if entry[0] not in own}
    _refuse_gaps(model, layers, report)
    for layer in layers.values():
        layer._adopt(layer._last.layout, torch.device("cpu") if layer.values.is_meta else None)
        # A model's initialiser may name a child's `weight`, even when it has nothing to initialise.
        layer.weight = torch.empty(layer.layout.shape, device="meta")
    try:
        return finish(model, load_config, report)
    finally:
        for layer in layers.values():
            del layer.weight
            if layer._wide_dtype is not None:  # loading makes every parameter trainable
                layer.requires_grad_(False)


def _refuse_gaps(model: Any, layers: dict[str, BlockSparseLinear], report: Any) -> None:
    """transformers would fill them with random numbers, or with none."""
    for key, stored, expected in report.mismatched_keys:
        if key.rpartition(".")[0] in layers:
            raise ArgumentError(
                f"cannot load {key}: expected shape {tuple(expected)}, got {tuple(stored)}"
            )
    base = f"{model.base_model_prefix}."
    unused = {key.removeprefix(base) for key in report.unexpected_keys}
    for key in sorted(report.missing_keys - set(model.all_tied_weights_keys)):
        name = key.rpartition(".")[0]
        if name in layers:
            raise ArgumentError(f"cannot load {name}: the checkpoint lacks {key}")
        if any(f"{name.removeprefix(base)}.{part}" in unused for part in ("values", "indptr")):
            raise ArgumentError(
                f"cannot load {name}: it is sparse in the checkpoint, but that is incomplete, "
                "is not in safetensors files, or has the layer under another name"
            )
