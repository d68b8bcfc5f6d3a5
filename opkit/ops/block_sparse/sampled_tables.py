"""The tables that drive kernels/hopper_sampled.h: which blocks each tile computes."""

from __future__ import annotations

import bisect
import functools
from dataclasses import dataclass

import numpy as np

from ...backends.spec import HostArray, ceil_div
from ...layout import BlockLayout
from .grouping import group_columns, places

_MOST_LINES = 1536  # of all of a tile's panels, so that a step fits the ring
_HEIGHTS = (0.3, 0.45, 0.6, 0.8, 1, 1.4)  # of a band, against that of a square tile


@dataclass(frozen=True, eq=False)
class Sampling:
    tiles: HostArray  # (tiles, 4): first panel, A's panels, all panels, units
    panels: HostArray  # block rows and block columns
    parts: HostArray  # (tiles, units, 4, 3): line, B's panel, block or -1


@functools.lru_cache(64)
def sampling(layout: BlockLayout, workers: int) -> Sampling:
    """The packing, among those with bands of a few heights, that leaves the least to do."""
    square = (_capacity(layout.block) * 64 / layout.block / layout.density) ** 0.5
    heights = {max(1, min(round(square * factor), layout.grid[0], 96)) for factor in _HEIGHTS}

    def cost(packing: Sampling) -> float:
        # Loading a panel takes about as long as multiplying a unit.
        per_tile = packing.tiles[:, 2:].sum(axis=1)
        loads = np.pad(per_tile, (0, -len(per_tile) % workers)).reshape(-1, workers).sum(axis=0)
        return float(loads.max() + loads.mean())

    return min((_pack(layout, height, workers) for height in sorted(heights)), key=cost)


def _capacity(block: int) -> int:
    """A tile's units, as registers allow."""
    return {16: 512, 32: 640}.get(block, 768) // block


def _pack(layout: BlockLayout, height: int, workers: int) -> Sampling:
    """Cuts bands of `height` block rows, walked column by column, into units and then tiles."""
    block, (grid_rows, grid_columns) = layout.block, layout.grid
    place = places(group_columns(layout.rows, layout.indices, grid_rows, height))[layout.rows]
    cells, cell = np.unique(place // height * grid_columns + layout.indices, return_inverse=True)
    # Within a band, columns that have the same rows come together, so a tile needs fewer rows.
    patterns = np.bincount(cell, 0.5 ** (place % height))
    keys = np.argsort(np.lexsort((patterns, cells // grid_columns)))[cell]
    # One entry for each strip of 16 rows, which is a warp's part.
    blocks = np.repeat(np.argsort(keys, kind="stable"), block // 16)
    entries = np.arange(len(blocks))
    warp = (entries - np.searchsorted(keys[blocks], keys[blocks])) % 4
    unit = np.cumsum(warp == 0) - 1

    span = grid_rows + grid_columns
    needs = np.stack([layout.rows[blocks], grid_rows + layout.indices[blocks]])
    starts = _cut(_run_costs(unit, needs, block), workers)
    count, tile = len(starts), np.searchsorted(starts, unit, "right") - 1
    listed, position = np.unique((tile * span + needs).ravel(), return_inverse=True)
    firsts = np.searchsorted(listed, np.arange(count + 1) * span)
    row_panel, column_panel = position.reshape(2, -1) - firsts[tile]
    row_counts = np.searchsorted(listed, np.arange(count) * span + grid_rows) - firsts[:-1]

    parts, slot = (
        np.full((count, _capacity(block), 4, 3), (0, 0, -1), np.int32),
        unit - starts[tile],
    )
    parts[tile, slot, :, 1] = column_panel[:, None]
    parts[tile, slot, warp, 0] = row_panel * block + 16 * (entries % (block // 16))
    parts[tile, slot, warp, 2] = blocks
    units = np.diff(starts, append=unit[-1] + 1)
    tiles = np.stack([firsts[:-1], row_counts, np.diff(firsts), units], axis=1)
    panels = np.where(listed % span < grid_rows, listed % span, listed % span - grid_rows)
    return Sampling(tiles.astype(np.int32), panels.astype(np.int32), parts)


def _run_costs(unit: HostArray, needs: HostArray, block: int) -> HostArray:
    """[i, j]: the cost of a tile of units i to i + j; infinite if it does not fit."""
    count, most = int(unit[-1]) + 1, _capacity(block)
    panel, user = np.divmod(np.unique(needs.astype(np.int64) * count + unit), count)
    # A panel is new to a tile if the unit that needed it before lies ahead of the tile's start.
    gaps = np.where(np.diff(panel, prepend=-1) == 0, np.diff(user, prepend=0), most).clip(max=most)
    new = np.stack([np.bincount(user[gaps > j], minlength=count + j)[j:] for j in range(most)], 1)
    panels = np.cumsum(new, axis=1)
    return np.where(panels * block <= _MOST_LINES, panels + np.arange(1, most + 1), np.inf)


def _cut(costs: HostArray, workers: int) -> HostArray:
    """The tiles' first units: the fewest waves of tiles, and then the cheapest dearest tile."""

    def starts(limit: float) -> list[int]:
        lengths, found = np.maximum((costs <= limit).sum(axis=1), 1).tolist(), [0]
        while (following := found[-1] + lengths[found[-1]]) < len(costs):
            found.append(following)
        return found

    limits = np.unique(costs[np.isfinite(costs)]).tolist()
    most = ceil_div(len(starts(limits[-1])), workers) * workers
    return np.array(
        starts(limits[bisect.bisect(limits, False, key=lambda x: len(starts(x)) <= most)])
    )
