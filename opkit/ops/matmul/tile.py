"""What all tiles share: a shape, a fit to the device, and a model of waves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from ...backends.common.dtypes import DType
from ...backends.common.numbers import ceil_div
from ...backends.common.target import Target
from ...codegen.index import Index
from ...core.config import Config
from .matrix import Matrix

_MAX_RESIDENT = 16
_BYTES_PER_CYCLE = 10  # of device memory, for each SM


def memory_cycles(target: Target, nbytes: float) -> float:
    return nbytes / (_BYTES_PER_CYCLE * target.processors)


def overlapped(*times: Any) -> Any:
    """The time of things that overlap, though not perfectly."""
    return sum(time**3 for time in times) ** (1 / 3)


def in_waves(target: Target, blocks: int, resident: int, wave: Callable[[int], float]) -> float:
    """The busiest SM's time, given that of so many blocks running on it together."""
    full, rest = divmod(ceil_div(blocks, target.processors), resident)
    return (full and full * wave(resident)) + (rest and wave(rest))


def shape_configs(kernel: str, *shapes: tuple[int, ...]) -> list[Config]:
    """From tile m, n, k; warp tile m, n; stages."""
    return [Config(kernel=kernel, tile=s[:3], warp=s[3:5], stages=s[5]) for s in shapes]


@dataclass
class Tile(ABC):
    """A thread block's m x n outputs, fed k at a time from the operands `a` and `b`."""

    m: int
    n: int
    k: int
    warp_m: int
    warp_n: int
    stages: int
    a: Matrix
    b: Matrix

    header: ClassVar[str]

    @classmethod
    def of(cls, config: Config, a: Matrix, b: Matrix) -> Self:
        (m, n, k), (warp_m, warp_n) = config.tile, config.warp
        return cls(m, n, k, warp_m, warp_n, config.stages, a, b)

    @property
    def threads(self) -> int:
        return (self.m // self.warp_m) * (self.n // self.warp_n) * 32

    @property
    def accumulators(self) -> int:
        """Those of one thread."""
        return self.warp_m * self.warp_n // 32

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int:
        """What a thread needs to run with no spill."""

    @abstractmethod
    def cpp_type(self) -> str: ...

    @abstractmethod
    def cycles(self, target: Target, blocks: int, steps: float) -> float:
        """An estimate of the time for `blocks` blocks of `steps` slices each."""

    def resident(self, target: Target) -> int:
        """How many thread blocks an SM holds at once; 0 if the tile does not fit."""
        shared, registers = self.shared_bytes, self.registers
        if (
            shared > target.shared_bytes_per_block
            or registers > target.registers_per_thread
            or self.threads > target.threads_per_block
        ):
            return 0
        # Each of an SM's four schedulers has a quarter of the registers, for whole waves.
        lanes = target.wave_size
        waves = target.registers_per_processor // 4 // (lanes * ceil_div(registers, 8) * 8) * 4
        # NVIDIA's driver takes some shared memory for each block.
        reserved = min(1024, target.shared_bytes_per_processor - target.shared_bytes_per_block)
        return min(
            min(waves, target.threads_per_processor // lanes) // ceil_div(self.threads, lanes),
            target.shared_bytes_per_processor // (shared + reserved),
            _MAX_RESIDENT,
        )

    def has_wide_addresses(self, index: Index) -> bool:
        """Such addresses take more registers."""
        return index is np.int64 or any(x.access_class[1] == "kStrided" for x in (self.a, self.b))

    def launch_bound(self, target: Target, index: Index) -> int:
        """The blocks among which the compiler must share an SM's registers."""
        resident = self.resident(target)
        return max(1, resident // 2) if self.has_wide_addresses(index) else resident

    def declaration(self, target: Target, index: Index) -> str:
        """C++ that defines `Tile` and `kResident`."""
        return (
            f"using Tile = {self.cpp_type()};\n"
            f"static_assert(Tile::kSharedBytes == {self.shared_bytes});\n"
            f"constexpr int kResident = {self.launch_bound(target, index)};"
        )


class MatrixTile(Tile):
    """A tile on matrix cores."""

    @staticmethod
    @abstractmethod
    def shapes(target: Target, dtype: DType) -> Sequence[Config]:
        """Configs for `of`; none if the target lacks the instructions."""

    @staticmethod
    @abstractmethod
    def takes(operand: Matrix) -> bool:
        """Whether it can read this operand as it is."""

    @staticmethod
    def pairs(target: Target, dtype: DType) -> bool:
        """Whether it multiplies 8-bit values of this dtype, in pairs along k."""
        return False
