"""Lets loaders that write a model's tensors themselves read states of format 1.

They would refuse its shapes before any layer is asked, and they have no hook.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..util import patches
from . import state


def patch_loaders() -> None:
    """Those that are in use. Each works from a `state_dict()`, which therefore calls this."""
    if planners := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        patches.wrap(planners.DefaultLoadPlanner, "create_local_plan", _plan)
        patches.wrap(planners.DefaultLoadPlanner, "commit_tensor", _commit)
    if accelerate := sys.modules.get("accelerate.utils.modeling"):
        patches.wrap(accelerate, "set_module_tensor_to_device", _set)


def _last_name(key: str) -> str:
    return key.rpartition(".")[2]


def _is_old(key: str, stored: Any, own: dict[str, Any]) -> bool:
    """Whether `own[key]` is part of a layout, and the `stored` dtype is format 1's."""
    prefix = key.removesuffix(name := _last_name(key))
    dtypes = {getattr(own.get(prefix + part), "dtype", None) for part in state.NAMES}
    return name in state.NAMES and stored == torch.int32 and dtypes == {torch.int8}


def _plan(create: Callable[[Any], Any], planner: Any) -> Any:
    own, spare = planner.state_dict, {}
    for key, entry in planner.metadata.state_dict_metadata.items():
        if hasattr(entry, "size") and _is_old(key, entry.properties.dtype, own):
            spare[key] = torch.zeros(entry.size, dtype=torch.int32, device="cpu")
    planner.opkit_targets = {key: own[key] for key in spare}
    if spare:
        planner.state_dict = own | spare
    return create(planner)


def _commit(commit: Callable[..., None], planner: Any, item: Any, tensor: Tensor) -> None:
    commit(planner, item, tensor)
    key = item.dest_index.fqn
    if (target := getattr(planner, "opkit_targets", {}).get(key)) is not None:
        new = state.upgraded(_last_name(key), planner.state_dict[key], target)
        target.copy_(new if new.shape == target.shape else torch.zeros_like(target))  # as damaged


def _set(
    put: Callable[..., None],
    module: Any,
    tensor_name: str,
    device: Any,
    value: Any = None,
    *rest: Any,
    **options: Any,
) -> None:
    path, _, name = tensor_name.rpartition(".")
    if name in state.NAMES and value is not None:
        own = module.get_submodule(path)._buffers
        if _is_old(name, value.dtype, own):
            value = state.upgraded(name, value, own[name])
    put(module, tensor_name, device, value, *rest, **options)
