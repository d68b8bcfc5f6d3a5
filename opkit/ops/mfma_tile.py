"""The host's side of kernels/mfma_tile.h."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..backends.spec import DType, ceil_div
from ..backends.target import Target
from ..config import Config
from .matrix import Index, Matrix, cpp
from .mfma import INSTRUCTIONS, WAVE, Mfma, select
from .tile import MatrixTile, in_waves, soft_max

# Tile m, n, k; a wave's m, n; the wave tile that it repeats. float32 takes half the k, down to 16.
_SHAPES = (
    ((256, 128, 32), (128, 64), (32, 32)),
    ((128, 128, 32), (64, 64), (32, 32)),
    ((128, 64, 32), (64, 64), (64, 64)),
    ((64, 64, 64), (32, 32), (16, 16)),
    ((32, 128, 32), (32, 64), (32, 64)),
    ((16, 128, 32), (16, 64), (16, 64)),
    ((8, 128, 32), (8, 64), (8, 64)),
    ((4, 64, 64), (4, 64), (4, 64)),
    ((128, 32, 32), (32, 32), (32, 32)),
    ((32, 32, 32), (16, 16), (16, 16)),
    ((128, 16, 16), (64, 16), (16, 16)),
    ((16, 16, 16), (16, 16), (16, 16)),
)
_BY_NAME = {mfma.name: mfma for mfma in INSTRUCTIONS}
_SIMDS = 4
# Bytes a cycle for one compute unit, and cycles. They are nominal, not fitted to any card.
_LDS_RATE, _L2_RATE = 128, 32
_LATENCY, _START = 700, 2000


@functools.cache
def _configs(arch: str, dtype: DType) -> list[Config]:
    configs = []
    for (m, n, k), warp, wave_tile in _SHAPES:
        tile = m, n, max(16, k * 2 // dtype.itemsize)
        for mfma in select(arch, dtype.name, *wave_tile):
            shape = {"tile": tile, "warp": warp, "stages": 2, "wave_tile": wave_tile}
            configs.append(Config(kernel="mfma", **shape, mfma=mfma.name))
    return configs


@dataclass
class MfmaTile(MatrixTile):
    """A wave's outputs are repeats of a wave tile of `unit_m` rows, computed by `mfma`."""

    unit_m: int
    mfma: Mfma

    header = "mfma_tile"

    @staticmethod
    def shapes(target: Target, dtype: DType) -> Sequence[Config]:
        known = "mfma" in target.features and any(x.dtype == dtype.name for x in INSTRUCTIONS)
        return _configs(target.arch, dtype) if known else ()

    @staticmethod
    def takes(factor: Matrix) -> bool:
        return True

    @classmethod
    def of(cls, config: Config, a: Matrix, b: Matrix) -> Self:
        (m, n, k), (warp_m, warp_n) = config.tile, config.warp
        instruction = config.wave_tile[0], _BY_NAME[config.mfma]
        return cls(m, n, k, warp_m, warp_n, config.stages, a, b, *instruction)

    @property
    def waves(self) -> int:
        return (self.m // self.warp_m) * (self.n // self.warp_n)

    @property
    def threads(self) -> int:
        return self.waves * WAVE

    @property
    def sums(self) -> int:
        return self.warp_m * self.warp_n // WAVE

    @property
    def _slice_bytes(self) -> int:
        return (self.m + self.n) * self.k * self.a.dtype.itemsize

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self._slice_bytes, 4 * self.waves * self.mfma.m * self.warp_n)

    @property
    def registers(self) -> int:
        """Its sums, a slice in transit and its addresses, and fragments."""
        return self.sums + 2 * ceil_div(self._slice_bytes, 4 * self.threads) + 48

    def cpp_type(self) -> str:
        shape = self.m, self.n, self.k, self.warp_m, self.warp_n, self.unit_m
        return cpp("MfmaTile", "Instruction", *shape, self.a.row_major, self.b.row_major)

    def declaration(self, target: Target, index: Index) -> str:
        return f"{self.mfma.declaration()}\n{super().declaration(target, index)}"

    def cycles(self, target: Target, blocks: int, steps: float) -> float:
        """A slice is bound by the matrix cores, by L2, by LDS or by latency."""
        mfma = self.mfma
        products = self.sums // mfma.sums * self.k // mfma.k * mfma.cycles[target.arch]
        lines = max(self.warp_m, self.warp_m // self.unit_m * mfma.m * mfma.blocks) + self.warp_n
        read = self.waves * lines * self.k * self.a.dtype.itemsize

        def wave(together: int) -> float:
            step = soft_max(
                ceil_div(together * self.waves, _SIMDS) * products,
                together * self._slice_bytes / _L2_RATE,
                together * (self._slice_bytes + read) / _LDS_RATE,
                _LATENCY,
            )
            return float(steps * step + _START)

        return in_waves(target, blocks, self.resident(target), wave)
