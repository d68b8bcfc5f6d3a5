"""The tables of the Hopper kernels, walked in NumPy as the kernels walk them."""

import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import Snippet, exhaustive, integers

from opkit import BlockLayout, BlockSparseDot, Config, Launch, Target
from opkit.ops.block_sparse import hopper_tables
from opkit.ops.block_sparse.grouping import group_columns

HOPPER = Target.parse("cuda:sm_90a")


def skewed_layout(rng, block, grid):
    density = rng.random((grid[0], 1)) * rng.random(grid[1])
    return BlockLayout.from_mask(rng.random(grid) < density, block)


def hopper_configs(op):
    configs = [config for config in op.search_space(HOPPER) if config.kernel == "wgmma"]
    assert configs
    return configs


@dataclass(frozen=True)
class Scheduled(Snippet):
    """Each worker's first tiles, by the kernel's own schedule."""

    counts: tuple = ()

    def launches(self, target, config):
        rows, costs, *rest = self.counts
        arguments = *self.arguments, hopper_tables.schedule(rows, np.array(costs), *rest)
        return [Launch("snippet", self.counts[2], 1, arguments)]


def scheduled(rows, groups, workers, phase_rows=1):
    """Each worker's (row, rank) pairs. `groups` is their costs, or a count of equal ones."""
    most, costs = 1024, tuple(groups) if np.ndim(groups) else (1,) * groups
    body = f"""auto* tiles = reinterpret_cast<opkit::Schedule::Tile*>(out) + blockIdx.x * {most};
    for (int i = 0; i < {most}; ++i) tiles[i] = s.tile(blockIdx.x, i);"""
    options = {
        "prelude": '#include "opkit/block_sparse/schedule.h"',
        "parameters": ", opkit::Schedule s",
    }
    op = Scheduled(
        body, 2 * most * workers, "int32", counts=(rows, costs, workers, phase_rows), **options
    )
    lists = op.on_range("cpu").reshape(workers, most, 2)
    counts = (lists[..., 1] >= 0).sum(axis=1)
    assert all((own[count:, 1] < 0).all() for own, count in zip(lists, counts, strict=True))
    return [own[:count] for own, count in zip(lists, counts, strict=True)]


