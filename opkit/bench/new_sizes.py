"""Wall time on the host for sizes that the process has not met, and for a new layout's tables."""

from __future__ import annotations

import gc
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import BlockLayout, BlockSparseDot, Reduce, elementwise, gelu, matmul
from ..torch import BlockSparseLinear, prepare
from .harness import Harness, Row


def _shuffled(low: int, high: int, count: int) -> list[int]:
    sizes: list[int] = np.random.default_rng(0).permutation(np.arange(low, high))[:count].tolist()
    return sizes


def _wall_us(harness: Harness, call: Callable[[Tensor], Any], xs: Iterable[Tensor]) -> list[float]:
    """Of each call, with the device idle before it."""
    times = []
    for x in xs:
        harness.backend.synchronize()
        start = time.perf_counter()
        call(x)
        times.append(1e6 * (time.perf_counter() - start))
    return times


def _calls(harness: Harness, width: int) -> dict[str, Callable[[Tensor], Any]]:
    """Each makes its operator from its input, as a user's code would."""
    w, row = (harness.randn(*shape, dtype="bfloat16") for shape in ((width, width), (width,)))
    layout = BlockLayout.from_dense(w, 64, density=0.25)
    values, fused = layout.pack(w, drop=True), elementwise(lambda x, b, s: gelu(x + b) * s)
    return {
        "matmul": lambda x: matmul(x, w),
        "BlockSparseDot": lambda x: BlockSparseDot(len(x), layout, dtype="bfloat16")(x, values),
        "elementwise": lambda x: fused(x, row, 0.5),
        "Reduce": lambda x: Reduce("sum", x, axis=1)(x),
    }


def new_size_row(
    harness: Harness, case: str, call: Callable[[Tensor], Any], x: Tensor, count: int
) -> Row:
    """Times `call` on `count` different numbers of rows of `x`, with its kernels compiled.

    The mean includes the first size of each class, which ranks the configs and plans.
    """
    views = [x[:m] for m in _shuffled(1, len(x) + 1, count)]
    _wall_us(harness, call, views)
    harness.forget()
    gc.collect()  # or what was just dropped would bring on a full collection
    new, seen = (_wall_us(harness, call, views) for _ in range(2))
    return {
        "case": case,
        "seen_us": statistics.median(seen),
        "slowest_us": max(new),
        "mean_us": statistics.mean(new),
        "new_us": statistics.median(new),
    }


def operators(harness: Harness, most: int = 4096, width: int = 512) -> Iterator[Row]:
    x = harness.randn(most, width, dtype="bfloat16")
    for case, call in _calls(harness, width).items():
        yield new_size_row(harness, case, call, x, most // 2)


def stack(
    harness: Harness, layers: int = 100, width: int = 1024, most: int = 1024, count: int = 40
) -> Iterator[Row]:
    """Layers with distinct layouts, after `prepare`. The times include waiting for the device."""
    options: dict[str, Any] = {"device": harness.device, "dtype": torch.bfloat16, "block": 64}
    model = nn.Sequential(
        *(BlockSparseLinear(width, width, density=0.25, seed=i, **options) for i in range(layers))
    )
    start = time.perf_counter()
    prepare(model, most, training=True)
    prepared = time.perf_counter() - start

    def infer(x: Tensor) -> None:
        with torch.no_grad():
            model(x)
        harness.backend.synchronize()

    def train(x: Tensor) -> None:
        torch.autograd.grad(model(x).sum(), parameters)
        harness.backend.synchronize()

    x, parameters = harness.randn(most, width, dtype="bfloat16"), [*model.parameters()]
    sizes = _shuffled(1, most, 2 * count)
    for case, step, own in ("inference", infer, sizes[:count]), ("training", train, sizes[count:]):
        step(x)
        times = _wall_us(harness, step, (x[:m] for m in own for _ in range(3)))
        new, seen = statistics.median(times[::3]), statistics.median(times[2::3])
        row = {"case": case, "prepare_s": prepared, "seen_us": seen, "new_us": new}
        yield row | {"slowest_us": max(times[::3]), "new_over_seen": new / seen}


def tables(
    harness: Harness, grids: Sequence[tuple[int, int]] = ((128, 32), (1000, 32), (2000, 32))
) -> Iterator[Row]:
    """For new random layouts of density 0.25, each a square grid of blocks of some size."""
    target, rng = harness.backend.target, np.random.default_rng(0)
    for side, block in grids:
        times: dict[str, list[float]] = {}
        for _ in range(5 if side < 500 else 1):
            layout = BlockLayout.from_mask(rng.random((side, side)) < 0.25, block)
            for mode in "dds", "dsd", "sdd":
                op = BlockSparseDot(4096, layout, mode=mode, dtype="bfloat16")
                config, start = op.heuristics(target), time.perf_counter()
                op.constants(target, config)
                times.setdefault(f"{mode}_ms", []).append(1e3 * (time.perf_counter() - start))
        row = {name: statistics.median(values) for name, values in times.items()}
        yield {"case": f"{layout.blocks} blocks of {block}", **row, "total_ms": sum(row.values())}


def memory(harness: Harness, count: int = 100_000, width: int = 256) -> Iterator[Row]:
    """The growth of resident memory, and of opkit's device memory, over `count` row counts.

    Five calls share them. Each is measured from its first quarter on, which fills the caches.
    """
    x = harness.randn(count, width, dtype="bfloat16")
    layer = BlockSparseLinear(width, width, True, x.device, x.dtype, block=64, density=0.25)
    calls = _calls(harness, width) | {"BlockSparseLinear": layer.requires_grad_(False)}

    def held() -> tuple[float, float]:
        gc.collect()
        # Not the peak, which an earlier suite may have set.
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * resource.getpagesize() / 1e6, harness.backend.memory_stats().in_use / 1e6

    shuffled = _shuffled(1, count + 1, count)
    for turn, (case, call) in enumerate(calls.items()):
        sizes, marks = shuffled[turn :: len(calls)], []
        for part in sizes[: len(sizes) // 4], sizes[len(sizes) // 4 :]:
            for m in part:
                call(x[:m])
            marks.append(held())
        host, device = (after - before for before, after in zip(*marks, strict=True))
        yield {"case": f"{case}, {len(sizes)} sizes", "device_MB": device, "host_MB": host}
