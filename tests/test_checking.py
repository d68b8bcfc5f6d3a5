"""The cpu backend's checking mode, on planted bugs, and where a compile error points."""

import linecache
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support import Scale, Snippet

import opkit
from opkit import Pointer
from opkit.backends.registry import compiler_fault

T = np.arange(64)
NO_BARRIER = "with no barrier in between"

# The lines of one kernel. Each runs in block 1 alone: the thread that is blamed, and for what.
BUGS = {
    "out[t] = in[t + 1];": (63, "reads 4 bytes out of bounds, at byte 256 of in, which has 256"),
    "out[t - 1] = 0;": (0, "writes 4 bytes out of bounds, at byte -4 of out"),
    "out[t] = in[t * (1ll << 40)];": (1, "reads 4 bytes out of bounds"),
    "atomicAdd(out + 2 * t, 1);": (32, "writes 4 bytes out of bounds, at byte 256 of out"),
    "d[5 * t] = 0;": (52, "at byte 1040 of dynamic shared memory, which has 1024"),
    "s[t + 1] = 0;": (63, "uses the index 64, which is out of bounds"),
    "float own[4] = {}; own[t] = 1; out[t] = own[0];": (4, "uses the index 4"),
    "out[t] = opkit::load_vector<4>(in + t).at[0];": (1, "4 bytes past a multiple of 16"),
    "opkit::copy_async<16>(d + 4 * t, in + t);": (1, "misaligned"),
    "opkit::copy_async<4>(d + t, in + t + 1);": (63, "at byte 256 of in"),
    "out[t] = 64 / (t - 5);": (5, "divides an integer by zero"),
    "s[t] = 1; out[t] = s[0];": (1, f"reads shared memory that thread 0 wrote, {NO_BARRIER}"),
    "d[t] = 1; __syncwarp(); out[t] = d[t % 32];": (63, f"thread 31 wrote, {NO_BARRIER}"),
    "s[t] = 1; __syncthreads(); s[t] = s[0];": (0, f"thread .* read, {NO_BARRIER}"),
    "s[0] = t; __syncthreads();": (1, f"writes shared memory that thread 0 wrote, {NO_BARRIER}"),
    "if (t) s[t] = 1; __syncthreads(); out[t] = s[t];": (0, "nothing has written"),
    "__shared__ float never[2]; out[t] = never[1];": (0, "nothing has written"),
    "atomicAdd(d, 1);": (0, "nothing has written"),
    "d[t] = 0; opkit::copy_async<4>(d + t, in); out[t] = d[t];": (0, "wait_copies"),
    "if (t < 9) __syncthreads(); else out[t] = 1, __syncthreads();": (9, "divergent barrier"),
    "if (t % 2) __syncthreads(); else __syncwarp();": (1, "divergent barrier"),
}
SOUND = {
    "s[t] = in[t]; __syncthreads(); out[t] = s[63 - t];": 63 - T,
    "d[t] = in[t]; __syncwarp(); out[t] = d[t ^ 1];": T ^ 1,
    "s[0] = 7; __syncthreads(); out[t] = s[0];": 7,
    "d[t] = 0; __syncthreads(); atomicAdd(d, 1); __syncthreads(); out[t] = d[0];": 64,
    "if (t >= 32) return; __syncthreads(); out[t] = 1;": T < 32,
    "static const float table[] = {2, 3}; out[t] = table[t % 2];": 2 + T % 2,
}
LINES = [*BUGS, *SOUND]
CASES = "".join(f"case {i}: {{\n{line}\n}} break;\n" for i, line in enumerate(LINES))


@pytest.fixture
def checking():
    return opkit.get_backend("cpu", checking=True)


def run(line, backend):
    return Snippet(
        f"__shared__ float s[64]; if (blockIdx.x == 1) switch (which) {{ {CASES} }}",
        prelude="extern __shared__ float d[];",
        grid=(3,),
        parameters=", int which",
        arguments=(Pointer("in"), Pointer("out"), np.int32(LINES.index(line))),
    ).on_range(backend)


@pytest.mark.parametrize("line", BUGS)
def test_a_planted_bug_is_reported_and_the_backend_goes_on(checking, line):
    thread, fault = BUGS[line]
    where = f"kernel snippet, block (1, 0, 0), thread ({thread}, 0, 0): it "
    with pytest.raises(opkit.DeviceError, match=f"{re.escape(where)}.*{fault}") as caught:
        run(line, checking)
    assert line in str(caught.value)
    assert_array_equal(run(LINES[len(BUGS)], checking), 63 - T)


@pytest.mark.parametrize("line", SOUND)
def test_what_is_sound_is_not_reported(checking, line):
    assert_array_equal(run(line, checking), SOUND[line])


def test_the_bounds_of_a_borrowed_view_are_its_own(checking):
    op, x = Scale(8, flaws=("after",)), torch.ones(99)[:8]
    assert op(x, backend=checking).tolist() == [2] * 8
    with pytest.raises(opkit.DeviceError, match="at byte 32 of x, which has 32"):
        op(x, backend=checking, config=op.search_space(checking.target)[-1])


class Misspelt(Scale):
    def source(self, target, config):
        return f"""#include "opkit/portable.h"
        extern "C" __global__ void scale(float* x, float* y, int n, float factor) {{
          y[threadIdx.x] = x[threadIdx.x % {self.n}] * facter;
        }}"""


class Mistyped(Scale):
    def source(self, target, config):
        return """#include "opkit/portable.h"
        extern "C" __global__ void scale(float* x, float* y, int n, float factor) {
          opkit::Vector<void, 4> nothing;
        }"""


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", "hip:gfx942"])
@pytest.mark.parametrize(("op", "word"), [(Misspelt(8), "facter"), (Mistyped(8), "nothing")])
def test_a_compile_error_names_the_python_line(target, op, word):
    if fault := compiler_fault(opkit.Target.parse(target)):
        pytest.skip(str(fault))
    with pytest.raises(opkit.CompileError) as caught:
        op.prepare("cpu") if target == "cpu" else op.compile(target)
    file, number, text = re.search(r'File "(.*)", line (\d+)\n(.*)', str(caught.value)).groups()
    assert file == __file__ and word in text and word in linecache.getline(file, int(number))


def test_a_compile_error_quotes_a_line_that_no_file_has():
    with pytest.raises(opkit.CompileError, match=r"Snippet.source\(\), line 5\n +oops = 1;\n"):
        Snippet("oops = 1;").prepare("cpu")
