"""`attn_implementation="opkit"`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from ..backends.common.errors import ArgumentError
from ..backends.common.numbers import ceil_div
from ..torch.custom.replay import replayed
from ..torch.sparse_attention import attention
from .masks import Conditions, read_mask

_LACKING = {
    "softcap": "a soft cap",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a position bias",
    "head_mask": "a mask of heads",
    "indices": "keys chosen by index",
    "block_indices": "keys chosen by index",
}


def _refuse(what: str, remedy: str = "use another implementation") -> ArgumentError:
    return ArgumentError(f'attn_implementation="opkit" does not have {what}; {remedy}')


def _within_sequences(
    conditions: Conditions, query: Tensor, key: Tensor, ends: Tensor, key_ends: Tensor | None
) -> Conditions:
    """For a flattened batch, as `DataCollatorWithFlattening` describes it to FlashAttention.

    A model may hand its text's ends on to a vision tower, which has other rows or another length.
    """
    if len(query) != 1 and not conditions.causal:
        return conditions
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        raise _refuse("cu_seq_lens_q, other than for one flattened row with no cache")
    positions = torch.arange(query.shape[2], device=ends.device)[None]
    if not conditions.causal:
        positions = positions * (ends[-1] == query.shape[2])
    first, second = (
        torch.bucketize(positions, x, right=True, out_int32=True)
        for x in (ends, ends if key_ends is None else key_ends)
    )
    if conditions.segments is not None:
        # Both kinds of id rise along the row, so their sum changes wherever either does.
        pairs = zip(conditions.segments, (first, second), strict=True)
        first, second = (own.where(own < 0, own + ids) for own, ids in pairs)
    return conditions._replace(segments=(first, second))


@replayed
def _attention(settings: Any, query: Tensor, key: Tensor, value: Tensor, *ids: Tensor) -> Tensor:
    causal, window, scale = settings
    options = {"causal": causal, "window": window, "segments": ids or None, "scale": scale}
    out: Tensor = attention(query, key, value, block=128, **options)
    return out.transpose(1, 2).contiguous()


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The entry for `AttentionInterface`. It takes (B, H, L, D), and gives (B, L, H, D)."""
    if dropout:
        raise _refuse("dropout", "set the config's attention dropout to 0")
    for name, what in _LACKING.items():
        if others.get(name) is not None:
            raise _refuse(f"{what} ({name})")
    if others.get("output_attentions"):
        raise _refuse("output_attentions")
    conditions = attention_mask
    if conditions is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        conditions = Conditions(bool(causal), others.get("sliding_window"))
    elif not isinstance(conditions, Conditions):
        remedy = "give an attention_mask of (batch, length), or use another implementation"
        raise _refuse("a mask or bias for each score", remedy)
    if conditions.keys is not None:
        if conditions.keys > key.shape[2]:
            raise _refuse("queries that lie beyond their last key")
        key, value = key[:, :, : conditions.keys], value[:, :, : conditions.keys]
    if (ends := others.get("cu_seq_lens_q")) is not None:
        conditions = _within_sequences(conditions, query, key, ends, others.get("cu_seq_lens_k"))

    # Zeros change no score, and so bring heads of any sizes to one that the kernel takes.
    size = value.shape[3]
    if padded := query.shape[3] != size or size % 8:
        scaling = query.shape[3] ** -0.5 if scaling is None else scaling
        width = ceil_div(max(size, query.shape[3]), 8) * 8
        query, key, value = (
            x if x.shape[3] == width else functional.pad(x, (0, width - x.shape[3]))
            for x in (query, key, value)
        )
    causal, window, segments, _ = conditions
    out = _attention((causal, window, scaling), query, key, value, *(segments or ()))
    return out[..., :size].contiguous() if padded else out, None


def register() -> None:
    AttentionInterface.register("opkit", attend)
    AttentionMaskInterface.register("opkit", read_mask)
