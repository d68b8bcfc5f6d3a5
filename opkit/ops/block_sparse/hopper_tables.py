"""The tables that drive kernels/hopper_block_sparse.h and kernels/hopper_sampled.h."""

from __future__ import annotations

import functools
import heapq
from dataclasses import dataclass

import numpy as np

from ...backends.spec import HostArray, ceil_div
from ...layout import BlockLayout
from .grouping import group_columns

_READ_AHEAD = 4  # steps that the kernel reads at once, even past the last
_MOST_LINES = 1536  # of all of a sampled tile's panels, so that a step fits the ring
_UNIT_COST = 1.0  # of multiplying a unit, where loading a panel costs 1


def _places(groups: HostArray) -> HostArray:
    """Each column's index in the flattened `groups`."""
    flat = groups.ravel()
    return np.argsort(flat)[np.count_nonzero(flat < 0) :]


@dataclass(frozen=True, eq=False)
class Steps:
    """The work of one tile row. It does not depend on m."""

    columns: HostArray  # (groups, size): the output block columns of each group, or -1
    records: HostArray  # (steps, pieces + 2), as SparseTables describes them
    bounds: HostArray  # group g has the steps from bounds[g] to bounds[g + 1]
    pieces: HostArray  # how many exist in each group


@functools.lru_cache(64)
def steps(layout: BlockLayout, by_rows: bool, size: int, depth: int) -> Steps:
    """For groups of `size` block columns, and `depth` values of k a step."""
    block, side = layout.block, min(layout.block, 64)
    outputs, inputs = (layout.rows, layout.indices) if by_rows else (layout.indices, layout.rows)
    starts = inputs.astype(np.int64) * block
    columns = group_columns(outputs, starts // depth, layout.grid[not by_rows], size)

    weights = np.repeat(np.arange(layout.blocks), block // side)
    ks = (starts[:, None] + np.arange(0, block, side)).ravel()
    group, member = np.divmod(_places(columns)[outputs[weights]], size)
    per_group = ceil_div(layout.shape[by_rows], depth)
    keys, step = np.unique(group * per_group + ks // depth, return_inverse=True)
    records = np.full((len(keys) + _READ_AHEAD, depth // side * size + 2), -1, np.int32)
    records[step, ks % depth // side * size + member] = weights
    records[: len(keys), -2] = keys % per_group * depth
    counts = np.bincount(step, minlength=len(records) + 3)
    records[:, -1] = sum(counts[i : i + len(records)] << 8 * i for i in range(4))
    bounds = np.searchsorted(keys, np.arange(len(columns) + 1) * per_group)
    return Steps(columns, records, bounds, np.bincount(group, minlength=len(columns)))


def schedule(work: Steps, costs: HostArray, rows: int, workers: int) -> HostArray:
    """(workers, most tasks + 2, 4): each worker's (first step, steps, row, group), then end marks.

    Tiles go to the least loaded worker, dearest first. That fixes only their groups, so rows are
    dealt out afterwards in order of starting time, and all workers are at nearly the same rows of x
    at any moment.
    """
    loads, assigned = [(0.0, w) for w in range(workers)], [[] for _ in range(workers)]  # type: ignore[var-annotated]
    for group in np.argsort(-costs, kind="stable").tolist():
        for _ in range(rows):
            load, worker = loads[0]
            heapq.heapreplace(loads, (load + float(costs[group]), worker))
            assigned[worker].append(group)

    tasks = np.full((workers, max(map(len, assigned)) + 2, 4), (0, -1, 0, 0), np.int32)
    starts = np.zeros(tasks.shape[:2])
    for worker, own in enumerate(assigned):
        # A low-discrepancy order spreads each group's tiles evenly over the launch.
        phase = (
            (np.arange(len(own)) * 0.618034 + worker * 0.381966) % 1
            if len(own) > 8
            else (np.arange(len(own)) + worker) % max(len(own), 1)
        )
        groups = np.array(own, int)[np.argsort(phase)]
        tasks[worker, : len(own)] = np.stack(
            [work.bounds[groups], np.diff(work.bounds)[groups], groups, groups], 1
        )
        starts[worker, : len(own)] = np.cumsum(costs[groups]) - costs[groups]
    real = np.nonzero(tasks[..., 1] >= 0)
    order = np.lexsort((starts[real], tasks[real][:, 3]))
    tasks[real[0][order], real[1][order], 2] = np.arange(len(order)) % rows
    return tasks


@dataclass(frozen=True, eq=False)
class Sampling:
    tiles: HostArray  # (tiles, 4): first panel, A's panels, all panels, units
    panels: HostArray  # block rows and block columns
    parts: HostArray  # (tiles, units, 4, 3): line, B's panel, block or -1


@functools.lru_cache(64)
def sampling(layout: BlockLayout, workers: int) -> Sampling:
    """The packing, among those with bands of a few heights, that leaves the least to do."""
    ideal = (_capacity(layout.block) * 64 / layout.block / layout.density) ** 0.5
    heights = {
        max(1, min(round(ideal * f), layout.grid[0], 96)) for f in (0.3, 0.45, 0.6, 0.8, 1, 1.4)
    }

    def cost(packing: Sampling) -> float:
        _, _, panels, units = packing.tiles.T
        per_tile = panels + _UNIT_COST * units
        rounds = np.pad(per_tile, (0, -len(per_tile) % workers)).reshape(-1, workers)
        return float(rounds.sum(axis=0).max() + rounds.sum(axis=0).mean())

    capacity = _capacity(layout.block)
    while True:
        best = min((_pack(layout, h, capacity, workers) for h in sorted(heights)), key=cost)
        if best.tiles[:, 2].max() * layout.block <= _MOST_LINES:
            return best
        capacity = capacity * 3 // 4


def _capacity(block: int) -> int:
    """A tile's units, as registers allow."""
    return {16: 512, 32: 640}.get(block, 768) // block


def _ranks(sorted_keys: HostArray) -> HostArray:
    """Each key's position within its run of equal ones."""
    return np.arange(len(sorted_keys)) - np.searchsorted(sorted_keys, sorted_keys)


def _pack(layout: BlockLayout, height: int, most_units: int, workers: int) -> Sampling:
    """Cuts bands of `height` block rows, walked column by column, into units and then tiles."""
    block, (grid_rows, grid_columns) = layout.block, layout.grid
    places = _places(group_columns(layout.rows, layout.indices, grid_rows, height))[layout.rows]
    cells, cell = np.unique(places // height * grid_columns + layout.indices, return_inverse=True)
    # Within a band, columns that have the same rows come together, so a tile needs fewer rows.
    patterns = np.bincount(cell, 0.5 ** (places % height))
    keys = np.argsort(np.lexsort((patterns, cells // grid_columns)))[cell]
    # One entry for each strip of 16 rows, which is a warp's part.
    blocks = np.repeat(np.argsort(keys, kind="stable"), block // 16)
    strip, warp = np.arange(len(blocks)) % (block // 16), _ranks(keys[blocks]) % 4
    unit = np.cumsum(warp == 0) - 1

    # Tiles of equal cost, in whole waves. The halves of a block of 128 stay together.
    together = max(1, block // 64)
    item = unit // together
    items = int(item[-1]) + 1
    count = min(items, ceil_div(ceil_div(items * together, most_units), workers) * workers)
    costs = np.full(items, _UNIT_COST * together)
    costs += np.bincount(
        item, 1 / np.bincount(keys[blocks])[keys[blocks]]
    )  # its share of B's panel
    tiles_of_items = ((np.cumsum(costs) - costs / 2) * count / costs.sum()).astype(int)
    sizes = np.bincount(tiles_of_items, minlength=count)
    if not 0 < sizes.min() <= sizes.max() <= most_units // together:
        tiles_of_items = np.arange(items) * count // items
    tile = tiles_of_items[item]
    slot = unit - unit[np.searchsorted(tile, tile)]

    span = grid_rows + grid_columns
    wanted = tile * span + np.stack([layout.rows[blocks], grid_rows + layout.indices[blocks]])
    listed, position = np.unique(wanted.ravel(), return_inverse=True)
    firsts = np.searchsorted(listed, np.arange(count + 1) * span)
    row_panel, column_panel = position.reshape(2, -1) - firsts[tile]
    row_counts = np.searchsorted(listed, np.arange(count) * span + grid_rows) - firsts[:-1]
    unit_counts = np.bincount(tile[warp == 0], minlength=count)

    parts = np.full((count, _capacity(block), 4, 3), (0, 0, -1), np.int32)
    parts[tile, slot, :, 1] = column_panel[:, None]
    parts[tile, slot, warp, 0], parts[tile, slot, warp, 2] = row_panel * block + 16 * strip, blocks
    tiles = np.stack([firsts[:-1], row_counts, np.diff(firsts), unit_counts], axis=1)
    panels = np.where(listed % span < grid_rows, listed % span, listed % span - grid_rows)
    return Sampling(tiles.astype(np.int32), panels.astype(np.int32), parts)
