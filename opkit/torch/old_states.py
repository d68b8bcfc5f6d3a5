"""Lets loaders that write a model's tensors themselves read states of format 1.

They would refuse its shapes before any layer is asked, and they have no hook.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.common.errors import OpkitError
from ..util import patches
from . import state

_PUT = "set_module_tensor_to_device"


def patch_loaders() -> None:
    """Those that are in use."""
    if planners := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        patches.wrap(planners.DefaultLoadPlanner, "create_local_plan", _plan)
        patches.wrap(planners.DefaultLoadPlanner, "commit_tensor", _commit)
    if hooks := sys.modules.get("accelerate.hooks"):
        patches.wrap(modeling := sys.modules["accelerate.utils.modeling"], _PUT, _put)
        for module in hooks, sys.modules["accelerate.utils"]:
            setattr(module, _PUT, getattr(modeling, _PUT))


def _keys_beside(key: str) -> list[str]:
    prefix, dot, _ = key.rpartition(".")
    return [prefix + dot + name for name in state.NAMES]


def _plan(create: Callable[[Any], Any], planner: Any) -> Any:
    """Old tensors are read into spare ones, which take the place of the layer's until then."""
    own, stored = planner.state_dict, planner.metadata.state_dict_metadata
    planner.opkit_swaps = {}
    for keys in [_keys_beside(key) for key in own if key.endswith("indptr")]:
        targets, sizes = [*map(own.get, keys)], [getattr(stored.get(k), "size", ()) for k in keys]
        are_ours = all(getattr(target, "dtype", None) == torch.int8 for target in targets)
        if are_ours and targets[1].ndim == 2 and all(len(size) == 1 for size in sizes):
            for key, size in zip(keys, sizes, strict=True):
                spare = torch.zeros(size, dtype=torch.int64, device="cpu")
                planner.opkit_swaps[key], own[key] = (own[key], spare), spare
    return create(planner)


def _commit(commit: Callable[..., None], planner: Any, item: Any, tensor: Tensor) -> None:
    commit(planner, item, tensor)
    if (key := item.dest_index.fqn) not in getattr(planner, "opkit_swaps", ()):
        return
    planner.state_dict[key] = planner.opkit_swaps[key][0]
    targets, spares = zip(*map(planner.opkit_swaps.get, _keys_beside(key)), strict=True)
    try:
        new = state.tensors_of(state.layout_in(spares), "cpu")
    except OpkitError:  # it is damaged, or not yet all there
        new = []
    targets[0].zero_()  # so that the layer refuses what does not fit
    if [t.shape for t in new] == [t.shape for t in targets]:
        for target, part in zip(targets, new, strict=True):
            target.copy_(part)


def _put(
    put: Callable[..., None],
    module: Any,
    tensor_name: str,
    device: Any,
    value: Any = None,
    *rest: Any,
    **options: Any,
) -> None:
    """The buffers take old tensors as they are, until the layer has all three to convert."""
    from .linear import BlockSparseLinear  # which imports this module

    path, _, name = tensor_name.rpartition(".")
    is_old = (
        name in state.NAMES
        and value is not None
        and value.dtype == torch.int32
        and isinstance(layer := module.get_submodule(path), BlockSparseLinear)
    )
    if is_old:
        setattr(layer, name, torch.empty_like(value, device="meta"))
    put(module, tensor_name, device, value, *rest, **options)
    if is_old and all(t.dtype == torch.int32 and not t.is_meta for t in layer._tensors()):
        layer._adopt(layer.layout, layer.indices.device)
