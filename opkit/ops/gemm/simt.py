"""Dense matmul on the FMA units."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...backends.common.dtypes import DType
from ...backends.common.numbers import ceil_div
from ...backends.common.spec import TensorSpec
from ...backends.common.target import Target
from ...backends.runtime.launch import Launch
from ...codegen.names import cpp
from ...core.config import Config
from ..matmul.matrix import Matrix
from ..matmul.repack import Repacking
from ..matmul.simt_tile import SimtTile
from ..matmul.split_k import split_counts
from ..matmul.tile import in_waves, overlapped
from .kernels import FamilyGemm, GemmKernels, GemmProblem, TiledGemm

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
    (48, 128, 32, 48, 32, 2),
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
_FLOAT32 = np.dtype(np.float32)


def _transposed(shape: Shape) -> Shape:
    m, n, k, warp_m, warp_n, stages = shape
    return n, m, k, warp_n, warp_m, stages


_SHAPES = list(dict.fromkeys(s for wide in _WIDE_SHAPES for s in (wide, _transposed(wide))))


@functools.cache
def _resident(shape: Shape, dtype: DType, target: Target) -> int:
    """In the worst layout, so that the search space is the same for every one."""
    operands = [Matrix.of("", TensorSpec((4, 4), dtype, strides)) for strides in ((4, 1), (1, 4))]
    tiles = (SimtTile(*s, x, x) for s in (shape, _transposed(shape)) for x in operands)
    return min(tile.resident(target) for tile in tiles)


class _Gemv(GemmKernels):
    """kernels/gemm/gemv.h."""

    def main_source(self) -> str:
        tile = f"using Tile = {cpp('GemvTile', *self.size)};\nconstexpr int kResident = 2;"
        return self.plain_source("matmul/split_k", "gemv", "simt_gemv", tile)

    def main_launch(self) -> Launch:
        m, n, k = self.size
        threads, arguments = n * k // 16, self.plain_arguments()
        return Launch("simt_gemv", self.tiles, threads, arguments, shared_bytes=16 * m * threads)

    def main_cycles(self, memory: float) -> float:
        work = in_waves(self.target, self.tiles, 4, lambda together: 700 * self.steps + 160)
        waste = 3.3 / self.size[1 + self.b.row_major]  # of short runs
        return float(overlapped(work, memory * (0.87 + waste)))


class SimtProblem(GemmProblem):
    """Operands narrower than float32 are widened on their way to shared memory."""

    def configs(self, target: Target) -> Iterator[Config]:
        batches, m, n, k = self.bucketed_sizes

        def splits(blocks: int, resident: int, step: int) -> list[int]:
            if not resident or blocks > target.max_grid[0]:
                return []
            return split_counts(blocks, resident * target.processors, k // (2 * step))

        if 0 < min(m, n) <= _MAX_VECTORS and self.a.dtype == _FLOAT32:
            for columns, step in _SWEEPS:
                for count in splits(batches * ceil_div(max(m, n), columns), 4, step):
                    yield Config(sweep=(columns, step), split_k=count)
        for shape in _SHAPES:
            if any(side == 48 and size > 64 for side, size in zip(shape, (m, n), strict=False)):
                continue  # it pays only where one tile spans the output
            blocks = batches * ceil_div(m, shape[0]) * ceil_div(n, shape[1])
            for count in splits(blocks, _resident(shape, self.a.dtype, target), shape[2]):
                yield Config(tile=shape[:3], warp=shape[3:5], stages=shape[5], split_k=count)

    def kernels(self, target: Target, config: Config) -> GemmKernels:
        a, b, matrix = self.a, self.b, self.out.matrix
        # Vectors go on the left, and a tile prefers an output with contiguous rows.
        swap = matrix.columns < matrix.rows if "sweep" in config else not matrix.row_major
        as_they_are = Repacking((b, a) if swap else (a, b), lambda operand: True)
        out = self.out.transposed(swap)
        if "sweep" in config:
            size = out.matrix.rows, *config.sweep
            return _Gemv(target, as_they_are, out, size, config.split_k)
        shape: Shape = *config.tile, *config.warp, config.stages
        a, b = as_they_are.operands
        tile = SimtTile(*(_transposed(shape) if swap else shape), a, b)
        return TiledGemm(target, as_they_are, out, tile, config.split_k)


@dataclass(frozen=True)
class Float32SimtMatmul(FamilyGemm):
    """True float32 matmul, with no tensor cores and no TF32. See `Gemm` for the arguments.

    A config is `tile` (m, n, k), `warp` (m, n), `stages` and `split_k`; or, when m or n is at most
    four, `sweep` and `split_k` of the matrix-vector kernel.
    """

    def dtypes(self) -> tuple[DType, DType]:
        return _FLOAT32, _FLOAT32

    @functools.cached_property
    def _problem(self) -> GemmProblem:
        return SimtProblem(*self._matrices[:2], self._output("kBlended", self.alpha, self.beta))

    def tuning_key(self) -> Any:
        return super().tuning_key(), min(self.m, _MAX_VECTORS + 1)  # a kernel for each count
