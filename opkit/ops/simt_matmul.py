"""Dense float32 matmul on the FMA units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..backends.launch import Launch
from ..backends.spec import DType, ceil_div
from ..backends.target import Target
from ..config import Config
from .gemm import Gemm
from .matrix import Index, Matrix, bucket, tile_grid
from .simt_tile import BY_LINES, UNTURNED, VIA_REGISTERS, Routes, SimtTile, in_waves, soft_max
from .split_k import ADD_SPLITS, SplitK, split_counts

# Tile m, n, k; warp tile m, n; stages. Each also serves transposed.
_SHAPES = [
    (128, 256, 16, 64, 64, 2),
    (128, 256, 8, 64, 64, 2),
    (128, 128, 16, 64, 32, 2),
    (128, 128, 16, 64, 64, 2),
    (128, 128, 8, 64, 64, 2),
    (128, 128, 8, 64, 64, 4),
    (64, 256, 16, 32, 64, 2),
    (64, 128, 16, 32, 64, 2),
    (64, 128, 16, 32, 32, 2),
    (64, 64, 16, 32, 32, 2),
    (32, 256, 16, 32, 64, 2),
    (32, 128, 16, 32, 32, 2),
    (32, 128, 16, 32, 32, 4),
    (32, 64, 32, 16, 32, 2),
    (32, 32, 32, 16, 16, 3),
    (16, 256, 16, 16, 64, 2),
    (16, 128, 16, 16, 32, 4),
    (16, 128, 32, 16, 32, 2),
    (16, 64, 32, 16, 16, 3),
    (8, 128, 32, 8, 32, 3),
    (8, 32, 32, 8, 16, 4),
]
_TILES = list(dict.fromkeys(t for s in _SHAPES for t in (SimtTile(*s), SimtTile(*s).transposed())))
# The matrix-vector kernel's columns and values of k for each pass of a block.
_SWEEPS = [(8, 512), (32, 128), (128, 32), (512, 8)]
_MAX_VECTORS = 4
_BAND_ROWS = 1024
_BYTES_PER_CYCLE = 10  # of device memory, for each processor

_SOURCE = """#include "opkit/{kernel}.h"
using namespace opkit;
using Index = {index};
{tile}
extern "C" __global__ void __launch_bounds__(Tile::kThreads, kResident)
{kernel}({a} a, {b} b, {out} out, GemmShape<Index> shape, TileGrid grid) {{
  opkit::{kernel}<Tile>(a, b, out, shape, grid);
}}
"""


def _routes(tile: SimtTile, a: Matrix, b: Matrix) -> Routes:
    # Registers carry one slice at a time, so a deeper pipeline needs asynchronous copies.
    along_k = VIA_REGISTERS if tile.stages == 2 else UNTURNED if tile.sums <= 32 else BY_LINES
    first, second = (along_k if x.has_vectors_along_k else BY_LINES for x in (a, b))
    return first, second


def _fits(tile: SimtTile, target: Target) -> int:
    """Resident blocks in the worst layout, so that the search space is the same for every one."""
    along_k = Matrix("", 2, 4, (0, 4, 1), True, 4)
    routes = _routes(tile, along_k, along_k), (BY_LINES, BY_LINES)
    return min(t.resident(target, r) for t in (tile, tile.transposed()) for r in routes)


@dataclass(frozen=True)
class _Job:
    """The problem as the kernel sees it, which may be the transpose of the user's."""

    a: Matrix
    b: Matrix
    out: Matrix
    tile: SimtTile | None  # None for the matrix-vector kernel
    size: tuple[int, int, int]
    split: SplitK

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.out.rows, self.size[0]), ceil_div(self.out.columns, self.size[1])

    @property
    def blocks(self) -> int:
        return self.grid[0] * self.grid[1] * self.split.batches * self.split.splits

    @property
    def kernel(self) -> str:
        return "simt_gemm" if self.tile else "simt_gemv"


