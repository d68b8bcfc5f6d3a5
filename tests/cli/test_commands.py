"""The `opkit` command's subcommands, and the manual's example programs."""

import errno
import io
import itertools
import json
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from rich.console import Console
from support import ROOT, Scale, start_python

import opkit
from opkit.backends.compiling import store
from opkit.bench import (
    decoding,
    dense,
    eight_bits,
    epilogue,
    harness,
    mlp,
    models,
    new_sizes,
    report,
    sparse,
)
from opkit.cli import _parser, main, operators
from opkit.tuning import tuner


def run_json(capsys, *arguments, status=0):
    """The JSON, and the text for people."""
    assert main([*map(str, arguments), "--json"]) == status
    out, err = capsys.readouterr()
    return json.loads(out), err


def test_demo(backend, monkeypatch, capsys):
    monkeypatch.setenv("OPKIT_BACKEND", backend.name)
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert output.startswith(f"Backend {backend.name}")
    assert output.count("of NumPy") + output.count("no matrix instruction") == 7


def test_errors_are_one_line(monkeypatch, capsys):
    monkeypatch.setenv("OPKIT_BACKEND", "nonesuch")
    assert main(["demo"]) == 1
    assert capsys.readouterr().err.startswith("opkit: there is no backend called 'nonesuch'")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune Gem", "expected one of XdlopsGemm"),
        ("tune nowhere:Op", "cannot load nowhere:Op"),
        ("tune support:GUARD", "expected an Operator"),
        ("tune support:Scale", "missing 1 required positional argument: 'n'"),
        ("tune support:Scale -n 8", "-n is not for Scale; use --set"),
        ("tune XdlopsGemm -m 8 -n 8", "-m needs all of -m, -n and -k"),
        ("tune XdlopsGemm -m 8 -n 8 -k 8 --dtype int16", "dtype: expected one of"),
        ("tune Float32SimtMatmul -m 8 -n 8 -k 8 --dtype float16", "has no field 'dtype'"),
        ("tune XdlopsGemm --shapes none.csv", "cannot read none.csv: No such file"),
        ("tune XdlopsGemm --shapes none.csv --trans-b", "--trans-b cannot go with --shapes"),
        ("tune BlockSparseDot -m 8 -n 40 -k 32 --density 0.5", "multiples of the block size 32"),
        ("compile support:Scale --set n=8 --target cpu --config {}", "the nearest is"),
        ("bench launch -m 8 -n 8 -k 8", "the suite launch takes no shapes"),
        ("bench --masks text", "expected masks saved by numpy.savez"),
        ("bench --masks weights.npz", "'w' is no mask"),
        ("bench --masks bfloat16.npz", "as NumPy saves bfloat16 and 8-bit floats; save it as"),
        ("bench --masks float8_e5m2.npz", "save it as mask.astype(bool)"),
        ("bench --masks str.npz", "'w' has the dtype <U"),
        ("bench --masks object.npz", "'w' is no array that NumPy can read"),
        ("bench -n 68719476736 -k 32 --density 0.5", "-n and -k: expected two sizes up to"),
        ("bench -n 8388608 -k 8388608 --density 0.5", "keeps 34359738368 blocks"),
        ("bench --plot speed.doc", "ends in .png"),
        ("bench --load text", "expected the JSON of `opkit bench`"),
        ("cache export out.zip", "nothing to export"),
        ("cache import text", "damaged, or no export"),
    ],
)
def test_bad_input_is_named(line, message, cold_cache, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("text").write_text("some text")
    np.savez("weights.npz", w=[[0.5]])
    for dtype in "bfloat16", "float8_e5m2", "str", "object":
        np.savez(dtype, w=np.eye(2).astype(dtype))
    before = sorted(os.listdir())
    assert main(line.split()) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert sorted(os.listdir()) == before


def test_info_gives_devices_or_a_reason_and_a_remedy(capsys):
    info, text = run_json(capsys, "info")
    usable = [backend["name"] for backend in info["backends"] if backend["devices"]]
    assert usable == opkit.available_backends()
    assert info["default_backend"] == opkit.get_backend().name
    for backend in info["backends"]:
        told = [d["name"] for d in backend["devices"]] or [backend["reason"], backend["remedy"]]
        assert all(words in text for words in told)


def test_flags_make_every_combination():
    def chosen(line):
        return operators.chosen(_parser().parse_args(["tune", *line.split()]))

    assert chosen("GroupedGemm -m 2 -n 3 -k 4 --trans-a --set groups=5 --set ragged=k") == [
        opkit.GroupedGemm(2, 3, 4, 5, ragged="k", trans_a=True)
    ]
    assert chosen("XdlopsGemm -m 1 2 1 -n 3 -k 4 --trans-a --column-major --set batch=5") == [
        opkit.XdlopsGemm(3, m, 4, trans_b=True, batch=5) for m in (1, 2)
    ]
    ops = chosen(
        "BlockSparseDot -m 5 -n 8 -k 16 --density 1 --block 8 --set mode=dds --set mode=sdd"
    )
    layout = opkit.BlockLayout.from_mask([[1, 1]], 8)
    assert ops == [
        opkit.BlockSparseDot(5, layout, transpose=True),
        ops[0].clone(mode="sdd", transpose=False),
    ]


def test_tune_resumes_and_its_results_travel(backend, cold_cache, tmp_path, monkeypatch, capsys):
    line = f"tune support:Scale --set n=8 --set n=9 --backend {backend.name}".split()
    race, races = tuner._race, itertools.count()

    def interrupt_the_second(*arguments):
        if next(races) == 1:
            raise KeyboardInterrupt  # not SIGINT, which a background job ignores
        return race(*arguments)

    monkeypatch.setattr(tuner, "_race", interrupt_the_second)
    assert main(line) == 130
    assert "1 of 2 are stored" in capsys.readouterr().out

    def statuses(*flags):
        return [row["status"] for row in run_json(capsys, *line, *flags)[0]["results"]]

    assert statuses() == ["stored", "tuned"]
    assert statuses("--force") == ["tuned", "tuned"]

    shown, text = run_json(capsys, "cache", "show")
    assert shown["binaries"]["targets"] == {str(backend.target): 2}
    assert "Scale(n=9" in text
    everything = {"binaries": 2, "tuning": 2}
    assert run_json(capsys, "cache", "export", cold_cache / "all.zip")[0] == everything
    assert run_json(capsys, "cache", "clear", "--only", "tuning")[0] == {"binaries": 0, "tuning": 2}
    run_json(capsys, "cache", "clear")
    assert [path.name for path in cold_cache.rglob("*") if path.is_file()] == ["all.zip"]

    monkeypatch.setenv("OPKIT_CACHE_DIR", str(tmp_path / "another machine"))
    monkeypatch.setenv("OPKIT_COMPILE", "never")
    assert "2 added" in run_json(capsys, "cache", "import", cold_cache / "all.zip")[1]
    assert statuses() == ["stored", "stored"]
    assert "uses the tuned" in run_json(capsys, *line, "-v")[1]

    results, _ = run_json(capsys, *line, "--set", "prelude=//new", "--set", "prelude=", status=1)
    assert (len(results["failures"]), len(results["results"])) == (2, 2)


def test_tune_refuses_a_cache_that_would_lose_its_work(cold_cache, capsys):
    cold_cache.write_text("a file, where the folder should be")
    assert main(["tune", "support:Scale", "--set", "n=8"]) == 1
    assert "cannot store results in" in capsys.readouterr().err


@pytest.mark.parametrize("full", ["binaries", "tuning"])
def test_tune_stops_when_the_disk_fills(cold_cache, monkeypatch, capsys, full):
    def put(name, entry, put=store.put):
        if name.startswith(full):
            raise OSError(errno.ENOSPC, "No space left on device")
        put(name, entry)

    monkeypatch.setattr(store, "put", put)
    report, text = run_json(
        capsys, "tune", "support:Scale", "--set", "n=8", "--set", "n=9", status=1
    )
    assert report["results"] == [] and "0 of 2 are stored" in text
    assert report["failures"] == [
        f"Scale(n=8): cannot write to the cache {cold_cache}: No space left on device"
    ]


def test_a_limit_on_file_sizes_gives_a_message(cold_cache):
    code = """
        import resource, sys, opkit.cli
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        sys.exit(opkit.cli.main("tune Float32SimtMatmul -m 8 -n 8 -k 8 --backend cpu".split()))"""
    process = start_python(code)
    _, error = process.communicate()
    assert process.returncode == 1 and "File too large" in error and error.count("\n") == 1


def test_tune_goes_on_after_a_problem_that_is_too_large(monkeypatch, capsys):
    def samples(op, rng, usual=Scale.samples):
        return np.empty(2**60, "u1") if op.n == 9 else usual(op, rng)

    monkeypatch.setattr(Scale, "samples", samples)
    sizes = (f"--set=n={n}" for n in (2**45, 9, 8))
    report, _ = run_json(capsys, "tune", "support:Scale", *sizes, "--force", status=1)
    assert [row["operator"] for row in report["results"]] == ["Scale(n=8)"]
    assert "the operands take 262144 GiB" in report["failures"][0]
    assert "the host is out of memory" in report["failures"][1]


def test_a_random_layout_takes_memory_for_its_blocks_alone():
    line = f"tune BlockSparseDot -m 8 -n {2**24} -k {2**30} --density 1e-9"  # 2^44 to choose from
    (op,) = operators.chosen(_parser().parse_args(line.split()))
    assert (op.layout.shape, op.layout.blocks) == ((2**24, 2**30), round(2**44 * 1e-9))


def test_compile_saves_all_that_it_takes_to_build_again(tmp_path, capsys):
    pytest.importorskip("cuda.bindings")
    flags = (
        "--set",
        "n=8",
        "--set",
        'flaws=["syntax"]',
        "--set",
        'prelude=#include "opkit/dtypes.h"',
    )
    line = "compile", "support:Scale", *flags, "--target", "cuda:sm_80", "--all-configs"
    report, text = run_json(capsys, *line, "-o", tmp_path / "new", status=1)
    first, second = report["results"]
    assert first["kernels"]["scale"]["registers"] > 0 and "registers" in text
    assert second["kernels"]["scale"]["block"] == [128, 1, 1]
    assert Path(first["binary"]).read_bytes().startswith(b"\x7fELF")
    assert "__global__ void scale" in Path(first["source"]).read_text()
    assert (tmp_path / "new/include/opkit/portable.h").exists()
    assert "undeclared" in report["failures"][0]


def test_saved_results_are_shown_and_drawn_with_no_gpu(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    row = {"case": "$a_$", "opkit_us": 1.0, "speedup": 2.0}
    suites = {
        "bars": [row],
        "many": [row] * 100,
        "densities": [row | {"block": 16, "density": density} for density in (0.1, 0.5)],
        "no peer": [{"case": "cold", "total_ms": 3.0}],
    }
    saved = {name: {"rows": rows, "geometric_mean": {}} for name, rows in suites.items()}
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "device": "GPU", "suites": saved}))
    _, text = run_json(
        capsys, "bench", "--load", tmp_path / "run.json", "--plot", tmp_path / "a.svg"
    )
    assert "no peer on GPU" in text
    image = (tmp_path / "a.svg").read_text()
    assert all(label in image for label in ("$a_$", "slowest first", "block 16", "total ms"))


