"""The built-in operators through the GPU compilers, which need no GPU."""

import itertools
import os

import numpy as np
import pytest
from support import Snippet, in_parallel

import opkit
from opkit import BlockLayout, BlockSparseDot, Float32SimtMatmul, Target, XdlopsGemm


@pytest.fixture(params=["cuda:sm_80", "cuda:sm_90a"])
def target(request):
    try:
        Snippet("").compile(request.param)
    except opkit.UnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    return Target.parse(request.param)


def assert_no_spills(ops, target, tier):
    by_source = {op.source(target, op.heuristics(target)): op for op in ops}
    distinct = tier(by_source.values(), start=1 if target.arch == "sm_90a" else 4)
    for op, built in zip(
        distinct, in_parallel(lambda op: op.compile(target), distinct), strict=True
    ):
        assert built.binary.startswith(b"\x7fELF")
        for used in built.kernels.values():
            assert used.registers > 0
            assert used.spill_bytes == 0, (op, op.heuristics(target))


def test_dense_heuristic_configs_do_not_spill(target, tier):
    shapes = [(n, n, n) for n in (64, 512, 1024, 2048, 4096)]
    shapes += [(4095, 4097, 4093), (8192, 768, 3072), (16, 4096, 4096), (4096, 32, 4096)]
    shapes += [(1, 8192, 8192), (8192, 4, 8192), (256, 256, 65536), (2**22, 512, 512)]
    # Each target takes two of a shape's four layouts, and the other target the rest.
    cases = [
        (shape, a, (i + a + (target.arch == "sm_80")) % 2)
        for (i, shape), a in itertools.product(enumerate(shapes), (0, 1))
    ]
    assert_no_spills(
        [Float32SimtMatmul(*s, trans_a=a, trans_b=b) for s, a, b in cases], target, tier
    )


@pytest.mark.parametrize("target", ["cuda:sm_80"], indirect=True)
def test_the_a100s_defaults_avoid_the_tiles_that_some_nvrtc_spills(target, tier):
    ops = [
        Float32SimtMatmul(8192, 2048, 1536, trans_b=True),  # NVRTC 13.1 and later
        Float32SimtMatmul(11008, 128, 64),  # the same
        Float32SimtMatmul(64, 4096, 4096, trans_a=True, trans_b=True),  # 12.8 and 13.0
    ]
    assert_no_spills(ops, target, tier)


def test_sparse_heuristic_configs_do_not_spill(target, tier, rng):
    layouts = [
        BlockLayout.from_mask(rng.random((4096 // block,) * 2) < 0.25, block)
        for block in (3, 16, 32, 48, 64, 128)
    ]
    cases = itertools.product(layouts, (16, 4096), (False, True))
    assert_no_spills(
        [BlockSparseDot(m, layout, transpose=t) for layout, m, t in cases], target, tier
    )


def test_tensor_core_heuristic_configs_do_not_spill(target, tier, rng):
    shapes = [(1024,) * 3, (4096,) * 3, (8192, 768, 3072), (4095, 4097, 4093), (16, 4096, 4096)]
    ops = [XdlopsGemm(*shape, trans_b=i % 2, dtype="bfloat16") for i, shape in enumerate(shapes)]
    ops += [XdlopsGemm(*shapes[1], dtype="float32", tf32=tf32) for tf32 in (False, True)]
    for block in (16, 32, 64, 128):
        layout = BlockLayout.from_mask(rng.random((4096 // block,) * 2) < 0.25, block)
        modes = "sdd", "dds" if block in (16, 64) else "dsd"
        ops += [BlockSparseDot(4096, layout, mode=mode, dtype="float16") for mode in modes]
    for op in ops[1], ops[2], ops[-3], Float32SimtMatmul(*shapes[1]):
        ops.append(op.clone(epilogue=np.add, epilogue_operands=[bias_of(op)]))
    assert_no_spills(ops, target, tier)


def bias_of(op):
    return opkit.TensorSpec(op.specs["out"].shape[-1], op.specs["out"].dtype)


def test_the_report_shows_spills_and_static_shared_memory(target):
    class Cramped(Snippet):
        def source(self, target, config):
            text = super().source(target, config)
            return text.replace("void snippet", "void __launch_bounds__(1024, 2) snippet")

    loads = "".join(f"const float v{i} = ((volatile float*)in)[{i}];" for i in range(64))
    stores = "".join(f"((volatile float*)out)[{i}] = v{i};" for i in range(64))
    shared = "__shared__ float s[64]; s[t] = in[t]; __syncthreads(); out[t] = s[t ^ 1];"
    used = Cramped(loads + stores + shared).compile(target).kernels["snippet"]
    assert (used.registers, used.shared_bytes) == (32, 256)
    assert used.spill_bytes > 0


def test_a_missing_kernel_is_a_compile_error(target):
    class Misnamed(Snippet):
        def launches(self, target, config):
            return [opkit.Launch("other", 1, 1)]

    with pytest.raises(opkit.CompileError, match='no extern "C" kernel other'):
        Misnamed("").compile(target)
    with pytest.raises(ValueError, match="C identifier"):
        opkit.Launch("a(); b", 1, np.int64(1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("block", [32, 64, 128])
def test_no_config_for_decoding_spills(gpu_target, block):
    layout = opkit.BlockLayout.from_mask(np.eye(8), block)
    op = opkit.BlockSparseDot(8, layout, transpose=True, dtype="float16")
    configs = [c for c in op.search_space(opkit.Target.parse(gpu_target)) if c.kernel == "skinny"]
    built = in_parallel(lambda config: op.compile(gpu_target, config), configs)
    assert {one.kernels["skinny"].spill_bytes for one in built} == {0}
