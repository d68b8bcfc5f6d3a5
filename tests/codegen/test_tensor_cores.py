"""The public building blocks, on each lane layout."""

import importlib
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ROOT, Snippet, exhaustive, integers
from support.amd import emulator
from support.grouped_checks import with_wgmma

import opkit
from opkit import Launch, Operand, Pointer
from opkit.ops.matmul.mfma import WAVE_TILES, select
from opkit.testing import check_operator

# Each wave has 32 rows of a. Sides that are no power of two leave threads over in the loads.
KERNEL = """#include "opkit/tensor_cores.h"
using namespace opkit;
extern "C" __global__ void probe(T* a, T* turned_a, T* b, float* first, T* second) {
  constexpr int kThreads = 2 * kWaveSize;
  const SharedTile<T, 64, 48> left{shared_memory<T>()};
  const SharedTile<T, 48, 64> turned{left.data + left.kSize};
  const SharedTile<T, 48, 32> right{turned.data + turned.kSize};
  const int top = threadIdx.x / kWaveSize * 32;
  Accumulators<32, 32> acc = {};
  Accumulators<32, 48> next = {};
  pipeline<3>(1, [&](int, int) {
    left.gather<kThreads>([&](int row) { return a + (55 - row) * 48; }, a, 56, 43);
    turned.load<kThreads>(turned_a, 56, 43, 56);
    right.load<kThreads>(b, 32, 43, 29);
  }, [&](int, int) {
    multiply(acc, to_registers(left.part<32>(top)), right);
    multiply(acc, turned.transposed().part<32>(top), right);
  });
  const auto tops = acc.reduce_rows([](float x, float y) { return fmaxf(x, y); });
  acc.map([&](float x, Place at) { return (x == tops.at[at.slot]) + (top + at.row < at.column); });
  acc.store(first + top * 32, 32, 56 - top, 29);
  multiply(next, acc.operand<T>(), right.transposed());
  next.scatter([&](int row) { return second + (55 - top - row) * 48; }, 56 - top, 42);
}"""


@dataclass(frozen=True)
class Probe(opkit.Operator):
    dtype: str

    @property
    def inputs(self):
        shapes = {"a": (56, 48), "turned_a": (43, 56), "b": (43, 32)}
        return [Operand(name, shape, self.dtype) for name, shape in shapes.items()]

    @property
    def outputs(self):
        forms = ("first", (56, 32), "float32"), ("second", (56, 48), self.dtype)
        return [Operand(*form, read=True) for form in forms]

    def source(self, target, config):
        return KERNEL.replace("opkit;", f"opkit; using T = {self.dtype};")

    def launches(self, target, config):
        arguments = [*map(Pointer, self.specs)]
        return [Launch("probe", 1, 2 * target.wave_size, arguments, shared_bytes=17920)]

    def reference(self, a, turned_a, b, out=None):
        first, second = (x.astype(float) for x in out)
        b = b.astype(float)[:, :29]
        product = (a.astype(float)[::-1, :43] + turned_a.T) @ b
        is_top = product == product.max(1, keepdims=True, initial=0)
        first[:, :29] = is_top + np.triu(np.ones((56, 29)), 1)
        second[:, :42] = (first[:, :29] @ b.T)[::-1, :42]
        return first, second


def check(backend, rng, dtype):
    op = Probe(dtype)
    *inputs, first, second = (integers(rng, *x.shape).astype(x.dtype) for x in op.specs.values())
    expected = op.reference(*inputs, out=(first, second))
    for got, wanted in zip(
        op(*inputs, out=(first, second), backend=backend), expected, strict=True
    ):
        assert_array_equal(got.astype(float), wanted)


@pytest.mark.parametrize("dtype", ["float16", *exhaustive("bfloat16")])
def test_loads_products_maps_and_stores(backend, rng, dtype):
    check(backend.with_checking(), rng, dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", *exhaustive("float16")])
def test_the_same_source_runs_on_mfma(rng, dtype):
    check(emulator("gfx90a"), rng, dtype)


# One wave computes a @ b' twice: whole, and step by step. Each result leaves through `place`.
IN_STEPS = """const SharedTile<float16, 64, 32> a{shared}, b{shared + a.kSize};
    for (int i = t; i < 64 * 32; i += kWaveSize)
      a.at(i / 32, i % 32) = float(i % 7), b.at(i / 32, i % 32) = float(i % 5);
    __syncthreads();
    Accumulators<64, 64, Lanes> whole = {}, stepped = {};
    multiply(whole, a, b.transposed());
    const auto left = to_registers<false, Lanes>(a);
    const auto right = to_registers<true, Lanes>(b);
    for (int step = 0; step < stepped.steps(32); ++step) multiply_step(stepped, left, right, step);
    whole.map([&](float x, Place at) { return out[at.row * 64 + at.column] = x; });
    stepped.map([&](float x, Place at) { return out[(64 + at.row) * 64 + at.column] = x; });"""


def check_steps(backend, lanes, instruction=""):
    prelude = f'#include "opkit/tensor_cores.h"\nusing namespace opkit;\n{instruction}'
    body = f"using Lanes = {lanes}; __shared__ __align__(16) float16 shared[5120];\n{IN_STEPS}"
    op = Snippet(body, 2 * 64 * 64, "float32", (1,), (backend.target.wave_size,), prelude)
    a, b = (np.arange(64 * 32).reshape(64, 32) % period for period in (7, 5))
    assert_array_equal(op.on_range(backend).reshape(2, 64, 64), [a @ b.T] * 2)


def test_a_product_may_be_taken_in_steps(backend):
    check_steps(backend, "Fragments")
    check_steps(emulator("gfx942"), "Fragments")


def test_a_kernel_may_pick_its_mfma(tier):
    for (n, m), pack in tier(itertools.product(WAVE_TILES, (8, 4)), every=7):
        instruction = select("gfx942", "float16", n, m)[0].declaration()
        check_steps(emulator("gfx942"), f"MfmaFragments<Instruction, {n}, {pack}>", instruction)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("acc.store(out, 32, 32, 32)", "default lane layout"),
        ("acc.reduce_rows<false>(fmaxf)", "default lane layout"),
        ("acc.operand<float16>()", "default lane layout"),
        ("multiply(acc, tile, tile)", "another dtype"),
    ],
)
def test_the_limits_of_a_picked_mfma_are_compile_errors(call, message):
    prelude = """#include "opkit/tensor_cores.h"
        using namespace opkit;
        OPKIT_MFMA(Op, 32x32x8f16, float16, 32, 4, 1);"""
    body = (
        f"Accumulators<32, 32, MfmaFragments<Op>> acc; SharedTile<bfloat16, 32, 32> tile; {call};"
    )
    with pytest.raises(opkit.CompileError, match=message):
        Snippet(body, prelude=prelude).on_range(emulator("gfx942"))


