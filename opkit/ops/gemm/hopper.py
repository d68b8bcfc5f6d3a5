"""The host's side of kernels/gemm/hopper.h."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...backends.common.dtypes import DType, is_float8
from ...backends.common.numbers import ceil_div
from ...backends.common.symbolic import lesser
from ...backends.common.target import Target
from ...backends.runtime.launch import Launch, Struct
from ...codegen.index import integers
from ...codegen.names import cpp_type
from ...codegen.scheduler import scheduler_argument
from ...core.config import Config
from ..matmul import hopper
from ..matmul.matrix import Matrix
from ..matmul.output import Output
from ..matmul.repack import Repacking
from ..matmul.split_k import split_counts
from ..matmul.tile import overlapped
from .kernels import GemmKernels

_TILES = (
    (256, 192, 64),
    (128, 256, 64),
    (128, 224, 64),
    (128, 192, 64),
    (128, 160, 64),
    (128, 144, 64),
    (128, 128, 64),
    (128, 96, 64),
    (128, 64, 64),
    (64, 128, 64),
    (64, 96, 64),
    (64, 64, 128),
    (128, 32, 64),
    (64, 32, 128),
    (128, 16, 64),
    (64, 16, 128),
)
# Thirds need three sets of accumulators, and three planes in each step.
_TILES_OF_THIRDS = ((128, 128, 32), (128, 64, 32), (64, 64, 32), (128, 32, 32), (64, 16, 32))
# 8-bit floats need registers for partial sums. A lone consumer needs two slabs to overlap them.
_TILES_OF_FLOAT8 = (
    (256, 128, 64),
    (128, 128, 128),
    *((m, n, k if m > 64 else 128) for m, n, k in _TILES[1:]),
)
_WORK = "GemmWork<TileScheduler<int32>>"
_BAND_ROWS = 2048
_ONCE_BYTES = 160 << 20


class HopperGemm(GemmKernels):
    """A config is `tile` (m, n, k), `swap`, `cluster` and `split_k`. Its k counts 16-bit words.

    With `swap` the kernel computes the transposed product, since only a tile's n can be narrow.
    """

    def __init__(
        self, target: Target, a: Matrix, b: Matrix, out: Output, tf32: bool, config: Config
    ) -> None:
        operands, paired = (b, a) if config.swap else (a, b), a.dtype.itemsize == 1
        repacking = Repacking(operands, hopper.can_map, tf32, paired=paired)
        super().__init__(
            target, repacking, out.transposed(config.swap), config.tile, config.split_k
        )
        self._cluster = cluster = config.cluster
        self._output = hopper.HopperOutput(self.split.first_out(self.out), *config.tile[:2])
        self._width = math.gcd(config.tile[1], 64)  # of a piece of the output
        # Few large copies are quicker. Only along k can one be wider than a swizzled row.
        self._lines = (
            config.tile[0] if self.a.row_major else 64,
            config.tile[1] // cluster if self.b.row_major else self._width,
        )
        self._rows = ceil_div(self.grid[0], cluster)
        self._tasks = self._rows * self.grid[1] * self.layers
        self._workers = lesser(target.processors // cluster, self._tasks)

    @staticmethod
    def configs(
        target: Target, batches: int, m: int, n: int, k: int, dtype: DType, tf32: bool
    ) -> Iterator[Config]:
        sizes = batches, m, n, k
        # A packed row has up to three planes, or two words for each value.
        if "wgmma" not in target.features or not all(
            0 < s < hopper.MOST_COORDINATE / 4 for s in sizes
        ):
            return
        shapes: Sequence[tuple[int, int, int]] = _TILES_OF_FLOAT8 if is_float8(dtype) else _TILES
        if dtype == np.float32 and not tf32:
            shapes = _TILES_OF_THIRDS
        k = k // 2 if dtype.itemsize == 1 else k
        for tile, swap in itertools.product(shapes, (False, True)):
            rows, columns = ceil_div(n if swap else m, tile[0]), ceil_div(m if swap else n, tile[1])
            tiles = batches * rows * columns
            if (swap and tile[0] == tile[1]) or tiles > target.max_grid[0] // 2:
                continue
            clusters = (1, 2) if rows > 1 and tile[0] * tile[1] >= 128 * 64 else (1,)
            splits = split_counts(tiles, target.processors // 2, k // (2 * tile[2]))
            for cluster, count in itertools.product(clusters, splits):
                yield Config(kernel="wgmma", tile=tile, swap=swap, cluster=cluster, split_k=count)

    def main_cycles(self, memory: float) -> float:
        (m, n, k), planes, cluster = self.size, self.a.planes, self._cluster
        is_cut = self._width < min(n, 64) and not self.b.row_major
        lines = m * cluster + n * (hopper.SHORT_ROWS * 32 / self._width if is_cut else 1)
        loaded = 2 * k * planes * lines * self._workers / self.target.processors
        tile = hopper.gemm_tile_cycles(self.size, self.steps, loaded, planes)
        if m * n > 128 * 256:  # its ring has three steps, and runs dry during the stores
            tile += m * n / 26
        turns = ceil_div(self._tasks, self._workers)
        # In a single turn every load waits for device memory, and a cluster for its slower half.
        start = 6000 + (cluster > 1) * (600 if turns > 1 else 3000)
        return float(start + overlapped(turns * tile * self._output.slowdown, 0.88 * memory))

    def _read_once(self) -> tuple[bool, bool]:
        """Whether each operand may leave L2 at once. That slows a very long stream."""
        short = self.a.nbytes <= _ONCE_BYTES and self.b.nbytes <= _ONCE_BYTES
        return short and self.grid[1] == 1, short and self.grid[0] == 1

    def main_source(self) -> str:
        output = self._output
        shape = self.size, self.a, self.b, self._cluster
        tile = hopper.gemm_tile(self.target, *shape, output, self._lines)
        types = {"index": cpp_type(self.index), "out": output.cpp_type(), "work": _WORK}
        return hopper.kernel_source("hopper_gemm", tile, header="gemm/hopper", **types)

    def main_launch(self) -> Launch:
        (m, _, k), cluster = self.size, self._cluster
        tiles = self.layers, self._rows, self.grid[1], _BAND_ROWS // (m * cluster)
        steps = []
        for x, once in zip((self.a, self.b), self._read_once(), strict=True):
            plane = hopper.plane_step(x) if x.planes > 1 else 0
            steps.append(Struct(*integers(np.int32, int(x.strides[0] != 0), plane, int(once))))
        arguments = (
            hopper.tensor_map(self.a, self._lines[0], min(k, 64)),
            hopper.tensor_map(self.b, self._lines[1], min(k, 64)),
            self._output.argument(self.index, self._width),
            Struct(scheduler_argument(self.split.shape(np.int32), *tiles), *steps),
        )
        threads, shared = self._output.threads, self.target.shared_bytes_per_block
        blocks = self._workers * cluster
        return Launch(
            "hopper_gemm", blocks, threads, arguments, shared_bytes=shared, cluster=cluster
        )
