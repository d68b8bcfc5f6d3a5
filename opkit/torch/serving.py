"""Compiles and plans a model's kernels before its first request."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ..backends.base import Backend
from ..backends.common.errors import ArgumentError, ArgumentTypeError
from ..backends.common.numbers import as_flag, as_integer, bucket
from ..core import planning
from ..tuning.tuner import as_mode, choose
from ..util import progress
from . import float8
from .autograd import autocast_dtype
from .linear import BlockSparseLinear
from .product_plans import FUSED_WITH_GRAD, Form, Planner


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model: expected an nn.Module, got {type(model).__name__}")


def _buckets(most: int) -> Iterator[tuple[int, int]]:
    """The least and the greatest size in each bucket."""
    low = 1
    while low <= most:
        yield low, min(bucket(low), most)
        low = bucket(low) + 1


def _planners(layer: BlockSparseLinear, training: bool) -> Iterable[Planner]:
    place = layer.values.device, autocast_dtype(layer.values.new_empty(0, dtype=layer._dtype))
    forward = Form("forward", *place, layer.bias is not None, layer.activation)
    if layer._wide_dtype is not None:
        return float8.steps(layer._products, forward)
    unfused = [forward._replace(activation=None)] * (layer.activation not in FUSED_WITH_GRAD)
    learning = [*unfused, Form("input", *place), Form("weight", *place)] if training else []
    return map(layer._products.planner, [forward, *learning])


def prepare(
    model: nn.Module, max_tokens: int, *, tuning: str | None = None, training: bool = False
) -> None:
    """After this, up to `max_tokens` rows compile and plan nothing in `model`'s sparse layers.

    It covers inference, and with `training` also the backward pass. Call it with the model on its
    device, and under the autocast that it will run in.
    """
    require_module(model)
    max_tokens, mode = as_integer("max_tokens", max_tokens, 1), as_mode(tuning)
    training, buckets = as_flag("training", training), [*_buckets(max_tokens)]
    planners: dict[Planner, None] = {}
    for layer in model.modules():
        if isinstance(layer, BlockSparseLinear):
            if layer.values.is_meta:
                raise ArgumentError("model: expected layers with data, got one on the meta device")
            planners |= dict.fromkeys(_planners(layer, training))

    configs, kernels = {}, {}
    for planner, (_, high) in itertools.product(planners, buckets):
        top, backend = planner.operator(bucket(high)), planner.backend
        config = configs[planner, bucket(high)] = choose(top, backend, mode, may_time=True)
        kernels[backend, top.source(backend.target, config)] = top, backend.compiler, config
    with planning.workers() as pool:
        for build in [pool.submit(planning.compile, *job) for job in kernels.values()]:
            build.result()
    for (planner, rows), config in configs.items():
        planner.prepared[rows] = config
    Backend.calls.clear()  # so that layers drop what they chose before
    with progress.bar("Preparing", len(planners)) as advance:
        for planner in planners:
            for m in itertools.chain(*buckets):  # the two ends meet all classes within a bucket
                planner.ready(m)
            advance()
