"""Time on the host: of a launch, and of a process's first call."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping

import torch
import triton
import triton.language as tl

from ..layout import BlockLayout
from ..ops.block_sparse.dot import BlockSparseDot
from ..ops.simt_matmul import Float32SimtMatmul
from .bare_launch import bare_launch
from .harness import Call, Harness, Row

_BURST = 200  # far fewer than the driver's queue holds, so the host never waits for the device


@triton.jit  # type: ignore[untyped-decorator]
def _triton_add(a, b, out, n, width: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * width + tl.arange(0, width)
    tl.store(out + at, tl.load(a + at, at < n) + tl.load(b + at, at < n), at < n)


def _host_us(calls: Mapping[str, Call]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(41):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_BURST):
                call()
            times[name].append((time.perf_counter() - start) / _BURST * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def launch(harness: Harness) -> Iterator[Row]:
    a, b, out = (harness.randn(32, 32) for _ in range(3))
    values = b[None]
    dense = Float32SimtMatmul(32, 32, 32)
    sparse = BlockSparseDot(32, BlockLayout.from_mask([[True]], 32))
    bare, bare_call = bare_launch(harness.backend, a.data_ptr(), b.data_ptr(), out.data_ptr())

    us = _host_us(
        {
            "Triton": lambda: _triton_add[(1,)](a, b, out, 1024, 1024),
            bare: bare_call,
            "dense call": lambda: dense(a, b, out=out),
            "sparse call": lambda: sparse(a, values, out=out),
            "dense bound": dense.bind(a, b, out=out),
            "sparse bound": sparse.bind(a, values, out=out),
        }
    )
    for case in ("dense call", "sparse call", "dense bound", "sparse bound"):
        peer = "Triton" if case.endswith("call") else bare
        row = {"case": case, "opkit_us": us[case], "peer": peer, "peer_us": us[peer]}
        yield row | {"time_over_peer": us[case] / us[peer]}


def first_call(harness: Harness) -> Iterator[Row]:
    for name in ("dense", "sparse"):
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("cold", "warm"):
                module = f"{__package__}.first_call"
                command = [sys.executable, "-m", module, name, *str(harness.backend).split(":")]
                settings = os.environ | {"OPKIT_CACHE_DIR": folder, "OPKIT_TUNING": "none"}
                figures = json.loads(subprocess.check_output(command, env=settings))
                yield {"case": f"{name}, {cache} cache", **figures}
