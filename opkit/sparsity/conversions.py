"""Converts a BlockLayout and its values to and from the sparse matrices of SciPy and torch."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import interop
from ..backends.common.dtypes import as_dtype, is_narrow
from ..backends.common.errors import ArgumentError, ArgumentTypeError
from ..backends.common.numbers import ceil_div
from ..backends.common.spec import HostArray, as_shape
from ..backends.runtime.array import DeviceArray
from ..util import extras

if TYPE_CHECKING:
    from .layout import BlockLayout

MAX_INDEX = 2**31 - 1


def matrix_shape(name: str, shape: Iterable[int]) -> tuple[int, int]:
    """Checked before any work, as a sparse matrix or a view can be vast and yet take no room."""
    sizes = as_shape(shape)
    if len(sizes) != 2 or max(sizes) > MAX_INDEX:
        raise ArgumentError(f"{name}: expected two sizes up to {MAX_INDEX}, got {sizes}")
    return sizes[0], sizes[1]


def is_scipy(matrix: Any) -> bool:
    """Whether it is a sparse matrix of SciPy, or of a library that mirrors it, as cupyx does."""
    return hasattr(matrix, "tocoo")


def is_torch(matrix: Any) -> bool:
    """Whether it is a sparse tensor, of any layout."""
    torch: Any = sys.modules.get("torch")
    return bool(torch) and isinstance(matrix, torch.Tensor) and matrix.layout != torch.strided


def _row_major(rows: HostArray, columns: HostArray, width: int) -> HostArray:
    positions: HostArray = rows.astype(np.int64) * width + columns
    return positions


def _run_starts(keys: HostArray) -> HostArray:
    return np.flatnonzero(np.diff(keys, prepend=-1))


@dataclass
class Tiles:
    """A sparse matrix as equal rectangles, in any order and perhaps repeated.

    `values` is (tiles, height, width), and stays the library's own array until it is needed.
    """

    shape: tuple[int, int]
    rows: HostArray
    columns: HostArray
    values: Any

    @classmethod
    def of_bsr(cls, shape: tuple[int, int], indptr: Any, indices: Any, values: Any) -> Tiles:
        # Neither library checks these by default.
        indptr, indices = interop.to_host("indptr", indptr), interop.to_host("indices", indices)
        rows, columns = (n // max(size, 1) for n, size in zip(shape, values.shape[1:], strict=True))
        counts = np.diff(indptr)
        if len(counts) != rows or (counts < 0).any() or indptr[0] or indptr[-1] != len(values):
            raise ArgumentError(f"indptr: expected {rows + 1} entries, from 0 up to {len(values)}")
        if len(indices) != len(values) or ((indices < 0) | (indices >= columns)).any():
            raise ArgumentError(f"indices: expected {len(values)} values from 0 to {columns - 1}")
        return cls(shape, np.repeat(np.arange(rows), counts), indices, values)

    @classmethod
    def of_scipy(cls, name: str, matrix: Any, block: int) -> Tiles:
        if not is_scipy(matrix):
            raise ArgumentTypeError(f"{name}: expected a SciPy sparse matrix, got {type(matrix)}")
        shape = matrix_shape(name, matrix.shape)
        if hasattr(matrix, "blocksize") and not any(block % size for size in matrix.blocksize):
            return cls.of_bsr(shape, matrix.indptr, matrix.indices, matrix.data)
        try:
            entries = matrix.tocoo(copy=False)
            places = entries.row, entries.col
        except ValueError as error:  # such as an index out of range
            raise ArgumentError(f"{name}: it is not a valid sparse matrix ({error})") from None
        except (AttributeError, TypeError, NotImplementedError) as error:
            raise ArgumentTypeError(
                f"{name}: expected a SciPy sparse matrix, got {type(matrix)} ({error})"
            ) from None
        rows, columns = (interop.to_host(name, place) for place in places)
        return cls(shape, rows, columns, entries.data[:, None, None])

    @classmethod
    def of_torch(cls, name: str, tensor: Any) -> Tiles:
        if not is_torch(tensor) or str(tensor.layout) != "torch.sparse_bsr":
            raise ArgumentTypeError(
                f"{name}: expected a torch BSR tensor, as .to_sparse_bsr() makes, "
                f"got {getattr(tensor, 'layout', type(tensor))}"
            )
        if tensor.ndim != 2:
            raise ArgumentError(f"{name}: expected a matrix, got shape {tuple(tensor.shape)}")
        tensor = tensor.detach()
        parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
        return cls.of_bsr(matrix_shape(name, tensor.shape), *parts)

    def _split(self, block: int) -> tuple[int, int]:
        """How many tiles a block has, down and across."""
        height, width = self.values.shape[1:]
        if block % height or block % width:
            raise ArgumentError(
                f"block: expected a multiple of the matrix's own {height} x {width}, got {block}"
            )
        return block // height, block // width

    def _blocks(self, block: int) -> tuple[HostArray, HostArray]:
        """The block row and block column of each tile."""
        down, across = self._split(block)
        return self.rows // down, self.columns // across

    def covered(self, block: int) -> HostArray:
        """The row-major positions of the blocks that hold a tile, in order."""
        rows, columns = self._blocks(block)
        new = np.ones(len(rows), bool)  # neighbours mostly share a block, and need no sorting
        new[1:] = (rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1])
        positions = np.sort(_row_major(rows[new], columns[new], ceil_div(self.shape[1], block)))
        found: HostArray = positions[_run_starts(positions)]
        return found

    def _summed(self) -> Tiles:
        """On the host, with no tile repeated."""
        values = interop.to_host("w", self.values)
        keys = _row_major(self.rows, self.columns, self.shape[1])
        order = np.argsort(keys, kind="stable")
        if len(starts := _run_starts(keys[order])) == len(keys):
            return Tiles(self.shape, self.rows, self.columns, values)
        sums = np.add.reduceat(values[order], starts, dtype=values.dtype)
        return Tiles(self.shape, self.rows[order[starts]], self.columns[order[starts]], sums)

    def pack(self, layout: BlockLayout) -> tuple[HostArray, HostArray]:
        """The layout's values, and the (row, column) of blocks outside it that hold a non-zero."""
        (down, across), tiles = self._split(layout.block), self._summed()
        wanted = _row_major(*tiles._blocks(layout.block), layout.grid[1])
        positions = layout._positions()
        index = np.searchsorted(positions, wanted)
        inside = np.append(positions, -1)[index] == wanted
        height, width = tiles.values.shape[1:]
        values = np.zeros((layout.blocks, down, height, across, width), tiles.values.dtype)
        y, x = tiles.rows[inside] % down, tiles.columns[inside] % across
        values[index[inside], y, :, x, :] = tiles.values[inside]
        stray = wanted[~inside][(tiles.values[~inside] != 0).any(axis=(1, 2))]
        return values.reshape(layout.values_shape), np.stack(np.divmod(stray, layout.grid[1]), 1)


