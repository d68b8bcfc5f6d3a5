"""Products of 8-bit floats and of int8, on each family of kernels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import exhaustive, in_parallel, integers
from support.matmul_checks import configs, emulator, run_guarded
from support.sparse_checks import FORMS, ragged_layout

import opkit
from opkit import BlockSparseDot, GroupedGemm, Target, TensorSpec, XdlopsGemm
from opkit.testing.views import spec_in

DTYPES = E4M3, E5M2, INT8 = "float8_e4m3fn", "float8_e5m2", "int8"
ENDS = np.int32([1, 67, 67, 130])


@pytest.fixture
def place(backend):
    """A backend that has the family `kernel`: the one under test, or else an emulator."""

    def find(kernel):
        if {"mma": "mma.sync"}.get(kernel, kernel) in (backend.target.features or {"simt"}):
            return backend
        if backend.name != "cpu":
            pytest.skip(f"{backend.target} has no such kernels")
        return emulator(kernel)

    return find


def scaled(acc, by_row, by_column):
    return acc * by_row * by_column - 1


def fused(op):
    *_, rows, columns = op.specs["out"].shape
    dtype = "int32" if op.dtype == np.int8 else "float32"
    extras = TensorSpec((rows, 1), dtype), TensorSpec(columns, dtype)
    return op.clone(epilogue=scaled, epilogue_operands=extras)


def sparse(block, dtype, m=72, cut=(0, 0), **options):
    grid = max(5, 512 // block), 4
    options = options or {"transpose": True}
    return BlockSparseDot(m, ragged_layout(block, grid, cut), dtype=dtype, **options)


def check(op, backend, config, views=("packed", "packed")):
    """Exactly: int8 over its whole range, and floats on small integers."""
    rng, (*specs, out) = np.random.default_rng(0), op.specs.values()
    hosts = [integers(rng, *spec.shape) for spec in specs]
    if op.dtype == np.int8:
        hosts[:2] = (rng.integers(-128, 128, spec.shape) for spec in specs[:2])
    if isinstance(op, GroupedGemm):
        hosts[2] = ENDS
    hosts = [host.astype(spec.dtype) for host, spec in zip(hosts, specs, strict=True)]
    if "values" in op.specs:
        padding = op.layout.pack(np.ones(op.layout.shape), drop=True) == 0
        hosts[[*op.specs].index("values")][padding] = 99 if op.dtype == np.int8 else np.nan
    old, views = integers(rng, *out.shape), (*views, *["packed"] * (len(specs) - 1))
    run_guarded(op, backend, config, hosts, old, views, op.reference(*hosts, out=old))


def linear(dtype, m=136, n=200, k=1040, **options):
    return XdlopsGemm(m, n, k, trans_b=True, dtype=dtype, **options)


# An operator, and what its config must have.
CASES = {
    "wgmma": (fused(linear(E4M3, out_dtype="bfloat16")), {"tile": (128, 256, 64), "split_k": 1}),
    "wgmma, two sets": (linear(E5M2, 264), {"tile": (128, 192, 64), "cluster": 2}),
    "wgmma, int8": (fused(XdlopsGemm(72, 45, 333, dtype=INT8, alpha=-3, beta=2)), {}),
    "wgmma, sparse": (fused(sparse(64, E4M3)), {}),
    "wgmma, sparse int8": (sparse(32, INT8, mode="dsd"), {}),
    "wgmma, grouped": (fused(GroupedGemm(136, 72, 201, 4, dtype=E4M3)), {}),
    "mma": (fused(XdlopsGemm(17, 25, 531, dtype=E5M2, trans_a=True)), {"split_k": 2}),
    "mma, sparse int8": (sparse(16, INT8, 9, (2, 1), mode="dds"), {"split_k": 2}),
    "mfma": (sparse(32, E4M3, 9, (1, 3)), {}),
    "simt": (fused(XdlopsGemm(9, 25, 131, dtype=INT8)), {"split_k": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_family(place, case):
    (op, wanted), kernel = CASES[case], case.partition(",")[0]
    check(op, backend := place(kernel), configs(op, backend, kernel=kernel, **wanted)[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [E4M3, INT8])
@pytest.mark.parametrize("kernel", ["wgmma", "mma", "mfma", "simt"])
def test_every_form_in_other_layouts(place, kernel, dtype):
    backend = place(kernel)
    ops = [
        XdlopsGemm(33, 17, 77, batch=2, dtype=dtype),
        *(sparse(32, dtype, 21, **form) for form in FORMS[::2]),
        sparse(16, dtype, 21, (0, 0) if kernel == "wgmma" else (1, 3)),
        *(GroupedGemm(131, 24, 131, 4, ragged=axis, dtype=dtype) for axis in "mk"),
    ]
    views = ("column-major", "padded"), ("padded", "reversed"), ("every other", "packed")
    cases = []
    for i, op in enumerate(ops):
        op = op.specialize(*map(spec_in, op.specs.values(), (*views[i % 3], "packed")))
        space = op.search_space(backend.target)
        config = next((c for c in space if c.kernel == kernel), space[0])
        assert config.kernel == kernel or dtype == INT8  # which some forms leave to others
        cases.append((op, backend, config, views[i % 3]))
    in_parallel(lambda case: check(*case), cases)


def hopper_cases(backend):
    for dtype in E4M3, INT8:
        ops = [fused(sparse(block, dtype, 264)) for block in (32, 64, 128)]
        ops += linear(dtype, 264, 264), GroupedGemm(136, 264, 528, 4, trans_b=True, dtype=dtype)
        for op in ops:
            found = sorted(configs(op, backend, kernel="wgmma"), key=str)
            yield from ((op, c) for c in found if c.get("split_k", 1) == 1 and not c.get("swap"))


@pytest.mark.exhaustive
def test_every_hopper_config():
    backend = emulator("wgmma")
    in_parallel(lambda case: check(case[0], backend, case[1]), hopper_cases(backend))


@pytest.mark.usefixtures("hopper_gpu")
def test_every_hopper_config_on_cuda(cuda):
    in_parallel(lambda case: check(case[0], cuda, case[1]), hopper_cases(cuda))


@pytest.mark.parametrize("kernel", ["mma", *exhaustive("wgmma", "simt")])
def test_int8_is_exact_in_the_longest_sums(place, rng, kernel):
    op, backend = linear(INT8, 2, 2, 65536), place(kernel)
    a = np.stack([np.full(op.k, -128), rng.integers(100, 128, op.k)]).astype(np.int8)
    result = op(a, a, backend=backend, config=configs(op, backend, kernel=kernel, split_k=1)[0])
    assert result.dtype == np.int32
    assert_array_equal(result, a.astype(np.int64) @ a.T)


@pytest.mark.parametrize("kernel", exhaustive("wgmma", "mma"))
def test_the_error_of_8_bit_floats_does_not_grow_with_k(place, rng, kernel):
    """Terms of one sign are the worst: a sum of 14 bits would soon stop growing."""
    op, backend = linear(E4M3, 8, 8, 65536), place(kernel)
    a, b = rng.uniform(0, 4, (2, 8, op.k)).astype(op.dtype)
    result = op(a, b, backend=backend, config=configs(op, backend, kernel=kernel, split_k=1)[0])
    assert np.abs(result / op.reference(a, b) - 1).max() < 2**-8


@pytest.mark.parametrize("k", [128, 4096, 65536])
@pytest.mark.parametrize("mean", [0, 3])
@pytest.mark.usefixtures("hopper_gpu")
def test_the_error_is_at_most_cublass_on_cuda(cuda, k, mean):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    a, b = (torch.randn(2, 2048, k, device="cuda") + mean).to(torch.float8_e4m3fn)
    one, exact = torch.ones((), device="cuda"), a.double() @ b.double().T
    allowed = (torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32) - exact).norm()
    op = linear(E4M3, 2048, 2048, k)
    for config in {c.tile: c for c in configs(op, cuda, kernel="wgmma", split_k=1)}.values():
        assert (op(a, b, config=config) - exact).norm() <= 1.01 * allowed, config


@pytest.mark.parametrize("dtype", [E4M3, *exhaustive(E5M2)])
@pytest.mark.parametrize("kernel", ["mfma", *exhaustive("wgmma", "mma", "simt")])
def test_every_value_is_read_exactly(place, kernel, dtype):
    op, backend = linear(dtype, 256, 1, 1), place(kernel)
    a, config = (
        np.arange(256, dtype=np.uint8).view(op.dtype),
        configs(op, backend, kernel=kernel)[0],
    )
    result = op(a[:, None], np.ones((1, 1), op.dtype), backend=backend, config=config)
    assert_array_equal(result[:, 0], a.astype(np.float32))


@pytest.mark.parametrize("dtype", [E4M3, INT8])
def test_the_functions_give_the_dtype_of_the_sums(backend, rng, dtype):
    a, b = integers(rng, 5, 32), integers(rng, 32, 16)
    narrow = [x.astype(TensorSpec((), dtype).dtype) for x in (a, b)]
    for result in (
        opkit.matmul(*narrow, backend=backend),
        opkit.grouped_matmul(narrow[0], narrow[1][None], np.int32([5]), backend=backend),
    ):
        assert result.dtype == ("int32" if dtype == INT8 else "float32")
        assert_array_equal(result, a @ b)


@pytest.mark.parametrize("dtype", [E4M3, INT8])
def test_verify_passes_the_reference_and_sees_a_dropped_step(rng, dtype):
    dense = linear(dtype, 40, 24, 512)
    ops = (
        dense,
        fused(dense),
        dense.clone(alpha=3),
        sparse(32, dtype),
        sparse(32, dtype, mode="sdd"),
    )
    for op in ops:
        for first, *rest in op.samples(rng):
            short, out = first.copy(), op.specs["out"].dtype
            short[:, 64:96] = 0
            assert op.verify(op.reference(first, *rest).astype(out), first, *rest)
            assert not op.verify(op.reference(short, *rest).astype(out), first, *rest)


def test_operands_along_k_are_read_in_place_where_there_are_instructions():
    def workspace(op, arch):
        target = Target.parse(f"cuda:{arch}")
        return op.workspace_bytes(target, op.heuristics(target))

    for dtype in DTYPES:
        grouped = GroupedGemm(4096, 4096, 4096, 4, trans_b=True, dtype=dtype)
        for op in linear(dtype, 4096, 4096, 4096), sparse(64, dtype, 8192), grouped:
            assert workspace(op, "sm_90a") < 8192 > workspace(op, "sm_89")
            assert (workspace(op, "sm_80") < 8192) == (dtype == INT8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [E4M3, INT8])
@pytest.mark.parametrize(
    "gpu_target", ["cuda:sm_75", "cuda:sm_80", "cuda:sm_89", "hip:gfx942"], indirect=True
)
def test_they_compile_for_other_gpus(gpu_target, dtype):
    built = fused(linear(dtype, k=1001)).compile(gpu_target)
    assert not any(used.spill_bytes for used in built.kernels.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "uint8"}, "dtype: expected one of .*bfloat16.*float8_e4m3fn, float8_e5m2, int8"),
        ({"dtype": E4M3, "out_dtype": E4M3}, "expected one of float16, bfloat16, float32 for"),
        ({"dtype": INT8, "out_dtype": "float32"}, "out_dtype: expected int32 for int8"),
        ({"dtype": "float16", "out_dtype": "int32"}, "expected one of float16, bfloat16, float32"),
    ],
)
def test_other_dtypes_are_refused(options, message):
    layout = ragged_layout(16)
    for make, *sizes in (
        (XdlopsGemm, 1, 1, 1),
        (GroupedGemm, 1, 1, 1, 1),
        (BlockSparseDot, 1, layout),
    ):
        with pytest.raises(TypeError, match=message):
            make(*sizes, **options)


def test_mixed_dtypes_and_fractions_of_int8_are_refused():
    a, b = (np.ones((2, 2), TensorSpec((), dtype).dtype) for dtype in (E4M3, E5M2))
    with pytest.raises(TypeError, match=r"one dtype, got float8_e4m3fn and float8_e5m2; .* int8"):
        opkit.matmul(a, b)
    with pytest.raises(ValueError, match="alpha: expected a whole number"):
        linear(INT8, alpha=0.5)


def test_a_float_epilogue_of_int8_is_never_cut_silently(backend):
    a, scale = np.full((1, 32), 3, "int8"), np.float32([0.01])
    with pytest.raises(opkit.ArgumentTypeError, match=r"gives float.*astype"):
        opkit.matmul(a, a.T, scale, epilogue=np.multiply, backend=backend)
    cut = opkit.matmul(a, a.T, scale, epilogue=lambda x, s: (x * s).astype("i4"), backend=backend)
    assert cut.tolist() == [[2]]
