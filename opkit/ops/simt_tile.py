"""The host's side of kernels/simt_tile.h: a tile's shape, what it needs, and how fast it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..backends.spec import ceil_div
from ..backends.target import Target
from ..config import Config
from .matrix import Matrix

BY_LINES, VIA_REGISTERS, UNTURNED = "kByLines", "kViaRegisters", "kUnturned"
Routes = tuple[str, str]

_RESERVED_SHARED_BYTES = 1024  # what the driver takes for each block
_MAX_RESIDENT = 16


@dataclass(frozen=True)
class SimtTile:
    m: int
    n: int
    k: int
    warp_m: int
    warp_n: int
    stages: int

    @staticmethod
    def of(config: Config) -> SimtTile:
        return _tile(*config["tile"], *config["warp"], config["stages"])

    @property
    def parameters(self) -> dict[str, Any]:
        tile, warp = (self.m, self.n, self.k), (self.warp_m, self.warp_n)
        return {"tile": tile, "warp": warp, "stages": self.stages}

    def transposed(self) -> SimtTile:
        return _tile(self.n, self.m, self.k, self.warp_n, self.warp_m, self.stages)

    @functools.cached_property
    def threads(self) -> int:
        return (self.m // self.warp_m) * (self.n // self.warp_n) * 32

    @functools.cached_property
    def lanes_m(self) -> int:
        """The split of 32 lanes over the warp tile that leaves each the fewest values to read."""
        return min((8, 4, 16, 2), key=lambda m: self.warp_m / m + self.warp_n * m / 32)

    @functools.cached_property
    def per_thread(self) -> tuple[int, int]:
        return self.warp_m // self.lanes_m, self.warp_n * self.lanes_m // 32

    @functools.cached_property
    def sums(self) -> int:
        return self.warp_m * self.warp_n // 32

    def shared_bytes(self, routes: Routes) -> int:
        def panel(lines: int, per_lane: int, route: str) -> int:
            padding = {
                BY_LINES: 4 * self.k,
                VIA_REGISTERS: 32,
                UNTURNED: lines // min(per_lane, 4) * 4,
            }
            return lines * self.k + padding[route]

        rows, columns = self.per_thread
        stage = panel(self.m, rows, routes[0]) + panel(self.n, columns, routes[1])
        return 4 * max(self.stages * stage, self.threads * min(rows, 4) * columns)

    def registers(self, routes: Routes) -> int:
        """A thread's budget: its sums, two sets of fragments, values in transit, and addresses."""
        need = self.sums + (16 if self.threads >= 256 and self.sums == 64 else 40)
        for lines, per_lane, route in zip((self.m, self.n), self.per_thread, routes, strict=True):
            need += per_lane * (6 if route == UNTURNED else 2)
            need += 4 * ceil_div(lines * self.k, 4 * self.threads) * (route == VIA_REGISTERS)
        return min(255, need)

    def resident(self, target: Target, routes: Routes) -> int:
        """How many blocks a processor holds at once."""
        shared, registers = self.shared_bytes(routes), self.registers(routes)
        if (
            shared > target.shared_bytes_per_block
            or registers > target.registers_per_thread
            or self.threads > target.threads_per_block
        ):
            return 0
        # Each of a processor's four schedulers has a quarter of the registers, for whole warps.
        warps = target.registers_per_processor // 4 // (32 * ceil_div(registers, 8) * 8) * 4
        return min(
            min(32 * warps, target.threads_per_processor) // self.threads,
            max(1, target.shared_bytes_per_processor // (shared + _RESERVED_SHARED_BYTES)),
            _MAX_RESIDENT,
        )

    def declaration(self, target: Target, routes: Routes, roomy: bool) -> str:
        """C++ that defines `Tile` and `kResident`. `roomy` trades blocks for registers."""
        numbers = self.m, self.n, self.k, self.warp_m, self.warp_n, self.lanes_m, self.stages
        resident = self.resident(target, routes)
        return (
            f"using Tile = SimtTile<{', '.join(map(str, (*numbers, *routes)))}>;\n"
            f"static_assert(Tile::kSharedBytes == {self.shared_bytes(routes)});\n"
            f"constexpr int kResident = {max(1, resident // 2) if roomy else resident};"
        )

    def cycles(
        self, target: Target, routes: Routes, factors: Sequence[Matrix], blocks: int, steps: float
    ) -> float:
        """An estimate of the time for `blocks` blocks of `steps` slices each, memory aside.

        A slice is bound by issue slots, by shared memory or by latency. The coefficients are a fit
        to every config's time on some thirty shapes, on an H100.
        """
        rows, columns = self.per_thread
        reads = self.k * (ceil_div(rows, 4) + ceil_div(columns, 4))
        copies = 0.0
        for lines, route, factor in zip((self.m, self.n), routes, factors, strict=True):
            wide = route == UNTURNED or factor.layout_class == (False, "kVectors")
            each = 0.25 if wide else 0.6 if route == VIA_REGISTERS else 1
            copies += each * lines * self.k / self.threads
        instructions = 0.77 * self.k * self.sums + 1.46 * reads + 5.4 * copies + 104

        def wave(together: int) -> float:
            warps = together * self.threads // 32
            per_scheduler = ceil_div(warps, 4)
            issue, shared = (
                (per_scheduler + 0.42) * instructions,
                warps * (0.85 * reads + 3.3 * copies),
            )
            step = soft_max(issue, shared, 970 / (self.stages - 1))
            return steps * step + 160 + 28 * self.sums * per_scheduler

        return in_waves(target, blocks, self.resident(target, routes), wave)


def soft_max(*times: float) -> float:
    """The time of things that overlap, though not perfectly."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def in_waves(target: Target, blocks: int, resident: int, wave: Callable[[int], float]) -> float:
    """The busiest processor's time, given that of so many blocks running on it together."""
    full, rest = divmod(ceil_div(blocks, target.processors), resident)
    return (full and full * wave(resident)) + (rest and wave(rest))


_tile = functools.cache(SimtTile)