@pytest.fixture
def bench():
    made = harness.Harness(opkit.get_backend("cpu"), "none")
    made.limits = {"bytes_per_us": 1e4, "fma_flops_per_us": 1e5, "matrix_flops_per_us": 1e6}
    made.limits["eight_bit_flops_per_us"] = 2e6
    return made


def test_the_benchmarks_of_new_sizes(bench):
    rows = [*new_sizes.operators(bench, 2, 64), *new_sizes.stack(bench, 2, 64, 3, 1)]
    assert all(row["new_us"] > 0 < row["seen_us"] for row in rows) and len(rows) == 6
    (row,) = new_sizes.tables(bench, [(8, 16)])
    assert row["total_ms"] == row["dds_ms"] + row["dsd_ms"] + row["sdd_ms"]


@pytest.mark.skipif(sys.platform != "linux", reason="like the GPU backends, it needs Linux")
def test_the_memory_benchmark_sees_a_leak_below_an_earlier_peak(bench, monkeypatch):
    assert [row["device_MB"] < 1 for row in new_sizes.memory(bench, 2, 64)] == [True] * 5
    kept = []
    leak = {"leak": lambda x: kept.append(np.ones(10**8, np.uint8))}
    monkeypatch.setattr(new_sizes, "_calls", lambda *_: leak)
    np.ones(2 * 10**8, np.uint8)
    assert next(new_sizes.memory(bench, 2, 64))["host_MB"] > 50


