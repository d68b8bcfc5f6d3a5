"""The host's side of kernels/matmul/simt_tile.h."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ...backends.common.numbers import ceil_div
from ...backends.common.target import Target
from ...codegen.names import cpp
from .matrix import accumulator_dtype
from .tile import Tile, in_waves, overlapped

_BY_LINES, _VIA_REGISTERS, _UNTURNED = "kByLines", "kViaRegisters", "kUnturned"


@functools.cache
def _lanes_m(warp_m: int, warp_n: int) -> int:
    """The split of 32 lanes over a warp tile that leaves each the fewest values to read."""

    def reads(m: int) -> tuple[bool, float]:
        counts = warp_m / m, warp_n * m / 32
        return any(count > 4 and count % 4 for count in counts), sum(counts)  # in whole runs

    return min((8, 4, 16, 2), key=reads)


@dataclass
class SimtTile(Tile):
    """Without `turn_a`, an operand `a` that runs along k stays so in shared memory."""

    turn_a: bool = True

    header = "matmul/simt_tile"

    def __post_init__(self) -> None:
        self._lanes_m = lanes = _lanes_m(self.warp_m, self.warp_n)
        self._per_thread = self.warp_m // lanes, self.warp_n * lanes // 32
        # Given few registers to spare, two such thread blocks fit an SM.
        self._cramped = self.threads >= 256 and self.accumulators == 64
        self._words = accumulator_dtype(self.a.dtype).itemsize // 4
        # Registers carry one slice at a time, so a deeper pipeline needs asynchronous copies.
        way = (
            _VIA_REGISTERS
            if self.stages == 2
            else _UNTURNED
            if self.accumulators <= 32
            else _BY_LINES
        )
        ways = (way, way) if self.turn_a else (_UNTURNED, _BY_LINES)
        self._routes = [
            way if x.access_class == (True, "kVectors") and x.dtype == np.float32 else _BY_LINES
            for way, x in zip(ways, (self.a, self.b), strict=True)
        ]
        self._panels = list(zip((self.m, self.n), self._per_thread, self._routes, strict=True))

    @property
    def shared_bytes(self) -> int:
        stage = (self.m + self.n) * self.k
        for lines, per_lane, route in self._panels:
            unturned = lines // min(per_lane, 4) * 4
            stage += {_BY_LINES: 4 * self.k, _VIA_REGISTERS: 32, _UNTURNED: unturned}[route]
        rows, columns = self._per_thread
        return 4 * self._words * max(self.stages * stage, self.threads * min(rows, 4) * columns)

    @property
    def registers(self) -> int:
        """Its accumulators, two sets of fragments, values in transit, and addresses."""
        need = self.accumulators * self._words + (16 if self._cramped else 40)
        for (lines, per_lane, route), operand in zip(self._panels, (self.a, self.b), strict=True):
            need += per_lane * self._words * (6 if route == _UNTURNED else 2)
            if route == _VIA_REGISTERS or operand.dtype.itemsize < 4:
                need += 4 * ceil_div(lines * self.k, 4 * self.threads)
        # The compiler can do with fewer fragments, but not with fewer accumulators.
        return min(255, need) if self.accumulators * self._words <= 128 else need

    def cpp_type(self) -> str:
        shape = self.m, self.n, self.k, self.warp_m, self.warp_n, self._lanes_m, self.stages
        return cpp("SimtTile", accumulator_dtype(self.a.dtype), *shape, *self._routes)

    def cycles(self, target: Target, blocks: int, steps: float) -> float:
        """A slice is bound by issue slots, shared memory or latency; device memory is left out.

        The coefficients are a fit to every config's time on some thirty shapes, on an H100.
        """
        reads = self.k * sum(ceil_div(count, 4) for count in self._per_thread)
        copies = 0.0
        for (lines, _, route), operand in zip(self._panels, (self.a, self.b), strict=True):
            wide = route == _UNTURNED or operand.access_class == (False, "kVectors")
            each = 0.25 if wide else 0.6 if route == _VIA_REGISTERS else 1
            copies += each * lines * self.k / self.threads
        instructions = 0.77 * self.k * self.accumulators + 1.46 * reads + 5.4 * copies + 104
        pace = 4 if target.wave_size == 64 else 1  # such a wave runs on 16 lanes

        def wave(together: int) -> float:
            warps = together * self.threads // 32
            per_scheduler = ceil_div(together * ceil_div(self.threads, target.wave_size), 4)
            issue = (per_scheduler + 0.42) * instructions * pace
            step = overlapped(issue, warps * (0.85 * reads + 3.3 * copies), 970 / (self.stages - 1))
            return float(steps * step + 160 + 28 * self.accumulators * per_scheduler)

        resident = self.resident(target)
        # The fit flatters the largest tiles: no other thread block runs during their barriers.
        alone = 1.02 if resident == 1 and self.accumulators > 64 else 1
        doubt = 1.25 if self._may_spill(target) else 1  # so that only a measurement picks it
        return alone * doubt * in_waves(target, blocks, resident, wave)

    def _may_spill(self, target: Target) -> bool:
        """Each NVRTC from 12.8 to 13.5 spills some such tiles, though not the same ones."""
        return target.arch == "sm_80" and self._cramped and _VIA_REGISTERS in self._routes
