"""BlockSparseDot: every form, block size, tile and view, checked exactly."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import VIEWS, in_parallel, integers, pairwise
from support.sparse_checks import FORMS, check, ragged_layout

import opkit
from opkit import BlockLayout, BlockSparseDot
from opkit.ops.block_sparse.tables import look_up_table


@pytest.mark.parametrize(
    ("dtype", "form"), [("float32", FORMS[1]), ("float32", FORMS[4]), ("bfloat16", FORMS[0])]
)
def test_every_tile(backend, tier, dtype, form):
    op = BlockSparseDot(264, ragged_layout(128, (3, 3), (8, 16)), dtype=dtype, **form)
    space = [c for c in op.search_space(backend.target) if dtype == "float32" or c.kernel != "simt"]
    assert dtype == "float32" or len(space) > 10
    in_parallel(lambda config: check(op, backend, config), tier(space, 12))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_long_columns_are_cut_into_segments(backend, tier, rng, dtype):
    mask = rng.random((40, 3)) < [0.9, 0, 0.1]
    op = BlockSparseDot(7, BlockLayout.from_mask(mask, 16), dtype=dtype)
    space = [
        c for c in op.search_space(backend.target) if c.get("split_k", 1) > 1 and c.tile[0] < 32
    ]
    assert space
    in_parallel(lambda config: check(op, backend, config), tier(space, 4))
    x, values = (rng.standard_normal(o.spec.shape).astype(dtype) for o in op.inputs)
    results = {op(x, values, backend=backend, config=space[-1]).tobytes() for _ in range(4)}
    assert len(results) == 1


def test_segments_are_chosen_where_few_columns_would_leave_the_device_idle(rng):
    layout = BlockLayout.from_mask(rng.random((512, 8)) < 0.5, 64)
    for name in ("cuda:sm_80", "cuda:sm_90a"):
        target = opkit.Target.parse(name)
        assert BlockSparseDot(16, layout, dtype="float16").heuristics(target).split_k > 1


def skinny_cases(target):
    """Columns of no, few and more blocks than there are waves, and a ragged last one."""
    for i, (block, m) in enumerate(((32, 1), (64, 21), (96, 7), (128, 64))):
        mask = np.random.default_rng(i).random((4, 20)) < [[0.1], [0], [1], [0.5]]
        layout = BlockLayout.from_mask(mask, block, (4 * block - 3, 20 * block))
        op = BlockSparseDot(m, layout, transpose=True, dtype=("float16", "bfloat16")[i % 2])
        views = ("packed", "padded")[i // 2], "packed", ("odd pitch", "column-major")[i % 2]
        yield from ((op, c, views) for c in op.search_space(target) if c.kernel == "skinny")


def test_few_rows(backend, tier):
    in_parallel(lambda x: check(x[0], backend, *x[1:]), tier(skinny_cases(backend.target), 7))


def test_few_rows_on_mfma(cdna):
    op, config, views = [*skinny_cases(cdna.target)][-1]
    check(op, cdna, config, views)


def test_few_rows_wait_for_the_launch_before(cuda, rng):
    """Each product starts early, and reads the last one's output."""
    layout = BlockLayout.from_mask(np.roll(np.eye(64), 1, 0), 64)
    op = BlockSparseDot(64, layout, transpose=True, dtype="float16")
    config = next(c for c in op.search_space(cuda.target) if c.kernel == "skinny")
    host, eyes = integers(rng, 64, 4096).astype("f2"), np.tile(np.eye(64, dtype="f2"), (64, 1, 1))
    x, y, values = map(cuda.to_device, (host, 0 * host, eyes))
    there, back = (op.bind(a, values, out=b, config=config) for a, b in ((x, y), (y, x)))
    for _ in range(500):
        there(), back()
    assert_array_equal(x.numpy(), np.roll(host, 1000 * 64, 1))


