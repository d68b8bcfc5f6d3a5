"""How a layer's state_dict holds its layout: three integer tensors beside `values` and `bias`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..backends.errors import ArgumentError
from ..layout import BlockLayout

FORMAT_VERSION = 1
NAMES = "header", "indptr", "indices"


def tensors_of(layout: BlockLayout, device: torch.device) -> dict[str, Tensor]:
    parts = [FORMAT_VERSION, *layout.shape, layout.block], layout.indptr, layout.indices
    return {
        name: torch.tensor(part, dtype=torch.int32, device=device)
        for name, part in zip(NAMES, parts, strict=True)
    }


def layout_in(state: Mapping[str, Any], shape: tuple[int, int]) -> BlockLayout:
    """The layout in one layer's entries. It must have `shape`, and suit their values."""
    header = _entry(state, "header")
    if header.ndim != 1 or header.is_floating_point() or header.is_meta or not len(header):
        raise ArgumentError(f"header: expected a vector of integers, got {header}")
    version, *sizes = header.tolist()
    if version > FORMAT_VERSION:
        raise ArgumentError(
            f"it has format {version}, and this opkit reads up to {FORMAT_VERSION}; upgrade opkit"
        )
    if version < 1 or len(sizes) != 3:
        raise ArgumentError(f"header: expected a version and three sizes, got {header.tolist()}")
    if tuple(sizes[:2]) != shape:
        raise ArgumentError(f"expected a weight of shape {shape}, got {tuple(sizes[:2])}")
    layout = BlockLayout(shape, sizes[2], _entry(state, "indptr"), _entry(state, "indices"))
    if (given := tuple(_entry(state, "values").shape)) != layout.values_shape:
        raise ArgumentError(f"values: expected shape {layout.values_shape}, got {given}")
    return layout


def _entry(state: Mapping[str, Any], name: str) -> Tensor:
    if not isinstance(entry := state.get(name), Tensor):
        raise ArgumentError(f"{name}: expected a tensor, got {entry!r:.40}")
    return entry
