"""Block-sparse matmul beside dense cuBLAS, PyTorch's BSR format and a Triton kernel."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from ..ops.block_sparse.dot import BlockSparseDot
from ..sparsity.layout import BlockLayout
from .harness import Call, Harness, Row

_DENSITIES = (0.5, 0.25, 0.1)


def random_layout(size: int, block: int, density: float) -> BlockLayout:
    mask = np.random.default_rng(0).random((size // block,) * 2) < density
    return BlockLayout.from_mask(mask, block)


def _dense(a: torch.Tensor, b: torch.Tensor) -> Call:
    return functools.partial(torch.mm, a, b, out=a.new_empty((len(a), b.shape[1])))


def _bsr_paths(x: torch.Tensor, w: torch.Tensor, block: int) -> dict[str, Call]:
    """PyTorch's ways to `x @ w.T`. Those that want x transposed get that copy for free."""
    bsr, turned = w.to_sparse_bsr((block, block)), x.T.contiguous()
    paths: dict[str, Call] = {"BSR @ x.T": lambda: (bsr @ turned).T}
    if x.is_cuda:
        from torch.sparse._triton_ops import bsr_dense_mm

        paths["BSR linear"] = lambda: torch.nn.functional.linear(x, bsr)
        paths["BSR bsr_dense_mm"] = lambda: bsr_dense_mm(bsr, turned).T
    return paths


def forward(
    harness: Harness, case: str, m: int, layout: BlockLayout, dtype: str, rivals: Iterable[str] = ()
) -> Row:
    """`x @ W.T` beside dense cuBLAS, and any of "BSR" and "Triton"."""
    x = harness.randn(m, layout.shape[1], dtype=dtype)
    values = harness.randn(*layout.values_shape, dtype=dtype)
    w, op = layout.unpack(values), BlockSparseDot(m, layout, transpose=True, dtype=dtype)
    peers = {"dense": _dense(x, w.T)}
    with warnings.catch_warnings(action="ignore"):  # BSR is "in beta", and wants its own tuning
        if "BSR" in rivals:
            peers |= _bsr_paths(x, w, layout.block)
        if "Triton" in rivals:
            from .triton_sparse import autotuned

            peers["Triton"] = autotuned(harness, x, values, layout)
        row = harness.contest(
            case, op, (x, values), x @ w.T, peers, "fma" if dtype == "float32" else "matrix"
        )
    for rival in ("dense", *rivals):
        best = min(us for name, us in row["peers_us"].items() if name.startswith(rival))
        row[f"speedup_over_{rival}"] = best / row["opkit_us"]
    return row


def float32(harness: Harness, size: int = 4096, block: int = 32) -> Iterator[Row]:
    for density in _DENSITIES:
        case, layout = f"block {block}, density {density}", random_layout(size, block, density)
        yield forward(harness, case, size, layout, "float32", ["BSR"])


def bfloat16(harness: Harness) -> Iterator[Row]:
    for block in (16, 32, 64, 128):
        for density in _DENSITIES:
            case, layout = f"block {block}, density {density}", random_layout(4096, block, density)
            yield forward(harness, case, 4096, layout, "bfloat16", ["BSR", "Triton"])
    case, layout = "16384^2, block 64, density 0.05", random_layout(16384, 64, 0.05)
    yield forward(harness, case, 4096, layout, "bfloat16", ["BSR", "Triton"])


def densities(harness: Harness) -> Iterator[Row]:
    """Up to and past the density at which dense is as fast."""
    for block in (16, 32, 64, 128):
        for density in (0.05, 0.1, 0.25, 0.5, 0.75, 1.0):
            case, layout = f"block {block}, density {density}", random_layout(4096, block, density)
            yield forward(harness, case, 4096, layout, "bfloat16") | {
                "block": block,
                "density": density,
            }


def few_rows(harness: Harness) -> Iterator[Row]:
    yield forward(
        harness,
        "16 rows, 8192^2, block 64, density 0.25",
        16,
        random_layout(8192, 64, 0.25),
        "bfloat16",
    )


def masks(harness: Harness, layouts: Mapping[str, BlockLayout], rows: int = 8192) -> Iterator[Row]:
    """A network's layers, each a layout of (outputs, inputs)."""
    for name, layout in layouts.items():
        yield forward(harness, name, rows, layout, "bfloat16")


def modes(
    harness: Harness, size: int = 4096, block: int = 64, density: float = 0.25
) -> Iterator[Row]:
    """Every other form of the product, each timed in turn with the forward one."""
    layout = random_layout(size, block, density)
    x, y = (harness.randn(size, size, dtype="bfloat16") for _ in range(2))
    values = harness.randn(*layout.values_shape, dtype="bfloat16")
    w, first = layout.unpack(values), BlockSparseDot(size, layout, transpose=True, dtype="bfloat16")
    config = harness.config(first)
    beside = {"forward": first.bind(x, values, out=torch.empty_like(x), config=config)}
    for case, mode, transpose, inputs, operands in (
        ("x @ W", "dds", False, (x, values), (x, w)),
        ("x @ W.T, column-major", "dds", True, (x.T, values), (x.T, w.T)),
        ("W @ x", "dsd", False, (values, x), (w, x)),
        ("W.T @ x", "dsd", True, (values, x), (w.T, x)),
        ("blocks of y.T @ x", "sdd", False, (y.T, x), (y.T, x)),
        ("blocks of y @ x", "sdd", False, (y, x), (y, x)),
        ("blocks of y @ x.T", "sdd", False, (y, x.T), (y, x.T)),
    ):
        expected = torch.mm(*operands)
        if mode == "sdd":
            expected = layout.pack(expected, drop=True)
        elif "column-major" in case:
            expected = expected.T.contiguous().T
        op = first.clone(mode=mode, transpose=transpose)
        others = beside | {"dense": _dense(*operands)}
        row = harness.contest(case, op, inputs, expected, {}, "matrix", beside=others)
        yield row | {"share_of_forward_rate": row["peers_us"]["forward"] / row["opkit_us"]}
