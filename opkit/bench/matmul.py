"""Dense and block-sparse matmul beside cuBLAS and PyTorch's sparse formats."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from ..layout import BlockLayout
from ..ops.block_sparse.dot import BlockSparseDot
from ..ops.simt_matmul import Float32SimtMatmul
from .harness import Call, Harness, Row

SHAPES = (
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4095, 4097, 4093),
    (4096, 11008, 4096),
    (8192, 768, 3072),
    (16, 4096, 4096),
    (1, 8192, 8192),
    (256, 256, 65536),
)


def dense(harness: Harness, shapes: Iterable[tuple[int, int, int]] = SHAPES) -> Iterator[Row]:
    for m, n, k in shapes:
        for trans_b in (False, True):
            a, b = harness.randn(m, k), harness.randn(*((n, k) if trans_b else (k, n)))
            right = b.T if trans_b else b
            expected = a @ right
            peer = functools.partial(torch.mm, a, right, out=torch.empty_like(expected))
            case = f"{m}x{n}x{k} {'a @ b.T' if trans_b else 'a @ b'}"
            op = Float32SimtMatmul(m, n, k, trans_b=trans_b)
            yield harness.contest(case, op, (a, b), expected, {"cuBLAS": peer})


def _torch_paths(x: torch.Tensor, w: torch.Tensor, block: int) -> dict[str, Call]:
    """PyTorch's ways to `x @ w.T`. Those that want x transposed get that copy for free."""
    with warnings.catch_warnings(action="ignore"):  # "sparse support is in beta"
        bsr = w.to_sparse_bsr((block, block))
    turned = x.T.contiguous()
    paths: dict[str, Call] = {"dense": lambda: x @ w.T, "BSR @ x.T": lambda: (bsr @ turned).T}
    if x.is_cuda:
        from torch.sparse._triton_ops import bsr_dense_mm

        paths["BSR linear"] = lambda: torch.nn.functional.linear(x, bsr)
        paths["bsr_dense_mm"] = lambda: bsr_dense_mm(bsr, turned).T
    return paths


def sparse(harness: Harness, size: int = 4096, block: int = 32) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for density in (0.5, 0.25, 0.1):
        layout = BlockLayout.from_mask(rng.random((size // block,) * 2) < density, block)
        x, values = harness.randn(size, size), harness.randn(*layout.values_shape)
        w = layout.unpack(values)
        op = BlockSparseDot(size, layout, transpose=True)
        case = f"{size}^3 block {block} density {density}"
        with warnings.catch_warnings(action="ignore"):  # PyTorch's advice on its own tuning
            row = harness.contest(case, op, (x, values), x @ w.T, _torch_paths(x, w, block))
        yield row
