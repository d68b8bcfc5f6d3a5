"""Runs suites, and shows their rows as tables."""

from __future__ import annotations

import importlib
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from ..backends.errors import UnavailableError
from ..backends.registry import get_backend

FORMAT_VERSION = 1
# Each suite's module and function. They import torch, so only when they run.
SUITES = {
    "simt": "dense.simt",
    "dense-bfloat16": "dense.bfloat16",
    "dense-float16": "dense.float16",
    "dense-float32": "dense.float32",
    "sparse-bfloat16": "sparse.bfloat16",
    "sparse-float32": "sparse.float32",
    "sparse-densities": "sparse.densities",
    "sparse-modes": "sparse.modes",
    "sparse-few-rows": "sparse.few_rows",
    "launch": "overhead.launch",
    "first-call": "overhead.first_call",
}
_AVERAGED = ("speedup", "untuned_over_tuned")


def summarize(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    ratios = [key for key in rows[0] if key.startswith(_AVERAGED)]
    means = {key: statistics.geometric_mean(row[key] for row in rows) for key in ratios}
    return {"rows": rows, "geometric_mean": means}


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    return str(value)


def table(name: str, suite: dict[str, Any]) -> Table:
    columns = [key for key, value in suite["rows"][0].items() if not isinstance(value, dict)]
    shown = Table(title=name, title_justify="left", box=None)
    for key in columns:
        shown.add_column(key.replace("_", "\n"), justify="left" if key == "case" else "right")
    means = [{"case": "geometric mean", **suite["geometric_mean"]}] * bool(suite["geometric_mean"])
    for row in [*suite["rows"], *means]:
        shown.add_row(*(_cell(row.get(key, "")) for key in columns))
    return shown


def _load(name: str) -> Any:
    module, _, attribute = name.partition(".")
    try:
        return getattr(importlib.import_module(f"{__package__}.{module}"), attribute)
    except ModuleNotFoundError as error:
        remedy = "install PyTorch's CUDA build, which brings Triton: pip install torch"
        raise UnavailableError(f"the benchmark's peers need {error.name}", remedy) from None


def run(names: Iterable[str], device: int, tuning: str, console: Console) -> dict[str, Any]:
    backend = get_backend("cuda", device=device)
    suites = {name: _load(SUITES[name]) for name in names}
    harness = _load("harness.Harness")(backend, tuning)
    results = {}
    for name, suite in suites.items():
        results[name] = summarize(list(suite(harness)))
        console.print(table(f"{name} on {backend.device_name}", results[name]), "")
    header = {"format": FORMAT_VERSION, "device": backend.device_name, "tuning": tuning}
    return header | {"limits": harness.limits, "suites": results}
