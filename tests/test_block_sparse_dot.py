import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import VIEWS, Guarded, in_parallel, integers, pairwise

import opkit
from opkit import BlockLayout, BlockSparseDot
from opkit.ops.block_sparse.tables import look_up_table


def ragged_layout(block, grid=(5, 4), cut=(1, 3)):
    mask = np.random.default_rng(block).random(grid) < 0.6
    mask[:, 1], mask[2, :], mask[-1, -1] = False, False, True
    shape = [count * block - min(less, block - 1) for count, less in zip(grid, cut, strict=True)]
    return BlockLayout.from_mask(mask, block, shape)


def check(op, backend, config=None, x="packed", values="packed", out="packed"):
    rng, layout = np.random.default_rng(2), op.layout
    host = integers(rng, *op.specs["x"].shape)
    packed = layout.pack(integers(rng, *layout.shape), drop=True)
    w = layout.unpack(packed)
    packed[layout.pack(np.ones(layout.shape), drop=True) == 0] = np.nan  # the ragged padding
    inputs = Guarded(backend, host, x, np.nan), Guarded(backend, packed, values, np.nan)
    result = Guarded(backend, np.full(op.specs["out"].shape, np.nan, "f4"), out)
    op(*(guarded.array for guarded in inputs), out=result.array, config=config)
    expected = host @ (w.T if op.transpose else w)
    assert_array_equal(result.read(), expected, f"{op} {config}")
    assert_array_equal(op.reference(host, packed), expected)


@pytest.mark.parametrize("transpose", [False, True])
def test_every_config(backend, transpose):
    op = BlockSparseDot(270, ragged_layout(128, (4, 3), (4, 8)), transpose=transpose)
    in_parallel(lambda config: check(op, backend, config), op.search_space(backend.target))


def test_block_sizes(backend):
    """The GPU takes all 128 sizes, and the emulator one of each kind."""
    some = [1, 2, 3, 4, 5, 8, 12, 15, 16, 17, 24, 32, 33, 48, 64, 100, 127, 128]

    def run(block):
        transpose = block % 3 == 0
        op = BlockSparseDot(37, ragged_layout(block), transpose=transpose)
        check(op, backend, x="padded", out="padded")

    in_parallel(run, some if backend.name == "cpu" else range(1, 129))


def test_options_and_views_pairwise(backend):
    def run(case):
        layout = ragged_layout(case.pop("block"))
        check(
            BlockSparseDot(case.pop("m"), layout, transpose=case.pop("transpose")), backend, **case
        )

    options = {"block": (6, 32, 64), "m": (1, 7, 33, 140), "transpose": (False, True)}
    in_parallel(run, pairwise(x=VIEWS, values=VIEWS, out=VIEWS, **options))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("pattern", ["first", "middle", "last", "one block", "none", "all"])
def test_empty_rows_and_columns(backend, pattern, transpose):
    mask = np.full((3, 3), pattern not in ("one block", "none"))
    if pattern in (places := ("first", "middle", "last")):
        mask[places.index(pattern)] = mask[:, places.index(pattern)] = False
    mask[1, 2] |= pattern == "one block"
    op = BlockSparseDot(9, BlockLayout.from_mask(mask, 16), transpose=transpose)
    deepest = max(op.search_space(backend.target), key=lambda config: config.stages)
    assert deepest.stages > 3
    check(op, backend, deepest)


@pytest.mark.parametrize(("m", "shape"), [(0, (32, 32)), (5, (0, 32)), (5, (32, 0))])
def test_empty_sizes(backend, m, shape):
    check(BlockSparseDot(m, BlockLayout.from_dense(np.ones(shape), 16)), backend)


def test_a_nan_that_meets_only_absent_blocks_does_not_spread(backend):
    layout = BlockLayout.from_mask([[1, 0], [0, 1]], 16)
    x = np.ones((4, 32), "f4")
    x[:, 0] = np.nan
    out = BlockSparseDot(4, layout)(x, np.ones((2, 16, 16), "f4"), backend=backend)
    assert np.isnan(out[:, :16]).all()
    assert_array_equal(out[:, 16:], 16)


def test_masks_of_equal_shape_and_count_share_source_but_not_results(backend):
    ops = [BlockSparseDot(8, BlockLayout.from_mask(m, 16)) for m in (np.eye(2), 1 - np.eye(2))]
    assert ops[0] != ops[1]
    config = ops[0].heuristics(backend.target)
    assert len({op.source(backend.target, config) for op in ops}) == 1
    for op in ops * 2:
        check(op, backend)


def test_the_table():
    layout = BlockLayout.from_mask([[0, 1, 0], [1, 1, 0]], 4)
    headers = [11, 2, 1, 9, 1, 0, 15, 0, 2]
    assert look_up_table(layout, False).tolist() == [*headers, 1, 1, 0, 0, 1, 2, 0, 0]
    assert look_up_table(layout, True).tolist() == [8, 2, 1, 6, 1, 0, 1, 0, 0, 1, 1, 2, 0, 0]


def test_the_table_is_uploaded_once_and_is_all_the_extra_memory(backend):
    layout = BlockLayout.from_mask(np.tri(7), 16)
    values = backend.empty(layout.values_shape, "f4")
    calls = [(m, *(backend.empty((m, 112), "f4") for _ in range(2))) for m in (1, 40, 300)]
    backend.trim()
    before = backend.memory_stats().in_use
    for m, x, out in calls:
        BlockSparseDot(m, BlockLayout.from_mask(np.tri(7), 16))(x, values, out=out)
    assert backend.memory_stats().peak - before == look_up_table(layout, False).nbytes
    backend.trim()
    assert backend.memory_stats().in_use == before


def test_dense_weights_in_place_of_values():
    op, w = BlockSparseDot(2, BlockLayout.from_mask(np.eye(2), 4)), np.ones((8, 8), "f4")
    with pytest.raises(ValueError, match=r"values: expected shape \(2, 4, 4\), got \(8, 8\)"):
        op(np.ones((2, 8), "f4"), w)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layout": np.eye(2)}, "layout: expected a BlockLayout"),
        ({"mode": "ddd"}, "mode: expected"),
        ({"dtype": "int8"}, "dtype: expected"),
        ({"m": -2}, "m must be at least 0"),
    ],
)
def test_bad_construction(arguments, message):
    with pytest.raises(opkit.OpkitError, match=message):
        BlockSparseDot(**{"m": 1, "layout": ragged_layout(4)} | arguments)


@pytest.mark.parametrize("transpose", [False, True])
def test_verify_sees_one_wrong_element(rng, transpose):
    op = BlockSparseDot(100, ragged_layout(32), transpose=transpose)
    for sample in op.samples(rng):
        result = op.reference(*sample).astype("f4")
        assert op.verify(result, *sample)
    result[50, 3] += 1
    assert not op.verify(result, *sample)
