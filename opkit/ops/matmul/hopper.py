"""The host's side of the Hopper headers in kernels/arch and kernels/matmul."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...backends.common.dtypes import is_half
from ...backends.common.target import Target
from ...backends.runtime.launch import Struct, TensorMap
from ...codegen.index import Index, integers
from ...codegen.names import cpp
from .matrix import Matrix
from .output import Output
from .tile import overlapped

MOST_COORDINATE = 2**31 - 1024  # with room for a tile past the edge
SHORT_ROWS = 1.28  # how much more TMA's bytes cost in rows shorter than a cache line
_CONTROL_BYTES = 1024  # the pipeline's barriers and notes
_MOST_BESIDE_READS = 128 * 256  # accumulators; more spill registers if the output reads anything
_BUFFER_BYTES = 64 * 64 * 2

_SOURCE = """#include "opkit/{header}.h"
using namespace opkit;
using Index = {index};
using Tile = {tile};
extern "C" __global__ void __launch_bounds__(Tile::kThreads, 1)
{kernel}(const __grid_constant__ {a} a, const __grid_constant__ {b} b,
         const __grid_constant__ {out} out, const __grid_constant__ {work} work) {{
  Tile().run(a, b, out, work);
}}
"""


def kernel_source(kernel: str, tile: str, **names: object) -> str:
    """`names` are those of the `header`, and of the types `index`, `out` and `work`.

    `a` and `b` name those of operands that are no plain tensor maps.
    """
    return _SOURCE.format(kernel=kernel, tile=tile, **{"a": "TensorMap", "b": "TensorMap"} | names)


def gemm_tile(
    target: Target,
    size: Sequence[int],
    a: Matrix,
    b: Matrix,
    cluster: int,
    output: HopperOutput,
    lines: tuple[int, int],
    *more: int,
) -> str:
    """The type of kernels/gemm/hopper.h for tiles of `size` (m, n, k).

    `lines` are those in the boxes of A's and B's tensor maps.
    """
    ring = ring_bytes(target, output.spare_bytes)
    shape = *size, a.row_major, b.row_major, cluster, output.buffers, ring, *lines, *more
    return cpp("HopperGemmTile", a.dtype, a.scheme, *shape)


def gemm_tile_cycles(size: Sequence[int], steps: float, loaded: float, planes: int = 1) -> float:
    """A step is bound by the tensor cores, by shared memory, by L2 or by its own latency.

    An SM loads so many bytes in it, on average. The numbers are a fit on an H100.
    """
    (m, n, k), products = size, planes * (planes + 1) // 2
    read = 2 * k * (products * m / 64 * (64 + n) + planes * (m + n))
    step = overlapped(products * m * n * k / 2350, read / 144, loaded / 80, 190)
    return float(steps * step + m * n / 26)


def can_map(matrix: Matrix) -> bool:
    """Whether TMA can walk `matrix`."""
    sizes = matrix.batches if matrix.strides[0] else 1, matrix.rows, matrix.columns
    return (
        is_half(matrix.dtype)
        and matrix.access_class[1] == "kVectors"
        and matrix.has_forward_strides
        and all(0 < size < MOST_COORDINATE for size in sizes)
    )


def is_promoted(matrix: Matrix) -> bool:
    """Whether the FMA units add up its partial sums, which need registers of their own."""
    return matrix.scheme in ("kE4m3", "kE5m2")


def plane_step(matrix: Matrix) -> int:
    return max(matrix.strides[1:]) // matrix.planes


def tensor_map(matrix: Matrix, rows: int, columns: int) -> TensorMap:
    """For a `Box` of so many rows and columns."""
    if not matrix.row_major:
        matrix, rows, columns = matrix.transposed(), columns, rows
    width, (batch, row, _) = min(columns, 64), matrix.strides
    length = row if matrix.planes > 1 else matrix.columns
    shape = length, matrix.rows, matrix.batches if batch else 1
    strides = 2 * row or 16, 2 * batch or 16  # the driver wants valid ones, even if never taken
    return TensorMap(matrix.name, 2, shape, strides, (width, rows, 1), 2 * width, matrix.offset)


class HopperOutput:
    """One of the outputs of kernels/matmul/hopper_output.h, for a tile of m x n.

    If it is `ragged`, a tile's rows may end before the matrix does.
    """

    def __init__(self, output: Output, m: int, n: int, ragged: bool = False) -> None:
        self._output, matrix = output, output.matrix
        # TMA stores 16 bytes at a time, even where they cross the edge.
        mapped = can_map(matrix) and (matrix.columns if matrix.row_major else matrix.rows) % 8 == 0
        self._kind = "Mapped" if mapped else "Staged" if is_half(matrix.dtype) else ""
        if mapped and ragged:
            self._kind = "Ragged" if matrix.row_major else "Staged"
        reads = output.scaling == "kBlended" or bool(output.extras)
        self.slowdown = 1.2 if reads and m * n > _MOST_BESIDE_READS else 1
        consumers = min(2, m // 64)
        self.threads = 128 * (consumers + 1)  # with the producer's warpgroup
        # For larger tiles, the bytes are worth more in the ring. Of these widths, they buy a step.
        few = 1 if m == 128 and n in (96, 144, 192) else 2
        self.buffers = (4 if m * n <= 128 * 64 else few) if self._kind else 0
        self.spare_bytes = consumers * self.buffers * _BUFFER_BYTES

    def cpp_type(self) -> str:
        output, row_major = self._output.cpp_type(), self._output.matrix.row_major
        if self._kind == "Ragged":
            return cpp("RaggedOutput", output)
        if self._kind:
            return cpp(f"{self._kind}Output", output, row_major)
        return cpp("DirectOutput", output)

    def argument(self, index: Index, side: int) -> Struct:
        matrix = self._output.matrix
        direct = Struct(
            self._output.argument(index), *integers(np.int32, matrix.rows, matrix.columns)
        )
        mapped = self._kind in ("Mapped", "Ragged")
        return Struct(direct, tensor_map(matrix, 64, side)) if mapped else direct


def ring_bytes(target: Target, spare: int) -> int:
    """What is left for the ring when a block takes all the shared memory that it can."""
    return (target.shared_bytes_per_block - spare - _CONTROL_BYTES) // 1024 * 1024
