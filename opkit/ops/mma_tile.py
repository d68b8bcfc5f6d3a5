"""The host's side of kernels/mma_tile.h."""

from __future__ import annotations

from collections.abc import Sequence

from ..backends.spec import DType, ceil_div
from ..backends.target import Target
from ..config import Config
from .matrix import Matrix, cpp
from .tile import MatrixTile, in_waves, shape_configs, soft_max

_SHAPES = shape_configs(
    "mma",
    (128, 256, 32, 64, 64, 3),
    (128, 128, 32, 64, 64, 3),
    (256, 64, 32, 64, 64, 3),
    (128, 128, 16, 64, 32, 3),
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
)


class MmaTile(MatrixTile):
    header = "mma_tile"

    @staticmethod
    def shapes(target: Target, dtype: DType) -> Sequence[Config]:
        return _SHAPES if "mma.sync" in target.features else ()

    @staticmethod
    def takes(factor: Matrix) -> bool:
        return factor.dtype.itemsize == 2 and factor.layout_class[1] == "kVectors"

    @property
    def shared_bytes(self) -> int:
        panels = (self.m, self.a), (self.n, self.b)
        values = sum(lines * self.k + 8 * (lines if x.row_major else self.k) for lines, x in panels)
        return 2 * self.stages * self.a.planes * values

    @property
    def registers(self) -> int:
        if self.a.planes > 1:
            return 2 * self.sums + 3 * self.warp_n // 2 + 72
        return min(255, self.sums + (self.warp_m + self.warp_n) // 2 + 64)

    def cpp_type(self) -> str:
        a, shape = self.a, (self.m, self.n, self.k, self.warp_m, self.warp_n, self.stages)
        return cpp("MmaTile", a.dtype, a.scheme, *shape, a.row_major, self.b.row_major)

    def cycles(self, target: Target, blocks: int, steps: float) -> float:
        """A slice is bound by the tensor cores, by L2, by shared memory or by latency."""
        planes, warps = self.a.planes, self.threads // 32
        loaded = 2 * planes * self.k * (self.m + self.n)
        read = 2 * planes * self.k * (self.warp_m + self.warp_n) * warps
        issue = planes * (planes + 1) / 2 * self.k * self.sums / 7 + 85

        def wave(together: int) -> float:
            memory = together * loaded / 23, together * (loaded + read) / 90
            step = soft_max(
                ceil_div(together * warps, 4) * issue, *memory, 1400 / (self.stages - 1)
            )
            return float(steps * step + 2800)

        return in_waves(target, blocks, self.resident(target), wave)
