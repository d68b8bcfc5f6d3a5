"""Grouped products on kernels/gemm/hopper.h, with the parts of kernels/grouped/hopper.h."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from ...backends.common.dtypes import is_float8
from ...backends.common.numbers import ceil_div
from ...backends.common.symbolic import lesser
from ...backends.common.target import Target
from ...backends.runtime.launch import Argument, Launch, Struct, TensorMap, integer
from ...codegen.index import Index, integers
from ...codegen.names import cpp, cpp_type
from ...core.config import Config
from ..matmul import hopper
from ..matmul.matrix import Matrix
from ..matmul.output import Output
from ..matmul.tile import overlapped
from .kernels import GroupedKernels, repacked
from .problem import Gathered, GroupedProblem

# A thread that holds both gate and up has one strip of rows, and whole boxes of each.
_GATED_TILES = (128, 256, 64), (128, 128, 64), (64, 256, 64), (64, 128, 64), (64, 128, 128)
_TILES = *_GATED_TILES, (256, 192, 64), (256, 128, 64), (128, 192, 64), (128, 64, 64), (64, 64, 128)
# Partial sums take registers too.
_TILES_OF_FLOAT8 = *(tile for tile in _TILES if tile[0] * tile[1] <= 128 * 256), (128, 128, 128)
_BOX = 64
_GATHERER_REGISTERS = 88


def _takes(step: int, operand: Matrix) -> bool:
    if isinstance(operand, Gathered):
        near = operand.held * operand.strides[1] + operand.columns < 2**31
        return (
            near
            and operand.strides[1] >= 0
            and operand.columns % step == 0
            and operand.access(True) == "kVectors"
        )
    return hopper.can_map(operand)


class HopperGrouped(GroupedKernels):
    """A config is `tile` (m, n, k) and `cluster`."""

    def __init__(self, problem: GroupedProblem, target: Target, config: Config) -> None:
        uneven = problem.halved and problem.out.matrix.columns % 8 != 0  # the second half's boxes
        takes = functools.partial(_takes, config.tile[2])
        repacking = repacked(problem, config, takes, uneven, problem.a.dtype.itemsize == 1)
        super().__init__(problem, target, config, repacking)
        self._output = self._writing(problem.out)

    @staticmethod
    def configs(problem: GroupedProblem, target: Target) -> Iterator[Config]:
        sizes = *problem.bucketed_sizes, problem.groups
        able = "wgmma" in target.features and problem.suits_matrix_cores
        if able and all(0 < n < hopper.MOST_COORDINATE / 2 for n in sizes):
            promoted = is_float8(problem.a.dtype) and problem.ragged == "m"
            for tile in _GATED_TILES if problem.gate else _TILES_OF_FLOAT8 if promoted else _TILES:
                for cluster in (1, 2) if tile[0] > 64 and sizes[0] > tile[0] else (1,):
                    yield Config(kernel="wgmma", tile=tile, cluster=cluster)

    @property
    def scheduler_index(self) -> Index:
        return np.int32

    def _writing(self, out: Output) -> hopper.HopperOutput:
        return hopper.HopperOutput(out, self.size[0], self.size[1], self.problem.ragged == "m")

    def main_cycles(self, tiles: int, steps: float, memory: float) -> float:
        (m, n, k), problem, processors = self.size, self.problem, self.target.processors
        sharing = self.cluster - 1.0  # the tiles that have a neighbour in their column
        if problem.ragged == "m":
            sharing *= min(1, problem.sizes[0] * problem.sizes[1] / (tiles * m * n)) ** 2
        loaded = 2 * k * (m + n * (1 - sharing / 2)) * min(1, tiles / processors)
        tile = hopper.gemm_tile_cycles(self.size, steps, loaded) * self._output.slowdown
        # Even where device memory is the bound, the last tiles leave most SMs idle.
        work = overlapped(ceil_div(tiles, processors) * tile, 0.88 * memory + tile)
        return float(6000 + 600 * (self.cluster > 1) + work)

    def _operands(self) -> list[tuple[str, Argument]]:
        """The type and the argument of each."""
        if self.problem.ragged == "k":
            return [("WindowMap", _window_map(x)) for x in (self.a, self.b)]
        a: tuple[str, Argument] = "TensorMap", hopper.tensor_map(self.a, _BOX, _BOX)
        if isinstance(self.a, Gathered):
            a = self.a.operand_type(), self.a.argument(self.index)
        b = hopper.tensor_map(self.b, _BOX, _BOX)
        if self.problem.halved:
            return [a, (cpp("HalvesMap", self.size[1]), Struct(b, integer(self.b.rows // 2)))]
        return [a, ("TensorMap", b)]

    def main_source(self) -> str:
        (a, _), (b, _) = self._operands()
        registers = [_GATHERER_REGISTERS] * isinstance(self.a, Gathered)
        parts = self.size, self.a, self.b, self.cluster, self._output
        return hopper.kernel_source(
            "grouped_gemm",
            hopper.gemm_tile(self.target, *parts, (_BOX, _BOX), *registers),
            header="grouped/hopper",
            index=cpp_type(self.index),
            a=a,
            b=b,
            out=self.out_type(self._output.cpp_type()),
            work=cpp("GemmWork", self.scheduler_type),
        )

    def main_launch(self) -> Launch:
        target, cluster = self.target, self.cluster
        steps = (integers(np.int32, int(x.strides[0] != 0), 0, 0) for x in (self.a, self.b))
        arguments = (
            *(argument for _, argument in self._operands()),
            self.out_argument(lambda out: self._writing(out).argument(self.index, _BOX)),
            Struct(self.scheduler(), *(Struct(*x) for x in steps)),
        )
        blocks = lesser(target.processors // cluster, self.most_tasks) * cluster
        threads, shared = self._output.threads, target.shared_bytes_per_block
        return Launch(
            "grouped_gemm", blocks, threads, arguments, shared_bytes=shared, cluster=cluster
        )


def _window_map(operand: Matrix) -> TensorMap:
    pitch, shape = 2 * operand.strides[2] or 16, (operand.rows, _BOX, operand.columns)
    box = _BOX, _BOX, 1
    return TensorMap(operand.name, 2, shape, (pitch, pitch), box, 2 * _BOX, operand.offset)
