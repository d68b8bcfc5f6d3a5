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

from ..backends.common.dtypes import info
from ..backends.common.errors import ArgumentError
from ..sparsity.layout import BlockLayout
from .buffers import watched

FORMAT_VERSION = 2  # stored as it is, so the next one is 4
NAMES = "header", "indptr", "indices"
_FLOAT8_CODE = info("float8_e4m3fn").dlpack_code
_BITS = 31


def _encoded(numbers: Any, width: int = _BITS) -> Any:
    """A row for each number. One that does not fit gets a row that `_decoded` refuses."""
    column = np.asarray(numbers, "<i4").reshape(-1, 1)
    bits = np.unpackbits(column.view("u1"), axis=1, count=width, bitorder="little")
    return np.hstack([bits, 1 - bits]).view("i1") * (column >> width == 0)


def _decoded(name: str, rows: Tensor) -> Any:
    if rows.ndim != 2 or rows.shape[1] not in range(2, 2 * _BITS + 1, 2):
        raise ArgumentError(f"{name}: expected rows of bits, got shape {tuple(rows.shape)}")
    bits, complements = np.hsplit((rows.cpu() != 0).numpy(), 2)
    if (bits == complements).any():
        raise ArgumentError(f"{name}: it is damaged, or is an average of different layouts")
    return bits @ (1 << np.arange(bits.shape[1], dtype="i4"))


def _header(sizes: Any) -> Any:
    return np.append(np.int8(FORMAT_VERSION), _encoded(sizes))


def tensors_of(layout: BlockLayout, device: Any, float8: bool = False) -> list[Tensor]:
    """The header of a layer in 8 bits is longer, so no loader can copy one kind onto the other."""
    header = _header([*layout.shape, layout.block, *([_FLOAT8_CODE] if float8 else [])])
    indices = _encoded(layout.indices, layout.grid[1].bit_length())
    parts = header, _encoded(layout.indptr), indices
    return [watched(torch.tensor(part, device=device)) for part in parts]


def upgraded(name: str, old: Tensor, like: Tensor) -> Tensor:
    """A tensor of format 1, whose numbers are plain, for the place of `like`."""
    numbers = old.cpu().numpy()
    if name == "header":
        return torch.from_numpy(_header(numbers[1:]) * (numbers[:1].tolist() == [1]))
    return torch.from_numpy(_encoded(numbers, like.shape[1] // 2))


def layout_in(entries: Sequence[Any]) -> BlockLayout:
    """The layout in what a state has under `NAMES`. This waits for the device."""
    for name, entry in zip(NAMES, entries, strict=True):
        if not isinstance(entry, Tensor) or entry.is_meta:
            raise ArgumentError(f"{name}: expected a tensor with data, got {entry!r:.40}")
    header, indptr, indices = (entry.cpu() for entry in entries)
    if header.ndim != 1 or not len(header) or not header.isfinite().all():
        raise ArgumentError(f"header: expected a vector of integers, got {header!r:.60}")
    version, *sizes = header.tolist()
    if (version := round(version)) > FORMAT_VERSION:
        raise ArgumentError(
            f"it has format {version}, and this opkit reads up to {FORMAT_VERSION}; upgrade opkit"
        )
    if version == 2 and len(sizes) in (6 * _BITS, 8 * _BITS):
        sizes = _decoded("header", header[1:].reshape(-1, 2 * _BITS)).tolist()
        if is_float8(header) and sizes.pop() != _FLOAT8_CODE:
            raise ArgumentError("its values have a dtype that this opkit lacks; upgrade opkit")
        indptr, indices = _decoded("indptr", indptr), _decoded("indices", indices)
    elif version != 1 or len(sizes) != 3 or header.is_floating_point():
        raise ArgumentError(
            f"header: expected a vector of integers, a version and three sizes, got {header!r:.60}"
        )
    return BlockLayout(sizes[:2], sizes[2], indptr, indices)


def is_float8(header: Any) -> bool:
    """For a header that `layout_in` has passed."""
    return len(header) == 1 + 8 * _BITS


def check_fit(layout: BlockLayout, shape: tuple[int, int], values: Any) -> None:
    """`layout` must be that of a weight of `shape`, stored as `values`."""
    if layout.shape != shape:
        raise ArgumentError(f"expected a weight of shape {shape}, got {layout.shape}")
    if not isinstance(values, Tensor):
        raise ArgumentError(f"values: expected a tensor, got {values!r:.40}")
    if (given := tuple(values.shape)) != layout.values_shape:
        raise ArgumentError(f"values: expected shape {layout.values_shape}, got {given}")
