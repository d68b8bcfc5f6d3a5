"""The host's side of kernels/block_sparse/skinny.h."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from ...backends.common.dtypes import is_half
from ...backends.common.numbers import bucket, ceil_div
from ...backends.common.spec import HostArray
from ...backends.common.target import Target
from ...backends.runtime.launch import Launch, Pointer
from ...codegen.index import integers
from ...codegen.names import cpp, cpp_type
from ...core.config import Config
from ..family import Kernels
from ..matmul.tile import memory_cycles
from .problem import SparseProblem
from .tables import look_up_table

_ROWS, _MOST_ROWS = 16, 64
_SHAPES = (16, 4), (16, 8), (16, 16), (32, 4), (32, 8)  # columns and waves
_SOURCE = """#include "opkit/block_sparse/skinny.h"
using namespace opkit;
using Index = {index};
extern "C" __global__ void __launch_bounds__({threads}, 2)
skinny({a} a, {b} b, {out} out, const int32* table, Index m, Index n) {{
  opkit::{function}(a, b, out, table, m, n);
}}
"""


class SkinnyKernels(Kernels):
    """A config is `tile` (m, n, k) and `split_k`: the waves that share a column's blocks."""

    def __init__(self, problem: SparseProblem, target: Target, config: Config) -> None:
        self._problem, self._target, self._waves = problem, target, config.split_k
        _, self._n, self._k = config.tile
        strips = len(problem.counts) * problem.layout.block // self._n
        self._grid = strips, ceil_div(problem.m, _ROWS)

    @staticmethod
    def configs(problem: SparseProblem, target: Target) -> Iterator[Config]:
        a, b, block = problem.a, problem.b, problem.layout.block
        if (
            not problem.sampled
            and bucket(problem.m) <= _MOST_ROWS
            and target.features & {"mma.sync", "mfma"}
            and is_half(a.dtype)
            and a.access_class == b.access_class == (True, "kVectors")
            and block % 32 == a.columns % block == 0
            and len(problem.counts) * block // 16 <= target.max_grid[0]
        ):
            for n, waves in _SHAPES:
                yield Config(kernel="skinny", tile=(_ROWS, n, math.gcd(block, 64)), split_k=waves)

    def cycles(self) -> float:
        """Device memory or one SM's loads, then a wave's trips to memory and the waves' starts.

        The numbers are a fit on an H100.
        """
        problem, target, (strips, rows) = self._problem, self._target, self._grid
        nbytes = problem.b.nbytes * rows
        loaded = nbytes * (1 + min(problem.m, _ROWS) / self._n)  # with x
        busiest = loaded / max(strips * rows, 1) * ceil_div(strips * rows, target.processors)
        trips = ceil_div(problem.longest * problem.layout.block // self._k, self._waves)
        starts = strips * rows * self._waves / target.processors
        streaming = max(0.5 * memory_cycles(target, nbytes), busiest / 80)
        return float(streaming + 750 * trips + 26 * starts)

    def constants(self) -> Mapping[str, HostArray]:
        return {"table": look_up_table(self._problem.layout, self._problem.by_rows)}

    def source(self) -> str:
        problem = self._problem
        return problem.out.prelude() + _SOURCE.format(
            index=cpp_type(problem.index()),
            threads=self._waves * self._target.wave_size,
            a=problem.a.operand_type(),
            b=problem.b.operand_type(),
            out=problem.out.cpp_type(),
            function=cpp("skinny", problem.layout.block, self._n, self._k, self._waves),
        )

    def launches(self) -> Sequence[Launch]:
        problem, index = self._problem, self._problem.index()
        arguments = (
            *(x.argument(index) for x in (problem.a, problem.b, problem.out)),
            Pointer("table"),
            *integers(index, problem.m, problem.out.matrix.columns),
        )
        threads = self._waves * self._target.wave_size
        return [Launch("skinny", self._grid, threads, arguments, early=True)]
