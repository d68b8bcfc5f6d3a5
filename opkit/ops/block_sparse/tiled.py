"""The kernels that every backend runs: on the FMA units for any problem, and with mma.sync."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...backends.launch import Launch, Pointer
from ...backends.spec import HostArray, ceil_div
from ...backends.target import Target
from ...config import Config
from ..matrix import Index, Matrix, bucket, sum_dtype, tile_grid
from ..mma_tile import MmaTile
from ..simt_tile import SimtTile
from ..split_k import SplitK, split_counts
from ..tile import Tile
from .problem import Problem
from .tables import look_up_table

# Tile m, n, k; warp tile m, n; stages.
_SHAPES = {
    "mma": (
        (128, 128, 32, 64, 64, 3),
        (256, 64, 32, 64, 64, 3),
        (128, 64, 64, 64, 32, 3),
        (64, 64, 64, 32, 32, 3),
        (16, 64, 64, 16, 16, 4),
        (256, 32, 32, 64, 32, 3),
        (64, 32, 32, 32, 32, 4),
        (32, 32, 32, 16, 32, 4),
        (16, 32, 32, 16, 16, 4),
        (256, 16, 16, 64, 16, 4),
        (64, 16, 16, 32, 16, 4),
        (16, 16, 16, 16, 16, 4),
    ),
    "simt": (
        (128, 128, 16, 64, 64, 2),
        (128, 128, 8, 64, 64, 2),
        (64, 128, 16, 32, 64, 2),
        (256, 64, 16, 64, 32, 2),
        (128, 64, 16, 64, 32, 2),
        (64, 64, 16, 32, 32, 2),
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
        (8, 8, 8, 8, 8, 4),
    ),
}
_BAND_BYTES = 16 << 20  # of x, which all columns read and which should stay in L2 meanwhile
_MOST_SEGMENTS = 16

_SOURCE = """#include "opkit/{header}.h"
#include "opkit/block_sparse.h"
using namespace opkit;
using Index = {index};
{tile}
extern "C" __global__ void __launch_bounds__(Tile::kThreads, kResident)
{kernel}({a} a, {b} b, {out} out, const int32* table, GemmShape<Index> shape, TileGrid grid) {{
  opkit::{kernel}<Tile, {block}>(a, b, out, table, shape, grid);
}}
"""


def _cut_into_blocks(matrix: Matrix, block: int, cut_runs: bool) -> Matrix:
    """Where blocks cut its runs between 16-byte boundaries, a matrix has no vectors."""
    uneven = cut_runs and block * matrix.dtype.itemsize % 16
    return dataclasses.replace(matrix, aligned=False) if uneven else matrix


def _factors(problem: Problem) -> tuple[Matrix, Matrix]:
    a, b, block = problem.a, problem.b, problem.layout.block
    if problem.sampled:
        return _cut_into_blocks(a, block, not a.row_major), _cut_into_blocks(
            b, block, not b.row_major
        )
    return _cut_into_blocks(a, block, a.row_major), b


class TiledKernels:
    """A config is `tile` (m, n, k), `warp` (m, n), `stages`, and `split_k`: a column's segments."""

    def __init__(self, problem: Problem, target: Target, config: Config) -> None:
        self._problem, self._target = problem, target
        self._block = block = problem.layout.block
        self._a, self._b = a, b = _factors(problem)
        self._tile: Tile
        if config.kernel == "mma":
            self._tile = MmaTile.of(config, a, b)
        else:
            # Few columns share x's slice, so turning it would cost more than it saves.
            self._tile = SimtTile.of(config, a, b, turn_a=config.tile[1] >= 64)
        m, n, _ = config.tile
        self._kernel = "sampled" if problem.sampled else "block_sparse"
        if problem.sampled:
            self._grid = ceil_div(block, m), ceil_div(block, n), problem.layout.blocks
        else:
            self._grid = (
                ceil_div(problem.m, m),
                len(problem.counts) * ceil_div(block, n),
                config.split_k,
            )
        rows, columns = (
            problem.layout.shape if problem.sampled else (problem.m, problem.out.columns)
        )
        self._split = SplitK(
            1, rows, columns, a.columns, config.split_k, a.columns, sum_dtype(a.dtype)
        )

    @staticmethod
    def configs(problem: Problem, target: Target) -> Iterator[Config]:
        block, factors = problem.layout.block, _factors(problem)
        has_mma = "mma.sync" in target.features and all(map(MmaTile.takes, factors))
        for kernel in ("mma", "simt") if has_mma else ("simt",):
            for m, n, k, *warp, stages in _SHAPES[kernel]:
                if max(n, m if problem.sampled else k) > max(8, bucket(block)):
                    continue
                shape = {"kernel": kernel, "tile": (m, n, k), "warp": warp, "stages": stages}
                whole = TiledKernels(problem, target, Config(**shape, split_k=1))
                rows, columns, layers = whole._grid
                blocks = (
                    (rows if problem.sampled else ceil_div(bucket(problem.m), m)) * columns * layers
                )
                slots = whole._tile.resident(target) * target.processors
                if slots and blocks <= target.max_grid[0]:
                    most = (
                        1
                        if problem.sampled
                        else min(_MOST_SEGMENTS, problem.a.columns // block // 4)
                    )
                    yield from (
                        Config(**shape, split_k=c) for c in split_counts(blocks, slots // 2, most)
                    )

    def cycles(self) -> float:
        problem, tile, blocks = self._problem, self._tile, math.prod(self._grid)
        if problem.sampled:
            return tile.cycles(self._target, blocks, ceil_div(problem.m, tile.k))
        slices, segments = ceil_div(self._block, tile.k), self._split.splits
        mean = problem.layout.blocks / max(len(problem.counts), 1) / segments
        longest = ceil_div(int(problem.counts.max(initial=0)), segments)
        all_of_them = tile.cycles(self._target, blocks, mean * slices)
        slowest = tile.cycles(self._target, 1, longest * slices)
        return max(all_of_them, slowest) + self._split.cycles(self._target)

    def constants(self) -> Mapping[str, HostArray]:
        layout = self._problem.layout
        if self._problem.sampled:
            return {"table": np.stack([layout.rows, layout.indices], axis=1)}
        return {"table": look_up_table(layout, self._problem.by_rows)}

    def workspace_bytes(self) -> int:
        return self._split.workspace_bytes

    @property
    def _index(self) -> Index:
        return Index.covering(self._problem.specs, self.workspace_bytes() // 4)

    @property
    def _first_out(self) -> Matrix:
        out = self._split.first_out(self._problem.out)
        return _cut_into_blocks(out, self._block, not self._problem.sampled)

    def source(self) -> str:
        main = _SOURCE.format(
            header=self._tile.header,
            kernel=self._kernel,
            index=self._index,
            tile=self._tile.declaration(self._target, self._index),
            block=self._block,
            a=self._a.factor_type(),
            b=self._b.factor_type(),
            out=self._first_out.product_type(),
        )
        return main + self._split.source(self._problem.out.product_type())

    def launches(self) -> Sequence[Launch]:
        index, tile, (rows, columns, _) = self._index, self._tile, self._grid
        band = _BAND_BYTES // max(tile.m * self._a.columns * self._a.dtype.itemsize, 1)
        arguments = (
            self._a.factor(index),
            self._b.factor(index),
            self._first_out.product(index),
            Pointer("table"),
            self._split.shape(index),
            tile_grid(rows, columns, band),
        )
        blocks = math.prod(self._grid)
        main = Launch(self._kernel, blocks, tile.threads, arguments, shared_bytes=tile.shared_bytes)
        return [main, *self._split.launches(self._target, index, self._problem.out.product(index))]
