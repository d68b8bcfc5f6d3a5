"""The three products of a linear layer whose weight W has one layout.

| mode      | a        | b          | result                  |
| "forward" | (m, in)  | W's values | `a @ W.T`               |
| "input"   | (m, out) | W's values | `a @ W`                 |
| "weight"  | (m, out) | (m, in)    | W's blocks of `a.T @ b` |
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.common.errors import ArgumentError
from ..backends.common.memo import Table
from ..backends.common.numbers import bucket
from ..backends.common.spec import ALIGNMENT, TensorSpec
from ..backends.runtime.plan import Plan
from ..call.routing import variable
from ..interop.torch_kind import LOW_ADDRESS
from ..sparsity.layout import BlockLayout
from .product_plans import TENSORS, Form, Planner

_alive: weakref.WeakValueDictionary[str, Products] = weakref.WeakValueDictionary()


def products_of(layout: BlockLayout) -> Products:
    return _alive.setdefault(layout.digest, Products(layout))


def products_named(digest: str) -> Products:
    if (products := _alive.get(digest)) is None:
        raise ArgumentError(
            "an exported program needs a block layout that no BlockSparseLinear has; "
            "load its layer first, or export it again"
        )
    return products


def as_rows(tensor: Tensor, is_matrix: bool) -> Tensor:
    """`tensor` if it runs the same kernel as a new one of its shape, or else such a copy."""
    if fault := TENSORS.memory_fault(tensor):
        raise ArgumentError(f"a BlockSparseLinear's operand: {fault}")
    tensor = tensor.resolve_neg()
    if not (fits := tensor.is_contiguous()) and is_matrix:
        tensor = tensor.reshape(-1, width := tensor.shape[-1])
        (pitch, step), fits = tensor.stride(), tensor.is_contiguous()
        fits |= step == 1 and pitch > width and not (pitch | width) * tensor.itemsize % ALIGNMENT
    if fits and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@dataclass(slots=True)
class _Call:
    """A product, bound to the sizes of its operands."""

    planner: Planner
    shape: torch.Size  # of `a`
    result: tuple[tuple[int, ...], tuple[int, ...]]  # the shape and the strides
    plan: Plan
    sizes: Any
    workspace_bytes: int
    # By these, `Products.run` recognises the next call.
    settings: Any
    are_alike: Any
    signature: Any = None

    def launch(self, pointers: list[int], out: Tensor | None, held: Any) -> Tensor:
        planner = self.planner
        if out is None:
            shape, strides = self.result
            out = planner.allocate(shape, strides, planner.form.dtype)
        if self.workspace_bytes:
            workspace = planner.allocate((self.workspace_bytes,), (1,), torch.uint8)
            pointers += out.data_ptr(), workspace.data_ptr()
        else:
            pointers += out.data_ptr(), 0
        self.plan.run(pointers, planner.current_stream(), (), self.sizes, held)
        return out


class Products:
    """Layers with equal layouts share one of these, from `products_of`."""

    def __init__(self, layout: BlockLayout) -> None:
        self.layout = layout
        self._planners: dict[Form, Planner] = {}
        self._checked: dict[Any, Planner] = {}  # by all of the operands but their leading sizes
        # Each mode's last call, until a tuning result or `trim` outdates its plan.
        self._latest = Backend.calls.follower(Table())

    def __reduce__(self) -> tuple[Any, ...]:
        return products_of, (self.layout,)

    def planner(self, form: Form, kind: type[Planner] = Planner) -> Any:
        return self._planners.get(form) or self._planners.setdefault(form, kind(self.layout, form))

    def run(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        mode: str,
        activation: str | None,
        out: Tensor | None = None,
        signature: Any = None,
        held: Any = None,
    ) -> Tensor:
        """`a`, and `b` in mode "weight", may have any leading axes. The result has a's.

        A graph that knows its tensors to be contiguous gives a `signature`, which is equal only for
        equal shapes, dtypes and devices. A capture keeps `held` alive.

        In a model all this code is out of the CPU's caches, and each question to a tensor takes
        about a microsecond. So a call that is like the last one asks as few as it can.
        """
        settings = activation, bias is None, variable(b"OPKIT_TUNING"), variable(b"OPKIT_CACHE_DIR")
        call: _Call | None = self._latest.get(mode)
        if call is None or call.settings != settings:
            return self._run_any(a, b, bias, mode, settings, out, signature, held)
        if signature is None or signature != call.signature:
            are_alike = call.are_alike(a, b) if bias is None else call.are_alike(a, b, bias)
            if not (are_alike and a.is_contiguous() and (mode != "weight" or _pairs(a, b, call))):
                return self._run_any(a, b, bias, mode, settings, out, signature, held)
            if (shape := a.shape) != call.shape:
                call = _bind(call.planner, shape, call.planner.widths, settings, call.are_alike)
                self._keep(mode, call)
            if out is not None:
                _check_result(call, out)
                call.signature = signature
        at_a, at_b = a.data_ptr(), b.data_ptr()
        at_bias = at_b if bias is None else bias.data_ptr()
        is_low = at_a < LOW_ADDRESS or at_b < LOW_ADDRESS or at_bias < LOW_ADDRESS
        if is_low or (at_a | at_b | at_bias) % ALIGNMENT:
            return self._run_any(a, b, bias, mode, settings, out, signature, held)
        return call.launch([at_a, at_b] if bias is None else [at_a, at_b, at_bias], out, held)

    def _run_any(
        self,
        a: Tensor,
        b: Tensor,
        bias: Any,
        mode: str,
        settings: Any,
        out: Any,
        signature: Any,
        held: Any,
    ) -> Tensor:
        tensors, matrices = (a, b) if bias is None else (a, b, bias), 1 + (mode == "weight")
        ready = [as_rows(x, i < matrices) for i, x in enumerate(tensors)]
        form = Form(mode, a.device, a.dtype, bias is not None, settings[0])
        shapes = (x.shape[-1:] if i < matrices else x.shape for i, x in enumerate(tensors))
        key = form, *shapes, *[(x.dtype, x.device) for x in tensors]
        if (planner := self._checked.get(key)) is None:
            _check(planner := self.planner(form), a, b, bias)
            self._checked[key] = planner
        if mode == "weight" and a.shape[:-1].numel() != b.shape[:-1].numel():
            _check(planner, a, b, None)
        call = _bind(planner, a.shape, tuple(map(_pitch, ready[:matrices])), settings, None)
        if out is not None:
            _check_result(call, out)
        if all(map(operator.is_, ready, tensors)) and a.is_contiguous() and b.is_contiguous():
            call.are_alike, call.signature = _guard(tensors, matrices), signature
            self._keep(mode, call)
        return call.launch([x.data_ptr() for x in ready], out, held)

    def _keep(self, mode: str, call: _Call) -> None:
        # A capture cannot tune, and later calls must not inherit the config that it settled for.
        _, _, tuning, _ = call.settings
        if not (tuning and call.planner.is_captured()):
            self._latest[mode] = call


def _bind(
    planner: Planner, shape: torch.Size, pitches: tuple[int, ...], settings: Any, are_alike: Any
) -> _Call:
    """For tensors that `_check` would pass."""
    sizes, top, result = _measure(shape, pitches, planner.result_sizes)
    plan, (measures, workspace_bytes) = planner.bound(sizes, top)
    return _Call(planner, shape, result, plan, measures, workspace_bytes, settings, are_alike)


@functools.lru_cache(16)  # a model's layers meet a new shape together
def _measure(shape: torch.Size, pitches: tuple[int, ...], result: tuple[int, ...]) -> Any:
    """The sizes for `Planner.bound` and their bucket, and the result's shape and strides."""
    m, strides = shape[:-1].numel(), [1]
    if len(result) == 1:
        result = *shape[:-1], *result
    for size in result[:0:-1]:
        strides.append(strides[-1] * max(size, 1))
    return (m, *pitches), bucket(m), (result, tuple(reversed(strides)))


