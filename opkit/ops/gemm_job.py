"""What the built-in dense matmuls share: each config becomes a job, which makes the kernels."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..backends.launch import Launch, Struct
from ..backends.spec import ceil_div
from ..backends.target import Target
from ..config import Config
from .gemm import Gemm
from .matrix import Index, sum_dtype, tile_grid
from .pack import Packing
from .product import Product
from .split_k import SplitK
from .tile import Tile, soft_max

_BAND_ROWS = 1024
_BYTES_PER_CYCLE = 10  # of device memory, for each processor
_SECONDS_PER_CYCLE = 1 / 1.75e9

_SOURCE = """#include "opkit/{header}.h"
#include "opkit/{kernel}.h"
using namespace opkit;
using Index = {index};
{tile}
extern "C" __global__ void __launch_bounds__(Tile::kThreads, kResident)
{kernel}({a} a, {b} b, {out} out, GemmShape<Index> shape, TileGrid grid) {{
  opkit::{kernel}<Tile>(a, b, out, shape, grid);
}}
"""


class GemmJob(ABC):
    """Packs the factors, multiplies in tiles of `size` (m, n, k), and adds up the splits."""

    def __init__(
        self, target: Target, packing: Packing, out: Product, size: Sequence[int], split_k: int
    ) -> None:
        self.target, self.packing, self.out, self.size = target, packing, out, size
        self.a, self.b = packing.factors
        (m, n, step), depth, result = size, self.a.columns, out.matrix
        self.steps = max(1, ceil_div(depth, split_k * step))
        splits = max(1, ceil_div(depth, self.steps * step))
        sizes = result.batches, result.rows, result.columns, depth
        dtype = sum_dtype(self.a.dtype)
        self.split = SplitK(*sizes, splits, self.steps * step, dtype, packing.nbytes)
        self.grid = ceil_div(result.rows, max(m, 1)), ceil_div(result.columns, n)
        self.tiles = math.prod(self.grid) * result.batches * splits
        self.workspace_bytes = packing.nbytes + self.split.workspace_bytes

    @abstractmethod
    def main_source(self) -> str:
        """It also includes the headers and defines `Index`."""

    @abstractmethod
    def main_launch(self) -> Launch: ...

    @abstractmethod
    def main_cycles(self, memory: float) -> float:
        """An estimate, given the cycles that device memory alone would take."""

    @property
    def index(self) -> Index:
        matrices = self.a, self.b, *self.out.matrices, *self.packing.sources
        return Index.covering(matrices, self.workspace_bytes // 2)

    def cycles(self) -> float:
        nbytes = self.a.nbytes + self.b.nbytes + self.out.matrix.nbytes
        main = self.main_cycles(nbytes / (_BYTES_PER_CYCLE * self.target.processors))
        return self.packing.cycles(self.target) + main + self.split.cycles(self.target)

    def source(self) -> str:
        kernels = self.main_source() + self.packing.source() + self.split.source(self.out)
        return self.out.prelude() + kernels

    def launches(self) -> list[Launch]:
        main = dataclasses.replace(self.main_launch(), early=self.packing.nbytes > 0)
        last = self.split.launches(self.target, self.index, self.out)
        return [*self.packing.launches(self.index), main, *last]

    # For kernels that take their factors by pointer, with one block for each tile.

    def plain_source(self, header: str, kernel: str, tile: str) -> str:
        types = {"a": self.a.factor_type(), "b": self.b.factor_type()}
        out = self.split.first_out(self.out).cpp_type()
        return _SOURCE.format(
            header=header, kernel=kernel, index=self.index, tile=tile, out=out, **types
        )

    def plain_arguments(self) -> list[Struct]:
        index, grid = self.index, tile_grid(*self.grid, band=_BAND_ROWS // max(self.size[0], 1))
        operands = self.a, self.b, self.split.first_out(self.out)
        return [*(x.argument(index) for x in operands), self.split.shape(index), grid]


class TiledJob(GemmJob):
    """kernels/tiled_gemm.h, on any `Tile`."""

    def __init__(
        self, target: Target, packing: Packing, out: Product, tile: Tile, split_k: int
    ) -> None:
        super().__init__(target, packing, out, (tile.m, tile.n, tile.k), split_k)
        self._tile = tile

    def main_source(self) -> str:
        declaration = self._tile.declaration(self.target, self.index)
        return self.plain_source(self._tile.header, "tiled_gemm", declaration)

    def main_launch(self) -> Launch:
        threads, shared = self._tile.threads, self._tile.shared_bytes
        return Launch(
            "tiled_gemm", self.tiles, threads, self.plain_arguments(), shared_bytes=shared
        )

    def main_cycles(self, memory: float) -> float:
        return float(soft_max(self._tile.cycles(self.target, self.tiles, self.steps), memory))


@dataclass(frozen=True)
class JobGemm(Gemm):
    """A `Gemm` whose hooks are answered by a `GemmJob`."""

    @abstractmethod
    def _configs(self, target: Target) -> Iterable[Config]:
        """From bucketed sizes, so that all that share a tuning result share a search space."""

    @abstractmethod
    def _job(self, target: Target, config: Config) -> GemmJob: ...

    def search_space(self, target: Target) -> Sequence[Config]:
        return sorted(self._configs(target), key=lambda config: self._job(target, config).cycles())

    def estimate(self, target: Target, config: Config) -> float:
        return self._job(target, config).cycles() * _SECONDS_PER_CYCLE

    def workspace_bytes(self, target: Target, config: Config) -> int:
        return self._job(target, config).workspace_bytes

    def source(self, target: Target, config: Config) -> str:
        return self._job(target, config).source()

    def launches(self, target: Target, config: Config) -> Sequence[Launch]:
        return self._job(target, config).launches()
