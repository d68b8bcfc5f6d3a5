"""The products as differentiable functions. The derivatives of each are the other two."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .products import products_named

_PLAIN = Tensor, torch.nn.Parameter
# These can be fused while training, since their output gives their derivative.
_FUSED_WITH_GRAD = None, "relu"


def _run(
    a: Tensor, b: Tensor, bias: Tensor | None, key: str, mode: str, activation: str | None
) -> Tensor:
    return products_named(key).run(a, b, bias, mode, activation)


def _describe(a: Tensor, b: Tensor, bias: Any, key: str, mode: str, activation: Any) -> Tensor:
    return a.new_empty(products_named(key).shape(mode, a.shape[0]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, key, ctx.mode, activation = inputs
    ctx.products = products_named(key)  # the layer may load another layout before the backward pass
    ctx.save_for_backward(
        a if b.requires_grad else None, b if a.requires_grad else None, activation and output
    )


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, rectified = ctx.saved_tensors
    if rectified is not None:
        grad = torch.ops.aten.threshold_backward(grad, rectified, 0)
    terms = {
        "forward": ((grad, b, "input"), (grad, a, "weight")),
        "input": ((grad, b, "forward"), (a, grad, "weight")),
        "weight": ((b, grad, "forward"), (a, grad, "input")),
    }[ctx.mode]
    needs = ctx.needs_input_grad
    grads = [
        product(left, right, None, ctx.products.key, mode, None) if needed else None
        for needed, (left, right, mode) in zip(needs, terms, strict=False)
    ]
    return *grads, grad.sum(0) if needs[2] else None, None, None, None


# Tracers need a registered operator. Eager calls go round it, as it takes more host time.
_traceable = torch.library.custom_op("opkit::block_sparse_linear", _run, mutates_args=())
_traceable.register_fake(_describe)
_traceable.register_autograd(_backward, setup_context=_save)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs, output := _run(*inputs))
        return output

    backward = staticmethod(_backward)


def _is_traced(a: Tensor, b: Tensor) -> bool:
    return bool(
        torch.compiler.is_compiling()
        or type(a) not in _PLAIN
        or type(b) not in _PLAIN
        or a.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def product(
    a: Tensor, b: Tensor, bias: Tensor | None, key: str, mode: str, activation: str | None
) -> Tensor:
    """One of the modes of products.py, for the layout named `key`."""
    learns = torch.is_grad_enabled() and (
        a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    )
    result: Tensor
    if learns and activation not in _FUSED_WITH_GRAD:
        result = getattr(torch.nn.functional, activation)(product(a, b, bias, key, mode, None))
    elif _is_traced(a, b):
        result = _traceable(a, b, bias, key, mode, activation)
    elif learns or forward_ad._current_level >= 0:  # which refuses a tangent, rather than drop it
        result = _Eager.apply(a, b, bias, key, mode, activation)  # type: ignore[no-untyped-call]
    else:
        result = _run(a, b, bias, key, mode, activation)
    return result
