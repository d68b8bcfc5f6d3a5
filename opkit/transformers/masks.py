"""Reads transformers' masks as attention's conditions, so that no L x L mask is built.

A mask comes as a function of positions. Where transformers does not vouch that it is plain, it is
asked about neighbouring tokens, which shows where packed documents and chunks begin.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from ..backends.common.errors import ArgumentError

_OTHER_KIND = (
    'attn_implementation="opkit" has causal, sliding-window, chunked, padded and packed masks, '
    "but not this model's overlay on them; use another implementation, or for text alone leave "
    "out token_type_ids"
)


class _NoTensorError(ArgumentError, AttributeError):
    """As an AttributeError, it lets `hasattr` say no."""

    def __init__(self, use: str) -> None:
        super().__init__(
            f'attn_implementation="opkit" builds no mask or bias for each score, but this model '
            f"works on one ({use}); use another implementation"
        )


class Conditions(NamedTuple):
    """What attention gets in place of a mask. Only so many `keys` of a cache are filled."""

    causal: bool
    window: int | None = None
    segments: tuple[Tensor, Tensor] | None = None
    keys: int | None = None

    @property
    def ndim(self) -> int:
        """As of a finished mask, which models pass on as it is."""
        return 4

    def contiguous(self) -> Conditions:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoTensorError(name)

    @classmethod
    def __torch_function__(cls, function: Any, *rest: Any) -> NoReturn:
        raise _NoTensorError(function.__name__)


def read_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    config: Any = None,
    device: Any = None,
    **others: Any,
) -> Conditions:
    """The entry for `AttentionMaskInterface`. The offsets are the first lines' positions."""
    if isinstance(attention_mask, Conditions):  # `generate` has asked before the model
        return attention_mask
    if use_vmap:
        raise ArgumentError(_OTHER_KIND)
    if attention_mask is not None and attention_mask.shape[:-1] not in ((1,), (batch_size,)):
        raise ArgumentError(
            f"attention_mask: expected shape ({batch_size}, length), "
            f"got {tuple(attention_mask.shape)}"
        )
    causal = allow_is_causal_skip or allow_is_bidirectional_skip is None
    window = None if local_size is None else local_size + (not causal)
    plain = allow_is_causal_skip or allow_is_bidirectional_skip
    plain = plain or mask_function is masking_utils.bidirectional_mask_function
    plain = plain and (window is None or window != getattr(config, "attention_chunk_size", None))

    # opkit lines the last query up with the last key, but a static cache has keys after that.
    early = isinstance(q_offset, Tensor) or q_offset + q_length != kv_offset + kv_length
    early, keys = early and (causal or window is not None), None
    one_row = q_length == 1 and (early or not plain)
    if early and not one_row:
        keys = kv_length = int(q_offset) + q_length - kv_offset
    if plain and not one_row and attention_mask is None:
        return Conditions(causal, window, None, keys)

    def meet(query: Any, key: Tensor) -> Tensor:
        rows = torch.arange(batch_size, device=device)[:, None]
        met: Tensor = mask_function(rows, rows[:1], query, key)
        return met.expand(batch_size, len(key))

    if plain and not one_row:
        key_ids = torch.zeros(batch_size, kv_length, dtype=torch.int32, device=device)
        query_ids = key_ids.new_zeros(batch_size, q_length)
    else:
        positions = torch.arange(kv_offset, kv_offset + kv_length, device=device)
        if one_row:  # all of it fits in the ids, so the host need not know how full the cache is
            key_ids = meet(positions.new_zeros(1) + q_offset, positions).int() - 1
            query_ids, causal, window = key_ids.new_zeros(batch_size, 1), False, None
        else:
            key_ids = _documents(meet, positions, causal)
            query_ids = key_ids[:, -q_length:]
    if attention_mask is not None:
        real: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        key_ids = key_ids.where(real[:, kv_offset : kv_offset + kv_length], -1)
    return Conditions(causal, window, (query_ids, key_ids), keys)


def _documents(meet: Callable[[Tensor, Tensor], Tensor], positions: Tensor, causal: bool) -> Tensor:
    """A new id for each token that does not meet the one before it."""
    back, ahead = meet(positions[1:], positions[:-1]), meet(positions[:-1], positions[1:])
    is_known = ~(ahead if causal else ahead != back).any()
    if torch.compiler.is_compiling():
        torch._assert_async(is_known, _OTHER_KIND)
    elif not is_known:
        raise ArgumentError(_OTHER_KIND)
    return torch.nn.functional.pad((~back).cumsum(1, dtype=torch.int32), (1, 0))
