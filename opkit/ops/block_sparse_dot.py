"""Matmul with a block-sparse factor."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..backends.errors import ArgumentError, ArgumentTypeError
from ..backends.launch import Launch, Pointer, Struct
from ..backends.spec import HostArray, as_dtype, as_integer, ceil_div
from ..backends.target import Target
from ..base import Operator
from ..config import Config
from ..layout import BlockLayout
from ..operand import Operand, Verdict
from .block_table import column_counts, look_up_table
from .gemm import as_flag
from .matrix import Index, Matrix, bucket, tile_grid
from .product_check import check_product, product_samples
from .simt_tile import BY_LINES, UNTURNED, VIA_REGISTERS, Routes, SimtTile

# Tile m, n, k; warp tile m, n; stages.
_TILES = [
    SimtTile(*shape)
    for shape in (
        (128, 128, 16, 64, 64, 2),
        (128, 128, 8, 64, 64, 2),
        (64, 128, 16, 32, 64, 2),
        (256, 64, 16, 64, 32, 2),
        (128, 64, 16, 64, 32, 2),
        (128, 64, 8, 64, 32, 2),
        (32, 64, 16, 16, 32, 3),
        (256, 32, 16, 64, 32, 2),
        (256, 32, 8, 64, 32, 2),
        (128, 32, 16, 64, 32, 2),
        (128, 32, 16, 32, 32, 2),
        (64, 32, 16, 16, 32, 3),
        (32, 32, 32, 16, 16, 3),
        (8, 32, 32, 8, 16, 4),
        (256, 16, 16, 64, 16, 2),
        (256, 16, 16, 128, 16, 2),
        (128, 16, 16, 32, 16, 3),
        (32, 16, 16, 16, 16, 4),
        (8, 16, 16, 8, 16, 4),
        (256, 8, 8, 64, 8, 3),
        (32, 8, 8, 32, 8, 4),
    )
]
_BAND_BYTES = 16 << 20  # of x, which all columns read and which should stay in L2 meanwhile

_SOURCE = """#include "opkit/simt_block_sparse.h"
using namespace opkit;
using Index = {index};
{tile}
extern "C" __global__ void __launch_bounds__(Tile::kThreads, kResident)
simt_block_sparse({x} x, {w} w, {out} out, const int32* table, SparseShape<Index> shape,
                  TileGrid grid) {{
  opkit::simt_block_sparse<Tile, {block}>(x, w, out, table, shape, grid);
}}
"""


@dataclass(frozen=True)
class BlockSparseDot(Operator):
    """`x @ W`, or with `transpose` `x @ W.T`, where x has m rows and W has `layout`.

    Call it as `op(x, values)`, with `values = layout.pack(W)`. Absent blocks are skipped, not
    multiplied by zero. A config is `tile` (m, n, k), `warp` (m, n) and `stages`.
    """

    m: int
    layout: BlockLayout
    _: KW_ONLY
    mode: str = "dds"
    transpose: bool = False
    dtype: Any = "float32"
    out_dtype: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.layout, BlockLayout):
            raise ArgumentTypeError(f"layout: expected a BlockLayout, got {type(self.layout)}")
        if self.mode != "dds":
            raise ArgumentError(f"mode: expected 'dds', got {self.mode!r}")
        vars(self).update(
            m=as_integer("m", self.m),
            transpose=as_flag("transpose", self.transpose),
            dtype=as_dtype(self.dtype),
            out_dtype=None if self.out_dtype is None else as_dtype(self.out_dtype),
        )
        for name in ("dtype", "out_dtype"):
            if (dtype := getattr(self, name)) is not None and dtype != np.float32:
                raise ArgumentTypeError(f"{name}: expected float32, got {dtype}")

    @property
    def _k(self) -> int:
        return self.layout.shape[self.transpose]

    @property
    def _n(self) -> int:
        return self.layout.shape[not self.transpose]

    @property
    def inputs(self) -> Sequence[Operand]:
        return (
            Operand("x", (self.m, self._k), self.dtype, layout="any"),
            Operand("values", self.layout.values_shape, self.dtype, layout="any"),
        )

    @property
    def outputs(self) -> Sequence[Operand]:
        return (Operand("out", (self.m, self._n), self.dtype, layout="any"),)

    def _matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        """x as (m, k), each block of W as (n, k), and the output."""
        x, w, out = (Matrix.of(name, self.specs[name]) for name in ("x", "values", "out"))
        if self.layout.block % 4:  # then blocks start between 16-byte boundaries of a row
            x = dataclasses.replace(x, aligned=x.aligned and not x.row_major)
            out = dataclasses.replace(out, aligned=False)
        return x, w.transposed(not self.transpose), out

    def _routes(self, tile: SimtTile) -> Routes:
        x, w, _ = self._matrices()
        if tile.n < 64:
            return UNTURNED if x.has_vectors_along_k else BY_LINES, BY_LINES
        along_k = VIA_REGISTERS if tile.stages == 2 else BY_LINES
        first, second = (along_k if f.has_vectors_along_k else BY_LINES for f in (x, w))
        return first, second

    def _grid(self, tile: SimtTile) -> tuple[int, int]:
        columns = self.layout.grid[not self.transpose] * ceil_div(self.layout.block, tile.n)
        return ceil_div(self.m, tile.m), columns

    def search_space(self, target: Target) -> Sequence[Config]:
        block, counts = self.layout.block, column_counts(self.layout, self.transpose)
        mean, longest = counts.sum() / max(len(counts), 1), counts.max(initial=0)

        factors = self._matrices()[:2]

        def is_valid(tile: SimtTile) -> bool:
            blocks = ceil_div(bucket(self.m), tile.m) * self._grid(tile)[1]
            return (
                max(tile.n, tile.k) <= max(8, bucket(block))
                and blocks <= target.max_grid[0]
                and tile.resident(target, self._routes(tile)) > 0
            )

        def cycles(tile: SimtTile) -> float:
            routes, slices = self._routes(tile), ceil_div(block, tile.k)
            all_of_them = tile.cycles(
                target, routes, factors, math.prod(self._grid(tile)), mean * slices
            )
            return max(all_of_them, tile.cycles(target, routes, factors, 1, longest * slices))

        return [Config(**tile.parameters) for tile in sorted(filter(is_valid, _TILES), key=cycles)]

    def constants(self, target: Target, config: Config) -> Mapping[str, HostArray]:
        return {"table": look_up_table(self.layout, self.transpose)}

    def source(self, target: Target, config: Config) -> str:
        tile, (x, w, out) = SimtTile.of(config), self._matrices()
        index = Index.covering(self.specs.values())
        roomy = index.wide or any(f.layout_class[1] == "kStrided" for f in (x, w))
        return _SOURCE.format(
            index=index,
            tile=tile.declaration(target, self._routes(tile), roomy),
            block=self.layout.block,
            x=x.factor_type(),
            w=w.factor_type(),
            out=out.product_type(),
        )

    def launches(self, target: Target, config: Config) -> Sequence[Launch]:
        tile, (x, w, out) = SimtTile.of(config), self._matrices()
        index, grid = Index.covering(self.specs.values()), self._grid(tile)
        arguments = (
            x.factor(index),
            w.factor(index),
            out.product(index),
            Pointer("table"),
            Struct(*index(self.m, self._n, self._k)),
            tile_grid(*grid, band=_BAND_BYTES // max(4 * tile.m * self._k, 1)),
        )
        shared = tile.shared_bytes(self._routes(tile))
        kernel = "simt_block_sparse"
        return [Launch(kernel, math.prod(grid), tile.threads, arguments, shared_bytes=shared)]

    def _multiply(self, x: HostArray, values: HostArray, power: int = 1) -> HostArray:
        """In float64, a block column at a time, so that absent blocks are skipped here too."""
        block, table = self.layout.block, look_up_table(self.layout, self.transpose)
        out = np.zeros((len(x), self._n))
        for offset, count, column in table[: 3 * ceil_div(self._n, block)].reshape(-1, 3).tolist():
            if not count:
                break
            inputs, weights = table[offset : offset + 2 * count].reshape(-1, 2).T
            ks = (inputs[:, None] * block + np.arange(block)).ravel()
            w = values[weights].swapaxes(1, 2) if self.transpose else values[weights]
            into = out[:, column * block : (column + 1) * block]
            w = w.reshape(-1, block)[ks < self._k, : into.shape[1]].astype(np.float64)
            into[...] = x[:, ks[ks < self._k]] @ w**power
        return out

    def reference(self, *inputs: Any, out: Any = None) -> HostArray:
        return self._multiply(np.asarray(inputs[0], np.float64), np.asarray(inputs[1]))

    def samples(self, rng: np.random.Generator) -> Sequence[Sequence[HostArray]]:
        return product_samples(self.inputs, rng)

    def verify(self, result: Any, *inputs: Any, out: Any = None) -> Verdict:
        if type(self).reference is not BlockSparseDot.reference:  # a subclass computes otherwise
            return super().verify(result, *inputs, out=out)
        x, values = inputs
        return check_product(result, x, lambda rows, power: self._multiply(rows, values, power))

    def tuning_key(self) -> Any:
        counts = column_counts(self.layout, self.transpose)
        skew = counts.max(initial=0) * len(counts) / max(self.layout.blocks, 1)
        pattern = [round(2 * math.log2(x)) if x else None for x in (self.layout.density, skew)]
        layouts = [matrix.layout_class for matrix in self._matrices()]
        return bucket(self.m), self._n, self._k, self.layout.block, pattern, layouts

    def num_flops(self) -> int:
        return 2 * self.m * self.layout.blocks * self.layout.block**2
