"""The kernels for Hopper: wgmma fed by the tensor copy engine."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...backends.launch import Launch, Pointer, Struct
from ...backends.spec import HostArray, ceil_div
from ...backends.target import Target
from ...config import Config
from ..hopper import MOST_COORDINATE, Output, can_map, kernel_source, ring_bytes, tensor_map
from ..matrix import bucket, cpp
from ..tile import soft_max
from . import hopper_tables
from .problem import Problem
from .sampled_tables import sampling

_BLOCKS = (16, 32, 64, 128)
_TILES = ((128, 256), (256, 128), (128, 128), (256, 64), (64, 128), (64, 64))
_START_CYCLES = 3000  # beyond those of a kernel with no pipeline to set up


def _is_suitable(problem: Problem, target: Target) -> bool:
    layout = problem.layout
    return (
        "wgmma" in target.features
        and problem.a.dtype.itemsize == 2
        and layout.block in _BLOCKS
        and not any(size % layout.block for size in layout.shape)
        and max(layout.shape) < MOST_COORDINATE
        and layout.blocks > 0
        and (problem.sampled or layout.blocks == 1 or problem.b.strides[0] != 0)
        and can_map(problem.a)
        and can_map(problem.b)
    )


class HopperKernels:
    """A config is `tile` (m, n, k) and `cluster`, the number of blocks that share loads of W."""

    def __init__(self, problem: Problem, target: Target, config: Config) -> None:
        self._problem, self._target = problem, target
        (self._m, self._n, self._k), self._cluster = config.tile, config.cluster
        self._block = problem.layout.block
        self._side, self._columns = min(self._block, 64), self._n // self._block
        self._output = Output(problem.out, self._m, self._n)
        self._rows = ceil_div(problem.m, self._m * self._cluster)
        self._groups = ceil_div(len(problem.counts), self._columns)
        self._workers = min(target.processors // self._cluster, self._rows * self._groups)

    @staticmethod
    def configs(problem: Problem, target: Target) -> Iterator[Config]:
        if not _is_suitable(problem, target):
            return
        block, side = problem.layout.block, min(problem.layout.block, 64)
        for (m, n), k, cluster in itertools.product(_TILES, (32, 64), (1, 2)):
            fits = n % block == 0 and k >= side and k // side * n // block <= 32
            if fits and (cluster == 1 or 64 < m < bucket(problem.m)):
                yield Config(kernel="wgmma", tile=(m, n, k), cluster=cluster)

    def _tile_cycles(self, steps: HostArray, pieces: HostArray) -> HostArray:
        """A tile is bound by L2, its consumers or its stores. The numbers are a fit on an H100."""
        m, block, side = self._m, self._block, self._side
        # Rows shorter than a cache line cost the copy engine more.
        x = 2 * m * self._k * steps * (1.28 if self._k < 64 else 1)
        w = 2 * block * side * pieces
        tests = steps * (19 + 18 * self._columns * self._k / side)
        consumers = 850 + tests + pieces * max(m, 128) * (0.08 + block * side / 2300)
        cycles: HostArray = soft_max((x + w / self._cluster) / 39, consumers, m * self._n / 16)
        return cycles

    def cycles(self) -> float:
        # Building the tables of every config would take too long, so the mask counts as random.
        problem, block, depth = self._problem, self._block, self._problem.a.columns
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
        return hopper_tables.steps(problem.layout, problem.by_rows, self._columns, self._k)

    def constants(self) -> Mapping[str, HostArray]:
        steps = self._steps
        costs = self._tile_cycles(np.diff(steps.bounds), steps.pieces)
        tasks = hopper_tables.schedule(steps, costs, self._rows, self._workers)
        return {"tasks": tasks, "steps": steps.records, "columns": steps.columns}

    def workspace_bytes(self) -> int:
        return 0

    def source(self) -> str:
        a, b, output = self._problem.a, self._problem.b, self._output
        ring = ring_bytes(self._target, output.spare_bytes)
        shape = self._block, self._m, self._columns, self._k, a.row_major, b.row_major
        tile = cpp("HopperSparseTile", a.dtype, *shape, self._cluster, output.buffers, ring)
        types = {"index": self._problem.index(), "out": output.cpp_type(), "work": "SparseTables"}
        return kernel_source("hopper_block_sparse", tile, a, self._block, **types)

    def launches(self) -> Sequence[Launch]:
        problem = self._problem
        tables = map(Pointer, ("tasks", "steps", "columns"))
        arguments = (
            tensor_map(problem.a, self._m, self._k),
            tensor_map(problem.b, self._block, self._side),
            self._output.argument(problem.index(), self._side),
            Struct(*tables, np.int32(self._steps.records.size), np.int32(self._rows == 1)),
        )
        grid, threads = self._workers * self._cluster, 128 * (self._output.consumers + 1)
        options = {"shared_bytes": self._target.shared_bytes_per_block, "cluster": self._cluster}
        return [Launch("hopper_block_sparse", grid, threads, arguments, **options)]


class HopperSampledKernels:
    """A config is `depth`, the values of k in a step."""

    def __init__(self, problem: Problem, target: Target, config: Config) -> None:
        self._problem, self._target, self._depth = problem, target, config.depth

    @staticmethod
    def configs(problem: Problem, target: Target) -> Iterator[Config]:
        if _is_suitable(problem, target):
            yield from (Config(kernel="wgmma", depth=depth) for depth in (64, 32))

    def cycles(self) -> float:
        layout = self._problem.layout
        share = ceil_div(layout.blocks, self._target.processors) * layout.block**2
        return float(_START_CYCLES + self._problem.m * (share / 2500 + 200 / self._depth))

    def constants(self) -> Mapping[str, HostArray]:
        return vars(sampling(self._problem.layout, self._target.processors))

    def workspace_bytes(self) -> int:
        return 0

    def source(self) -> str:
        problem = self._problem
        a, b, block = problem.a, problem.b, problem.layout.block
        shape = block, self._depth, a.row_major, b.row_major, ring_bytes(self._target, 0)
        types = {"index": problem.index(), "out": problem.out.cpp_type(), "work": "SampledTables"}
        tile = cpp("HopperSampledTile", a.dtype, *shape)
        return kernel_source("hopper_sampled", tile, a, block, **types)

    def launches(self) -> Sequence[Launch]:
        problem, tables = self._problem, self.constants()
        count = len(tables["tiles"])
        arguments = (
            tensor_map(problem.a, problem.layout.block, self._depth),
            tensor_map(problem.b, problem.layout.block, self._depth),
            problem.out.argument(problem.index()),
            Struct(*map(Pointer, tables), np.int32(count), np.int32(problem.m)),
        )
        grid, shared = min(count, self._target.processors), self._target.shared_bytes_per_block
        return [Launch("hopper_sampled", grid, 384, arguments, shared_bytes=shared)]
