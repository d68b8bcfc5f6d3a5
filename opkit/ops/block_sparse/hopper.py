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
from ..hopper import can_map, ring_bytes, tensor_map
from ..matrix import Index, bucket, cpp
from ..tile import soft_max
from . import hopper_tables
from .problem import Problem

_BLOCKS = (16, 32, 64, 128)
_TILES = (
    (128, 256),
    (256, 128),
    (128, 384),
    (256, 192),
    (128, 128),
    (256, 64),
    (64, 128),
    (64, 64),
)
_BUFFER_BYTES = 64 * 64 * 2

_SOURCE = """#include "opkit/{kernel}.h"
using namespace opkit;
using Index = {index};
using Tile = {tile};
extern "C" __global__ void __launch_bounds__(Tile::kThreads, 1)
{kernel}(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
         const __grid_constant__ {out} out, {tables} tables) {{
  Tile().run(a, b, out, tables);
}}
"""


def _is_suitable(problem: Problem, target: Target) -> bool:
    layout = problem.layout
    return (
        "wgmma" in target.features
        and problem.a.dtype.itemsize == 2
        and layout.block in _BLOCKS
        and not any(size % layout.block for size in layout.shape)
        and layout.blocks > 0
        and can_map(problem.a)
        and can_map(problem.b)
    )


