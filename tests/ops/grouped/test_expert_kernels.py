"""The operators under opkit.torch.experts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import Guarded, exhaustive, in_parallel, integers
from support.grouped_checks import ENDS, GROUPS, ROWS, group_of_each, with_wgmma
from support.matmul_checks import configs, emulator

from opkit import DeviceArray, TensorSpec
from opkit.ops.grouped import gated, gates
from opkit.ops.grouped.gate_gradient import GateGradient
from opkit.ops.grouped.gated import GatedGemm
from opkit.ops.grouped.routing import SortChoices, SumRows
from opkit.testing import check_operator

GATED = GatedGemm(50, ROWS, 128, 72, GROUPS, dtype="bfloat16", activation="relu", keeps=True)
ODD = GATED.clone(hidden=35, width=13, keeps=False)
LIKE_GPT_OSS = GATED.clone(interleaved=True, biased=True)


def check_gated(op, backend, config, view="packed", weights_turned=False):
    rng, ends = np.random.default_rng(0), np.int32(ENDS["ragged"])
    x, weights = integers(rng, 50, op.hidden), integers(rng, GROUPS, 2 * op.width, op.hidden)
    bias, owner = integers(rng, GROUPS, 2 * op.width) * op.biased, group_of_each(ends, ROWS)
    sources = np.where(owner < 0, -7, rng.integers(50, size=ROWS)).astype(np.int32)
    both = (np.einsum("rnk,rk->rn", weights[owner], x[sources]) + bias[owner]) * (owner >= 0)[
        :, None
    ]
    gate, up = (both[:, ::2], both[:, 1::2]) if op.interleaved else np.split(both, 2, 1)
    expected = [np.maximum(gate, 0) * up, gate, up][: len(op.outputs)]

    x, weights, bias = (host.astype(op.dtype) for host in (x, weights, bias))
    stored = backend.to_device(weights.mT.copy() if weights_turned else weights)
    inputs = [Guarded(backend, x, view, np.nan).array, turned(stored) if weights_turned else stored]
    inputs += map(backend.to_device, [ends, sources[:, None], bias][: 2 + op.biased])
    results = op(*inputs, config=config)
    for result, values in zip(results if op.keeps else [results], expected, strict=True):
        assert_array_equal(result.numpy().astype("f4"), values.astype(op.dtype).astype("f4"))


def turned(array):
    (groups, rows, columns), dtype = array.shape, array.dtype
    spec = TensorSpec((groups, columns, rows), dtype, (rows * columns, 1, columns))
    return DeviceArray(array.backend, array.allocation, array.pointer, spec)


@pytest.mark.parametrize("case", ["halves", *exhaustive("interleaved", "turned", "odd")])
@pytest.mark.parametrize("kernel", ["wgmma", "mfma", *exhaustive("simt", "own")])
def test_the_gated_product(backend, kernel, case):
    op = {"interleaved": LIKE_GPT_OSS, "odd": ODD}.get(case, GATED)
    if kernel != "own":
        backend = with_wgmma(backend) if kernel == "wgmma" else emulator(kernel)
    wanted = {"kernel": kernel, "tile": (128, 256, 64), "cluster": 2} if kernel == "wgmma" else {}
    config = configs(op, backend, gather="loads", **wanted)[0]
    view = "column-major" if case == "odd" else "padded"
    check_gated(op, backend, config, view, case in ("turned", "interleaved"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("tile", "gather", "checking"),
    [((64, 128, 128), "loads", True), ((64, 256, 64), "copy", False)],
)
def test_the_gated_product_on_one_warpgroup(backend, tile, gather, checking):
    op, backend = GATED.clone(biased=True, width=24), with_wgmma(backend, checking)
    check_gated(op, backend, configs(op, backend, tile=tile, gather=gather)[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("pitch", [64, 2**30])
def test_new_tokens_plan_nothing_on_hopper(backend, rng, planned, pitch):
    """With the second pitch, offsets pass 2^31."""
    backend = with_wgmma(backend)
    x = backend.empty((3, pitch), "bfloat16")[:, :64]  # only the rows' own pages are touched
    for rows in 300, 290, 319:
        op = GATED.clone(tokens=3, rows=rows, hidden=64)
        hosts = op.samples(rng)[1]
        x.copy_from(hosts[0])
        config = configs(op, backend, tile=(64, 128, 64), gather="loads")[0]
        results = op(x, *map(backend.to_device, hosts[1:]), config=config)
        assert op.verify(tuple(result.numpy() for result in results), *hosts)
    assert len(planned) == 1
    del x
    backend.trim()


def test_a_large_gated_product_is_verified_on_some_rows_of_every_tile(rng, monkeypatch):
    monkeypatch.setattr(gated, "_VERIFIED_PRODUCTS", 1)
    op = GATED.clone(keeps=False)
    sample = op.samples(rng)[1]
    result = op.reference(*sample).astype(op.dtype)
    assert op.verify(result, *sample)
    result[128:192, 5] += 1
    assert not op.verify(result, *sample)


def test_the_gated_product_compiles_with_no_spill(gpu_target, tier):
    qwen = GatedGemm(8192, 65536, 2048, 768, 128, dtype="bfloat16", keeps=True)
    gpt_oss = qwen.clone(activation=gates.CLAMPED, interleaved=True, biased=True)
    ops = tier([qwen, gpt_oss, qwen.clone(tokens=32, rows=256, keeps=False)], 3)
    for built in in_parallel(lambda op: op.compile(gpu_target), ops):
        assert not any(kernel.spill_bytes for kernel in built.kernels.values())


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [(0, 2, 3), (1, 1, 1), (256, 2, 7), (700, 3, 300), (99, 8, 4096)],
)
def test_the_sort_is_stable(backend, rng, tokens, top_k, experts):
    chosen = rng.integers(-1, experts + 1, (tokens, top_k))
    chosen[1::50] += 2**32  # which 32 bits would take for an expert
    op = SortChoices(tokens, top_k, experts)
    ends, slots, sources = op(chosen, backend=backend)
    ids = chosen.ravel().tolist()
    kept = sorted((e, i) for i, e in enumerate(ids) if 0 <= e < experts)
    skipped = [i for i, e in enumerate(ids) if not 0 <= e < experts]
    assert ends.tolist() == np.searchsorted([e for e, _ in kept], range(1, experts + 1)).tolist()
    assert slots.ravel()[[i for _, i in kept]].tolist() == [*range(len(kept))]
    assert (~slots.ravel()[skipped]).tolist() == [*range(len(kept), len(ids))]
    tokens = [i // top_k for _, i in kept] + [~(i // top_k) for i in skipped]
    assert sources.ravel().tolist() == tokens


def test_rows_past_2_to_the_31_values_are_summed(backend):
    rows = backend.empty((2**21 + 2, 1024), "float16")  # only two of them are ever touched
    rows[:1].copy_from(np.full((1, 1024), 1, "f2"))
    rows[-1:].copy_from(np.full((1, 1024), 2, "f2"))
    slots = backend.to_device(np.int32([[0, 2**21 + 1, 2**21 + 2, -1]]))
    assert (SumRows(2**21 + 2, 1, 4, 1024)(rows, slots).numpy() == 3).all()
    del rows
    backend.trim()


@pytest.mark.parametrize("name", [*gates.CURVES, gates.CLAMPED])
def test_a_gate_s_slopes_are_its_derivatives(rng, name):
    gate, up = 3 * rng.standard_normal((2, 200))

    def value(gate, up):
        return gates.program(name, slopes=False).evaluate(gate, up, 1.702, 2, precise=True)[0]

    _, *slopes = gates.program(name, slopes=True).evaluate(gate, up, 1.702, 2, precise=True)
    for slope, (dg, du) in zip(slopes, np.eye(2) * 1e-6, strict=True):
        difference = value(gate + dg, up + du) - value(gate - dg, up - du)
        assert_allclose(slope, difference / 2e-6, atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "op",
    [
        SortChoices(300, 3, 7, "int32"),
        SumRows(40, 9, 11, 1030, weights_dtype="float32"),
        GateGradient(9, 3, 72, activation=gates.CLAMPED, interleaved=True, biased=True),
        GatedGemm(9, 40, 24, 12, 4, activation=gates.CLAMPED, biased=True, keeps=True),
    ],
    ids=lambda op: type(op).__name__,
)
def test_check_operator_passes(backend, op):
    check_operator(op, backend, max_configs=1, views=(), targets=["cuda:sm_90a", "hip:gfx942"])
