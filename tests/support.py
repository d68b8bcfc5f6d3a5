"""Small operators, awkward views and other things that several test files use."""

import itertools
import os
import random
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

import opkit
from opkit import Config, Launch, Operand, Pointer

GUARD = 12345.0
VIEWS = ("packed", "column-major", "offset", "odd pitch", "padded", "reversed", "every other")


@dataclass(frozen=True)
class Scale(opkit.Operator):
    """y = x * factor, written as a user would. `flaws` adds faster configs that are wrong."""

    n: int
    factor: float = 2.0
    flaws: tuple = ()
    prelude: str = ""

    @property
    def inputs(self):
        return [Operand("x", self.n, "float32")]

    @property
    def outputs(self):
        return [Operand("y", self.n, "float32")]

    def search_space(self, target):
        return [
            *(Config(threads=threads, flaw=None) for threads in (64, 128)),
            *(Config(threads=256, flaw=flaw) for flaw in self.flaws),
        ]

    def source(self, target, config):
        body = {
            None: "y[i] = x[i] * factor;",
            "wrong": "y[i] = x[i];",
            "half": "if (i % 2) y[i] = x[i] * factor;",
            "clobbers": "y[i] = x[i] *= factor;",
            "before": "y[i] = x[i] * factor; if (i == 0) y[-1] = x[-1];",
            "after": "y[i] = x[i] * factor; if (i == 0) y[n] = x[n];",
            "syntax": "y[i] = undeclared;",
        }[config.flaw]
        return f"""{self.prelude}
        extern "C" __global__ void scale(float* x, float* y, int n, float factor) {{
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < n) {{ {body} }}
        }}"""

    def launches(self, target, config):
        arguments = Pointer("x"), Pointer("y"), np.int32(self.n), np.float32(self.factor)
        return [Launch("scale", -(-self.n // config.threads), config.threads, arguments)]

    def reference(self, x, out=None):
        return x.astype(np.float64) * self.factor


@dataclass(frozen=True)
class Snippet(opkit.Operator):
    """Runs `body` with `in`, `out` and the thread's index `t` in scope."""

    body: str
    n: int = 64
    dtype: str = "float32"
    grid: tuple = (1,)
    block: tuple = (64,)
    prelude: str = ""
    arguments: tuple = (Pointer("in"), Pointer("out"))
    cluster: int = 1

    @property
    def inputs(self):
        return [Operand("in", self.n, self.dtype)]

    @property
    def outputs(self):
        return [Operand("out", self.n, self.dtype, read=True)]

    def source(self, target, config):
        word = {"float32": "float", "int32": "int"}[self.dtype]
        return f"""#include "opkit/async_copy.h"
        {self.prelude}
        extern "C" __global__ void snippet(const {word}* in, {word}* out) {{
          const int t = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
          {self.body}
        }}"""

    def launches(self, target, config):
        options = {"shared_bytes": 1024, "cluster": self.cluster}
        return [Launch("snippet", self.grid, self.block, self.arguments, **options)]

    def reference(self, x, out=None):
        raise AssertionError("a backend must run the kernel, not the reference")

    def on_range(self, backend):
        x = np.arange(self.n, dtype=self.dtype)
        return self(x, out=np.zeros_like(x), backend=backend)


class SlowScale(Scale):
    """It takes milliseconds on a GPU, so work that failed to wait for it would come first."""

    def source(self, target, config):
        delay = "for (volatile int spin = 0; spin < 200000;) spin = spin + 1;"
        return super().source(target, config).replace("if (i < n)", f"{delay} if (i < n)")


class Exporter:
    """Has nothing but DLPack, and notes the streams that it is given."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        self.streams.append(options["stream"])
        return self.array.__dlpack__(**options)


def integers(rng, *shape):
    """Values whose products sum exactly in float32, so that results compare with ==."""
    return rng.integers(-3, 4, shape).astype(np.float32)


class Guarded:
    """A device view of `values`, inside a buffer whose other elements must not change."""

    def __init__(self, backend, values, view="packed", guard=GUARD):
        *lead, rows, columns = values.shape
        pitch = -(-columns // 8) * 8 + 8
        shape, self._cut = {
            "packed": ((rows, columns), lambda x: x),
            "offset": ((rows, pitch), lambda x: x[..., 1 : columns + 1]),
            "odd pitch": ((rows + 1, pitch + 1), lambda x: x[..., :rows, :columns]),
            "padded": ((rows + 1, pitch), lambda x: x[..., :rows, :columns]),
            "reversed": ((rows, columns), lambda x: x[..., ::-1, ::-1]),
            "every other": ((2 * rows, 3 * columns), lambda x: x[..., ::2, ::3]),
            "column-major": ((columns, -(-rows // 8) * 8), lambda x: x[..., :rows]),
        }[view]
        self._turned = view == "column-major"
        # Column-major is the transpose of all axes, so a batch axis is then the fastest.
        if self._turned:
            shape = (*shape, *lead)
            self._cut = lambda x: x[:, :rows].T
        else:
            shape = (*lead, *shape)
        self._host = np.full((3, *shape), guard, values.dtype)
        self._cut(self._host[1])[...] = values
        self._buffer = backend.to_device(self._host)
        self.array = self._cut(self._buffer[1])

    def read(self):
        after = self._buffer.numpy()
        values = self._cut(after[1]).copy()
        self._cut(after[1])[...] = self._cut(self._host[1])
        assert after.tobytes() == self._host.tobytes(), "something outside the view was written"
        return values


def pairwise(**axes):
    """Few settings of all `axes`, in which every two values of different axes meet."""
    rng = random.Random(0)

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    cases = list(itertools.product(*axes.values()))
    missing, chosen = set().union(*map(pairs, cases)), []
    while missing:
        best = max(rng.sample(cases, min(300, len(cases))), key=lambda c: len(pairs(c) & missing))
        if pairs(best) & missing:
            chosen.append(dict(zip(axes, best, strict=True)))
            missing -= pairs(best)
    return chosen


def in_parallel(function, items):
    """Compiling is most of a test's time, and it runs outside the interpreter's lock."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


def start_python(code, *arguments, **variables):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)


def output_of(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out.strip()


def run_python(code, *arguments, **variables):
    return output_of(start_python(code, *arguments, **variables))
