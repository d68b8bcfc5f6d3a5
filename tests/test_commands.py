import io
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from rich.console import Console

import opkit
from opkit.bench import dense, harness, report, sparse
from opkit.cli import main

ROOT = Path(__file__).parents[1]


def test_demo(backend, monkeypatch, capsys):
    monkeypatch.setenv("OPKIT_BACKEND", backend.name)
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert output.startswith(f"Backend {backend.name}")
    assert output.count("of NumPy") == 2


def test_errors_are_one_line(monkeypatch, capsys):
    monkeypatch.setenv("OPKIT_BACKEND", "nonesuch")
    assert main(["demo"]) == 1
    assert capsys.readouterr().err.startswith("opkit: there is no backend called 'nonesuch'")


@pytest.fixture
def bench():
    made = harness.Harness(opkit.get_backend("cpu"), "none")
    made.limits = {"bytes_per_us": 1e4, "fma_flops_per_us": 1e5, "matrix_flops_per_us": 1e6}
    return made


def test_bench_rows_make_a_table_and_json(bench):
    shapes = [(8, 8, 8, False, True)]
    rows = [
        *dense.simt(bench, shapes),
        *dense.float16(bench, shapes),
        *sparse.float32(bench, 64, 8),
    ]
    rows += [*sparse.modes(bench, 64, 16), *sparse.masks(bench, {"layer": [[1, 0]]}, rows=4)]
    suite = json.loads(json.dumps(report.summarize(rows)))
    assert [row["speedup"] for row in rows] == [row["peer_us"] / row["opkit_us"] for row in rows]
    assert suite["geometric_mean"]["speedup"] > 0
    console = Console(file=io.StringIO(), width=160)
    console.print(report.table("both", suite))
    assert "8x8x8 a @ b.T" in console.file.getvalue()


def run_json(capsys, *arguments, status=0):
    assert main([*map(str, arguments), "--json"]) == status
    out, err = capsys.readouterr()
    return json.loads(out), err


@pytest.fixture
def bench_on_cpu(bench, monkeypatch):
    monkeypatch.setattr(report, "open_harness", lambda device, tuning: bench)


def test_bench_totals_the_masks_of_a_file(bench_on_cpu, tmp_path, capsys):
    np.savez(tmp_path / "masks.npz", **{"[/first]": [[1, 0]], "second": [[True, True]]})
    results, tables = run_json(capsys, "bench", "--masks", tmp_path / "masks.npz", "-m", 4)
    suite = results["suites"]["masks, 4 rows"]
    assert suite["total"]["opkit_us"] == sum(row["opkit_us"] for row in suite["rows"])
    assert "[/first]" in tables and "total" in tables


def test_bench_goes_on_after_a_shape_fails(bench_on_cpu, tmp_path, capsys, monkeypatch):
    (tmp_path / "shapes.csv").write_text("m,n,k,trans_a\n8,8,7,1\n12,8,8,1\n")
    mm = torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: mm(a, b) + len(b) % 2)
    flags = "--shapes", tmp_path / "shapes.csv", "--column-major"
    results, _ = run_json(capsys, "bench", "simt", *flags, status=1)
    assert [row["case"] for row in results["suites"]["simt"]["rows"]] == ["8x12x8 a @ b.T"]
    assert results["failures"][0].startswith("simt: 8x8x7 a @ b.T: cuBLAS is wrong")


def test_bench_refuses_to_time_a_wrong_result(bench):
    a = bench.randn(8, 8)
    with pytest.raises(opkit.OpkitError, match="rival is wrong"):
        bench.contest("case", opkit.Float32SimtMatmul(8, 8, 8), (a, a), a @ a, {"rival": lambda: a})


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda p: p.name)
def test_examples(backend, monkeypatch, capsys, path):
    monkeypatch.setenv("OPKIT_BACKEND", backend.name)
    runpy.run_path(str(path), run_name="__main__")
    assert "agrees with NumPy" in capsys.readouterr().out