@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.usefixtures("hopper_gpu")
def test_every_hopper_config_on_cuda(cuda, block):
    """Large enough for the ring to wrap, and for some workers to have several tiles."""
    layout = ragged_layout(block, (1152 // block, 640 // block), (0, 0))
    cases = []
    for i, form in enumerate(FORMS):
        op = BlockSparseDot(2200, layout, dtype=("float16", "bfloat16")[i % 2], **form)
        space = [config for config in op.search_space(cuda.target) if config.kernel == "wgmma"]
        assert op.heuristics(cuda.target) in space
        cases += [
            (op, config, ("packed",) * 3) for config in (space if i in (1, 4) else space[i::4])
        ]
        for views in ("column-major", "packed", "odd pitch"), ("padded", "packed", "reversed"):
            views = views[1::-1] + views[2:] if op.mode == "dsd" else views
            cases.append((op.clone(m=33 if i % 2 else 200), space[-1], views))
        cases.append((op.clone(m=72, out_dtype="float32"), space[-1], ("padded",) * 3))
    in_parallel(lambda case: check(case[0], cuda, *case[1:]), cases)


def test_block_sizes(backend, tier):
    """The GPU takes all 128 sizes, and the emulator one of each kind."""
    some = [1, 2, 3, 4, 5, 8, 12, 15, 16, 17, 24, 32, 33, 48, 64, 100, 127, 128]

    def run(block):
        dtype = ("float32", "bfloat16", "float16")[block % 3]
        op = BlockSparseDot(37, ragged_layout(block), dtype=dtype, **FORMS[block % 5])
        check(op, backend, views=("padded",) * 3)

    in_parallel(run, tier(some if backend.name == "cpu" else range(1, 129), 5, start=2))


def test_options_and_views_pairwise(backend, tier):
    def run(case):
        dtype, out_dtype = case["dtypes"]
        layout, form = ragged_layout(case["block"]), FORMS[case["form"]]
        op = BlockSparseDot(case["m"], layout, dtype=dtype, out_dtype=out_dtype, **form)
        check(op, backend, views=(case["first"], case["second"], case["out"]))

    dtypes = ("f4", None), ("f8", None), ("f2", "f4"), ("bfloat16", None)
    options = {"block": (6, 32, 64), "m": (1, 7, 33, 136), "form": range(5), "dtypes": dtypes}
    in_parallel(run, tier(pairwise(first=VIEWS, second=VIEWS, out=VIEWS, **options), 12))


@pytest.mark.parametrize("form", [FORMS[0], FORMS[1], FORMS[4]])
@pytest.mark.parametrize("pattern", ["first", "middle", "last", "one block", "none", "all"])
def test_empty_rows_and_columns(backend, pattern, form):
    mask = np.full((3, 3), pattern not in ("one block", "none"))
    if pattern in (places := ("first", "middle", "last")):
        mask[places.index(pattern)] = mask[:, places.index(pattern)] = False
    mask[1, 2] |= pattern == "one block"
    op = BlockSparseDot(9, BlockLayout.from_mask(mask, 16), **form)
    deepest = max(op.search_space(backend.target), key=lambda config: config.stages)
    assert deepest.stages > 3
    check(op, backend, deepest)
    check(op.clone(m=8, dtype="bfloat16"), backend)


@pytest.mark.parametrize(("m", "shape"), [(0, (32, 32)), (5, (0, 32)), (5, (32, 0))])
def test_empty_sizes(backend, m, shape):
    for form in FORMS[::2]:
        layout = BlockLayout.from_dense(np.ones(shape), 16)
        check(BlockSparseDot(m, layout, dtype="float16", **form), backend)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_a_nan_that_meets_only_absent_blocks_does_not_spread(backend, dtype):
    layout = BlockLayout.from_mask([[1, 0], [0, 1]], 16)
    x = np.ones((4, 32), dtype)
    x[:, 0] = np.nan
    out = BlockSparseDot(4, layout, dtype=dtype)(x, np.ones((2, 16, 16), dtype), backend=backend)
    assert np.isnan(out[:, :16]).all()
    assert_array_equal(out[:, 16:], 16)


def test_masks_of_equal_shape_and_count_share_source_but_not_results(backend):
    ops = [BlockSparseDot(8, BlockLayout.from_mask(m, 16)) for m in (np.eye(2), 1 - np.eye(2))]
    assert ops[0] != ops[1]
    config = ops[0].heuristics(backend.target)
    assert len({op.source(backend.target, config) for op in ops}) == 1
    for op in ops * 2:
        check(op, backend)


def test_a_new_batch_size_has_the_same_source_on_hopper():
    target = opkit.Target.parse("cuda:sm_90a")
    op = BlockSparseDot(8, ragged_layout(64, cut=(0, 0)), dtype="float16")
    for config in op.search_space(target):
        assert op.source(target, config) == op.clone(m=5000).source(target, config)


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
        ({"dtype": "int16"}, "dtype: expected"),
        ({"out_dtype": "float64"}, "float32 for float32 inputs, got float64"),
        ({"mode": "sdd", "transpose": True}, "transposed views"),
        ({"m": -2}, "m must be at least 0"),
    ],
)
def test_bad_construction(arguments, message):
    with pytest.raises(opkit.OpkitError, match=message):
        BlockSparseDot(**{"m": 1, "layout": ragged_layout(4)} | arguments)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("form", FORMS)
def test_verify_sees_one_wrong_element(rng, form, dtype):
    op = BlockSparseDot(100, ragged_layout(32), dtype=dtype, **form)
    for sample in op.samples(rng):
        result = op.reference(*sample).astype(dtype)
        assert op.verify(result, *sample)
    result.flat[5003] += 1
    assert not op.verify(result, *sample)
