"""Attention beside FlexAttention and PyTorch's dense kernels, in bfloat16.

opkit's time includes reading the mask. FlexAttention's mask is built beforehand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from ..backends.common.errors import OpkitError
from ..torch import attention
from .harness import Call, Harness, Row

_TOLERANCE = 0.02  # of norms, for a few roundings to bfloat16
_DOCUMENTS = 3, 1, 7, 2, 9, 4, 6  # their relative lengths
_DENSE = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}

Attend = Callable[[Tensor, Tensor, Tensor], Any]


class _Case(NamedTuple):
    """`scores` are those of one head, on average. Of the `peers`, the fastest counts."""

    name: str
    ours: Attend
    scores: float
    peers: Mapping[str, Attend]


def _dense(name: str, **options: Any) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(_DENSE[name] if q.is_cuda else SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)

    return attend


def _flex(mask: flex_attention.BlockMask) -> dict[str, Attend]:
    """With and without TMA. Under blocks of 128, only autotuning finds a backward kernel."""
    function: Any = flex_attention.flex_attention
    rows, columns = mask.BLOCK_SIZE
    tiles = {"BLOCK_M": rows, "BLOCK_N": columns} if rows < 128 else {}
    if mask.kv_indices.is_cuda:
        mode = "max-autotune-no-cudagraphs" if tiles else None
        function = torch.compile(function, dynamic=False, mode=mode)
    variants = {"FlexAttention": tiles, "FlexAttention with TMA": tiles | {"USE_TMA": True}}
    return {
        name: functools.partial(function, block_mask=mask, kernel_options=options)
        for name, options in variants.items()
    }


def _random(q: Tensor, block: tuple[int, int], density: float) -> _Case:
    (batch, heads, length, _), (rows, columns) = q.shape, block
    mask = torch.rand(batch, heads, length // rows, length // columns, device=q.device) < density
    counts, lists = (
        mask.sum(3).int(),
        mask.byte().argsort(dim=3, descending=True, stable=True).int(),
    )
    # Uncompiled, it needs the rule. Its kernels do not, and are slower for having one.
    rule = None if q.is_cuda else lambda b, h, i, j: mask[b, h, i // rows, j // columns]
    whole = flex_attention.BlockMask.from_kv_blocks(
        torch.zeros_like(counts), torch.zeros_like(lists), counts, lists, block, rule
    )
    ours = functools.partial(attention, mask=mask, block=block)
    name = f"blocks of {rows} x {columns}, density {density}"
    return _Case(name, ours, length**2 * mask.float().mean().item(), _flex(whole))


def _by_rule(q: Tensor, name: str, scores: float, rule: Any, **options: Any) -> _Case:
    length = q.shape[2]
    mask = flex_attention.create_block_mask(rule, None, None, length, length, q.device)
    return _Case(name, functools.partial(attention, causal=True, **options), scores, _flex(mask))


def _cases(q: Tensor, window: int) -> Iterator[_Case]:
    batch, _, length, _ = q.shape
    for side, density in (128, 0.25), (128, 0.125), (64, 0.25), (32, 0.25):
        yield _random(q, (side, side), density)
    scores = window * (length - (window - 1) / 2)
    within = lambda b, h, i, j: (j <= i) & (i - j < window)  # noqa: E731
    yield _by_rule(q, f"a causal window of {window}", scores, within, window=window)
    ends = torch.tensor(_DOCUMENTS, device=q.device).cumsum(0) * length // sum(_DOCUMENTS)
    ids = torch.bucketize(torch.arange(length, device=q.device), ends, right=True, out_int32=True)
    scores = sum(n * (n + 1) / 2 for n in ids.bincount().tolist())
    within = lambda b, h, i, j: (j <= i) & (ids[i] == ids[j])  # noqa: E731
    yield _by_rule(q, "seven causal documents", scores, within, segments=ids.expand(batch, -1))
    ours = functools.partial(attention, causal=True)
    yield _Case(
        "causal", ours, length * (length + 1) / 2, {"cuDNN": _dense("cuDNN", is_causal=True)}
    )


def _call(attend: Attend, heads: Sequence[Tensor], backward: bool) -> Call:
    """It gives a list of tensors. q serves as the output's gradient."""
    if not backward:
        return torch.no_grad()(lambda: [attend(*heads)])
    leaves = [x.detach().requires_grad_() for x in heads]
    with mock.patch("torch._functorch.config.donated_buffer", False):
        out = attend(*leaves)
        call = functools.partial(torch.autograd.grad, out, leaves, heads[0], retain_graph=True)
        call()
    return call


