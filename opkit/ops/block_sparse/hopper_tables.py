"""The tables that drive kernels/block_sparse/hopper.h."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...backends.common.numbers import ceil_div
from ...backends.common.spec import HostArray
from ...backends.common.symbolic import greater, lesser
from ...backends.runtime.launch import Struct, integer
from ...codegen.index import divisor
from ...sparsity.layout import BlockLayout, per_layout
from .grouping import group_columns, places

_READ_AHEAD = 4  # steps that the kernel reads at once, even past the last


@dataclass(frozen=True, eq=False)
class Steps:
    """The work of one tile row."""

    columns: HostArray  # (groups, size): the output block columns of each group, then spare ones
    records: HostArray  # (steps, pieces + 2), as SparseTables describes them
    bounds: HostArray  # group g has the steps from bounds[g] to bounds[g + 1]
    pieces: HostArray  # how many exist in each group


@per_layout
def steps(layout: BlockLayout, by_rows: bool, size: int, depth: int, block: int) -> Steps:
    """For groups of `size` block columns. A step has `depth` words of k, and a block `block`."""
    side = min(block, 64)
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


def ranked_groups(work: Steps, costs: HostArray) -> HostArray:
    """Each group's (first step, steps, 0, group), the most expensive first."""
    order = np.argsort(-costs, kind="stable")
    fields = work.bounds[order], np.diff(work.bounds)[order], 0 * order, order
    return np.stack(fields, axis=1).astype(np.int32)


def schedule(rows: int, costs: HostArray, workers: int, phase_rows: int) -> Struct:
    """The argument for kernels/block_sparse/schedule.h. `costs` are those of the groups."""
    groups, full_bands = len(costs), (rows - 1) // workers
    last = rows - full_bands * workers
    counts: list[int] = []
    for height, turns in (workers, groups), (last, ceil_div(last * groups, workers)):
        counts += height, turns, greater(1, lesser(turns, height // phase_rows))
    heavy = np.sum(2 * costs >= costs.min() + costs.max(), dtype=np.int32)
    return Struct(*map(divisor, counts), integer(full_bands), heavy)
