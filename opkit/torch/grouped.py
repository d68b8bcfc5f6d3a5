"""Grouped products with gradients. The derivatives of each form are grouped products too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..backends.common.errors import ArgumentTypeError
from ..ops.grouped.function import gemm_for
from .autograd import autocast
from .custom.function import custom_op

# Saved programs name this operator.
product = custom_op("opkit::grouped_matmul", gemm_for)


def check_tensors(owner: str, **named: Any) -> None:
    for name, x in named.items():
        if not isinstance(x, Tensor):
            raise ArgumentTypeError(
                f"{owner}, operand {name}: expected a tensor, got {type(x).__name__}"
            )
        if x.is_nested:
            raise ArgumentTypeError(
                f"{owner}, operand {name}: expected a dense tensor, got a nested one"
            )


def learns(*tensors: Tensor | None) -> bool:
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return False  # so that custom_op refuses them by name
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def weight_gradient(left: Tensor, right: Tensor, ends: Tensor, transposed: bool) -> Any:
    """Each group's `left.T @ right`. An optimizer is fastest if it is laid out as the weight is."""
    return _multiply(right.T, left, ends).mT if transposed else _multiply(left.T, right, ends)


class _GroupedProduct(torch.autograd.Function):
    """`custom_op` would save the output too, which then could not be changed in place."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, ends: Tensor) -> Any:
        ctx.save_for_backward(a, b, ends)
        ctx.transposed = b.ndim == 3 and b.stride(-1) != 1
        return product(a, b, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, Any, None]:
        (a, b, ends), (needs_a, needs_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.to_dense()
        if b.ndim == 3:
            of_a = _multiply(grad, b.mT, ends) if needs_a else None
            return of_a, weight_gradient(a, grad, ends, ctx.transposed) if needs_b else None, None
        of_a = _multiply(b, grad.mT, ends).T if needs_a else None
        return of_a, _multiply(a.T, grad, ends) if needs_b else None, None


def _multiply(a: Tensor, b: Tensor, ends: Tensor) -> Any:
    run: Any = _GroupedProduct.apply if learns(a, b) else product
    return run(a, b, ends)


def grouped_matmul(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`opkit.grouped_matmul`, with gradients, autocast and `torch.compile`."""
    check_tensors("grouped_matmul", a=a, b=b, ends=ends)
    result: Tensor = _multiply(autocast(a), autocast(b), ends)
    return result
