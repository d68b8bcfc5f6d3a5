"""The host's side of kernels/hopper_gemm.h."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ..backends.launch import Launch, Struct
from ..backends.spec import ceil_div
from ..backends.target import Target
from ..config import Config
from . import hopper
from .gemm_job import GemmJob
from .matrix import Index, Matrix, cpp, tile_grid
from .pack import Packing
from .product import Product
from .split_k import split_counts
from .tile import soft_max

_TILES = (
    (256, 192, 64),
    (128, 256, 64),
    (128, 192, 64),
    (128, 128, 64),
    (128, 64, 64),
    (64, 128, 64),
    (64, 64, 128),
    (128, 32, 64),
    (64, 32, 128),
    (128, 16, 64),
    (64, 16, 128),
)
# Thirds need three sets of sums, and three planes in each step.
_TILES_OF_THIRDS = ((128, 128, 32), (128, 64, 32), (64, 64, 32), (128, 32, 32), (64, 16, 32))
_MOST_BESIDE_READS = 128 * 256  # sums; more spill registers if the output reads anything
_BAND_ROWS = 2048
_ONCE_BYTES = 160 << 20


class HopperJob(GemmJob):
    """A config is `tile` (m, n, k), `swap`, `cluster` and `split_k`.

    With `swap` the kernel computes the transposed product, since only a tile's n can be narrow.
    """

    def __init__(
        self, target: Target, a: Matrix, b: Matrix, out: Product, tf32: bool, config: Config
    ) -> None:
        packing = Packing((b, a) if config.swap else (a, b), hopper.can_map, tf32)
        super().__init__(target, packing, out.transposed(config.swap), config.tile, config.split_k)
        self._cluster = cluster = config.cluster
        self._output = hopper.Output(self.split.first_out(self.out), *config.tile[:2])
        self._rows = ceil_div(self.grid[0], cluster)
        self._tasks = self.tiles // max(self.grid[0], 1) * self._rows
        self._workers = min(target.processors // cluster, self._tasks)

    @staticmethod
    def configs(
        target: Target, batches: int, m: int, n: int, k: int, thirds: bool
    ) -> Iterator[Config]:
        sizes = batches, m, n, k
        # A packed row has up to three planes, or two words for each value.
        if "wgmma" not in target.features or not all(
            0 < s < hopper.MOST_COORDINATE / 4 for s in sizes
        ):
            return
        for tile, swap in itertools.product(_TILES_OF_THIRDS if thirds else _TILES, (False, True)):
            rows, columns = ceil_div(n if swap else m, tile[0]), ceil_div(m if swap else n, tile[1])
            tiles = batches * rows * columns
            if (swap and tile[0] == tile[1]) or tiles > target.max_grid[0] // 2:
                continue
            clusters = (1, 2) if rows > 1 and tile[0] * tile[1] >= 128 * 64 else (1,)
            splits = split_counts(tiles, target.processors // 2, k // (2 * tile[2]))
            for cluster, count in itertools.product(clusters, splits):
                yield Config(kernel="wgmma", tile=tile, swap=swap, cluster=cluster, split_k=count)

    def main_cycles(self, memory: float) -> float:
        """A step is bound by the tensor cores, by shared memory, by L2 or by its own latency.

        The numbers are a fit on an H100.
        """
        (m, n, k), planes, cluster = self.size, self.a.planes, self._cluster
        products = planes * (planes + 1) // 2
        loaded = 2 * k * planes * (m * cluster + n) * self._workers / self.target.processors
        read = 2 * k * (products * m / 64 * (64 + n) + planes * (m + n))
        step = soft_max(products * m * n * k / 2350, read / 144, loaded / 80, 190)
        work = ceil_div(self._tasks, self._workers) * (self.steps * step + m * n / 26)
        if m * n > _MOST_BESIDE_READS and self._output.reads:
            work *= 1.2
        return float(6000 + 600 * (cluster > 1) + soft_max(work, 0.88 * memory))

    def _read_once(self) -> tuple[bool, bool]:
        """Whether each factor may leave L2 at once. That slows a very long stream."""
        short = max(self.a.nbytes, self.b.nbytes) <= _ONCE_BYTES
        return short and self.grid[1] == 1, short and self.grid[0] == 1

    def main_source(self) -> str:
        a, b, output = self.a, self.b, self._output
        ring = hopper.ring_bytes(self.target, output.spare_bytes)
        shape = *self.size, a.row_major, b.row_major, self._cluster, output.buffers, ring
        tile = cpp("HopperGemmTile", a.dtype, a.scheme, *shape)
        types = {"index": self.index, "out": output.cpp_type(), "work": "GemmWork"}
        return hopper.kernel_source("hopper_gemm", tile, a, self.size[1], **types)

    def main_launch(self) -> Launch:
        (m, n, k), cluster, narrow = self.size, self._cluster, Index(False)
        grid = tile_grid(self._rows, self.grid[1], _BAND_ROWS // (m * cluster))
        steps = (
            Struct(*narrow(x.strides[0] != 0, hopper.plane_step(x) * (x.planes > 1), once))
            for x, once in zip((self.a, self.b), self._read_once(), strict=True)
        )
        arguments = (
            hopper.tensor_map(self.a, 64, min(k, 64)),
            hopper.tensor_map(self.b, min(n, 64), min(k, 64)),
            self._output.argument(self.index, min(n, 64)),
            Struct(self.split.shape(narrow), grid, np.uint32(self._tasks), *steps),
        )
        threads, shared = 128 * (self._output.consumers + 1), self.target.shared_bytes_per_block
        blocks = self._workers * cluster
        return Launch(
            "hopper_gemm", blocks, threads, arguments, shared_bytes=shared, cluster=cluster
        )
