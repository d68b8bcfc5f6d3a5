"""The matmuls' wgmma kernels against NumPy, on the emulation of Hopper."""

import pytest
from support import exhaustive, in_parallel, matmul_checks, sparse_checks
from support.hopper import emulator, small_emulator
from support.sparse_checks import FORMS, ragged_layout

import opkit
from opkit import BlockSparseDot, XdlopsGemm
from opkit.backends.compiling import compiler

FORMATS = {
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16", "trans_a": True, "trans_b": True},
    "thirds": {"dtype": "float32"},
    "tf32": {"dtype": "float32", "tf32": True},
}


def sparse(block, m=264, dtype="float16", **form):
    layout = ragged_layout(block, (640 // block, 384 // block), (0, 0))
    return BlockSparseDot(m, layout, dtype=dtype, **form)


def configs(op, backend, **wanted):
    return matmul_checks.configs(op, backend, kernel="wgmma", **wanted)


def check(op, backend, config):
    (matmul_checks if isinstance(op, XdlopsGemm) else sparse_checks).check(op, backend, config)


# An operator, and what its config must have. On two SMs the ring wraps, and tile follows tile.
DENSE = XdlopsGemm(264, 136, 520)
FAMILIES = {
    "clusters": (DENSE, {"tile": (128, 64, 64), "swap": False, "cluster": 2, "split_k": 1}),
    "staged output": (XdlopsGemm(72, 77, 136, beta=2, **FORMATS["bfloat16"]), {"split_k": 1}),
    "thirds": (XdlopsGemm(136, 72, 104, **FORMATS["thirds"]), {"split_k": 1}),
    "tf32": (XdlopsGemm(72, 40, 104, batch=2, **FORMATS["tf32"]), {"split_k": 1}),
    "sparse from registers": (sparse(32), {"cluster": 2}),
    "sparse": (sparse(64, 72, mode="dsd"), {}),
    "sampled": (sparse(32, 136, mode="sdd"), {}),
}


@pytest.mark.parametrize("checking", [False, *exhaustive(True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, checking):
    (op, wanted), backend = FAMILIES[family], small_emulator(2, checking)
    check(op, backend, configs(op, backend, **wanted)[0])


@pytest.mark.parametrize("view", ["odd pitch", "column-major"])
@pytest.mark.parametrize("width", [64, *exhaustive(16, 96)])
def test_an_output_that_tma_cannot_write(width, view):
    op, backend = XdlopsGemm(131, 2 * width + 5, 72, batch=2), small_emulator(2)
    config = configs(op, backend, tile=(128, width, 64), swap=False, split_k=1)[0]
    matmul_checks.check(op, backend, config, out=view)


@pytest.mark.exhaustive
@pytest.mark.parametrize("view", ["odd pitch", "column-major"])
def test_a_sparse_products_output_that_tma_cannot_write(view):
    op, backend = sparse(16, 261), small_emulator(2)
    config = configs(op, backend, tile=(128, 128, 64))[0]
    sparse_checks.check(op, backend, config, ("packed", "packed", view))


@pytest.mark.exhaustive
def test_check_operator_passes_with_its_checking_mode():
    op = XdlopsGemm(136, 72, 1032)
    assert op.heuristics(emulator().target).kernel == "wgmma"
    opkit.testing.check_operator(op, emulator(), max_configs=1, views=(), targets=())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("header", "wait"),
    [
        ("gemm/hopper.h", "wait_wgmma<1>();"),
        ("gemm/hopper.h", "finish_wgmma(acc);"),
        ("arch/hopper_pipeline.h", "full(step_).wait(uint32(step_) / kSlots % 2);"),
        ("matmul/hopper_output.h", "if (warp_ == 0) wait_stores<kBuffers - 1>();"),
    ],
)
def test_a_wait_taken_out_of_the_real_kernel_shows(monkeypatch, header, wait):
    gather_headers = compiler.gather_headers

    def spoil(source):
        source, headers = gather_headers(source)
        text = headers[f"opkit/{header}"]
        if wait not in text:
            pytest.fail(f"{header} no longer has {wait}")
        return source, headers | {f"opkit/{header}": text.replace(wait, "")}

    monkeypatch.setattr(compiler, "gather_headers", spoil)
    # Its cache would hand the spoiled headers to later tests of this kernel.
    monkeypatch.setattr(compiler, "_identify_once", compiler._identify)
    op, backend = XdlopsGemm(128, 1024, 520), small_emulator(2)
    config = configs(op, backend, tile=(128, 256, 64), swap=False, split_k=1)[0]
    with pytest.raises((AssertionError, opkit.DeviceError)):
        check(op, backend, config)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FORMATS)
def test_every_dense_config(name):
    op, backend = XdlopsGemm(264, 264, 520, **FORMATS[name]), emulator()
    in_parallel(lambda config: check(op, backend, config), configs(op, backend))


@pytest.mark.exhaustive
@pytest.mark.parametrize("block", [16, 32, 64, 128])
def test_every_sparse_config(block):
    """The dense results' forms and dtypes take the configs in turn."""
    backend, dtypes = small_emulator(4), ("float16", "bfloat16")
    ops = [sparse(block, dtype=dtypes[i % 2], **form) for i, form in enumerate(FORMS)]
    cases = [(ops[i % 4], c) for i, c in enumerate(sorted(configs(ops[0], backend), key=str))]
    cases += [(ops[4], config) for config in configs(ops[4], backend)]
    in_parallel(lambda case: check(case[0], backend, case[1]), cases)


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", [DENSE, sparse(64)], ids=["dense", "sparse"])
def test_an_epilogue(op):
    backend = small_emulator(2)
    config = configs(op, backend)[0]
    matmul_checks.check_epilogue(op, backend, config, ["packed"] * 4)
