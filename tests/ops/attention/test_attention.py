"""Attention's results. The cases share a few binaries, since compiling is most of their time."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import exhaustive, in_parallel, pairwise
from support.amd import emulator as amd_emulator
from support.attention import Case
from support.hopper import emulator, small_emulator

import opkit
from opkit.testing import check_operator

SMALL = Case((2, 4, 2, 70, 100, 24), block=(32, 16), density=0.6, segmented=True, scale=0.3)
PLAIN = Case((1, 2, 1, 130, 130, 64), "bfloat16")
HOPPER = Case((1, 2, 1, 200, 330, 64), density=0.6, block=(64, 32), segmented=True)


def like(case, **changes):
    return dataclasses.replace(case, **changes)


def sized(case, *sizes, **changes):
    return like(case, shape=(*sizes, case.shape[-1]), **changes)


@pytest.fixture(params=["emulated", "cuda"])
def hopper(request):
    if request.param == "emulated":
        return small_emulator(processors=1)
    return request.getfixturevalue("hopper_gpu")


CONDITIONS = {
    "all at once": like(SMALL, causal=True, window=40),
    "a window on both sides": like(SMALL, window=9, shared_mask=True),
    "more queries than keys": sized(SMALL, 1, 3, 3, 90, 37, causal=True),
    "no block at all": like(SMALL, density=0),
    "a negative scale": like(SMALL, scale=-0.5),
    "a scale of zero": like(SMALL, scale=0.0, causal=True),
    "one query, with split keys": sized(SMALL, 2, 4, 2, 1, 1025, causal=True),
    "few queries that share tiles": sized(SMALL, 1, 7, 1, 5, 600, causal=True, shared_mask=True),
    "few queries in a window": sized(SMALL, 1, 2, 2, 16, 900, window=300, density=1),
    "a single key": sized(SMALL, 1, 2, 1, 1, 1, density=1),
    "no condition": PLAIN,
    "causal": like(PLAIN, causal=True),
    "a window of one": like(PLAIN, window=1),
    "a vast window": sized(PLAIN, 1, 1, 1, 17, 70, window=2**70),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_the_conditions_combine(backend, name):
    CONDITIONS[name].check(CONDITIONS[name].run(backend))


def far_documents(case, queries, keys):
    """The ids of the keys come in no order, and each lies in several distant runs."""
    case, rng = sized(case, 2, 1, 1, queries, keys, density=1), np.random.default_rng(1)
    runs = np.where(np.arange(keys) % 8000 < 1100, np.arange(keys) // 300 % 5 - 1, 9)
    ids = np.sort(rng.integers(-1, 4, (2, queries)))
    case.segments = ids.astype("int32"), np.stack([runs, runs[::-1]]).astype("int32")
    return case


@pytest.mark.parametrize(("queries", "keys"), [(600, 1500), (3, 17_000)])
def test_documents_that_lie_far_apart(backend, queries, keys):
    case = far_documents(SMALL, queries, keys)
    case.check(case.run(backend))


def test_documents_that_lie_far_apart_on_hopper(hopper):
    case = far_documents(HOPPER, 530, 1300)
    case.check(case.run(hopper))


@pytest.mark.parametrize(
    "sizes", [(0, 2, 1, 5, 5), (1, 2, 1, 0, 40), (1, 2, 1, 40, 0), (1, 2, 1, 1, 0)]
)
def test_empty_arrays(backend, sizes):
    case = sized(SMALL, *sizes)
    out, lse, *gradients = case.run(backend)
    assert [x.shape for x in (out, *gradients)] == [
        x.shape for x in (case.q, case.q, case.k, case.v)
    ]
    assert not any(x.any() for x in (out, *gradients))
    assert (lse == -np.inf).all()


def test_ids_beyond_32_bits_are_told_apart(backend):
    case = like(SMALL)
    case.segments = tuple(np.where(x < 0, x, (x.astype(np.int64) + 1) << 32) for x in case.segments)
    case.check(case.operator()(*case.inputs, backend=backend))


def assert_no_nan_spreads(case, backend, queries, keys):
    """A NaN in these `keys` leaves these `queries` alone, and the reverse."""
    expected = case.expected()
    case.k[:, :, keys] = case.v[:, :, keys] = np.nan
    out, lse, dq, _, _ = case.run(backend)
    case.check([x[:, :, queries] for x in (out, lse, dq)], [x[:, :, queries] for x in expected])
    assert np.isnan(out).any()


def spread_cases(case):
    masked, window = (
        like(case, density=1, segmented=False),
        like(case, density=None, segmented=False),
    )
    masked.mask[:, :, : 64 // np.ravel(case.block)[0], : 64 // np.ravel(case.block)[-1]] = False
    yield masked, slice(0, 64), slice(0, 64)
    yield like(window, causal=True), slice(0, 64), slice(64, 128)
    yield like(window, window=1), slice(64, 128), slice(0, 64)
    documents = like(case, density=None, segmented=True)
    for ids in documents.segments:
        ids[:] = np.arange(128) // 64
        ids[:, 60:64] = -1
    yield documents, slice(0, 64), slice(64, 128)


@pytest.mark.parametrize("index", [1, 2, *exhaustive(0, 3)])
def test_a_nan_in_a_skipped_block_does_not_spread(backend, index):
    case, *lines = [*spread_cases(sized(PLAIN, 1, 1, 1, 128, 128))][index]
    assert_no_nan_spreads(case, backend, *lines)


@pytest.mark.parametrize("index", [1, 2, *exhaustive(0, 3)])
def test_nor_within_one_of_hoppers_tiles(hopper, index):
    case, *lines = [*spread_cases(sized(PLAIN, 1, 1, 1, 128, 128))][index]
    assert_no_nan_spreads(case, hopper, *lines)


HOPPER_CASES = {
    "all at once": like(HOPPER, causal=True, window=150),
    "tasks with no step": sized(HOPPER, 2, 2, 2, 130, 70, density=0.3, causal=True),
    "more steps than the ring has barriers": sized(HOPPER, 1, 1, 1, 64, 2500, density=0.9),
    "two consumers": sized(PLAIN, 1, 4, 2, 257, 300, causal=True),
    "two consumers in a window": sized(PLAIN, 1, 1, 1, 400, 400, window=70),
    "one query": sized(PLAIN, 1, 4, 2, 1, 300, causal=True),
}


@pytest.mark.parametrize("name", HOPPER_CASES)
def test_hopper(hopper, name):
    case = HOPPER_CASES[name]
    assert case.operator().heuristics(hopper.target).kernel == "wgmma"
    case.check(case.run(hopper))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 2, 1, 260, 400, 128), block=128, density=0.7, causal=True),
        Case((1, 2, 2, 130, 300, 64), "bfloat16", density=0.6, segmented=True, window=120),
        Case((1, 1, 1, 130, 200, 128), block=(128, 16), density=0.5),
    ],
    ids=["128", "64", "128 x 16"],
)
def test_every_hopper_config(hopper, case):
    expected = case.expected()
    spaces = [case.operator(backward=b).search_space(hopper.target) for b in (False, True)]
    forward, backward = ([c for c in space if c.kernel == "wgmma"] for space in spaces)
    pairs = [(config, backward[i % len(backward)]) for i, config in enumerate(forward)]
    pairs += [(forward[0], config) for config in backward[len(forward) :]]
    for results in in_parallel(lambda pair: case.run(hopper, *pair), pairs):
        case.check(results, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", [HOPPER_CASES["all at once"], HOPPER_CASES["two consumers"]])
def test_hopper_has_no_race_or_stray_access(case):
    case.check(case.run(emulator(checking=True)))


@pytest.mark.parametrize("arch", ["gfx942", *exhaustive("gfx908")])
def test_mfma(arch):
    for name in "all at once", "few queries that share tiles":
        CONDITIONS[name].check(CONDITIONS[name].run(amd_emulator(arch)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("size", "block"),
    [(8, 16), (72, 128), (128, 32), (136, (16, 128)), (200, (128, 32)), (256, 64)],
)
def test_head_sizes_and_blocks(backend, size, block):
    case = Case((1, 2, 1, 140, 150, size), "bfloat16", block, density=0.7, causal=True)
    case.check(case.run(backend))


@pytest.mark.exhaustive
def test_the_widest_head_fits_amds_shared_memory():
    case = Case((1, 1, 1, 40, 50, 256), "bfloat16", causal=True)
    case.check(case.run(amd_emulator("gfx90a")))


def test_random_problems(backend):
    for setting in pairwise(
        queries=(1, 16, 17, 65), keys=(15, 64, 300), group=(1, 3), causal=(0, 1), window=(None, 20)
    ):
        sizes = 1, 2 * setting.pop("group"), 2, setting.pop("queries"), setting.pop("keys")
        case = sized(SMALL, *sizes, **setting, shared_mask=sizes[3] % 2)
        case.check(case.run(backend))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("queries", [3, 40])
def test_check_operator(backend, backward, queries):
    op = sized(SMALL, 2, 2, 1, queries, 260, causal=True).operator(backward=backward)
    check_operator(op, backend, max_configs=2, rtol=4e-3, targets=["cuda:sm_80", "hip:gfx908"])


def test_lines_before_heads(backend):
    case, expected = SMALL, SMALL.run(backend)
    q, k, v, d_out = (x.swapaxes(1, 2).copy() for x in (case.q, case.k, case.v, case.d_out))
    op = case.operator().clone(q=q, k=k, heads_first=False)
    out, lse = op(q, k, v, *case.inputs[3:], backend=backend)
    more = *case.inputs[3:], out, lse, d_out, case.d_lse
    gradients = op.clone(backward=True)(q, k, v, *more, backend=backend)
    for got, wanted in zip((out, *gradients), (expected[0], *expected[2:]), strict=True):
        assert_array_equal(got.swapaxes(1, 2), wanted)
    assert op.verify((out, lse), q, k, v, *case.inputs[3:])


def check_far_apart(backend, case):
    """With each of q, k, v and the mask in turn, the second batch entry starts past 2^31."""
    arrays = [backend.to_device(x) if np.ndim(x) else x for x in case.inputs]
    for i, host in enumerate(case.inputs[:4]):
        # Only the rows' own pages are ever touched.
        whole = backend.empty((2, 1, 2**25 + 64, 64), host.dtype)
        spread = whole[:, :, : host.shape[2], : host.shape[3]]
        spread.copy_from(host)
        inputs = *arrays[:i], spread, *arrays[i + 1 :]
        results = case.operator()(*inputs)
        given = map(backend.to_device, (case.d_out, case.d_lse))
        gradients = case.operator(backward=True)(*inputs, *results, *given)
        case.check([x.numpy() for x in (*results, *gradients)])
        del whole, spread, inputs
        backend.trim()


def test_strides_past_2_to_the_31(backend):
    check_far_apart(backend, sized(SMALL, 2, 1, 1, 20, 20, density=1))


@pytest.mark.exhaustive
def test_strides_past_2_to_the_31_on_hopper(hopper):
    check_far_apart(hopper, Case((2, 1, 1, 70, 130, 64), density=1))


@pytest.mark.parametrize("backward", [False, True])
def test_verify_takes_the_reference_and_sees_one_wrong_row(rng, backward):
    op = SMALL.operator(backward=backward)
    (inputs,) = op.samples(rng)
    exact = op.reference(*inputs)
    results = [x.astype(operand.dtype) for x, operand in zip(exact, op.outputs, strict=True)]
    assert op.verify(results, *inputs)
    for result in results:
        row = np.unravel_index(np.argmax(result), result.shape)[:3]
        result[row] *= 1.02
        assert not op.verify(results, *inputs)
        result[row] /= 1.02


def test_the_reference_is_attention():
    case = CONDITIONS["all at once"]
    out, lse = case.operator().reference(*case.inputs)
    more = out, lse, case.d_out, case.d_lse
    gradients = case.operator(backward=True).reference(*case.inputs, *more)
    for got, wanted in zip((out, lse, *gradients), case.expected(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-12)


def test_a_layout_serves_as_the_mask(backend):
    case = Case((1, 2, 1, 70, 100, 64), block=32, density=0.5, shared_mask=True)
    layout = opkit.BlockLayout.from_mask(case.mask[0, 0], 32)
    case.check([opkit.attention(case.q, case.k, case.v, layout, backend=backend)])
