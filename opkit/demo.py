"""Runs each operator once, checks it against NumPy, and tells its time."""

from __future__ import annotations

import time

import numpy as np

from . import BlockLayout, BlockSparseDot, Float32SimtMatmul, OpkitError, get_backend


def run() -> None:
    backend = get_backend()
    emulated = backend.emulated
    where = "no GPU in use: the kernels are emulated" if emulated else "a GPU"
    print(f"Backend {backend.name} on {backend.device_name} ({where})")

    size = 256 if emulated else 2048
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, size, size), np.float32)
    layout = BlockLayout.from_mask(rng.random((size // 32, size // 32)) < 0.25, block=32)
    values = layout.pack(w, drop=True)

    for op, right, dense in (
        (Float32SimtMatmul(size, size, size), w, w),
        (BlockSparseDot(size, layout), values, layout.unpack(values)),
    ):
        operands = backend.to_device(x), backend.to_device(right)
        began = time.perf_counter()
        out = op(*operands, tuning="partial")
        first = time.perf_counter() - began
        start = backend.default_stream.record()
        op(*operands, out=out, tuning="partial")
        seconds = backend.default_stream.record().seconds_since(start)

        expected = x.astype(np.float64) @ dense
        error = np.linalg.norm(out.numpy() - expected) / np.linalg.norm(expected)
        if not error < 1e-5:
            raise OpkitError(f"{op} differs from NumPy by {error:.1e}")
        print(
            f"{type(op).__name__} {size}^3: {seconds * 1e3:.3f} ms, "
            f"{op.num_flops() / seconds / 1e9:,.0f} GFLOP/s, within {error:.0e} of NumPy "
            f"(first call, with compiling and tuning unless cached: {first:.2f} s)"
        )
