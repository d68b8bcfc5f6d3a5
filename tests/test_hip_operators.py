"""Every operator through the real hiprtc, for every AMD architecture."""

import numpy as np
import pytest
from amd_support import MFMA_ARCHS, issued, mnemonic
from bundle import compile_together, numbered

import opkit
from opkit import BlockLayout, BlockSparseDot, Float32SimtMatmul, Target, XdlopsGemm
from opkit.backends.registry import compiler_for
from opkit.ops.mfma import INSTRUCTIONS

pytestmark = pytest.mark.usefixtures("rocm")


def sparse(m, block, **options):
    mask = np.random.default_rng(0).random((2048 // block,) * 2) < 0.25
    return BlockSparseDot(m, BlockLayout.from_mask(mask, block), **options)


def operators(target):
    if "mfma" in target.features:
        yield XdlopsGemm(4096, 4096, 4096, dtype="bfloat16", trans_b=True)
        yield XdlopsGemm(4095, 4097, 4093, dtype="float16", beta=1)
        yield XdlopsGemm(2**22, 512, 512, dtype="float32", trans_a=True)
        yield XdlopsGemm(16, 4096, 4096, dtype="float16")
        yield XdlopsGemm(1, 8192, 8192, dtype="bfloat16")
    yield Float32SimtMatmul(4096, 4096, 4096)
    yield Float32SimtMatmul(1, 8192, 8191)
    yield sparse(4096, 32, dtype="bfloat16", transpose=True)
    yield sparse(4096, 16, dtype="float16", mode="dsd")
    yield sparse(512, 64, mode="sdd")
    yield sparse(16, 3, dtype="float64")


@pytest.mark.parametrize("arch", [*MFMA_ARCHS, "gfx1100"])
def test_heuristic_configs_have_no_scratch_and_issue_the_mfma_that_they_name(arch):
    target = Target.parse(f"hip:{arch}")
    cases = [(op, op.heuristics(target)) for op in operators(target)]
    programs = [(op.source(target, c), op.launches(target, c)) for op, c in cases]
    built = compile_together(compiler_for(target), programs)
    instructions = issued(built, arch)
    for i, ((op, config), (_, launches)) in enumerate(zip(cases, programs, strict=True)):
        found = set()
        for launch in numbered(launches, i):
            used = built.kernels[launch.kernel]
            launch.check(target, used)
            assert (used.registers > 0, used.spill_bytes) == (True, 0), (op, config)
            found |= instructions[launch.kernel]
        named = {mnemonic(x, arch) for x in INSTRUCTIONS if x.name == config.get("mfma")}
        assert found == named, (op, config)


def test_xdlops_gemm_says_why_it_is_not_for_gfx1100():
    with pytest.raises(opkit.UnavailableError, match="no matrix instruction of gfx1100"):
        XdlopsGemm(64, 64, 64).compile("hip:gfx1100")