@dataclass(frozen=True)
class Float32SimtMatmul(Gemm):
    """True float32 matmul, with no tensor cores and no TF32. See `Gemm` for the arguments.

    A config is `tile` (m, n, k), `warp` (m, n), `stages` and `split_k`; or, when m or n is at most
    four, `sweep` and `split_k` of the matrix-vector kernel.
    """

    def dtypes(self) -> tuple[DType, DType]:
        return np.dtype(np.float32), np.dtype(np.float32)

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
        for tile in _TILES:
            blocks = batches * ceil_div(m, tile.m) * ceil_div(n, tile.n)
            for count in splits(blocks, _fits(tile, target), tile.k):
                yield Config(**tile.parameters, split_k=count)

    def search_space(self, target: Target) -> Sequence[Config]:
        matrices, nbytes = self._matrices(), self.num_bytes()
        return sorted(
            self._configs(target), key=lambda c: _cycles(self._job(c, matrices), target, nbytes)
        )

    def _job(self, config: Config, matrices: tuple[Matrix, Matrix, Matrix] | None = None) -> _Job:
        a, b, out = matrices or self._matrices()
        tile = None if "sweep" in config else SimtTile.of(config)
        # The kernels want the vectors on the left, and the output's rows contiguous.
        if not out.row_major if tile else self.n < self.m:
            a, b, out, tile = b, a, out.transposed(), tile and tile.transposed()
        size = (tile.m, tile.n, tile.k) if tile else (out.rows, config.sweep[0], config.sweep[1])
        split = SplitK(self.batches, out.rows, out.columns, self.k, config["split_k"], size[2])
        return _Job(a, b, out, tile, size, split)

    def _index(self, job: _Job) -> Index:
        return Index.covering(self.specs.values(), job.split.workspace_bytes // 4)

    def workspace_bytes(self, target: Target, config: Config) -> int:
        return self._job(config).split.workspace_bytes

    def source(self, target: Target, config: Config) -> str:
        job = self._job(config)
        index = self._index(job)
        if job.tile:
            roomy = index.wide or any(x.layout_class[1] == "kStrided" for x in (job.a, job.b))
            tile = job.tile.declaration(target, _routes(job.tile, job.a, job.b), roomy)
        else:
            tile = f"using Tile = GemvTile<{', '.join(map(str, job.size))}>;\n"
            tile += "constexpr int kResident = 2;"
        first_out = job.split.partial if job.split.asked > 1 else job.out
        types = {
            "a": job.a.factor_type(),
            "b": job.b.factor_type(),
            "out": first_out.product_type(),
        }
        main = _SOURCE.format(kernel=job.kernel, index=index, tile=tile, **types)
        return main + ADD_SPLITS.format(out=job.out.product_type())

    def launches(self, target: Target, config: Config) -> Sequence[Launch]:
        job = self._job(config)
        index, split, (m, n, k) = self._index(job), job.split, job.size
        if job.tile:
            threads = job.tile.threads
            shared = job.tile.shared_bytes(_routes(job.tile, job.a, job.b))
        else:
            threads = n * k // 16
            shared = 16 * m * threads
        out = job.out.product(index, self.alpha, self.beta)
        arguments = (
            job.a.factor(index),
            job.b.factor(index),
            split.partial.product(index) if split.asked > 1 else out,
            split.shape(index),
            tile_grid(*job.grid, band=_BAND_ROWS // m),
        )
        main = Launch(job.kernel, job.blocks, threads, arguments, shared_bytes=shared)
        return [main, split.final_launch(target, index, out)][: 1 + (split.asked > 1)]


def _cycles(job: _Job, target: Target, nbytes: int) -> float:
    """An estimate, fitted together with `SimtTile.cycles`."""
    split, factors = job.split, (job.a, job.b)
    steps = split.share / job.size[2]
    memory = nbytes / (_BYTES_PER_CYCLE * target.processors)
    if job.tile:
        work = job.tile.cycles(target, _routes(job.tile, *factors), factors, job.blocks, steps)
    else:
        work = in_waves(target, job.blocks, 4, lambda together: 700 * steps + 160)
        memory *= 0.87 + 3.3 / job.size[2 if job.b.row_major else 1]  # short runs waste bandwidth
    adding = 6000 + split.workspace_bytes / (13 * target.processors) if split.asked > 1 else 0
    return soft_max(work, memory) + adding
