"""The products as differentiable functions. The derivatives of each are the other two.

Tracers see a registered operator that takes the layout's tensors. Eager calls go round it, as it
takes more host time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, strided
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from ..backends.common.errors import ArgumentError, ArgumentTypeError
from . import inductor
from .buffers import plain
from .product_plans import FUSED_WITH_GRAD
from .products import Products
from .readings import products_for_graph

DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
PLAIN = frozenset({Tensor, torch.nn.Parameter})
DEVICE_KEYS = torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA

Source = tuple[Products, Sequence[Tensor]]  # a layout's products, and the tensors that hold it


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which nn.Linear would now read `tensor`."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype in DTYPES[:3]:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def autocast(tensor: Any) -> Any:
    if tensor is None or (dtype := autocast_dtype(tensor)) is tensor.dtype:
        return tensor
    return tensor.to(dtype)


def check_place(input: Tensor, values: Tensor, in_features: int) -> None:
    if input.layout is not strided or input.is_nested:
        kind = "a nested one that is not jagged" if input.is_nested else input.layout
        raise ArgumentTypeError(f"input: expected a dense or a jagged tensor, got {kind}")
    if not input.ndim or input.shape[-1] != in_features:
        raise ArgumentError(f"input: expected shape (..., {in_features}), got {tuple(input.shape)}")
    if input.device != values.device:
        raise ArgumentError(
            f"input: expected a tensor on {values.device}, like the layer, got {input.device}"
        )


def check_input(input: Tensor, values: Tensor, in_features: int) -> None:
    check_place(input, values, in_features)
    if autocast_dtype(input) != autocast_dtype(values):
        raise ArgumentTypeError(
            f"input: expected dtype {values.dtype}, like the layer, got {input.dtype}"
        )


def save(ctx: Any, a: Tensor, b: Tensor, rectified: Any) -> None:
    """What `gradient_operands` needs. `rectified` is the result of a product with relu."""
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None, rectified)


def gradient_operands(ctx: Any, grad: Tensor, mode: str) -> tuple[Tensor, Any, Any]:
    """The gradient before the activation, and the products that give those of `a` and `b`."""
    a, b, rectified = ctx.saved_tensors
    if grad.layout is not strided or grad.is_neg():
        grad = grad.to_dense().resolve_neg()
    elif grad._is_zerotensor():  # which has no memory
        grad = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    if rectified is not None:
        grad = torch.ops.aten.threshold_backward.default(grad, rectified, 0)
    if mode == "forward":
        return grad, (grad, b, None, "input", None), (grad, a, None, "weight", None)
    if mode == "input":
        return grad, (grad, b, None, "forward", None), (a, grad, None, "weight", None)
    return grad, (b, grad, None, "forward", None), (a, grad, None, "input", None)


# Saved programs name this operator, so its schema must stay. `width` is the result's last size.
_library: Any = torch.library.Library("opkit", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "block_sparse_product(Tensor a, Tensor b, Tensor? bias, str mode, str? activation, "
    "Tensor header, Tensor indptr, Tensor indices, SymInt width) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_operator = torch.ops.opkit.block_sparse_product.default


def _run(a: Tensor, b: Tensor, bias: Any, mode: str, activation: Any, *rest: Any) -> Tensor:
    result = products_for_graph(*rest[:3]).run(a, b, bias, mode, activation, held=rest[0])
    if result.shape[-1] != rest[3]:
        raise ArgumentError(
            f"the graph expects a result of width {rest[3]}, but the layout in its buffers gives "
            f"{result.shape[-1]}"
        )
    return result


def _describe(a: Tensor, b: Tensor, bias: Any, mode: str, activation: Any, *rest: Any) -> Tensor:
    if torch._guards.TracingContext.try_get():
        inductor.teach(_operator)
    *tensors, indices, width = rest
    # One operand on the meta device brings a real call here too, whose result would be garbage.
    if not a.is_meta and any(t is not None and t.is_meta for t in (b, bias, *tensors, indices)):
        raise ArgumentError("a BlockSparseLinear has a parameter or a buffer on the meta device")
    return a.new_empty(
        (indices.shape[0], width, width) if mode == "weight" else (*a.shape[:-1], width)
    )


def _run_autocast(a: Tensor, b: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    operands = autocast(a), autocast(b), autocast(bias)
    with torch.autocast(a.device.type, enabled=False):
        return _operator(*operands, *rest)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Any, keys: Any, rest: Any) -> Tensor:
        ctx.mode, activation, *ctx.tensors, _ = rest
        ctx.widths = a.shape[-1], b.shape[-1]
        output = _run_below(keys, a, b, bias, *rest)
        save(ctx, a, b, activation and output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, *terms = gradient_operands(ctx, grad, ctx.mode)
        needs = ctx.needs_input_grad
        grads = [
            _operator(*term, *ctx.tensors, width) if needed else None
            for needed, term, width in zip(needs, terms, ctx.widths, strict=False)
        ]
        return *grads, grad if needs[2] else None, None, None  # autograd sums the bias's


def _run_below(keys: Any, *arguments: Any) -> Tensor:
    below = keys & torch._C._after_autograd_keyset
    # A compiled graph comes this way, and dispatching again would double its host time.
    if below.highestPriorityTypeId() in DEVICE_KEYS:
        return _run(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        result: Tensor = _operator.redispatch(below, *map(plain, arguments))
    return result


def _run_autograd(keys: Any, a: Tensor, b: Tensor, bias: Any, *rest: Any) -> Any:
    if not (is_grad_enabled() and torch._C._any_requires_grad(a, b, bias)):
        return _run_below(keys, a, b, bias, *rest)
    mode, activation, *others = rest
    if activation in FUSED_WITH_GRAD:
        return _Traced.apply(a, b, bias, keys, rest)  # type: ignore[no-untyped-call]
    return getattr(torch.nn.functional, activation)(_operator(a, b, bias, mode, None, *others))


torch.library.register_fake(_operator, _describe, lib=_library)
_library.impl(_operator, _run, "CompositeExplicitAutograd")
_library.impl(_operator, _run_autograd, "Autograd", with_keyset=True)
_library.impl(_operator, _run_autocast, "AutocastCPU")
_library.impl(_operator, _run_autocast, "AutocastCUDA")


def traced_linear(
    x: Tensor, values: Tensor, bias: Any, activation: Any, tensors: Sequence[Tensor], width: int
) -> Tensor:
    """The forward product, of `width` columns, as the registered operator."""
    learns = is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, values, bias))
    fused = None if learns and activation not in FUSED_WITH_GRAD else activation
    result: Tensor = _operator(x, values, bias, "forward", fused, *tensors, width)
    return result if fused == activation else getattr(torch.nn.functional, activation)(result)


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Any, how: tuple[str, Any, Source]) -> Tensor:
        mode, activation, source = ctx.how = how
        output = source[0].run(a, b, bias, mode, activation)
        save(ctx, a, b, activation and output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mode, _, source = ctx.how
        grad, for_a, for_b = gradient_operands(ctx, grad, mode)
        needs_a, needs_b, needs_bias, _ = ctx.needs_input_grad
        run: Any = source[0].run
        if is_grad_enabled() or type(grad) is not Tensor or _len_torch_dispatch_stack():
            run = functools.partial(_any_product, source)
        return (
            run(*for_a) if needs_a else None,
            run(*for_b) if needs_b else None,
            grad if needs_bias else None,
            None,
        )


# Function.apply is a Python wrapper of this, for torch.func.
_apply: Any = super(torch.autograd.Function, _SparseProduct).apply


def _any_product(source: Source, a: Tensor, b: Tensor, bias: None, mode: str, act: None) -> Any:
    """For a backward pass that is itself differentiated or traced."""
    if type(a) in PLAIN and type(b) in PLAIN and not (_len_torch_dispatch_stack() or _is_tracing()):
        return _apply(a, b, bias, (mode, act, source))
    layout = source[0].layout
    width = {"forward": layout.shape[0], "input": layout.shape[1], "weight": layout.block}[mode]
    return _operator(a, b, bias, mode, act, *source[1], width)


def eager_linear(x: Tensor, values: Tensor, bias: Any, activation: Any, source: Source) -> Any:
    """The forward product of plain tensors."""
    learns = is_grad_enabled() and (
        values.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)
    )
    if not learns and forward_ad._current_level < 0:  # else a tangent is refused, and not dropped
        return source[0].run(x, values, bias, "forward", activation)
    if activation in FUSED_WITH_GRAD:
        return _apply(x, values, bias, ("forward", activation, source))
    before = _apply(x, values, bias, ("forward", None, source))
    return getattr(torch.nn.functional, activation)(before)
