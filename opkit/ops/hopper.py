"""The host's side of kernels/hopper.h and kernels/hopper_pipeline.h."""

from __future__ import annotations

from ..backends.launch import TensorMap
from ..backends.target import Target
from .matrix import Matrix

_MOST_COORDINATE = 2**31 - 1024  # with room for a tile past the edge
_MOST_STRIDE_BYTES = 2**40
_CONTROL_BYTES = 1024  # the pipeline's barriers and notes


def can_map(matrix: Matrix) -> bool:
    """Whether the copy engine can walk `matrix`."""
    sizes = matrix.batches, matrix.rows, matrix.columns
    return matrix.layout_class[1] == "kVectors" and all(
        size == 1 or (0 < size < _MOST_COORDINATE and 0 < 2 * stride < _MOST_STRIDE_BYTES)
        for size, stride in zip(sizes, matrix.strides, strict=True)
    )


def tensor_map(matrix: Matrix, rows: int, columns: int) -> TensorMap:
    """For a `Box` of so many rows and columns of a matrix of 16-bit values."""
    if not matrix.row_major:
        matrix, rows, columns = matrix.transposed(), columns, rows
    width, (batch, row, _) = min(columns, 64), matrix.strides
    shape = matrix.columns, matrix.rows, matrix.batches
    # An axis of size 1 has no stride, but the driver wants a valid one.
    return TensorMap(
        matrix.name, 2, shape, (2 * row or 16, 2 * batch or 16), (width, rows, 1), 2 * width
    )


def ring_bytes(target: Target, spare: int) -> int:
    """What is left for the ring when a block takes all the shared memory that it can."""
    return (target.shared_bytes_per_block - spare - _CONTROL_BYTES) // 1024 * 1024
