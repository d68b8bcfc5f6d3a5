"""Attention's cases, and its meaning written out with a full mask in PyTorch."""

from dataclasses import dataclass

import numpy as np
import torch

from opkit import BlockSparseAttention
from opkit.backends.common.dtypes import as_dtype


def full_mask(queries, keys, mask=None, block=64, causal=False, window=None, segments=None):
    """(B or 1, H or 1, Lq, Lk)."""
    i, j = np.arange(queries)[:, None], np.arange(keys)
    gap = i + keys - queries - j
    meets = ((gap >= 0) | (not causal)) & (abs(gap) < (window or np.inf))
    if mask is not None:
        rows, columns = np.broadcast_to(block, 2)
        meets = meets & np.asarray(mask)[:, :, i // rows, j // columns]
    if segments is not None:
        first, second = map(np.asarray, segments if type(segments) is tuple else (segments,) * 2)
        meets = meets & ((first[:, :, None] == second[:, None]) & (second[:, None] >= 0))[:, None]
    return torch.from_numpy(meets.reshape((1,) * (4 - meets.ndim) + meets.shape))


def exact(q, k, v, meets, scale=None):
    """The output and the log-sum-exp in float64. Both have gradients of zero where no key is."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    some = meets.any(3, keepdim=True)
    scores = scores.masked_fill(~meets & some, -torch.inf)
    return scores.softmax(3) * some @ v, scores.logsumexp(3).masked_fill(~some[..., 0], -torch.inf)


def documents(rng, batch, length, dtype="int32"):
    """Three documents in each row, with padding before and after them."""
    cuts = np.sort(rng.integers(0, length + 1, (batch, 4)))
    cuts[:, 0] //= 3
    ids = (np.arange(length)[:, None] >= cuts[:, None]).sum(2) - 1
    return np.where(ids < 3, ids, -1).astype(dtype)


@dataclass
class Case:
    """`shape` is (B, H, Hkv, Lq, Lk, D)."""

    shape: tuple
    dtype: str = "float16"
    block: int | tuple = 64
    density: float | None = None
    shared_mask: bool = False
    segmented: bool = False
    causal: bool = False
    window: int | None = None
    scale: float | None = None

    def __post_init__(self):
        rng = np.random.default_rng(0)
        batch, heads, kv_heads, queries, keys, size = self.shape
        self.q, self.d_out = self.draw(rng, batch, heads, queries, size)
        self.k, self.v = self.draw(rng, batch, kv_heads, keys, size)
        self.d_lse = rng.standard_normal((batch, heads, queries), np.float32)
        self.mask = self.segments = None
        if self.density is not None:
            grid = -(np.array([queries, keys]) // -np.array(self.block))
            planes = (1, 1) if self.shared_mask else (batch, heads)
            self.mask = rng.random((*planes, *grid)) < self.density
        if self.segmented:
            ids = documents(rng, batch, max(queries, keys))
            self.segments = tuple(ids[:, ids.shape[1] - n :].copy() for n in (queries, keys))

    def draw(self, rng, *shape):
        return rng.standard_normal((2, *shape)).astype(as_dtype(self.dtype))

    @property
    def options(self):
        return {name: getattr(self, name) for name in ("block", "causal", "window", "segments")}

    def operator(self, **changes):
        options = self.options | {"scale": self.scale, "return_lse": True} | changes
        return BlockSparseAttention(self.q, self.k, self.mask, **options)

    @property
    def inputs(self):
        given = self.q, self.k, self.v, self.mask, *(self.segments or ()), self.scale
        return [x for x in given if x is not None]

    def run(self, backend, forward=None, backward=None):
        """The output, the log-sum-exp, dq, dk and dv, for these two configs."""
        out, lse = self.operator()(*self.inputs, backend=backend, config=forward)
        more = out, lse, self.d_out, self.d_lse
        op = self.operator(backward=True)
        return out, lse, *op(*self.inputs, *more, backend=backend, config=backward)

    def expected(self, rounded=None):
        """With `rounded`, the gradients are those of a backward pass that is given that output."""
        q, k, v, d_out = (
            torch.tensor(x.astype(float)) for x in (self.q, self.k, self.v, self.d_out)
        )
        leaves = [x.requires_grad_() for x in (q, k, v)]
        meets = full_mask(q.shape[2], k.shape[2], self.mask, **self.options)
        results = exact(*leaves, meets, self.scale)
        d_lse = torch.tensor(self.d_lse).double()
        if rounded is not None:  # it enters only as the sum of out * d_out, less d_lse
            d_lse -= ((torch.tensor(rounded.astype(float)) - results[0].detach()) * d_out).sum(3)
        gradients = torch.autograd.grad(results, leaves, (d_out, d_lse))
        return [x.detach().numpy() for x in (*results, *gradients)]

    def check(self, results, expected=None):
        rounding = 2.0**-10 if self.dtype == "float16" else 2.0**-7
        names = "out", "lse", "dq", "dk", "dv"
        for name, got, wanted in zip(names, results, expected or self.expected(), strict=False):
            got, finite = got.astype(float), np.abs(wanted[np.isfinite(wanted)])
            room = (1e-5 if name == "lse" else 2 * rounding) * finite.max(initial=0.5)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=room, err_msg=f"{name} of {self}")
            assert not got[~wanted.any(-1)].any(), f"{name} of {self} is not exactly zero"