def _checked(case: _Case, heads: Sequence[Tensor], backward: bool) -> dict[str, Call]:
    """opkit's call, and those of the peers that can run."""
    calls, faults = {"opkit": _call(case.ours, heads, backward)}, []
    ours = calls["opkit"]()
    for name, peer in case.peers.items():
        try:
            theirs = (call := _call(peer, heads, backward))()
        except RuntimeError as error:
            faults.append(f"{name}: {error}")
            continue
        for got, expected in zip(ours, theirs, strict=True):
            miss, size = (got - expected).float().norm(), expected.float().norm()
            if not miss <= _TOLERANCE * size:
                raise OpkitError(f"{case.name}: opkit and {name} differ by {miss / size:.1e}")
        calls[name] = call
    if faults and len(calls) == 1:
        raise OpkitError(f"{case.name}: no peer can run. {faults[0]:.500}")
    return calls


def _race(
    harness: Harness,
    heads: Sequence[Tensor],
    case: _Case,
    backward: bool = False,
    beside: Mapping[str, Attend] | None = None,
) -> Row:
    """What is timed `beside` the peers computes something else, and so is not checked."""
    with harness.tuned():
        calls = _checked(case, heads, backward)
        calls |= {name: _call(other, heads, backward) for name, other in (beside or {}).items()}
        us = harness.time(calls)
    ours, (batch, count, _, size) = us.pop("opkit"), heads[0].shape
    best = min(us.keys() & case.peers or us, key=us.__getitem__)
    return {
        "case": f"D {size}, L {heads[1].shape[2]}, {case.name}" + ", backward" * backward,
        "opkit_us": ours,
        "tflops": (10 if backward else 4) * batch * count * case.scores * size / ours / 1e6,
        "peer": best,
        "peer_us": us[best],
        "speedup": us[best] / ours,
        "peers_us": us,
    }


def _heads(harness: Harness, *shape: int) -> list[Tensor]:
    return [harness.randn(*shape, dtype="bfloat16") for _ in "qkv"]


def _decoding(harness: Harness, batch: int, keys: int, size: int) -> Row:
    """32 heads on 8. A dense kernel may also take a group's heads as its queries."""
    q, (_, k, v) = _heads(harness, batch, 32, 1, size)[0], _heads(harness, batch, 8, keys, size)

    def as_queries(name: str, q: Tensor, k: Tensor, v: Tensor) -> Any:
        return _dense(name)(q.view(batch, 8, 4, size), k, v).reshape(q.shape)

    peers = {name: _dense(name, enable_gqa=True) for name in _DENSE}
    peers |= {f"{name}, heads as queries": functools.partial(as_queries, name) for name in _DENSE}
    return _race(harness, (q, k, v), _Case("one query", attention, keys, peers))


def masks(
    harness: Harness,
    shapes: Sequence[Sequence[int]] = ((2, 16, 8192, 128), (2, 16, 8192, 64), (1, 16, 32768, 128)),
    window: int = 1024,
    passes: Sequence[bool] = (False, True),
) -> Iterator[Row]:
    """Rates count only the scores that are attended."""
    for shape in shapes:
        heads = _heads(harness, *shape)
        for case in _cases(heads[0], window):
            torch.compiler.reset()
            yield from (_race(harness, heads, case, backward) for backward in passes)
        narrow, square = (_random(heads[0], (64, columns), 0.25) for columns in (32, 64))
        alone, beside = narrow._replace(peers={}), {"opkit at 64 x 64": square.ours}
        yield from (_race(harness, heads, alone, backward, beside) for backward in passes)
    yield _decoding(harness, 8, shapes[-1][2], shapes[-1][3])


def densities(harness: Harness, shape: Sequence[int] = (2, 16, 8192, 128)) -> Iterator[Row]:
    """The forward pass on random blocks of 128, beside cuDNN on all of them."""
    heads = _heads(harness, *shape)
    for density in 0.05, 0.125, 0.25, 0.5, 0.75, 1.0:
        case = _random(heads[0], (128, 128), density)
        yield _race(harness, heads, case, beside={"dense cuDNN": _dense("cuDNN")}) | {
            "density": density
        }
