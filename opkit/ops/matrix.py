"""The host's side of kernels/matrix.h: matmul operands as C++ types and as kernel arguments."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.launch import Pointer, Struct
from ..backends.spec import ALIGNMENT, DType, TensorSpec
from ..primitives import NARROW_LIMIT, divisor

_TILE_REACH = 1024


def cpp(template: str, *arguments: Any) -> str:
    """A C++ template with its arguments: numbers, flags, dtypes and names."""
    words = (str(x).lower() if isinstance(x, bool) else str(x) for x in arguments)
    return f"{template}<{', '.join(words)}>"


def sum_dtype(dtype: DType) -> DType:
    return dtype if dtype == np.float64 else np.dtype(np.float32)


@dataclass(frozen=True)
class Index:
    """The integer type of a kernel's sizes and offsets."""

    wide: bool

    @classmethod
    def covering(cls, matrices: Iterable[Matrix], *counts: int) -> Index:
        reaches = list(counts)
        for x in matrices:
            sizes, strides = (x.batches, x.rows, x.columns), [*map(abs, x.strides)]
            span = sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True))
            reaches += [span, *sizes, max(strides[1:]) * _TILE_REACH]
        return cls(max(reaches) >= NARROW_LIMIT)

    def __str__(self) -> str:
        return "int64" if self.wide else "int32"

    def __call__(self, *values: int) -> list[np.generic[Any]]:
        return [np.int64(value) if self.wide else np.int32(value) for value in values]


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices in memory. As a factor, its rows are the lines and its columns are k."""

    name: str
    batches: int
    rows: int
    columns: int
    strides: tuple[int, int, int]  # of batch, row and column
    aligned: bool
    dtype: DType
    offset: int = 0  # in bytes, from the address of `name`
    scheme: str = "kWhole"  # of kernels/pack.h

    @classmethod
    def of(cls, name: str, spec: TensorSpec) -> Matrix:
        batches, rows, columns = (1, *spec.shape)[-3:]
        batch, row, column = (0, *spec.strides)[-3:]
        strides = batch * (batches > 1), row * (rows > 1), column * (columns > 1)
        return cls(name, batches, rows, columns, strides, spec.alignment == ALIGNMENT, spec.dtype)

    def transposed(self, really: bool = True) -> Matrix:
        if not really:
            return self
        batch, row, column = self.strides
        strides = batch, column, row
        return dataclasses.replace(self, rows=self.columns, columns=self.rows, strides=strides)

    @property
    def planes(self) -> int:
        return 3 if self.scheme == "kThirds" else 1

    @property
    def nbytes(self) -> int:
        return self.batches * self.rows * self.columns * self.planes * self.dtype.itemsize

    @property
    def row_major(self) -> bool:
        """Whether a row is the better run to walk."""
        _, row, column = self.strides
        if 1 in (row, column) or self.rows == self.columns == 1:
            return column == 1 or row != 1
        return self.rows == 1 or (self.columns > 1 and abs(column) <= abs(row))

    def access(self, along_rows: bool) -> str:
        """The `Access` for walking along rows, or else along columns."""
        walked = self.transposed(not along_rows)
        batch, slow, fast = walked.strides
        if fast != 1 and walked.columns > 1:
            return "kStrided"
        even = all(stride * self.dtype.itemsize % ALIGNMENT == 0 for stride in (batch, slow))
        return "kVectors" if self.aligned and even else "kContiguous"

    @functools.cached_property
    def layout_class(self) -> tuple[bool, str]:
        return self.row_major, self.access(self.row_major)

    def factor_type(self) -> str:
        return cpp("Factor", self.dtype, "Index", *self.layout_class)

    def argument(self, index: Index) -> Struct:
        return Struct(Pointer(self.name, self.offset), *index(*self.strides))


def tile_grid(rows: int, columns: int, band: int) -> Struct:
    band = max(1, min(band, rows))
    counts = rows * columns, band * columns, band, rows % band
    return Struct(*(divisor(max(count, 1)) for count in counts), np.int32(rows // band))


def bucket(size: int) -> int:
    """The power of two that stands for `size` in a tuning key."""
    return 1 << (size - 1).bit_length() if size else 0
