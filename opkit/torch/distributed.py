"""What a layer needs under DistributedDataParallel and `fully_shard`."""

from __future__ import annotations

import functools
import hashlib
import sys
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from ..backends.common.errors import ArgumentError
from .buffers import is_watched


def keep_versions_under_ddp() -> None:
    """DDP broadcasts buffers in each forward pass. Before torch 2.13 that counts as a write, after
    which every layer would wait for the device to read its layout again.
    """
    ddp = DistributedDataParallel._active_ddp_module
    if ddp is not None and torch.__version__ < "2.13":
        vars(ddp)["_sync_buffers"] = functools.partial(_sync_buffers, ddp)


@_disable_dynamo
def _sync_buffers(ddp: Any) -> None:
    ddp._assign_modules_buffers()
    ours = tuple(filter(is_watched, ddp.modules_buffers))
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(ours):
        type(ddp)._sync_buffers(ddp)


def mesh_of(tensor: Any) -> Any:
    """The device mesh of a DTensor, and None for anything else."""
    module = sys.modules.get("torch.distributed.tensor")  # which is slow to import
    return tensor.device_mesh if module and isinstance(tensor, module.DTensor) else None


def placed_like(whole: Tensor, tensor: Any) -> Tensor:
    """`whole`, which every rank has, on the device of `tensor` and sharded as it is."""
    if (mesh := mesh_of(tensor)) is None:
        return whole.to(tensor.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, mesh, tensor.placements, src_data_rank=None)


def require_agreement(mesh: Any, what: str, own: object) -> None:
    """A collective call. It raises on every rank unless `own` prints the same on all of them."""
    number = int.from_bytes(hashlib.sha256(str(own).encode()).digest()[:7])
    ends = torch.tensor([number, -number], device=mesh.device_type)
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(ends, torch.distributed.ReduceOp.MAX, group)
    if ends.tolist() != [number, -number]:
        raise ArgumentError(
            f"the ranks that share a BlockSparseLinear have different {what}; "
            "give every rank the same seed, mask or checkpoint"
        )
