"""GroupedGemm and grouped_matmul, exactly, on small integers."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import VIEWS, exhaustive, in_parallel, integers
from support.grouped_checks import ENDS, GROUPS, ROWS, group_of_each, with_wgmma
from support.matmul_checks import configs, emulator, everything, one_of_each, run_guarded

import opkit
from opkit import GroupedGemm, TensorSpec, grouped_matmul
from opkit.testing import check_operator

FORMS = {
    "m": GroupedGemm(ROWS, 136, 72, GROUPS, trans_b=True),
    "k": GroupedGemm(136, 72, ROWS, GROUPS, ragged="k", trans_a=True, dtype="bfloat16"),
}


def check(op, backend, config=None, ends=ENDS["ragged"], views=("packed",) * 3):
    """Rows of no group hold NaN."""
    rng = np.random.default_rng(0)
    a, b, _, *extras, old = (integers(rng, *spec.shape) for spec in op.specs.values())
    left, right = a.T if op.trans_a else a, b.swapaxes(-1, -2) if op.trans_b else b
    owner = group_of_each(ends, op.m if op.ragged == "m" else op.k)
    masks = owner == np.arange(op.groups)[:, None]
    sums = left @ right if op.ragged == "m" else (left * masks[:, None]) @ right
    if op.epilogue:
        sums = np.maximum(sums + extras[0], 0) * extras[1] - extras[2]
    if op.ragged == "m":
        expected, left[owner < 0] = (sums * masks[..., None]).sum(0), np.nan
    else:
        expected, left[:, owner < 0], right[owner < 0] = sums, np.nan, np.nan
    hosts = [a, b, np.array(ends, np.int32), *extras]
    assert_array_equal(op.reference(*hosts), expected)
    views = *views[:2], "offset", *["packed"] * len(extras), views[2]
    run_guarded(op, backend, config, hosts, old * np.nan, views, expected)


def fused(op):
    shapes = (op.groups, 1, op.n), (op.groups, 1, 1), (op.m, op.n)
    specs = map(TensorSpec, shapes, ("float16", "float32", "int8"))
    return op.clone(epilogue=everything, epilogue_operands=[*specs])


@pytest.mark.parametrize("ragged", FORMS)
def test_any_ends(backend, ragged):
    for config, ends in itertools.product(one_of_each(FORMS[ragged], backend), ENDS.values()):
        check(FORMS[ragged], backend, config, ends)


@pytest.mark.parametrize("checking", [False, *exhaustive(True)])
@pytest.mark.parametrize("ragged", FORMS)
def test_any_ends_in_hopper_s_clusters(backend, ragged, checking):
    op, backend = FORMS[ragged], with_wgmma(backend, checking)
    config = configs(op, backend, tile=(128, 64, 64), cluster=2)[0]
    for ends in [*ENDS.values()][: 1 if checking else None]:
        check(op, backend, config, ends)


@pytest.mark.parametrize("kernel", ["mfma", "simt"])
def test_amd(kernel, tier):
    """In the last two, the groups divide the fastest axis."""
    turned = (
        FORMS["m"].clone(m=296, trans_a=True),
        FORMS["k"].clone(k=296, trans_a=False, trans_b=True),
    )
    for op in tier([fused(FORMS["m"]), FORMS["k"], *turned], 4, 3 * (kernel == "mfma")):
        check(op, emulator(kernel), configs(op, emulator(kernel), kernel=kernel)[0])


@pytest.mark.exhaustive
def test_every_wgmma_config(backend):
    """The forms and the orientations take turns."""
    ops = [FORMS["m"], FORMS["k"], FORMS["m"].clone(trans_b=False)]
    backend = with_wgmma(backend)
    ops = [op.clone(m=ROWS) for op in ops]
    for i, config in enumerate(configs(ops[0], backend, kernel="wgmma")):
        op = ops[i % 3]
        check(op if config in op.search_space(backend.target) else ops[0], backend, config)


@pytest.mark.parametrize("ragged", ["m", *exhaustive("k")])
def test_an_epilogue_has_an_operand_for_each_group(backend, ragged):
    check(fused(FORMS[ragged]).clone(out_dtype="float32"), backend)


@pytest.mark.parametrize("hopper", [False, *exhaustive(True)])
def test_views_and_odd_sizes(backend, tier, hopper):
    """A group's axis is the fastest in some of them."""
    backend = with_wgmma(backend) if hopper else backend
    odd = GroupedGemm(37, 21, 19, 3), GroupedGemm(21, 19, 37, 3, ragged="k")
    cases = [(odd[i % 2], (VIEWS * 2)[i : i + 3]) for i in range(len(VIEWS))]
    for op, views in tier(cases, 4, 1):
        op = fused(op) if hopper and views[0] == "offset" else op
        config = configs(op, backend, kernel="wgmma")[0] if hopper else None
        check(op, backend, config, [1, 14, 35], views)


def test_4096_groups(backend, rng):
    ends = np.sort(rng.integers(40, size=4096)) * 3
    for op in GroupedGemm(120, 8, 8, 4096), GroupedGemm(8, 8, 120, 4096, ragged="k", trans_a=True):
        check(op, backend, None, ends)


@pytest.mark.parametrize("ragged", FORMS)
def test_a_size_of_zero(backend, tier, ragged):
    for sizes in tier([(8, 8, 0, 2), (8, 8, 8, 0), (0, 8, 8, 2), (8, 0, 8, 2)], 2, ragged == "m"):
        op = GroupedGemm(*sizes, ragged=ragged)
        arrays = [np.ones(x.shape, x.dtype) for x in op.inputs]
        assert_array_equal(
            op(*arrays, backend=backend), np.zeros(op.outputs[0].shape), strict=False
        )


