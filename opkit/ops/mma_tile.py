"""The host's side of kernels/mma_tile.h."""

from __future__ import annotations

from ..backends.spec import ceil_div
from ..backends.target import Target
from ..config import Config
from .matrix import Matrix, cpp
from .tile import Tile, in_waves, soft_max


class MmaTile(Tile):
    header = "mma_tile"

    @staticmethod
    def takes(factor: Matrix) -> bool:
        return factor.dtype.itemsize == 2 and factor.layout_class[1] == "kVectors"

    @classmethod
    def of(cls, config: Config, a: Matrix, b: Matrix) -> MmaTile:
        (m, n, k), (warp_m, warp_n) = config.tile, config.warp
        return cls(m, n, k, warp_m, warp_n, config.stages, a, b)

    @property
    def shared_bytes(self) -> int:
        panels = (self.m, self.a), (self.n, self.b)
        values = sum(lines * self.k + 8 * (lines if x.row_major else self.k) for lines, x in panels)
        return 2 * self.stages * values

    @property
    def registers(self) -> int:
        return min(255, self.sums + (self.warp_m + self.warp_n) // 2 + 64)

    def cpp_type(self) -> str:
        shape = self.m, self.n, self.k, self.warp_m, self.warp_n, self.stages
        return cpp("MmaTile", self.a.dtype, *shape, self.a.row_major, self.b.row_major)

    def cycles(self, target: Target, blocks: int, steps: float) -> float:
        """A slice is bound by the tensor cores, by L2, by shared memory or by latency."""
        loaded, warps = 2 * self.k * (self.m + self.n), self.threads // 32
        read = 2 * self.k * (self.warp_m + self.warp_n) * warps

        def wave(together: int) -> float:
            products = ceil_div(together * warps, 4) * (self.k * self.sums / 10 + 60)
            memory = together * loaded / 32, together * (loaded + read) / 128
            return float(steps * soft_max(products, *memory, 1000 / (self.stages - 1)) + 2000)

        return in_waves(target, blocks, self.resident(target), wave)