def _as_bsr(layout: BlockLayout, values: Any) -> tuple[HostArray, HostArray, Any]:
    """indptr, indices and a copy of `values`, a NumPy array or a tensor, as SciPy and torch want.

    Their blocks must divide the shape, so ragged ones are cut into the largest squares that do.
    """
    size = math.gcd(layout.block, *layout.shape)
    parts, (rows, columns) = layout.block // size, (n // size for n in layout.shape)
    index, y, x = np.indices((layout.blocks, parts, parts)).reshape(3, -1)
    row = layout.rows.astype(np.int64)[index] * parts + y
    column = layout.indices.astype(np.int64)[index] * parts + x
    kept = np.flatnonzero((row < rows) & (column < columns))
    kept = kept[np.argsort(row[kept], kind="stable")]
    tiles = values.reshape(layout.blocks, parts, size, parts, size)
    indptr = np.searchsorted(row[kept], np.arange(rows + 1))
    return indptr, column[kept], tiles[index[kept], y[kept], :, x[kept], :]


def to_scipy(layout: BlockLayout, values: HostArray) -> Any:
    sparse = extras.require("scipy.sparse")
    if is_narrow(values.dtype):  # SciPy has none
        values = values.astype(np.float32)
    indptr, indices, data = _as_bsr(layout, values)
    return sparse.bsr_array((np.ascontiguousarray(data), indices, indptr), layout.shape)


def to_torch(layout: BlockLayout, values: Any) -> Any:
    torch = extras.require("torch")
    if isinstance(values, DeviceArray):
        values = torch.from_dlpack(values)
    elif not isinstance(values, torch.Tensor):
        values = interop.to_host("values", values)
        like = torch.empty(0, dtype=getattr(torch, as_dtype(values.dtype).name), device="cpu")
        values = interop.deliver(values.copy(), like)
    *places, data = _as_bsr(layout, values)
    indptr, indices = (torch.as_tensor(x, device=data.device) for x in places)
    options = {"device": data.device, "check_invariants": False}
    return torch.sparse_bsr_tensor(indptr, indices, data.contiguous(), layout.shape, **options)
