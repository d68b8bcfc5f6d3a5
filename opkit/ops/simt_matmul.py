"""Dense float32 matmul on the FMA units."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..backends.launch import Launch
from ..backends.spec import DType, TensorSpec, ceil_div
from ..backends.target import Target
from ..config import Config
from .gemm import Gemm
from .matrix import Index, Matrix, bucket, cpp, tile_grid
from .simt_tile import SimtTile
from .split_k import SplitK, split_counts
from .tile import in_waves, soft_max

Shape = tuple[int, int, int, int, int, int]
"""Tile m, n, k; warp tile m, n; stages."""

# Each also serves transposed.
_WIDE_SHAPES: list[Shape] = [
    (128, 256, 16, 64, 64, 2),
    (128, 256, 8, 64, 64, 2),
    (128, 128, 16, 64, 32, 2),
    (128, 128, 16, 64, 64, 2),
    (128, 128, 8, 64, 64, 4),
    (64, 256, 16, 32, 64, 2),
    (64, 128, 16, 32, 64, 2),
    (64, 128, 16, 32, 32, 2),
    (64, 64, 16, 32, 32, 2),
    (32, 256, 16, 32, 64, 2),
    (32, 128, 16, 32, 32, 2),
    (32, 64, 32, 16, 32, 2),
    (32, 32, 32, 16, 16, 3),
    (16, 128, 16, 16, 32, 4),
    (16, 128, 32, 16, 32, 2),
    (16, 64, 32, 16, 16, 3),
    (8, 128, 32, 8, 32, 3),
    (8, 32, 32, 8, 16, 4),
]
# The matrix-vector kernel's columns and values of k for each pass of a block.
_SWEEPS = [(8, 512), (32, 128), (128, 32), (512, 8)]
_MAX_VECTORS = 4
_BAND_ROWS = 1024
_BYTES_PER_CYCLE = 10  # of device memory, for each processor
_FLOAT32 = np.dtype(np.float32)

_SOURCE = """#include "opkit/{kernel}.h"
using namespace opkit;
using Index = {index};
{tile}
extern "C" __global__ void __launch_bounds__(Tile::kThreads, kResident)
{kernel}({a} a, {b} b, {out} out, GemmShape<Index> shape, TileGrid grid) {{
  opkit::{kernel}<Tile>(a, b, out, shape, grid);
}}
"""


def _transposed(shape: Shape) -> Shape:
    m, n, k, warp_m, warp_n, stages = shape
    return n, m, k, warp_n, warp_m, stages


_SHAPES = list(dict.fromkeys(s for wide in _WIDE_SHAPES for s in (wide, _transposed(wide))))


@functools.cache
def _resident(shape: Shape, target: Target) -> int:
    """In the worst layout, so that the search space is the same for every one."""
    factors = [Matrix.of("", TensorSpec((4, 4), _FLOAT32, strides)) for strides in ((4, 1), (1, 4))]
    tiles = (SimtTile(*s, x, x) for s in (shape, _transposed(shape)) for x in factors)
    return min(tile.resident(target) for tile in tiles)


class _Job:
    """A config applied to the problem, or to its transpose if the kernel prefers that."""

    def __init__(self, a: Matrix, b: Matrix, out: Matrix, config: Config) -> None:
        self.tile = None
        if "sweep" in config:
            if out.columns < out.rows:  # the vectors go on the left
                a, b, out = b, a, out.transposed()
            self.size = out.rows, *config["sweep"]
        else:
            shape: Shape = *config["tile"], *config["warp"], config["stages"]
            if not out.row_major:  # the output's rows should be contiguous
                a, b, out, shape = b, a, out.transposed(), _transposed(shape)
            self.tile, self.size = SimtTile(*shape, a, b), shape[:3]
        self.a, self.b, self.out = a, b, out
        self.kernel = "simt_gemm" if self.tile else "simt_gemv"

        m, n, step = self.size
        self.steps = max(1, ceil_div(a.columns, config["split_k"] * step))
        splits = max(1, ceil_div(a.columns, self.steps * step))
        sizes = out.batches, out.rows, out.columns, a.columns
        self.split = SplitK(*sizes, splits, self.steps * step, _FLOAT32)
        self.grid = ceil_div(out.rows, max(m, 1)), ceil_div(out.columns, n)
        self.blocks = self.grid[0] * self.grid[1] * out.batches * splits

    def cycles(self, target: Target, nbytes: int) -> float:
        """An estimate, fitted together with `SimtTile.cycles`."""
        memory = nbytes / (_BYTES_PER_CYCLE * target.processors)
        if self.tile:
            work = self.tile.cycles(target, self.blocks, self.steps)
        else:
            work = in_waves(target, self.blocks, 4, lambda together: 700 * self.steps + 160)
            memory *= 0.87 + 3.3 / self.size[1 + self.b.row_major]  # short runs waste bandwidth
        return float(soft_max(work, memory) + self.split.cycles(target))


@dataclass(frozen=True)
class Float32SimtMatmul(Gemm):
    """True float32 matmul, with no tensor cores and no TF32. See `Gemm` for the arguments.

    A config is `tile` (m, n, k), `warp` (m, n), `stages` and `split_k`; or, when m or n is at most
    four, `sweep` and `split_k` of the matrix-vector kernel.
    """

    def dtypes(self) -> tuple[DType, DType]:
        return _FLOAT32, _FLOAT32

    def _configs(self, target: Target) -> Iterator[Config]:
        # Bucketed sizes, so that all operators that share a tuning result share a search space.
        batches, m, n = bucket(self.batches), bucket(self.m), self.n

        def splits(blocks: int, resident: int, step: int) -> list[int]:
            if not resident or blocks > target.max_grid[0]:
                return []
            return split_counts(blocks, resident * target.processors, self.k // (2 * step))

        if 0 < min(m, n) <= _MAX_VECTORS:
            for columns, step in _SWEEPS:
                for count in splits(batches * ceil_div(max(m, n), columns), 4, step):
                    yield Config(sweep=(columns, step), split_k=count)
        for shape in _SHAPES:
            blocks = batches * ceil_div(m, shape[0]) * ceil_div(n, shape[1])
            for count in splits(blocks, _resident(shape, target), shape[2]):
                yield Config(tile=shape[:3], warp=shape[3:5], stages=shape[5], split_k=count)

    def search_space(self, target: Target) -> Sequence[Config]:
        nbytes = self.num_bytes()
        return sorted(
            self._configs(target), key=lambda c: _Job(*self._matrices, c).cycles(target, nbytes)
        )

    def _index(self, job: _Job) -> Index:
        return Index.covering(self.specs.values(), job.split.workspace_bytes // 4)

    def workspace_bytes(self, target: Target, config: Config) -> int:
        return _Job(*self._matrices, config).split.workspace_bytes

    def source(self, target: Target, config: Config) -> str:
        job = _Job(*self._matrices, config)
        index = self._index(job)
        sweep = f"using Tile = {cpp('GemvTile', *job.size)};\nconstexpr int kResident = 2;"
        main = _SOURCE.format(
            kernel=job.kernel,
            index=index,
            tile=job.tile.declaration(target, index) if job.tile else sweep,
            a=job.a.factor_type(),
            b=job.b.factor_type(),
            out=job.split.first_out(job.out).product_type(scaled=True),
        )
        return main + job.split.source(job.out.product_type(scaled=True))

    def launches(self, target: Target, config: Config) -> Sequence[Launch]:
        job = _Job(*self._matrices, config)
        index, split, (m, n, k) = self._index(job), job.split, job.size
        threads = job.tile.threads if job.tile else n * k // 16
        shared = job.tile.shared_bytes if job.tile else 16 * m * threads
        out = job.out.product(index, self.alpha, self.beta)
        arguments = (
            job.a.factor(index),
            job.b.factor(index),
            split.first_out(job.out).product(index) if split.splits > 1 else out,
            split.shape(index),
            tile_grid(*job.grid, band=_BAND_ROWS // max(m, 1)),
        )
        main = Launch(job.kernel, job.blocks, threads, arguments, shared_bytes=shared)
        return [main, *split.launches(target, index, out)]