def test_whole_models_are_tuned_as_the_run_says(bench, monkeypatch):
    monkeypatch.setattr(models, "_SECONDS_PER_CASE", 0)
    bench.tuning, modes = "partial", set()
    pair = {"opkit": None, "dense": None}
    models._race(bench, "case", pair, lambda _: lambda: modes.add(os.environ.get("OPKIT_TUNING")))
    assert modes == {"partial"} and "OPKIT_TUNING" not in os.environ


@pytest.mark.exhaustive
def test_the_benchmark_of_whole_models(bench, monkeypatch):
    monkeypatch.setattr(models, "_SECONDS_PER_CASE", 0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": 50}
    rows = list(models.models(bench, False, sizes, sizes, 16, 16))
    assert [row["speedup"] > 0 for row in rows] == [True] * 6


def test_bench_rows_make_a_table_and_json(bench):
    shapes = [(8, 8, 8, False, True)]
    rows = [
        *dense.simt(bench, shapes),
        *dense.float16(bench, shapes),
        *epilogue.bias_relu(bench, 16),
        *sparse.float32(bench, 64, 8),
    ]
    layouts = {"layer": opkit.BlockLayout.from_mask([[1, 0]], 32)}
    rows += [*sparse.modes(bench, 64, 16), *sparse.masks(bench, layouts, rows=4)]
    suite = json.loads(json.dumps(report.summarize(rows)))
    assert [row["speedup"] for row in rows] == [row["peer_us"] / row["opkit_us"] for row in rows]
    assert suite["geometric_mean"]["speedup"] > 0
    console = Console(file=io.StringIO(), width=160)
    console.print(report.table("both", suite))
    assert "8x8x8 a @ b.T" in console.file.getvalue()


@pytest.mark.exhaustive
def test_the_benchmarks_of_eight_bits_and_of_decoding(bench):
    rows = [
        *eight_bits.float8(bench, [(16, 32, 32)]),
        *eight_bits.int8(bench, [(24, 32, 32)]),
        *eight_bits.sparse(bench, 128, [32]),
        *mlp.float8(bench, 6, (32, 64), 16, 0.5, ["gelu"]),
        *decoding.decoding(bench, [1, 4], (64, 64, 128), 1, 16),
    ]
    assert [row["speedup"] for row in rows] == [row["peer_us"] / row["opkit_us"] for row in rows]
    assert len(rows) == 9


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
    monkeypatch.setattr("sys.argv", [str(path)])
    if "transformers" in path.read_text() and not os.environ.get("CI"):
        pytest.importorskip("transformers")
    runpy.run_path(str(path), run_name="__main__")
    assert "agrees with" in capsys.readouterr().out
