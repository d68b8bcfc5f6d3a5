"""Run as a new process: times an operator's first call, and counts the memory that it takes."""

from __future__ import annotations

import json
import sys
import time

import numpy as np

import opkit

_SIZE = 4096


def main(name: str, gpu: str, device: int) -> None:
    if gpu == "cuda":  # the driver's start-up, which any program pays; HIP's is in get_backend_ms
        from cuda.bindings import driver

        driver.cuInit(0)
        driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(device)[1])
    mask = np.random.default_rng(0).random((_SIZE // 32,) * 2) < 0.25

    start = time.perf_counter()
    backend = opkit.get_backend(gpu, device=device)
    opened = time.perf_counter()
    op: opkit.Operator = opkit.Float32SimtMatmul(_SIZE, _SIZE, _SIZE)
    if name == "sparse":
        op = opkit.BlockSparseDot(_SIZE, opkit.BlockLayout.from_mask(mask, 32), transpose=True)
    *inputs, out = (backend.empty(spec.shape, spec.dtype) for spec in op.specs.values())
    operands = backend.memory_stats().in_use
    called = time.perf_counter()
    op(*inputs, out=out)
    backend.synchronize()
    end = time.perf_counter()
    figures = {
        "get_backend_ms": 1e3 * (opened - start),
        "operands_ms": 1e3 * (called - opened),
        "call_ms": 1e3 * (end - called),
        "total_ms": 1e3 * (end - start),
        "extra_device_bytes": backend.memory_stats().peak - operands,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
