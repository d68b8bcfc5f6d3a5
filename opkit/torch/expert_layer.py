"""A mixture of experts: sort, gated product, product, and sum.

Training keeps only gate and up. The backward pass recomputes the activation from them, and finds
the routing weights' gradient without the experts' outputs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.common.errors import ArgumentError, ArgumentTypeError
from ..ops.grouped.gates import CURVES
from ..ops.grouped.groups import MOST_GROUPS, MOST_ROWS
from . import expert_ops as ops
from .autograd import autocast
from .custom.replay import replayed
from .grouped import check_tensors, learns, product, weight_gradient

_HALVES = torch.float16, torch.bfloat16


class Gate(NamedTuple):
    activation: str
    interleaved: bool = False
    scalars: tuple[float, ...] = ()


def _forward(keeps: bool, gate: Gate, *tensors: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The result, and what else the backward pass needs."""
    x, gate_up, down, chosen, weights, gate_up_bias, down_bias = tensors
    ends, slots, sources = ops.sort_choices(chosen, experts=int(down.shape[0]))
    bias = () if gate_up_bias is None else (gate_up_bias,)
    rows = ops.gated_matmul(
        *(x, gate_up, ends, sources, *bias, *gate.scalars),
        activation=gate.activation,
        interleaved=gate.interleaved,
        biased=len(bias) > 0,
        keeps=keeps,
    )
    rows, *kept = rows if keeps else (rows,)
    if down_bias is None:
        rows = product(rows, down.mT, ends)
    else:
        rows = ops.product_with_bias(rows, down.mT, ends, down_bias[:, None])
    return ops.sum_rows(rows, slots, weights), (ends, slots, sources, *kept)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Gate, *tensors: Any) -> Tensor:
        x, gate_up, down, _, weights, _, down_bias = tensors
        result, kept = _forward(True, gate, *tensors)
        ctx.save_for_backward(x, gate_up, down, weights, down_bias, *kept)
        ctx.gate, ctx.transposed = gate, (gate_up.stride(-1) != 1, down.stride(-1) != 1)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Each large array is let go before the next one is made, and `down` comes last."""
        if torch.is_grad_enabled():
            raise ArgumentError("experts: second derivatives are not supported")
        x, gate_up, down, weights, down_bias, ends, slots, sources, gate, up = ctx.saved_tensors
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        _, needs_x, needs_gate_up, needs_down, _, _, needs_bias, needs_down_bias = (
            ctx.needs_input_grad
        )

        grad = ops.sum_rows(grad.to_dense(), sources)  # a row for each choice
        from_bias = () if down_bias is None else (product(grad, down_bias[..., None], ends),)
        of_rows, scaled, of_weights, scales = ops.gate_gradient(
            *(product(grad, down, ends), gate, up, slots, weights, *from_bias, *ctx.gate.scalars),
            activation=ctx.gate.activation,
            interleaved=ctx.gate.interleaved,
            biased=len(from_bias) > 0,
        )
        del gate, up
        of_x = of_gate_up = of_down = of_bias = of_down_bias = None
        if needs_x:
            of_x = ops.sum_rows(product(of_rows, gate_up, ends), slots)
        if needs_gate_up:
            of_gate_up = weight_gradient(of_rows, ops.sum_rows(x, sources), ends, ctx.transposed[0])
        if needs_bias:
            of_bias = product(torch.ones_like(scales).T, of_rows, ends)[:, 0]
        del of_rows
        if needs_down:
            of_down = weight_gradient(grad, scaled, ends, ctx.transposed[1])
        if needs_down_bias:
            of_down_bias = product(scales.T, grad, ends)[:, 0]
        return None, of_x, of_gate_up, of_down, None, of_weights, of_bias, of_down_bias


def _check(x: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, weights: Tensor) -> None:
    for name, tensor, form, dtypes in (
        ("x", x, ("T", "H"), _HALVES),
        ("gate_up", gate_up, ("E", "2I", "H"), (x.dtype,)),
        ("down", down, ("E", "H", "I"), (x.dtype,)),
        ("chosen", chosen, ("T", "K"), (torch.int32, torch.int64)),
        ("weights", weights, ("T", "K"), (*_HALVES, torch.float32)),
    ):
        what = f"experts, operand {name}: expected"
        if tensor.ndim != len(form):
            raise ArgumentError(f"{what} shape ({', '.join(form)}), got {tuple(tensor.shape)}")
        if tensor.dtype not in dtypes:
            raise ArgumentTypeError(f"{what} {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if tensor.device != x.device:
            raise ArgumentError(f"{what} a tensor on {x.device}, like x, got {tensor.device}")
    (tokens, hidden), (count, lines, _), top_k = x.shape, gate_up.shape, chosen.shape[1]
    for name, tensor, shape in (
        ("gate_up", gate_up, (count, lines + lines % 2, hidden)),
        ("down", down, (count, hidden, lines // 2)),
        ("chosen", chosen, (tokens, top_k)),
        ("weights", weights, (tokens, top_k)),
    ):
        if tensor.shape != shape:
            raise ArgumentError(
                f"experts, operand {name}: expected shape {shape}, got {tuple(tensor.shape)}"
            )
    if count > MOST_GROUPS:
        raise ArgumentError(f"experts, operand gate_up: expected E <= {MOST_GROUPS}, got {count}")
    if tokens * top_k > MOST_ROWS:
        raise ArgumentError(f"experts, operand chosen: expected at most {MOST_ROWS} choices")


@replayed
def layer(gate: Gate, *tensors: Any) -> Tensor:
    """The tensors are those of `experts`, and then a bias or None for each of its two weights."""
    x, gate_up, down, chosen, weights, *biases = tensors
    x, gate_up, down, *biases = [autocast(one) for one in (x, gate_up, down, *biases)]
    _check(x, gate_up, down, chosen, weights)
    biases = [None if bias is None else bias.to(x.dtype) for bias in biases]
    tensors = x, gate_up, down, chosen, weights, *biases
    if learns(*tensors):
        result: Tensor = _Experts.apply(gate, *tensors)  # type: ignore[no-untyped-call]
        return result
    return _forward(False, gate, *tensors)[0]


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    chosen: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """For each token t, the sum over j of `weights[t, j] * down[e] @ (activation(gate) * up)`.

    Here e is `chosen[t, j]`, and gate and up are the halves of `gate_up[e] @ x[t]`. `x` is (T, H),
    `gate_up` (E, 2I, H), `down` (E, H, I), and `chosen` and `weights` (T, K). An id outside 0 to
    E - 1 is skipped. `activation` is "silu", "gelu", "gelu_tanh" or "relu".
    """
    check_tensors("experts", x=x, gate_up=gate_up, down=down, chosen=chosen, weights=weights)
    if not (isinstance(activation, str) and activation in CURVES):
        raise ArgumentError(f"activation: expected one of {', '.join(CURVES)}, got {activation!r}")
    return layer(Gate(activation), x, gate_up, down, chosen, weights, None, None)
