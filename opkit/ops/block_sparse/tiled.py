"""The kernels that every backend runs: on the FMA units for any problem, and on matrix cores."""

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
from ..matrix_cores import MATRIX_TILES
from ..product import Product
from ..simt_tile import SimtTile
from ..split_k import SplitK, split_counts
from ..tile import Tile, shape_configs
from .problem import Problem
from .tables import look_up_table

_SIMT_SHAPES = shape_configs(
    "simt",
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
)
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
        if config.kernel in MATRIX_TILES:
            self._tile = MATRIX_TILES[config.kernel].of(config, a, b)
        else:
            # Few columns share x's slice, so turning it would cost more than it saves.
            self._tile = dataclasses.replace(SimtTile.of(config, a, b), turn_a=config.tile[1] >= 64)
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
            problem.layout.shape if problem.sampled else (problem.m, problem.out.matrix.columns)
        )
        self._split = SplitK(
            1, rows, columns, a.columns, config.split_k, a.columns, sum_dtype(a.dtype)
        )

    @staticmethod
    def configs(problem: Problem, target: Target) -> Iterator[Config]:
        block, factors = problem.layout.block, _factors(problem)
        shapes = [
            shape
            for family in MATRIX_TILES.values()
            if all(map(family.takes, factors))
            for shape in family.shapes(target, problem.a.dtype)
        ]
        most = 1 if problem.sampled else min(_MOST_SEGMENTS, problem.a.columns // block // 4)
        for shape in *shapes, *_SIMT_SHAPES:
            m, n, k = shape.tile
            if max(n, m if problem.sampled else k) > max(8, bucket(block)):
                continue
            whole = TiledKernels(problem, target, Config(**shape, split_k=1))
            rows, columns, layers = whole._grid
            blocks = (
                (rows if problem.sampled else ceil_div(bucket(problem.m), m)) * columns * layers
            )
            slots = whole._tile.resident(target) * target.processors
            if slots and blocks <= target.max_grid[0]:
                counts = split_counts(blocks, slots // 2, most)
                yield from (Config(**shape, split_k=count) for count in counts)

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
        return self._problem.index(self.workspace_bytes() // 4)

    @property
    def _first_out(self) -> Product:
        out = self._split.first_out(self._problem.out)
        return out.changed(lambda x: _cut_into_blocks(x, self._block, not self._problem.sampled))

    def source(self) -> str:
        main = _SOURCE.format(
            header=self._tile.header,
            kernel=self._kernel,
            index=self._index,
            tile=self._tile.declaration(self._target, self._index),
            block=self._block,
            a=self._a.factor_type(),
            b=self._b.factor_type(),
            out=self._first_out.cpp_type(),
        )
        return main + self._split.source(self._problem.out)

    def launches(self) -> Sequence[Launch]:
        index, tile, (rows, columns, _) = self._index, self._tile, self._grid
        band = _BAND_BYTES // max(tile.m * self._a.columns * self._a.dtype.itemsize, 1)
        arguments = (
            self._a.argument(index),
            self._b.argument(index),
            self._first_out.argument(index),
            Pointer("table"),
            self._split.shape(index),
            tile_grid(rows, columns, band),
        )
        blocks = math.prod(self._grid)
        main = Launch(self._kernel, blocks, tile.threads, arguments, shared_bytes=tile.shared_bytes)
        return [main, *self._split.launches(self._target, index, self._problem.out)]
