"""The configs and plans of one of a layer's products, for any number of rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..backends.base import Backend
from ..backends.common.memo import Table
from ..backends.common.numbers import bucket
from ..backends.common.spec import TensorSpec
from ..backends.runtime.plan import Plan
from ..base import Operator
from ..call.routing import variable
from ..call.traces import Traces, resizable
from ..core import planning
from ..core.config import Config
from ..expression import Expression, trace
from ..expression.activations import gelu, relu, silu
from ..interop.torch_kind import Torch
from ..ops.block_sparse.dot import BlockSparseDot
from ..sparsity.layout import BlockLayout
from ..tuning.tuner import TIMED_MODES, as_mode, choose

ACTIVATIONS: dict[str, tuple[Callable[[Any], Any], type[torch.nn.Module]]] = {
    "relu": (relu, torch.nn.ReLU),
    "gelu": (gelu, torch.nn.GELU),
    "silu": (silu, torch.nn.SiLU),
}
# These can be fused while training, since their output gives their derivative.
FUSED_WITH_GRAD = None, "relu"
TENSORS = Torch(torch)
Bound = tuple[Plan, tuple[Any, int]]
"""A plan, and the sizes to run it with and the bytes of its workspace."""


class Form(NamedTuple):
    """All that decides a product's kernel, but for the layout and the sizes."""

    mode: str
    device: torch.device
    dtype: torch.dtype
    bias: bool = False
    activation: str | None = None


@functools.cache
def _epilogue(bias: bool, activation: str | None) -> Expression | None:
    finish = ACTIVATIONS[activation][0] if activation else lambda acc: acc
    if bias:
        return trace(lambda acc, bias: finish(acc + bias))
    return trace(finish) if activation else None


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """A function of a shape, strides and a dtype. Inductor's, which go round the dispatcher, take
    half the time of torch's, but know only the current device.
    """
    name = f"_empty_strided_{device.type}"
    direct: Callable[..., torch.Tensor] = getattr(torch._C._dynamo.guards, name)
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return direct
    current_device, index = torch._C._cuda_getDevice, device.index

    def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        if current_device() == index:
            return direct(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


class Planner:
    """Plans one product of one layout, for any number of rows."""

    def __init__(self, layout: BlockLayout, form: Form) -> None:
        self.layout, self.form = layout, form
        self.backend = TENSORS.backend(torch.empty(0, device=form.device))
        self.current_stream = TENSORS.current_stream(self.backend)
        self.allocate = allocator(form.device)
        # The widths of the operands that have m rows, and the result's sizes apart from those rows.
        self.widths: tuple[int, ...] = layout.shape
        self.result_sizes: tuple[int, ...] = layout.values_shape
        if form.mode != "weight":
            self.widths = (layout.shape[form.mode != "input"],)
            self.result_sizes = (layout.shape[form.mode == "input"],)
        self.prepared: dict[int, Config] = {}  # by bucket
        self._chosen = Backend.calls.follower(Table())  # until the next tuning result
        self._traces = self.backend.plans.follower(Table())

    def operator(self, m: int, *pitches: int) -> Operator:
        """`pitches` are the row strides of a, and in mode "weight" of b too."""
        mode, _, dtype, bias, activation = self.form
        op = BlockSparseDot(
            m,
            self.layout,
            mode="sdd" if mode == "weight" else "dds",
            transpose=mode == "forward",
            dtype=dtype,
            epilogue=_epilogue(bias, activation),
            epilogue_operands=[TensorSpec(self.layout.shape[0], dtype)] * bias,
        )
        specs = [operand.spec for operand in op.inputs]
        for i, pitch in enumerate(pitches or self.widths):
            strides = (1, pitch) if mode == "weight" and i == 0 else (pitch, 1)
            specs[i] = TensorSpec(specs[i].shape, dtype, strides)
        return op.specialize(*specs)

    def is_captured(self) -> bool:
        return self.backend.is_capturing(self.current_stream())

    def bound(self, sizes: tuple[int, ...], top: int) -> Bound:
        """For `operator(*sizes)`, with the config of `top` rows: the most in their bucket."""
        key = top, variable(b"OPKIT_TUNING"), variable(b"OPKIT_CACHE_DIR")
        config, traces = self._chosen.get(key) or self._choose(key)
        return traces.find(sizes) or self._plan(sizes, config, traces)

    def ready(self, m: int) -> None:
        """Does all that a first call with `m` contiguous rows would, but launch."""
        plan, _ = self.bound((m, *self.widths), bucket(m))
        if not self.is_captured():
            plan.meet(self.current_stream())

    def _choose(self, key: tuple[Any, ...]) -> tuple[Config, Traces[Plan]]:
        is_final = True
        if (config := self.prepared.get(key[0])) is None:
            mode, may_time = as_mode(None), not self.is_captured()
            config = choose(self.operator(key[0]), self.backend, mode, may_time)
            is_final = may_time or mode not in TIMED_MODES
        chosen = config, self._traces.setdefault(config, Traces())
        if is_final:
            self._chosen[key] = chosen
        return chosen

    def _plan(self, sizes: tuple[int, ...], config: Config, traces: Traces[Plan]) -> Bound:
        op, target = self.operator(*sizes), self.backend.target
        plan = planning.new_plan(op, self.backend, planning.valid(op, target, config))

        def plan_again(symbols: list[int]) -> tuple[Plan, Any]:
            again = self.operator(*symbols)
            resized, expressions = resizable(plan, again, target, config)
            return resized, (expressions, again.workspace_bytes(target, config))

        traces.add(sizes, plan_again)
        return traces.find(sizes) or (plan, (None, op.workspace_bytes(target, config)))
