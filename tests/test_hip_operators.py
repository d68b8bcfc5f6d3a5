"""Every operator through the real hiprtc, for every AMD architecture."""

import numpy as np
import pytest
from amd_support import MFMA_ARCHS, issued, mnemonic
from support import in_parallel

import opkit
from opkit import BlockLayout, BlockSparseDot, Float32SimtMatmul, Target, XdlopsGemm
from opkit.ops.mfma import INSTRUCTIONS

pytestmark = pytest.mark.usefixtures("rocm")
ARCHS = (*MFMA_ARCHS, "gfx1100")


def sparse(m, block, **options):
    mask = np.random.default_rng(0).random((2048 // block,) * 2) < 0.25
    return BlockSparseDot(m, BlockLayout.from_mask(mask, block), **options)


def check_heuristic_configs(ops, arch):
    """No kernel has scratch memory, and each issues just the MFMA that its config names."""
    target = Target.parse(f"hip:{arch}")
    for op, built in zip(ops, in_parallel(lambda op: op.compile(target), ops), strict=True):
        config = op.heuristics(target)
        for used in built.kernels.values():
            assert (used.registers > 0, used.spill_bytes) == (True, 0), (op, config)
        named = [mfma for mfma in INSTRUCTIONS if mfma.name == config.get("mfma")]
        assert issued(built, arch) == {mnemonic(mfma, arch) for mfma in named}, (op, config)


@pytest.mark.parametrize("arch", MFMA_ARCHS)
def test_xdlops_gemm(arch):
    ops = [
        XdlopsGemm(4096, 4096, 4096, dtype="bfloat16", trans_b=True),
        XdlopsGemm(4095, 4097, 4093, dtype="float16", beta=1),
        XdlopsGemm(2**22, 512, 512, dtype="float32", trans_a=True),
        XdlopsGemm(16, 4096, 4096, dtype="float16"),
        XdlopsGemm(1, 8192, 8192, dtype="bfloat16"),
    ]
    check_heuristic_configs(ops, arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_other_matmuls(arch):
    ops = [
        Float32SimtMatmul(4096, 4096, 4096),
        Float32SimtMatmul(1, 8192, 8191),
        sparse(4096, 32, dtype="bfloat16", transpose=True),
        sparse(4096, 16, dtype="float16", mode="dsd"),
        sparse(512, 64, mode="sdd"),
        sparse(16, 3, dtype="float64"),
    ]
    check_heuristic_configs(ops, arch)


def test_xdlops_gemm_says_why_it_is_not_for_gfx1100():
    with pytest.raises(opkit.UnavailableError, match="no matrix instruction of gfx1100"):
        XdlopsGemm(64, 64, 64).compile("hip:gfx1100")