def _pairs(a: Tensor, b: Tensor, call: _Call) -> bool:
    """Whether `b` is contiguous, and has as many rows as `a`."""
    a_width, b_width = call.planner.widths
    return b.is_contiguous() and a.numel() * b_width == b.numel() * a_width


def _check_result(call: _Call, out: Tensor) -> None:
    if out.shape != call.result[0]:
        raise ArgumentError(
            f"the graph expects a result of shape {tuple(out.shape)}, but the layout in its "
            f"buffers gives {call.result[0]}"
        )


def _guard(tensors: Sequence[Tensor], matrices: int) -> Callable[..., bool]:
    """One C call that recognises such tensors, whatever the first `matrices`' leading sizes."""
    sizes: list[list[int | None]] = [[*x.shape] for x in tensors]
    strides: list[list[int | None]] = [[*x.stride()] for x in tensors]
    for i in range(matrices):
        sizes[i][:-1] = strides[i][:-1] = [None] * (tensors[i].ndim - 1)
    options: Any = {"dynamic_dims_sizes": sizes, "dynamic_dims_strides": strides}
    return torch._C._dynamo.guards.TensorGuards(*tensors, **options).check


def _check(planner: Planner, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    """Raises what a call of the operator would."""
    m, given = a.shape[:-1].numel(), [b] if bias is None else [b, bias]
    first = TensorSpec((m, *a.shape[-1:]), a.dtype)
    if planner.form.mode == "weight":
        first = TensorSpec(first.shape[::-1], a.dtype)
        given = [b.reshape(-1, b.shape[-1])]
    planner.operator(m).specialize(first, *(TensorSpec(x.shape, x.dtype) for x in given))
    for name, tensor in ("values", b), ("bias", bias):
        if tensor is not None and tensor.device != a.device:
            raise ArgumentError(
                f"{name}: expected a tensor on {a.device}, got one on {tensor.device}"
            )


def _pitch(matrix: Tensor) -> int:
    return matrix.shape[-1] if matrix.is_contiguous() else matrix.stride(0)
