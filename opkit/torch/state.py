"""The three tensors that hold a layer's layout, in its buffers and in its state_dict.

People average states, in floats. There 23 may come out as 22.999998, which `copy_` truncates, but
zero and the powers of two come out exactly. So a number is stored as its bits, and then their
complements, by which an average of different numbers shows. A block mask would do too, but its size
follows the dense weight's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.common.errors import ArgumentError
from ..sparsity.layout import BlockLayout
from .buffers import watched

FORMAT_VERSION = 2  # it too must survive an average, so the next one is 4
NAMES = "header", "indptr", "indices"
# The header keeps format 1's shape. Else code that loads only the tensors whose shapes fit would
# drop all of an old layout, and its values would land on the layer's own with no error.
_HEADER = [FORMAT_VERSION, 0, 0, 0]
_FLOAT8_HEADER = [*_HEADER, 1]  # longer, so that no loader can copy one kind onto the other
_BITS = 31


def _encoded(numbers: Any, width: int = _BITS) -> Any:
    column = np.asarray(numbers, "<i4").reshape(-1, 1)
    bits = np.unpackbits(column.view("u1"), axis=1, count=width, bitorder="little")
    return np.hstack([bits, 1 - bits])


def _decoded(name: str, rows: Tensor) -> Any:
    if rows.ndim != 2 or rows.shape[1] not in range(2, 2 * _BITS + 1, 2):
        raise ArgumentError(f"{name}: expected rows of bits, got shape {tuple(rows.shape)}")
    bits, complements = np.hsplit((rows != 0).numpy(), 2)
    if (bits == complements).any():
        raise ArgumentError(f"{name}: it is damaged, or is an average of different layouts")
    return bits @ (1 << np.arange(bits.shape[1], dtype="i4"))


def tensors_of(layout: BlockLayout, device: Any, float8: bool = False) -> list[Tensor]:
    parts = (
        _FLOAT8_HEADER if float8 else _HEADER,
        _encoded(np.append([*layout.shape, layout.block], layout.indptr)),
        _encoded(layout.indices, layout.grid[1].bit_length()),
    )
    return [watched(torch.tensor(part, dtype=torch.int8, device=device)) for part in parts]


def layout_in(entries: Sequence[Any]) -> BlockLayout:
    """The layout in what a state has under `NAMES`. This waits for the device."""
    for name, entry in zip(NAMES, entries, strict=True):
        is_dense = isinstance(entry, Tensor) and entry.layout is torch.strided
        if not is_dense or entry.is_meta or entry.is_complex():
            raise ArgumentError(f"{name}: expected a tensor of real numbers, got {entry!r:.40}")
    header, indptr, indices = (entry.cpu() for entry in entries)
    if header.ndim != 1 or not len(header) or not header.isfinite().all():
        raise ArgumentError(f"header: expected a vector of integers, got {header!r:.60}")
    version, *sizes = numbers = [*map(round, header.tolist())]
    if version > FORMAT_VERSION:
        raise ArgumentError(
            f"it has format {version}, and this opkit reads up to {FORMAT_VERSION}; upgrade opkit"
        )
    if numbers in (_HEADER, _FLOAT8_HEADER):
        rows, indices = _decoded("indptr", indptr), _decoded("indices", indices)
        sizes, indptr = rows[:3], rows[3:]
    elif version != 1 or indptr.ndim != 1:
        raise ArgumentError(f"header: it is damaged, or belongs to other tensors: {numbers!r:.60}")
    elif header.is_floating_point():
        raise ArgumentError(f"header: expected a vector of integers, got {header!r:.60}")
    if len(sizes) != 3:
        raise ArgumentError(f"header: expected a version and three sizes, got {numbers!r:.60}")
    return BlockLayout(sizes[:2], sizes[2], indptr, indices)


def is_float8(header: Any) -> bool:
    """For a header that `layout_in` has passed."""
    return len(header) == len(_FLOAT8_HEADER)


def check_fit(layout: BlockLayout, shape: tuple[int, int], values: Any) -> None:
    """`layout` must be that of a weight of `shape`, stored as `values`."""
    if layout.shape != shape:
        raise ArgumentError(f"expected a weight of shape {shape}, got {layout.shape}")
    if not isinstance(values, Tensor):
        raise ArgumentError(f"values: expected a tensor, got {values!r:.40}")
    if (given := tuple(values.shape)) != layout.values_shape:
        raise ArgumentError(f"values: expected shape {layout.values_shape}, got {given}")
