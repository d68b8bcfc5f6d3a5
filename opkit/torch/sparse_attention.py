"""`opkit.attention`, with gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.common.errors import ArgumentTypeError
from ..backends.common.numbers import as_flag, as_integer
from ..ops.attention import checks
from ..ops.attention.function import for_any_shapes
from ..ops.attention.operator import BlockSparseAttention, block_mask
from ..sparsity.layout import BlockLayout, per_layout
from .autograd import autocast
from .custom.definition import NUMBERS
from .custom.function import custom_op
from .grouped import check_tensors


def _make(*inputs: Any, form: tuple[Any, ...], **options: bool) -> BlockSparseAttention:
    masked, segmented, scaled, rows, columns, causal, window = form
    return for_any_shapes(
        masked, segmented, scaled, (rows, columns), causal, window, True, **options
    )


def _gradients(
    grads: tuple[Tensor, ...], inputs: tuple[Any, ...], outputs: tuple[Tensor, ...], **options: Any
) -> Sequence[Tensor | None]:
    found = _backward(*inputs, *outputs, *grads, backward=True, **options)
    return *found, *[None] * (len(inputs) - 3)


# Saved programs name these operators.
_forward = custom_op("opkit::attention", _make, backward=_gradients)
_backward = custom_op("opkit::attention_backward", _make)


def _as_tensor(indptr: bytes, indices: bytes, columns: int, block: int, device: Any) -> Tensor:
    starts, kept = (np.frombuffer(x, "<i4") for x in (indptr, indices))
    layout = BlockLayout(((len(starts) - 1) * block, columns), block, starts, kept)
    with torch.inference_mode(False):  # or a later backward pass could not save it
        return torch.from_numpy(block_mask(layout)).to(device)


# Dynamo guards on the arguments, and keeps the result. Its own decorator takes a second to import.
vars(_as_tensor)["_dynamo_marked_constant"] = True


def _mask_of(layout: BlockLayout, device: torch.device) -> Tensor:
    columns, block = operator.index(layout.shape[1]), operator.index(layout.block)  # not symbols
    return _as_tensor(*layout._bytes, columns, block, device)


_kept_mask = per_layout(_mask_of)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | BlockLayout | None = None,
    *,
    block: int | Sequence[int] = checks.DEFAULT_BLOCK,
    causal: bool = False,
    window: int | None = None,
    segments: Tensor | Sequence[Tensor] | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`opkit.attention`, with gradients, autocast and `torch.compile`.

    If `q` is a transposed (B, L, H, D), the output and the gradients are laid out so too.
    """
    rows, columns = checks.as_block(block, mask)
    if isinstance(mask, BlockLayout) and isinstance(q, Tensor):
        mask = (_mask_of if torch.compiler.is_compiling() else _kept_mask)(mask, q.device)
    check_tensors("attention", q=q, k=k, v=v)
    rest: list[Any] = []
    if mask is not None:
        check_tensors("attention", mask=mask)
        rest.append(mask)
    for ids in () if segments is None else checks.as_pair("segments", segments):
        check_tensors("attention", segments=ids)
        rest.append(ids)
    if scale is not None:
        if not isinstance(scale, NUMBERS):
            raise ArgumentTypeError(
                f"attention, operand scale: expected a number, got a {type(scale).__name__.lower()}"
            )
        rest.append(scale)
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    tokens_first = q.ndim == 4 and q.size(2) > 1 and q.stride(1) < q.stride(2)
    # Shapes that disagree stay as they were given, which is how the error should show them.
    turned = tokens_first and k.ndim == 4 and k.shape == v.shape and k.shape[::3] == q.shape[::3]
    if turned:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    given = mask is not None, segments is not None, scale is not None
    window = window if window is None else as_integer("window", window, 1)
    form = *given, rows, columns, as_flag("causal", causal), window
    out, lse = _forward(q, k, v, *rest, form=form, heads_first=not turned)
    out = out.transpose(1, 2) if turned else out
    return (out, lse) if as_flag("return_lse", return_lse) else out
