"""The tables that drive kernels/hopper_block_sparse.h."""

from __future__ import annotations

import functools
import heapq
from dataclasses import dataclass

import numpy as np

from ...backends.spec import HostArray, ceil_div
from ...layout import BlockLayout
from .grouping import group_columns, places

_READ_AHEAD = 4  # steps that the kernel reads at once, even past the last
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True, eq=False)
class Steps:
    """The work of one tile row. It does not depend on m."""

    columns: HostArray  # (groups, size): the output block columns of each group, then spare ones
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
    group, member = np.divmod(places(columns)[outputs[weights]], size)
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
    """(turns + 2, workers, 4): each worker's (first step, steps, row, group), then end marks.

    Balancing fixes only the groups of a worker's tiles. Rows are dealt out afterwards in order of
    starting time, so that all workers are at nearly the same rows of x at any moment.
    """
    shares = _balance(costs, rows, workers)
    tasks = np.full((max(map(len, shares)) + 2, workers, 4), (0, -1, 0, 0), np.int32)
    starts, lengths = np.zeros(tasks.shape[:2]), np.diff(work.bounds)
    for worker, share in enumerate(shares):
        groups = _staggered(np.array(share, int), worker)
        tasks[: len(share), worker] = np.stack(
            [work.bounds[groups], lengths[groups], groups, groups], 1
        )
        starts[: len(share), worker] = np.cumsum(costs[groups]) - costs[groups]
    turn, worker_of = real = np.nonzero(tasks[..., 1] >= 0)
    order = np.lexsort((starts[real], tasks[real][:, 3]))
    tasks[turn[order], worker_of[order], 2] = np.arange(len(order)) % rows
    return tasks


def _balance(costs: HostArray, rows: int, workers: int) -> list[list[int]]:
    """Each tile goes to the least loaded worker, dearest first."""
    loads = [(0.0, worker) for worker in range(workers)]
    shares: list[list[int]] = [[] for _ in range(workers)]
    for group in np.argsort(-costs, kind="stable").tolist():
        cost = float(costs[group])
        for _ in range(rows):
            load, worker = loads[0]
            heapq.heapreplace(loads, (load + cost, worker))
            shares[worker].append(group)
    return shares


def _staggered(groups: HostArray, worker: int) -> HostArray:
    """An order, different for each worker, that spreads every group's tiles over the launch."""
    if len(groups) <= 8:
        return np.roll(groups, worker)
    return groups[np.argsort((np.arange(len(groups)) - worker) * _GOLDEN_RATIO % 1)]
