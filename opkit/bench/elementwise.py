"""Broadcast additions and sums beside PyTorch.

`python -m opkit.bench.elementwise` fills torch.compile's cache on all cores, to shorten a run.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from ..backends.common.spec import TensorSpec
from ..backends.compiling import store
from ..backends.compiling.compiler import CORES
from ..expression.activations import gelu, silu
from ..ops.elementwise.broadcast import BroadcastElementwise
from ..ops.elementwise.function import elementwise
from ..ops.reduce.reduction import Reduce
from .harness import Harness, Row

Case = tuple[str, tuple[int, ...], tuple[int, ...] | None]
"""The dtype, and the shapes of a and b. With None, b is transposed."""

_DTYPES = "float32", "float16"
_SQUARE = 8192, 8192
_SHAPES = (
    (_SQUARE, _SQUARE),
    (_SQUARE, (1,)),
    (_SQUARE, (8192,)),
    (_SQUARE, (8192, 1)),
    ((64, 256, 56, 56), (256, 1, 1)),
    ((256, 512, 512), (256, 1, 512)),
    ((16, 1024, 1024, 3), (3,)),
    ((8192, 1), (1, 8192)),
    ((8191, 8191), (8191,)),
    ((32, 1, 64, 1, 33), (1, 31, 1, 32, 33)),
    (_SQUARE, None),
)
CASES: list[Case] = [(dtype, a, b) for dtype in _DTYPES for a, b in _SHAPES]


def _operands(case: Case, make: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    dtype, a, b = case
    return make(*a, dtype=dtype), make(*b, dtype=dtype) if b else make(*a, dtype=dtype).T


def _add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a + b


def _compiled(backend: Any = "inductor") -> Callable[..., torch.Tensor]:
    torch.compiler.reset()  # or it would give up after eight shapes
    return torch.compile(_add, dynamic=False, fullgraph=True, backend=backend)


def _untuned(row: Row, op: BroadcastElementwise | Reduce) -> Row:
    """The row with a rate, and a speedup over each peer, of the heuristic config."""
    us = row["opkit_us"] * row["untuned_over_tuned"]
    return {
        "case": row["case"],
        "opkit_us": us,
        "TB/s": op.num_bytes() / us / 1e6,
        "share_of_copy": row["share_of_limit"] / row["untuned_over_tuned"],
        **{f"speedup_{peer}": theirs / us for peer, theirs in row["peers_us"].items()},
        **{key: row[key] for key in ("untuned_over_tuned", "config", "peers_us")},
    }


def _addition(harness: Harness, case: Case) -> Row:
    a, b = _operands(case, harness.randn)
    op, expected = BroadcastElementwise(_add, a, b), a + b
    peers = {
        "eager": functools.partial(torch.add, a, b, out=torch.empty_like(expected)),
        "compile": functools.partial(_compiled(), a, b),
    }
    name = f"{case[0]} {case[1]} + {case[2] or 'transposed'}"
    return _untuned(harness.contest(name, op, (a, b), expected, peers), op)


def additions(harness: Harness) -> Iterator[Row]:
    harness.precompile(
        BroadcastElementwise(_add, TensorSpec(a, dtype), TensorSpec(b, dtype))
        for dtype, a, b in CASES
        if b
    )
    return map(functools.partial(_addition, harness), CASES)


def _sum(harness: Harness, op: Reduce) -> Row:
    # The offset keeps the sum of everything from zero, where no relative error is small.
    x = harness.randn(*op.x.shape, dtype=op.x.dtype.name) / 16 + 2**-12
    axes: Any = op.axis
    expected = x.sum(axes, dtype=torch.float64).to(x.dtype)
    peer = functools.partial(torch.sum, x, axes, out=torch.empty_like(expected))
    name = f"{op.x.dtype} {op.x.shape} over axes {axes}"
    return _untuned(harness.contest(name, op, (x,), expected, {"eager": peer}), op)


def sums(harness: Harness) -> Iterator[Row]:
    specs = [TensorSpec(_SQUARE, dtype) for dtype in _DTYPES]
    ops = [Reduce("sum", x, axis) for x in specs for axis in (1, 0, None)]
    harness.precompile(ops)
    return map(functools.partial(_sum, harness), ops)


def first_calls(harness: Harness) -> Iterator[Row]:
    """From an empty cache. The first row may include loading the compiler."""
    functions: dict[str, Callable[..., Any]] = {
        "x - b": lambda x, b: x - b,
        "x * b + 1": lambda x, b: x * b + 1,
        "silu(x) * b": lambda x, b: silu(x) * b,
        "gelu(x + b)": lambda x, b: gelu(x + b),
    }

    def milliseconds(call: Callable[..., Any], dtype: str, rows: int, columns: int) -> float:
        x, b = harness.randn(rows, columns, dtype=dtype), harness.randn(columns, dtype=dtype)
        harness.backend.synchronize()
        start = time.perf_counter()
        call(x, b, tuning="none")
        harness.backend.synchronize()
        return 1e3 * (time.perf_counter() - start)

    def row(name: str, dtype: str) -> Row:
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, OPKIT_CACHE_DIR=cache),
        ):
            fused = elementwise(functions[name])
            first = milliseconds(fused, dtype, 1024, 1024)
            later = max(milliseconds(fused, dtype, *sizes) for sizes in ((37, 4096), (3000, 72)))
            binaries = len(store.entries("binaries"))
        figures = {
            "first_call_ms": first,
            "new_sizes_ms": later,
            "new_sizes_compiled": binaries - 1,
        }
        return {"case": f"{dtype} {name}", **figures}

    return (row(name, dtype) for dtype in _DTYPES for name in functions)


def _warm(case: Case, device: str = "cuda") -> None:
    from torch._inductor.compile_fx import compile_fx

    def compile_only(graph: Any, inputs: Any) -> Any:
        # A run would time its configs on a shared device, and keep a poor winner.
        compile_fx(graph, inputs)
        return graph.forward

    def make(*shape: int, dtype: str) -> torch.Tensor:
        return torch.empty(shape, device=device, dtype=getattr(torch, dtype))

    _compiled(compile_only)(*_operands(case, make))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU to compile for")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(min(CORES, len(_SHAPES))) as pool:
        pool.map(_warm, CASES, chunksize=1)
