"""The host's side of kernels/hopper.h, hopper_pipeline.h and hopper_output.h."""

from __future__ import annotations

import numpy as np

from ..backends.launch import Struct, TensorMap
from ..backends.target import Target
from .matrix import Index, Matrix, cpp
from .product import Product

MOST_COORDINATE = 2**31 - 1024  # with room for a tile past the edge
_MOST_STRIDE_BYTES = 2**40
_CONTROL_BYTES = 1024  # the pipeline's barriers and notes
_BUFFER_BYTES = 64 * 64 * 2

_SOURCE = """#include "opkit/{kernel}.h"
namespace opkit {{
template <> struct Wgmma<{dtype}, {n}> {{{forms}}};
}}
using namespace opkit;
using Index = {index};
using Tile = {tile};
extern "C" __global__ void __launch_bounds__(Tile::kThreads, 1)
{kernel}(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
         const __grid_constant__ {out} out, const __grid_constant__ {work} work) {{
  Tile().run(a, b, out, work);
}}
"""

_FORM = """
  template <bool AlongKA, bool AlongKB>
  OPKIT_DEVICE static void run(float* d, {kind} a, Descriptor b, bool add = true) {{
    asm volatile("{{ .reg .pred add; setp.ne.b32 add, {add}, 0;"
                 "wgmma.mma_async.sync.aligned.{name} {{{sums}}}, {a}, {b}, add, 1, 1{turns}; }}"
                 : {bound_sums}
                 : "r"(+add), "l"(b.bits()), "n"(+!AlongKA), "n"(+!AlongKB), {bound_a});
  }}
"""


def _wgmma_forms(factor: Matrix, n: int) -> str:
    """The instruction with A in shared memory, and with A in registers."""
    tf32, word = factor.scheme == "kTf32", "f16" if factor.dtype == np.float16 else "bf16"
    *sums, add, b, turn_a, turn_b, a0, a1, a2, a3 = (f"%{i}" for i in range(n // 2 + 8))
    fragment = ", ".join(f'"r"(a.at[{i}])' for i in range(4))
    return "".join(
        _FORM.format(
            kind=kind,
            name=f"m64n{n}k8.f32.tf32.tf32" if tf32 else f"m64n{n}k16.f32.{word}.{word}",
            sums=",".join(sums),
            bound_sums=",".join(f'"+f"(d[{i}])' for i in range(n // 2)),
            add=add,
            a=a,
            bound_a=bound_a,
            b=b,
            turns="" if tf32 else turns,
        )
        for kind, a, bound_a, turns in (
            ("Descriptor", a0, '"l"(a.bits())', f", {turn_a}, {turn_b}"),
            ("const Fragment&", f"{{{a0},{a1},{a2},{a3}}}", fragment, f", {turn_b}"),
        )
    )


def kernel_source(kernel: str, tile: str, factor: Matrix, n: int, **types: object) -> str:
    """For a `tile` that multiplies factors like `factor` by `n` lines at a time.

    `types` are `index`, `out` and `work`.
    """
    forms = _wgmma_forms(factor, n)
    return _SOURCE.format(kernel=kernel, tile=tile, dtype=factor.dtype, n=n, forms=forms, **types)


def can_map(matrix: Matrix) -> bool:
    """Whether the copy engine can walk `matrix`. One matrix may stand for the whole batch."""
    batch, row, column = matrix.strides
    axes = (matrix.batches if batch else 1, batch), (matrix.rows, row), (matrix.columns, column)
    return (matrix.dtype.itemsize, matrix.layout_class[1]) == (2, "kVectors") and all(
        size == 1 or (0 < size < MOST_COORDINATE and 0 < 2 * stride < _MOST_STRIDE_BYTES)
        for size, stride in axes
    )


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


class Output:
    """One of the outputs of kernels/hopper_output.h, for a tile of m x n."""

    def __init__(self, product: Product, m: int, n: int) -> None:
        self._product, matrix = product, product.matrix
        # The copy engine stores 16 bytes at a time, even where they cross the edge.
        mapped = can_map(matrix) and (matrix.columns if matrix.row_major else matrix.rows) % 8 == 0
        self._kind = "Mapped" if mapped else "Staged" if matrix.dtype.itemsize == 2 else ""
        self.reads = product.scaling == "kBlended" or bool(product.extras)
        self.consumers = min(2, m // 64)
        self.buffers = (4 if m * n <= 128 * 128 else 2) if self._kind else 0
        self.spare_bytes = self.consumers * self.buffers * _BUFFER_BYTES

    def cpp_type(self) -> str:
        product, row_major = self._product.cpp_type(), self._product.matrix.row_major
        if self._kind:
            return cpp(f"{self._kind}Output", product, row_major)
        return cpp("DirectOutput", product)

    def argument(self, index: Index, side: int) -> Struct:
        matrix = self._product.matrix
        direct = Struct(self._product.argument(index), *Index(False)(matrix.rows, matrix.columns))
        return Struct(direct, tensor_map(matrix, 64, side)) if self._kind == "Mapped" else direct


def ring_bytes(target: Target, spare: int) -> int:
    """What is left for the ring when a block takes all the shared memory that it can."""
    return (target.shared_bytes_per_block - spare - _CONTROL_BYTES) // 1024 * 1024