@pytest.mark.parametrize("hopper", [False, *exhaustive(True)])
def test_a_group_in_several_bands(backend, hopper):
    op, backend = (
        GroupedGemm(4300, 136, 8, 2, trans_b=True),
        with_wgmma(backend) if hopper else backend,
    )
    wanted = {"kernel": "wgmma", "tile": (128, 64, 64), "cluster": 2} if hopper else {}
    check(op, backend, configs(op, backend, **wanted)[0], [4100, 4299])


@pytest.mark.exhaustive
def test_a_side_of_one_on_hopper(backend):
    """As the biases of experts need."""
    for op in FORMS["m"].clone(n=1, trans_b=False), FORMS["k"].clone(m=1):
        check(op, with_wgmma(backend), configs(op, with_wgmma(backend), kernel="wgmma")[0])


@pytest.mark.parametrize("operand", [0, *exhaustive(1, 2)])
def test_offsets_past_2_to_the_31(backend, rng, operand):
    shapes = (3, 8), (3, 8, 8), (3, 8)
    hosts = [integers(rng, *shape).astype("f2") for shape in shapes]
    arrays = [*map(backend.to_device, hosts)]
    # Only the rows' own pages are ever touched.
    wide = backend.empty((3, 2**27 + 1, 8), "float16")
    arrays[operand] = wide[:, :8] if operand == 1 else wide[:, 0]
    arrays[operand].copy_from(hosts[operand])
    grouped_matmul(*arrays[:2], backend.to_device(np.int32([1, 2, 3])), out=arrays[2])
    assert_array_equal(arrays[2].numpy(), np.einsum("gk,gkn->gn", *hosts[:2]))
    del wide, arrays
    backend.trim()


@pytest.mark.parametrize("hopper", [False, *exhaustive(True)])
@pytest.mark.parametrize("ragged", FORMS)
def test_new_rows_and_ends_plan_nothing(backend, rng, planned, ragged, hopper):
    backend = with_wgmma(backend) if hopper else backend
    for rows in 300, 290, 301, 319:
        op = FORMS[ragged].clone(**{ragged: rows})
        a, b = (integers(rng, *x.shape).astype(x.dtype) for x in op.inputs[:2])
        ends = np.sort(rng.integers(rows, size=GROUPS, dtype=np.int32))
        x, y, z = map(backend.to_device, (a, b, ends))
        if ragged == "m":
            result = op(x, y, z, config=configs(op, backend, kernel="wgmma")[0] if hopper else None)
        else:
            result = grouped_matmul(x.T, y, z)
        assert_array_equal(result.numpy(), op.reference(a, b, ends).astype(op.dtype))
    assert len(planned) <= 1


@pytest.mark.parametrize("ragged", FORMS)
def test_verify_takes_the_samples_and_finds_one_wrong_value(rng, ragged):
    op = FORMS[ragged]
    for sample in op.samples(rng):
        result = op.reference(*sample).astype(op.dtype)
        assert op.verify(result, *sample)
    for at in 3, -1:  # in a group, and past the last end
        wrong = result.copy()
        wrong.flat[at] += 1
        assert not op.verify(wrong, *sample)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ragged", FORMS)
def test_check_operator_passes(backend, ragged):
    op = GroupedGemm(40, 24, 56, 4, ragged=ragged)
    check_operator(op, backend, max_configs=2, views=(), targets=())


def test_it_compiles_for_real_sizes_with_no_spill(gpu_target, tier):
    first = GroupedGemm(65536, 1536, 2048, 128, trans_b=True, dtype="bfloat16")
    gradient = GroupedGemm(1536, 2048, 65536, 128, ragged="k", trans_a=True, dtype="bfloat16")
    ops = tier([first, gradient, first.clone(m=256)], 3, gpu_target.startswith("hip"))
    for built in in_parallel(lambda op: op.compile(gpu_target), ops):
        assert not any(kernel.spill_bytes for kernel in built.kernels.values())


A, B, TWO = np.ones((4, 8), "f2"), np.ones((2, 8, 8), "f2"), np.int32([1, 4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grouped_matmul(A[0], B, TWO), r"operand a: expected shape \(m, k\)"),
        (lambda: grouped_matmul(A, B[None], TWO), "operand b: expected shape"),
        (lambda: grouped_matmul(A, B[:, :7], TWO), r"operand b: expected shape \(2, 8, 8\)"),
        (lambda: grouped_matmul(A, B, TWO[:1]), r"operand ends: expected shape \(2,\)"),
        (lambda: grouped_matmul(A, B, [1, 4]), "operand ends: expected an array"),
        (lambda: grouped_matmul(A, B, TWO.astype("i8")), "operand ends: expected dtype int32"),
        (lambda: grouped_matmul(A.astype("f4"), B, TWO), "operand a: expected one of float16, bf"),
        (lambda: grouped_matmul(A, B.astype("f4"), TWO), "operand b: expected dtype float16"),
        (lambda: grouped_matmul(A, B, TWO, A), "expected an epilogue"),
        (lambda: grouped_matmul(A, B, TWO, B[:, 0], epilogue=np.add), "operand extra0: expected"),
        (lambda: GroupedGemm(8, 8, 8, 4097), "at most 4096 groups"),
        (lambda: GroupedGemm(2**31, 8, 8, 2), "rows in groups"),
        (lambda: GroupedGemm(8, 8, 8, 2, ragged="n"), 'ragged: expected "m" or "k"'),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(opkit.OpkitError, match=message):
        call()
