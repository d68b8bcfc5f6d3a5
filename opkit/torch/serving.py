"""Compiles a model's kernels before its first request."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .. import interop, planning
from ..backends.base import Backend
from ..backends.errors import ArgumentTypeError
from ..backends.spec import as_integer
from ..base import Operator
from ..config import Config
from ..ops.matrix import bucket
from ..tuning import as_mode, choose
from .linear import BlockSparseLinear, autocast_dtype


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model: expected an nn.Module, got {type(model).__name__}")


def backend_of(parameter: Tensor) -> Backend:
    interop.require_memory("model", parameter)
    kind = interop.kind_of(parameter)
    assert kind
    return kind.backend(parameter)


def _buckets(most: int) -> Iterator[tuple[int, int]]:
    """The least and the greatest size in each bucket."""
    low = 1
    while low <= most:
        yield low, min(bucket(low), most)
        low = bucket(low) + 1


def prepare(model: nn.Module, max_tokens: int, *, tuning: str | None = None) -> None:
    """After this, inference on up to `max_tokens` rows compiles nothing in `model`'s sparse layers.

    Call it with the model on its device, and under the autocast that it will run in.
    """
    require_module(model)
    max_tokens, mode = as_integer("max_tokens", max_tokens, 1), as_mode(tuning)
    kernels: dict[tuple[Backend, str], tuple[Operator, Config]] = {}
    choices = []
    for layer in model.modules():
        if not isinstance(layer, BlockSparseLinear):
            continue
        products, backend = layer._products, backend_of(layer.values)
        form = autocast_dtype(layer.values), layer.bias is not None, layer.activation
        for ends in _buckets(max_tokens):
            # Heuristics may choose anew for any size, so each bucket is held to one config. Its
            # source can then differ only in the width of indices, and the two ends cover that.
            ops = [products.operator("forward", m, *form) for m in ends]
            config = choose(ops[-1], backend, mode, may_time=True)
            kernels |= {(backend, op.source(backend.target, config)): (op, config) for op in ops}
            choices.append((products, (config, layer.values.device, ends[0], *form)))
    with planning.workers() as pool:
        builds = [pool.submit(planning.plan, op, on, c) for (on, _), (op, c) in kernels.items()]
        for build in builds:
            build.result()
    for products, choice in choices:
        products.fix_config(*choice)
