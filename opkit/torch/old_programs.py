"""The operator in programs that 0.1.0 exported. It names a layout by its digest, so such a program
runs for as long as a layer has that layout.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..backends.common.errors import ArgumentError
from .autograd import gradient_operands, save
from .product_plans import FUSED_WITH_GRAD
from .products import products_named


@torch.library.custom_op("opkit::block_sparse_linear", mutates_args=())
def _product(
    a: Tensor, b: Tensor, bias: Tensor | None, key: str, mode: str, activation: str | None
) -> Tensor:
    return products_named(key).run(a, b, bias, mode, activation)


def _describe(a: Tensor, b: Tensor, bias: Any, key: str, mode: str, activation: Any) -> Tensor:
    layout = products_named(key).layout
    dense_shape = a.shape[0], layout.shape[mode == "input"]
    return a.new_empty(layout.values_shape if mode == "weight" else dense_shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, key, ctx.mode, ctx.activation = inputs
    ctx.products = products_named(key)  # the layer may load another layout before the backward pass
    save(ctx, a, b, ctx.activation and output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.activation not in FUSED_WITH_GRAD:
        raise ArgumentError(f"this program has no gradient for {ctx.activation}; export it again")
    grad, *terms = gradient_operands(ctx, grad, ctx.mode)
    needs, key = ctx.needs_input_grad, ctx.products.layout.digest
    grads = [
        _product(a, b, None, key, mode, None) if needed else None
        for needed, (a, b, _, mode, _) in zip(needs, terms, strict=False)
    ]
    return *grads, grad if needs[2] else None, None, None, None


_product.register_fake(_describe)
_product.register_autograd(_backward, setup_context=_save)