class HopperKernels:
    """A config is `tile` (m, n, k) and `cluster`, the number of blocks that share loads of W."""

    def __init__(self, problem: Problem, target: Target, config: Config) -> None:
        self._problem, self._target, self._config = problem, target, config
        (self._m, self._n, self._k), self._cluster = config.tile, config.cluster
        self._block = problem.layout.block
        self._side, self._columns = min(self._block, 64), self._n // self._block
        self._consumers = min(2, self._m // 64)
        self._rows = ceil_div(problem.m, self._m * self._cluster)
        self._groups = ceil_div(len(problem.counts), self._columns)
        self._workers = min(
            target.processors // self._cluster - (self._cluster == 4), self._rows * self._groups
        )
        self._mapped = problem.out.dtype.itemsize == 2 and can_map(problem.out)
        self._buffers = config.buffers * self._mapped

    @staticmethod
    def configs(problem: Problem, target: Target) -> Iterator[Config]:
        if problem.sampled or not _is_suitable(problem, target):
            return
        block, side = problem.layout.block, min(problem.layout.block, 64)
        for (m, n), k, cluster in itertools.product(_TILES, (16, 32, 64), (1, 2)):
            fits = n % block == 0 and k >= side and k // side * n // block <= 32
            if fits and (cluster == 1 or 64 < m < bucket(problem.m)):
                for buffers, rs in itertools.product((1, 2, 4), (False, True)):
                    if not (rs and (m * n > 32768 or n == block)):
                        yield Config(
                            kernel="wgmma", tile=(m, n, k), cluster=cluster, buffers=buffers, rs=rs
                        )

    def _tile_cycles(self, steps: HostArray, pieces: HostArray) -> HostArray:
        """A tile's time, bound by L2 or by shared memory, which wgmma reads."""
        x, w = 2 * self._m * self._k * steps, 2 * self._block * self._side * pieces
        reads = pieces * self._m / 64 * self._side * 2 * (64 + self._block)
        bounds = (x + w / self._cluster) / 32, (x + w + reads) / 128, 250 * steps
        cycles: HostArray = soft_max(*bounds) + self._m * self._n / 24
        return cycles

    def cycles(self) -> float:
        # Building the tables of every config would take too long, so the mask counts as random.
        problem, block = self._problem, self._block
        lengths = np.zeros(self._groups * self._columns)
        lengths[: len(problem.counts)] = np.sort(problem.counts)[::-1]
        lengths = lengths.reshape(self._groups, -1)
        depth = problem.a.columns
        absent = (1 - lengths * block / depth).prod(axis=1) ** max(1, self._k // block)
        costs = self._tile_cycles(
            (1 - absent) * depth / self._k, lengths.sum(1) * block / self._side
        )
        waves = self._rows * self._groups / self._workers
        return float(max(costs.max(), costs.mean() * waves, costs.min() * np.ceil(waves)))

    @functools.cached_property
    def _steps(self) -> hopper_tables.Steps:
        problem = self._problem
        return hopper_tables.steps(problem.layout, problem.by_rows, self._columns, self._k)

    @functools.cached_property
    def _tasks(self) -> HostArray:
        costs = self._tile_cycles(np.diff(self._steps.bounds), self._steps.pieces)
        return hopper_tables.schedule(self._steps, costs, self._rows, self._workers)

    def constants(self) -> Mapping[str, HostArray]:
        return {"tasks": self._tasks, "steps": self._steps.records, "columns": self._steps.columns}

    def workspace_bytes(self) -> int:
        return 0

    def source(self) -> str:
        a, b, out = self._problem.a, self._problem.b, self._problem.out
        ring = ring_bytes(self._target, self._consumers * self._buffers * _BUFFER_BYTES)
        shape = self._block, self._m, self._columns, self._k, a.row_major, b.row_major
        tile = cpp(
            "HopperSparseTile",
            a.dtype,
            *shape,
            self._cluster,
            self._buffers,
            ring,
            self._config.rs,
            self._config.get("flag", 0),
        )
        mapped = cpp("MappedProduct", out.dtype, out.row_major)
        return _SOURCE.format(
            kernel="hopper_block_sparse",
            index=Index.covering(self._problem.specs),
            tile=tile,
            out=mapped if self._mapped else cpp("BoundedProduct", out.product_type()),
            tables="SparseTables",
        )

    def launches(self) -> Sequence[Launch]:
        problem = self._problem
        direct = Struct(problem.out.product(Index.covering(problem.specs)), np.int32(problem.m))
        arguments = (
            tensor_map(problem.a, self._m, self._k),
            tensor_map(problem.b, self._block, self._side),
            tensor_map(problem.out, 64, self._side) if self._mapped else direct,
            Struct(
                *map(Pointer, self.constants()),
                *Index(False)(self._tasks.shape[1], self._steps.records.size),
            ),
        )
        grid, threads = self._workers * self._cluster, 128 * (self._consumers + 1)
        options = {"shared_bytes": self._target.shared_bytes_per_block, "cluster": self._cluster}
        return [Launch("hopper_block_sparse", grid, threads, arguments, **options)]


class HopperSampledKernels:
    """A config is `depth`, the values of k in a step."""

    def __init__(self, problem: Problem, target: Target, config: Config) -> None:
        self._problem, self._target, self._depth = problem, target, config.depth

    @staticmethod
    def configs(problem: Problem, target: Target) -> Iterator[Config]:
        if problem.sampled and _is_suitable(problem, target):
            for depth in (64, 32):
                yield Config(kernel="wgmma", depth=depth)

    def cycles(self) -> float:
        return 1 / int(self._depth)

    def constants(self) -> Mapping[str, HostArray]:
        return vars(hopper_tables.sampling(self._problem.layout, self._target.processors))

    def workspace_bytes(self) -> int:
        return 0

    def source(self) -> str:
        a, b, block = self._problem.a, self._problem.b, self._problem.layout.block
        shape = block, self._depth, a.row_major, b.row_major, ring_bytes(self._target, 0)
        return _SOURCE.format(
            kernel="hopper_sampled",
            index=Index.covering(self._problem.specs),
            tile=cpp("HopperSampledTile", a.dtype, *shape),
            out=self._problem.out.product_type(),
            tables="SampledTables",
        )

    def launches(self) -> Sequence[Launch]:
        problem, tables = self._problem, self.constants()
        count = len(tables["tiles"])
        arguments = (
            tensor_map(problem.a, problem.layout.block, self._depth),
            tensor_map(problem.b, problem.layout.block, self._depth),
            problem.out.product(Index.covering(problem.specs)),
            Struct(*map(Pointer, tables), np.int32(count), np.int32(problem.m)),
        )
        grid, shared = min(count, self._target.processors), self._target.shared_bytes_per_block
        return [Launch("hopper_sampled", grid, 384, arguments, shared_bytes=shared)]
