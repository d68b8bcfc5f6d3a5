"""Float32SimtMatmul: every config, option and view, checked exactly."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import VIEWS, in_parallel, integers, pairwise
from support.matmul_checks import check

import opkit
from opkit import Float32SimtMatmul, TensorSpec


def pick(op, backend, kernel, split):
    space = op.search_space(backend.target)
    return next(c for c in space if kernel in c and (c.split_k > 1) == split)


@pytest.mark.parametrize(("trans_a", "trans_b"), [(False, True), (True, False)])
def test_every_tile(backend, tier, trans_a, trans_b):
    op = Float32SimtMatmul(260, 264, 84, trans_a=trans_a, trans_b=trans_b)
    configs = [c for c in op.search_space(backend.target) if c.split_k == 1]
    assert {(8, 32), (128, 256), (256, 64)} <= {c.tile[:2] for c in configs}
    in_parallel(lambda config: check(op, backend, config), tier(configs, 12, start=5 * trans_a))


@pytest.mark.parametrize("shape", [(260, 47), (44, 261)])
def test_the_tile_of_48_lines(backend, tier, shape):
    for trans_a, trans_b in tier([*itertools.product((False, True), repeat=2)], 4):
        op = Float32SimtMatmul(*shape, 84, trans_a=trans_a, trans_b=trans_b)
        check(op, backend, next(c for c in op.search_space(backend.target) if 48 in c.tile))


def test_every_config(backend, tier):
    op = Float32SimtMatmul(3, 68, 1100, trans_b=True)
    space = op.search_space(backend.target)
    assert any("sweep" in c and c.split_k > 1 for c in space)
    in_parallel(lambda config: check(op, backend, config), tier(space, 16))


@pytest.mark.parametrize("kernel", ["tile", "sweep"])
def test_options_and_views_pairwise(backend, tier, kernel):
    shapes = {"tile": [(65, 33), (40, 132)], "sweep": [(1, 130), (4, 36), (77, 2)]}[kernel]

    def run(case):
        views = {name: case.pop(name) for name in ("a", "b", "out")}
        split, (alpha, beta) = case.pop("split"), case.pop("scales")
        op = Float32SimtMatmul(*case.pop("shape"), 141, alpha=alpha, beta=beta, **case)
        check(op, backend, pick(op, backend, kernel, split), **views)

    flags = False, True
    options = {"trans_a": flags, "trans_b": flags, "split": flags, "batch": (None, 3)}
    scales = (1, 0), (-2, 0.5)
    cases = pairwise(a=VIEWS, b=VIEWS, out=VIEWS, shape=shapes, scales=scales, **options)
    in_parallel(run, tier(cases, 12))


def test_random_sizes(backend):
    size = st.integers(1, 70)

    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(size, size, st.integers(1, 300))
    def run(m, n, k):
        check(Float32SimtMatmul(m, n, k), backend, a="padded", b="padded", out="padded")

    run()


def test_alignment_is_checked_on_every_call(backend):
    op = Float32SimtMatmul(32, 128, 128)
    check(op, backend)
    for view in ("offset", "odd pitch"):
        for operand in ("a", "b", "out"):
            check(op, backend, **{operand: view})


@pytest.mark.parametrize("shape", [(0, 5, 3), (5, 0, 3), (5, 3, 0), (1, 3, 0), (1, 1, 1)])
@pytest.mark.parametrize("beta", [0, 2])
def test_empty_and_single_sizes(backend, shape, beta):
    check(Float32SimtMatmul(*shape, beta=beta), backend)


def test_an_empty_result_compiles_nothing(backend, cold_cache):
    op = Float32SimtMatmul(4, 5, 6, batch=0)
    a, b = np.ones((0, 4, 6), "f4"), np.ones((0, 6, 5), "f4")
    assert op(a, b, backend=backend, tuning="full").shape == (0, 4, 5)
    assert not cold_cache.exists()


def test_sums_are_true_float32(backend):
    a, b = np.full((16, 256), 1 + 2**-12, "f4"), np.ones((256, 16), "f4")
    assert_array_equal(Float32SimtMatmul(16, 16, 256)(a, b, backend=backend), 256.0625)


def test_beta_zero_never_reads_out(backend):
    check(Float32SimtMatmul(65, 33, 17, alpha=3), backend)


@np.errstate(invalid="ignore")
def test_nan_and_infinity_stay_in_their_rows(backend, rng):
    a, b = integers(rng, 20, 19), np.ones((19, 21), "f4")
    a[3, 18], a[5, 0] = np.nan, np.inf
    assert_array_equal(Float32SimtMatmul(20, 21, 19)(a, b, backend=backend), a @ b)


def test_split_k_is_repeatable(backend, rng):
    op = Float32SimtMatmul(16, 20, 8192)
    a, b = rng.standard_normal((16, 8192), "f4"), rng.standard_normal((8192, 20), "f4")
    config = next(c for c in op.search_space(backend.target) if c.split_k >= 16)
    first = op(a, b, backend=backend, config=config)
    np.testing.assert_allclose(first, op.reference(a, b), atol=1e-3)
    for _ in range(5):
        assert_array_equal(op(a, b, backend=backend, config=config), first)


def test_broadcast_operands(backend, rng):
    import torch

    a, b = (
        torch.from_numpy(integers(rng, *s)).to(backend.torch_device) for s in ((9, 1), (1, 12, 7))
    )
    a, b = a.expand(4, 9, 12), b.expand(4, 12, 7)
    assert torch.equal(Float32SimtMatmul(9, 7, 12, batch=4)(a, b), a @ b)


def test_out_may_be_an_input(backend, rng):
    a, b = integers(rng, 150, 150), integers(rng, 150, 150)
    on_device = backend.to_device(b)
    Float32SimtMatmul(150, 150, 150)(backend.to_device(a), on_device, out=on_device)
    assert_array_equal(on_device.numpy(), a @ b)


@pytest.mark.parametrize("value", [5, 5.0, np.float64(5), np.int8(5)])
def test_a_scalar_may_be_any_real(backend, value):
    op, ones = Float32SimtMatmul(2, 2, 2, alpha=value), np.ones((2, 2), "f4")
    assert op == Float32SimtMatmul(2, 2, 2, alpha=5.0)
    assert_array_equal(op(ones, ones, backend=backend), 10)


def test_source_does_not_depend_on_sizes_or_scalars():
    target = opkit.Target.parse("cuda:sm_90a")
    one, other = Float32SimtMatmul(512, 256, 64), Float32SimtMatmul(77, 64, 4, alpha=2, beta=1)
    config = other.heuristics(target)
    assert one.source(target, config) == other.source(target, config)


def test_ranking_holds_back_only_the_largest_of_the_tiles_that_run_alone():
    """On an H100, 128 x 256 loses on large products, and 256 x 64 wins on this small one."""
    target = opkit.Target.parse("cuda:sm_90a")
    assert Float32SimtMatmul(24000, 6144, 2048).heuristics(target).tile != (128, 256, 16)
    promising = Float32SimtMatmul(1024, 1024, 1024, trans_b=True).search_space(target)[:8]
    assert (256, 64, 16) in [config.tile for config in promising]


def test_search_space_is_the_same_for_every_layout():
    target, op = opkit.Target.parse("cuda:sm_86"), Float32SimtMatmul(100, 300, 500)
    turned = [TensorSpec(s.shape, s.dtype, (1, s.shape[0]), 4) for s in op.specs.values()]
    assert set(op.specialize(*turned).search_space(target)) == set(op.search_space(target))


@pytest.mark.parametrize(
    "limits",
    [
        {"shared_bytes_per_block": 20_000},
        {"registers_per_thread": 128},
        {"threads_per_block": 128},
        {"max_grid": (2000, 1, 1)},
    ],
)
def test_only_configs_that_fit_are_offered(limits):
    import dataclasses

    op, full = Float32SimtMatmul(4096, 4096, 4096), opkit.Target.parse("cuda:sm_90a")
    small = dataclasses.replace(full, **limits)
    assert set() < set(op.search_space(small)) < set(op.search_space(full))
    for config in op.search_space(small):
        for launch in op.launches(small, config):
            launch.check(small)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"m": -1}, ValueError, "m must be at least 0, got -1"),
        ({"k": 2.5}, TypeError, "k must be an integer, got 2.5"),
        ({"batch": True}, TypeError, "batch must be an integer"),
        ({"trans_a": "no"}, TypeError, "trans_a must be True or False"),
        ({"alpha": "1"}, TypeError, "alpha must be a real number"),
        ({"beta": 1e40}, ValueError, "beta must be finite in float32"),
    ],
)
def test_bad_construction(arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        Float32SimtMatmul(**{"m": 1, "n": 1, "k": 1} | arguments)
    assert isinstance(caught.value, opkit.OpkitError)


@pytest.mark.parametrize("scales", [(1, 0), (0.3, -1.7)])
def test_verify_sees_one_dropped_step_and_lost_precision(rng, scales):
    op = Float32SimtMatmul(300, 200, 4096, alpha=scales[0], beta=scales[1], trans_b=True)
    real, whole = op.samples(rng)
    old = rng.standard_normal((300, 200), "f4")
    for sample in (real, whole):
        assert op.verify(op.reference(*sample, out=old).astype("f4"), *sample, out=old)

    dropped = op.reference(*whole, out=old)
    dropped[123, 45] -= op.alpha * whole[0][123, 77] * whole[1][45, 77]
    assert "wrong" in op.verify(dropped.astype("f4"), *whole, out=old).reason

    tf32 = [((x.view("u4") + 0x1000) & 0xFFFFE000).view("f4") for x in real]
    assert not op.verify(op.reference(*tf32, out=old).astype("f4"), *real, out=old)


def test_a_tile_with_edges_on_all_sides_reads_nothing_past_them(backend, tier):
    op = Float32SimtMatmul(5, 7, 45)
    configs = [c for c in op.search_space(backend.target) if max(c.tile[:2]) <= 64]
    views = "every other", "odd pitch"
    in_parallel(lambda config: check(op, backend, config, *views), tier(configs, 3))