def walk_steps(op, config, x, values):
    tables, block = op.constants(HOPPER, config), op.layout.block
    (m, n, _), side = config.tile, min(block, 64)
    m *= config.cluster
    out = np.full(op.specs["out"].shape, np.nan, "f4")
    height = -(-op.m // m)
    for tiles in scheduled(height, len(tables["groups"]), min(7, height * len(tables["groups"]))):
        for row, rank in tiles:
            first, steps, _, group = tables["groups"][rank]
            rows = x[row * m : (row + 1) * m]
            sums = np.zeros((n // block, len(rows), block), "f4")
            for step in range(first, first + steps):
                *weights, k, counts = tables["steps"][step]
                coming = (tables["steps"][step : step + 4, :-2] >= 0).sum(axis=1)
                assert [counts >> 8 * i & 255 for i in range(4)] == coming.tolist()
                for piece in np.flatnonzero(np.array(weights) >= 0):
                    at, w = k + piece // len(sums) * side, values[weights[piece]]
                    w = (w.T if op.transpose else w)[at % block : at % block + side]
                    sums[piece % len(sums)] += rows[:, at : at + side] @ w
            for column, part in zip(tables["columns"][group], sums, strict=True):
                into = out[row * m : (row + 1) * m, column * block : (column + 1) * block]
                assert np.isnan(into).all(), "written twice"
                into[...] = part[:, : into.shape[1]]
    return out


@pytest.mark.parametrize("block", [64, *exhaustive(16, 32, 128)])
@pytest.mark.parametrize("transpose", [False, True])
def test_steps_and_schedule_make_the_product(rng, block, transpose):
    layout = skewed_layout(rng, block, (640 // block, 384 // block))
    op = BlockSparseDot(520, layout, transpose=transpose, dtype="bfloat16")
    x, values = (integers(rng, *operand.spec.shape) for operand in op.inputs)
    for config in hopper_configs(op):
        assert_array_equal(walk_steps(op, config, x, values), op.reference(x, values), str(config))


@pytest.mark.parametrize("block", [32, *exhaustive(16, 64, 128)])
@pytest.mark.parametrize("pattern", ["skewed", "diagonal", "full", "one block"])
def test_sampled_tiles_cover_each_strip_once(rng, block, pattern):
    masks = {"diagonal": np.eye(3000), "full": np.ones((70, 50)), "one block": [[0, 1]]}
    layout = skewed_layout(rng, block, (90, 70))
    layout = BlockLayout.from_mask(masks[pattern], block) if pattern in masks else layout
    op = BlockSparseDot(64, layout, mode="sdd", dtype="bfloat16")
    tables, seen = op.constants(HOPPER, hopper_configs(op)[0]), []
    for (first, rows, panels, units), parts in zip(tables["tiles"], tables["parts"], strict=True):
        assert panels <= 128
        assert 2 * 64 * block * panels < HOPPER.shared_bytes_per_block
        assert (parts[units:, :, 2] < 0).all()
        assert (parts[:, :, 1] == parts[:, :1, 1]).all()  # one instruction has one B
        line, column, index = parts[parts[..., 2] >= 0].T
        own = tables["panels"][first : first + panels]
        assert_array_equal(own[:rows][line // block], layout.rows[index])
        assert_array_equal(own[rows:][column - rows], layout.indices[index])
        seen.append(index * block + line % block)
    assert_array_equal(np.sort(np.concatenate(seen)), np.arange(0, layout.blocks * block, 16))


def test_the_schedule_balances_a_skewed_mask(rng):
    steps = hopper_tables.steps(skewed_layout(rng, 64, (64, 64)), True, 2, 64, 64)
    costs = np.diff(steps.bounds) + 1.0
    ranked = costs[hopper_tables.ranked_groups(steps, costs)[:, 3]]
    loads = np.array([ranked[tiles[:, 1]].sum() for tiles in scheduled(32, ranked, 132)])
    assert costs.max() > 3 * costs.min()
    assert loads.max() < 1.05 * loads.mean()


def test_the_workers_with_the_few_heavy_tiles_get_the_lightest_of_each_later_turn():
    costs = np.array([20, *np.linspace(8, 1, 15)])
    assert scheduled(2, costs, 8)[0][:, 1].tolist() == [0, 7, 11, 15]


def test_columns_with_the_same_pattern_are_grouped(rng):
    kinds = rng.permutation(np.repeat(np.arange(6), 4))
    columns, inputs = np.nonzero((rng.random((6, 50)) < 0.3)[kinds])
    grouped = kinds[group_columns(columns, inputs, 24, 4)]
    assert (grouped == grouped[:, :1]).all()


def test_the_schedule_has_each_tile_once(rng):
    for rows, groups, most in rng.integers(1, (300, 40, 140), (150, 3)).tolist():
        workers = min(max(most, rows * groups // 900 + 1), rows * groups)
        costs = rng.random(groups) ** rng.integers(20)
        lists = scheduled(rows, costs, workers, 1 << rng.integers(6).item())
        tiles = np.concatenate(lists)
        assert_array_equal(np.sort(tiles[:, 0] * groups + tiles[:, 1]), np.arange(rows * groups))
        assert np.ptp([*map(len, lists)]) <= 1


@pytest.mark.parametrize(("rows", "groups"), [(16, 16), (8, 32), (32, 64), (60, 9), (200, 16)])
def test_the_schedule_keeps_the_workers_near_the_same_rows(rows, groups):
    first_rows = {own[0, 0] for own in scheduled(rows, groups, 66)}
    assert len(first_rows) <= 2 * 66 / groups + 1


@pytest.mark.parametrize(("regular", "workers"), [(True, 128), (False, 132)])
def test_tiles_of_one_cost_take_no_more_workers_than_their_turns_need(regular, workers):
    mask = np.ones((32, 32), bool)
    mask[0, 0] = regular
    op = BlockSparseDot(4096, BlockLayout.from_mask(mask, 128), dtype="bfloat16")
    (launch,) = op.launches(HOPPER, Config(kernel="wgmma", tile=(256, 128, 64), cluster=1))
    assert launch.grid == (workers, 1, 1)


def test_tables_do_not_depend_on_the_rows_and_live_as_long_as_their_layout(rng):
    op = BlockSparseDot(300, skewed_layout(rng, 64, (9, 9)), dtype="bfloat16")
    config = hopper_configs(op)[0]
    tables, others = (op.clone(m=m).constants(HOPPER, config) for m in (300, 70_000))
    np.testing.assert_equal(tables, others)
    assert tables["steps"] is others["steps"]
    steps = weakref.ref(tables["steps"])
    del op, tables, others
    assert steps() is None
