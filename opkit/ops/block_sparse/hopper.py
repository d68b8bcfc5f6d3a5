"""The kernels for Hopper: wgmma fed by TMA."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...backends.common.dtypes import is_half
from ...backends.common.numbers import bucket, ceil_div
from ...backends.common.spec import HostArray
from ...backends.common.symbolic import lesser
from ...backends.common.target import Target
from ...backends.runtime.launch import Launch, Pointer, Struct, integer
from ...codegen.names import cpp, cpp_type
from ...core.config import Config
from ..family import Kernels
from ..matmul.hopper import (
    MOST_COORDINATE,
    SHORT_ROWS,
    HopperOutput,
    can_map,
    is_promoted,
    kernel_source,
    ring_bytes,
    tensor_map,
)
from ..matmul.tile import overlapped
from . import hopper_tables
from .problem import SparseProblem
from .sampled_tables import sampling

_BLOCKS = (16, 32, 64, 128)
_TILES = ((128, 256), (256, 128), (128, 192), (128, 128), (256, 64), (64, 128), (64, 64))
_PHASE_BYTES, _SMALL_W, _L2_BYTES = 8 << 20, 16 << 20, 28 << 20  # by trial on an H100
_START_CYCLES = 3000  # beyond those of a kernel with no pipeline to set up


def _is_suitable(problem: SparseProblem, target: Target) -> bool:
    layout = problem.layout
    return (
        "wgmma" in target.features
        and is_half(problem.a.dtype)
        and layout.block in _BLOCKS
        and not any(size % layout.block for size in layout.shape)
        and max(layout.shape) // 64 * target.processors
        < MOST_COORDINATE // 2  # the schedule's range
        and layout.blocks > 0
        and (problem.sampled or layout.blocks == 1 or problem.b.strides[0] != 0)
        and can_map(problem.a)
        and can_map(problem.b)
    )


class HopperKernels(Kernels):
    """A config is `tile` (m, n, k) and `cluster`, the number of blocks that share loads of W.

    Here k and a piece's side count 16-bit words.
    """

    def __init__(self, problem: SparseProblem, target: Target, config: Config) -> None:
        self._problem, self._target = problem, target
        (self._m, self._n, self._k), self._cluster = config.tile, config.cluster
        self._block = problem.layout.block
        self._side, self._columns = min(problem.block_depth, 64), self._n // self._block
        self._output = HopperOutput(problem.out, self._m, self._n)
        self._rows = ceil_div(problem.m, self._m * self._cluster)
        self._groups = ceil_div(len(problem.counts), self._columns)
        self._workers = lesser(target.processors // self._cluster, self._rows * self._groups)

    @staticmethod
    def configs(problem: SparseProblem, target: Target) -> Iterator[Config]:
        if not _is_suitable(problem, target):
            return
        block, side = problem.layout.block, min(problem.block_depth, 64)
        for (m, n), k, cluster in itertools.product(_TILES, (32, 64), (1, 2)):
            fits = n % block == 0 and k >= side and k // side * n // block <= 32
            if fits and (cluster == 1 or 64 < m < bucket(problem.m)):
                yield Config(kernel="wgmma", tile=(m, n, k), cluster=cluster)

    def _tile_cycles(self, steps: HostArray, pieces: HostArray) -> HostArray:
        """A tile is bound by L2, its consumers or its stores. The numbers are a fit on an H100."""
        m, block, side = self._m, self._block, self._side
        x = 2 * m * self._k * steps * (SHORT_ROWS if self._k < 64 else 1)
        w = 2 * block * side * pieces
        tests = steps * (19 + 18 * self._columns * self._k / side)
        consumers = 850 + tests + pieces * max(m, 128) * (0.08 + block * side / 2300)
        if is_promoted(self._problem.a):  # a guess at each piece's wait, and its additions
            consumers = consumers + pieces * max(m, 128) / 128 * (60 + block / 2)
        cycles: HostArray = overlapped((x + w / self._cluster) / 39, consumers, m * self._n / 16)
        return cycles

    def cycles(self) -> float:
        # Building the tables of every config would take too long, so the mask counts as random.
        problem, block, depth = self._problem, self._problem.block_depth, self._problem.a.columns
        lengths = np.zeros(self._groups * self._columns)
        lengths[: len(problem.counts)] = np.sort(problem.counts)[::-1]
        lengths = lengths.reshape(self._groups, -1)
        absent = (1 - lengths * block / depth).prod(axis=1) ** max(1, self._k // block)
        steps = (1 - absent) * depth / self._k * self._columns**-0.1  # grouping saves some
        costs = self._tile_cycles(steps, lengths.sum(axis=1) * block / self._side)
        # Some worker gets so many of the tiles that cost at least as much as each group's.
        turns = np.ceil(np.arange(1, len(costs) + 1) * self._rows / self._workers)
        even = costs.sum() * self._rows / self._workers
        return _START_CYCLES + float(max(even, (costs * turns).max()))

    @functools.cached_property
    def _steps(self) -> hopper_tables.Steps:
        problem = self._problem
        sizes = self._columns, self._k, problem.block_depth
        return hopper_tables.steps(problem.layout, problem.by_rows, *sizes)

    @functools.cached_property
    def _costs(self) -> HostArray:
        return self._tile_cycles(np.diff(self._steps.bounds), self._steps.pieces)

    def constants(self) -> Mapping[str, HostArray]:
        steps = self._steps
        groups = hopper_tables.ranked_groups(steps, self._costs)
        return {"groups": groups, "steps": steps.records, "columns": steps.columns}

    def source(self) -> str:
        a, b, output = self._problem.a, self._problem.b, self._output
        ring = ring_bytes(self._target, output.spare_bytes)
        shape = self._block, self._m, self._columns, self._k, a.row_major, b.row_major
        tile = cpp(
            "HopperSparseTile", a.dtype, a.scheme, *shape, self._cluster, output.buffers, ring
        )
        types = {
            "index": cpp_type(self._problem.index()),
            "out": output.cpp_type(),
            "work": "SparseTables",
        }
        return self._problem.out.prelude() + kernel_source(
            "hopper_block_sparse", tile, header="block_sparse/hopper", **types
        )

    @property
    def _phase_rows(self) -> int:
        """How many rows of tiles the schedule keeps in L2 together."""
        problem, height = self._problem, self._m * self._cluster
        x, out = (height * m.columns * m.dtype.itemsize for m in (problem.a, problem.out.matrix))
        # Each phase reads all of W. If L2 holds that, short phases are free and help the stores.
        rows = max(1, _PHASE_BYTES // (x + out if problem.b.nbytes <= _SMALL_W else x))
        # If it holds all of x and the output, there is one phase. Arithmetic spares a guard.
        overflows: int = lesser(1, self._rows * (x + out) // _L2_BYTES)
        return rows + (1 - overflows) * self._rows

    def launches(self) -> Sequence[Launch]:
        problem, workers, tiles = self._problem, self._workers, self._rows * self._groups
        if not np.ptp(self._costs):  # a worker with a turn to spare would run ahead of L2's rows
            workers = ceil_div(tiles, ceil_div(tiles, workers))
        schedule = hopper_tables.schedule(self._rows, self._costs, workers, self._phase_rows)
        tables = map(Pointer, ("groups", "steps", "columns"))
        arguments = (
            tensor_map(problem.a, self._m, self._k),
            tensor_map(problem.b, self._block, self._side),
            self._output.argument(problem.index(), min(self._block, 64)),
            Struct(
                *tables, np.int32(self._steps.records.size), np.int32(self._rows == 1), schedule
            ),
        )
        grid, threads = workers * self._cluster, self._output.threads
        options = {"shared_bytes": self._target.shared_bytes_per_block, "cluster": self._cluster}
        return [Launch("hopper_block_sparse", grid, threads, arguments, **options)]


class HopperSampledKernels(Kernels):
    """A config is `depth`, the values of k in a step."""

    def __init__(self, problem: SparseProblem, target: Target, config: Config) -> None:
        self._problem, self._target, self._depth = problem, target, config.depth

    @staticmethod
    def configs(problem: SparseProblem, target: Target) -> Iterator[Config]:
        if _is_suitable(problem, target):
            yield from (Config(kernel="wgmma", depth=depth) for depth in (64, 32))

    def cycles(self) -> float:
        layout = self._problem.layout
        share = ceil_div(layout.blocks, self._target.processors) * layout.block**2
        return float(_START_CYCLES + self._problem.m * (share / 2500 + 200 / self._depth))

    def constants(self) -> Mapping[str, HostArray]:
        return vars(sampling(self._problem.layout, self._target.processors))

    def source(self) -> str:
        problem = self._problem
        a, b, block = problem.a, problem.b, problem.layout.block
        shape = block, self._depth, a.row_major, b.row_major, ring_bytes(self._target, 0)
        types = {
            "index": cpp_type(problem.index()),
            "out": problem.out.cpp_type(),
            "work": "SampledTables",
        }
        tile = cpp("HopperSampledTile", a.dtype, *shape)
        return kernel_source("hopper_sampled", tile, header="block_sparse/hopper_sampled", **types)

    def launches(self) -> Sequence[Launch]:
        problem, tables = self._problem, self.constants()
        count = len(tables["tiles"])
        arguments = (
            tensor_map(problem.a, problem.layout.block, self._depth),
            tensor_map(problem.b, problem.layout.block, self._depth),
            problem.out.argument(problem.index()),
            Struct(*map(Pointer, tables), np.int32(count), integer(problem.m)),
        )
        grid, shared = min(count, self._target.processors), self._target.shared_bytes_per_block
        return [Launch("hopper_sampled", grid, 384, arguments, shared_bytes=shared)]