@pytest.mark.parametrize(
    ("steps", "questions"),
    [("3u", 0), ("3ll", 0), ("[&](unsigned step) { return ++asked, step != 3; }", 4)],
)
def test_a_pipeline_takes_any_integer_or_asks_once_about_each_step(backend, steps, questions):
    body = f"""int asked = 0, order = 0;
        const auto load = [&](int, int) {{ order = 10 * order + 1; }};
        opkit::pipeline<4>({steps}, load, [&](int step, int) {{ order = 10 * order + 2 + step; }});
        out[t] = t ? asked : order;"""
    op = Snippet(body, prelude='#include "opkit/shared_tile.h"')
    assert op.on_range(backend)[:2].tolist() == [111234, questions]


def test_a_static_array_of_halves_passes_the_checker():
    body = "__shared__ opkit::float16 s[64];\ns[t] = in[t], __syncthreads(), out[t] = s[63 - t];"
    op = Snippet(body, prelude='#include "opkit/dtypes.h"')
    assert_array_equal(op.on_range(opkit.get_backend("cpu", checking=True)), np.arange(64)[::-1])


def test_a_ring_stays_aligned_beside_static_shared_memory(backend):
    body = """__shared__ float s[8];
        s[t % 8] = 0, __syncthreads();
        out[t] = opkit::Pipeline<0, 1024, 1, 1>().spare % 1024 + s[int(in[t]) % 8];"""
    op = Snippet(body, block=(8,), prelude='#include "opkit/hopper.h"')
    assert not op.on_range(with_wgmma(backend)).any()


@pytest.mark.parametrize(
    ("target", "body", "message"),
    [
        ("cpu", "", 'emulate="sm_90a"'),
        ("cuda:sm_90a", "opkit::Pipeline<0, 1024, 3, 1> pipe;", "two consumers"),
        ("cuda:sm_90a", "opkit::SwizzledTile<opkit::float16, 64, 96> tile;", "cannot swizzle"),
    ],
)
def test_hoppers_limits_are_compile_errors(target, body, message):
    if target != "cpu":
        pytest.importorskip("cuda.bindings")
    with pytest.raises(opkit.CompileError, match=message):
        Snippet(body, prelude='#include "opkit/hopper.h"').compile(target)


@pytest.mark.usefixtures("rocm")
def test_a_target_without_tensor_cores_is_named():
    with pytest.raises(opkit.CompileError, match="or MFMA; test"):
        Probe("float16").compile("hip:gfx1100")


@pytest.fixture
def tutorial(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/examples")
    return importlib.import_module("gated_matmul").GatedMatmul(150, 72, 136)


def test_waves_multiply_together_with_wgmma(tutorial, backend):
    check_operator(tutorial, with_wgmma(backend), max_configs=1, targets=[])


@pytest.mark.exhaustive
def test_the_second_tutorial(tutorial, backend):
    targets = ["cuda:sm_80", "cuda:sm_90a", "hip:gfx908", "hip:gfx942"]
    check_operator(tutorial, backend, targets=targets)
    check_operator(tutorial, emulator("gfx942"), targets=[])


@pytest.mark.exhaustive
def test_wgmma_of_every_width_compiles_from_an_include():
    pytest.importorskip("cuda.bindings")
    runs = "".join(f"Wgmma<float16, {n}>::run<true, false>(acc, a, a);" for n in range(8, 257, 8))

    class Widths(Probe):
        def source(self, target, config):
            return f"""#include "opkit/hopper.h"
            using namespace opkit;
            extern "C" __global__ void probe(Descriptor* in, float*, float*, float* out, float*) {{
              const Descriptor a = *in;
              float acc[128] = {{}};
              begin_wgmma(); {runs} commit_wgmma(), wait_wgmma<0>();
              for (int i = 0; i < 128; ++i) out[i] = acc[i];
            }}"""

    assembly = Widths("float16").compile("cuda:sm_90a").assembly
    assert all(f"m64n{n}k16.f32.f16.f16" in assembly for n in range(8, 257, 8))
