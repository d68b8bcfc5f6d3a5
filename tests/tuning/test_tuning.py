"""The tuner: its checks of candidates, its modes, and its stored results."""

import dataclasses
import functools
import gc
import itertools
import os
import pty
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import Scale, integers, run_python

import opkit
from opkit import Config, Float32SimtMatmul, Operand, TensorSpec
from opkit.tuning import results, tuner
from opkit.tuning.timing import Stopwatch

X = np.arange(1000, dtype="f4")

pytestmark = pytest.mark.usefixtures("cold_cache")


@pytest.fixture
def contests(monkeypatch):
    """The search spaces that have been timed."""
    seen, original = [], tuner._contest
    monkeypatch.setattr(tuner, "_contest", lambda *a: seen.append(a[2]) or original(*a))
    return seen


def test_modes(backend, contests):
    op = Scale(1000)
    with pytest.raises(opkit.TuningError, match="no stored result"):
        op(X, backend=backend, tuning="require")
    for mode, count in ("none", 0), ("partial", 1), ("require", 1), ("full", 2), ("partial", 2):
        assert_array_equal(op(X, backend=backend, tuning=mode), 2 * X)
        assert len(contests) == count


def test_the_environment_sets_the_default(backend, monkeypatch):
    x = backend.to_device(X)
    Scale(1000)(x)
    for value, message in ("require", "no stored result"), ("ful", "OPKIT_TUNING: expected"):
        monkeypatch.setenv("OPKIT_TUNING", value)
        with pytest.raises(opkit.OpkitError, match=message):
            Scale(1000)(x)


def test_calls_switch_to_a_stored_winner(backend):
    launched = []

    class Watched(Scale):
        def heuristics(self, target):
            return Config(threads=32, flaw=None)

        def launches(self, target, config):
            launched.append(config)
            return super().launches(target, config)

    op, x = Watched(1000), backend.to_device(X)
    op(x)
    op(x, config=op.prepare(backend))
    assert launched[-1].threads == 32
    winner = op.tune(backend).winner
    launched.clear()
    op(x)
    assert launched == [winner]


def test_flawed_candidates_never_win_and_are_reported(backend, caplog):
    op = Scale(1000, flaws=("wrong", "half", "clobbers", "syntax", "before", "after"))
    report = op.tune(backend)
    assert report.winner.flaw is None
    assert [c.config.flaw for c in report.candidates if c.seconds] == [None, None]
    errors = {c.config.flaw: c.error for c in report.candidates}
    assert "1000 of 1000 values of y are wrong" in errors["wrong"]
    assert "500 of 1000 values of y are wrong" in errors["half"]
    assert errors["clobbers"] == "it wrote to an input"
    assert errors["before"] == errors["after"] == "it wrote outside an output"
    assert "undeclared" in errors["syntax"]
    assert "wrote to an input" in str(report)
    assert "wrote to an input" in caplog.text
    assert results.load(op, backend) == report


@pytest.mark.parametrize(("dtype", "word"), [("bool", "bool"), ("int8", "signed char")])
def test_stray_and_missing_writes_that_leave_a_right_result_are_caught(backend, dtype, word):
    class AllOnes(Scale):
        outputs = (Operand("y", 8, dtype, layout="any"),)

        def search_space(self, target):
            return [Config(flaw=flaw) for flaw in range(4)]

        def workspace_bytes(self, target, config):
            return 16 if config.flaw else 64

        def source(self, target, config):
            return f"""extern "C" __global__ void ones({word}* y, char* scratch, int flaw) {{
              if (flaw != 1 || threadIdx.x % 2) y[2 * threadIdx.x] = -1;
              if (flaw == 2) y[1] = -1;
              scratch[flaw == 3 ? 16 : 15] = 0;
            }}"""

        def launches(self, target, config):
            arguments = opkit.Pointer("y"), opkit.Pointer("workspace"), np.int32(config.flaw)
            return [opkit.Launch("ones", 1, 8, arguments)]

        def reference(self, x, out=None):
            return np.full(8, -1).astype(dtype)

    report = AllOnes(8).specialize(X[:8], TensorSpec(8, dtype, 2)).tune(backend)
    assert {c.config.flaw: c.error and c.error[:26] for c in report.candidates} == {
        0: None,
        1: "4 of 8 values of y are wro",
        2: "it wrote outside an output",
        3: "it wrote past its 16 bytes",
    }


@pytest.mark.parametrize("fault", ["no compiling", "no memory"])
def test_a_passing_fault_is_not_stored_as_a_candidates(backend, cold_cache, monkeypatch, fault):
    class Uneven(Scale):
        def source(self, target, config):
            return f"{super().source(target, config)} // {config.threads}"

        def constants(self, target, config):
            if fault == "no memory" and config.threads == 128:
                backend.empty(2**60, "uint8")
            return {}

    Scale(1000).tune(backend)
    Uneven(1000).prepare(backend)
    monkeypatch.setenv("OPKIT_COMPILE", "never")
    with pytest.raises(opkit.OutOfMemoryError if fault == "no memory" else opkit.CompileError):
        Uneven(1000).tune(backend)
    assert results.load(Uneven(1000), backend) is None


def test_the_tuner_gives_its_memory_back(backend, monkeypatch):
    gc.collect()
    backend.trim()
    before, held, trim = backend.memory_stats(), [], backend.pool_trim
    monkeypatch.setattr(backend, "pool_trim", lambda: held.append(backend.pool._in_use) or trim())
    Scale(1000, flaws=("wrong", "syntax")).tune(backend)
    assert held == [before.in_use]


def test_finding_a_winner_writes_two_sources_and_notices_a_change_in_its_own(backend, monkeypatch):
    written, notes = [], {}

    class Wide(Scale):
        def search_space(self, target):
            return [Config(threads=threads, flaw=None) for threads in range(10, 30)]

        def source(self, target, config):
            written.append(config)
            return super().source(target, config) + notes.get(config.threads, "")

    monkeypatch.setattr(tuner, "_race", lambda _, runners: {c: 1 / c.threads for c in runners})
    report = Wide(1000).tune(backend)
    written.clear()
    assert results.load(Wide(1000), backend) == report
    assert len(written) == 2
    notes[report.winner.threads] = "// changed"
    assert results.load(Wide(1000), backend) is None


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_a_clock_that_alternates_favours_no_candidate(monkeypatch, count):
    cpu, ran, extra = opkit.get_backend("cpu"), [], itertools.cycle([0, 4])
    monkeypatch.setattr(cpu, "event_seconds", lambda *_: ran.pop(0) + next(extra))
    functions = [functools.partial(ran.append, seconds) for seconds in range(count)]
    times = Stopwatch(cpu).time(functions, 3)
    assert [set(own) for own in times] == [{seconds + 2} for seconds in range(count)]


def test_nothing_is_stored_when_all_fail(backend, cold_cache):
    class Hopeless(Scale):
        def reference(self, x, out=None):
            return x + 1

    with pytest.raises(opkit.TuningError, match="no candidate passed"):
        Hopeless(1000).tune(backend)
    assert not (cold_cache / "tuning").exists()


def test_tuning_applies_an_operator_once(backend, rng):
    x = backend.to_device(X)
    Scale(1000)(x, out=x, tuning="full")
    assert_array_equal(x.numpy(), 2 * X)

    a, b, c = integers(rng, 20, 64), integers(rng, 64, 24), integers(rng, 20, 24)
    out = backend.to_device(c)
    op = Float32SimtMatmul(20, 24, 64, beta=1)
    op(backend.to_device(a), backend.to_device(b), out=out, tuning="partial")
    assert_array_equal(out.numpy(), a @ b + c)


def test_built_ins_pass_their_own_check_in_odd_layouts(backend):
    a, b = TensorSpec((2, 9, 300), "f4", (0, -1, 0), 4), TensorSpec((2, 300, 7), "f4", (7, 0, 1))
    dense = Float32SimtMatmul(9, 7, 300, batch=2, alpha=0.1, beta=-3).specialize(a, b)
    sparse = opkit.BlockSparseDot(9, opkit.BlockLayout.from_mask(np.tri(3), 6, (17, 16)))
    for op in dense, sparse:
        report = op.tune(backend, "partial")
        assert 1 < len(report.candidates) <= 8
        assert [c.error for c in report.candidates if c.error] == []


def test_a_result_serves_nearby_sizes_and_similar_masks(backend, contests):
    masks = np.eye(4), np.eye(4)[::-1]
    ops = [opkit.BlockSparseDot(m, opkit.BlockLayout.from_mask(masks[m % 2], 8)) for m in (20, 29)]
    for op in ops:
        inputs = [np.ones(operand.spec.shape, "f4") for operand in op.inputs]
        assert_array_equal(op(*inputs, backend=backend, tuning="full"), 8)
    assert len(contests) == 1
    keys = [Float32SimtMatmul(m, 8, 8, alpha=m).tuning_key() for m in (100, 120, 500)]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("change", ["compiler", "device", "source", "header", "search space"])
def test_a_stored_winner_is_a_miss_after_a_change(backend, monkeypatch, tmp_path, change):
    header = tmp_path / "mine.h"
    header.write_text("// one")
    op = Scale(1000, prelude=f'#include "{header}"')
    op.tune(backend)
    op(X, backend=backend, tuning="require")
    source, space = Scale.source, op.search_space(backend.target)
    if change == "compiler":
        newer = type("Newer", (type(backend.compiler),), {"identity": "newer"})
        monkeypatch.setattr(backend, "compiler", newer(backend.target))
    elif change == "device":
        monkeypatch.setattr(backend, "device_name", "another")
    elif change == "source":
        monkeypatch.setattr(Scale, "source", lambda *arguments: source(*arguments) + "\n")
    elif change == "header":
        header.write_text("// two")
    else:
        monkeypatch.setattr(
            Scale, "search_space", lambda *_: [*space, Config(threads=1, flaw=None)]
        )
    backend.trim()
    with pytest.raises(opkit.TuningError):
        op(X, backend=backend, tuning="require")


def test_another_process_neither_tunes_nor_compiles(backend):
    Scale(1000).tune(backend)
    code = """
        import numpy, support
        print(support.Scale(1000)(numpy.ones(1000, "f4"), tuning="require").sum())"""
    assert run_python(code, OPKIT_BACKEND=backend.name, OPKIT_COMPILE="never") == "2000.0"


def test_eight_threads_tune_once(backend, contests):
    gate = threading.Barrier(8)

    def work(i):
        gate.wait()
        return Scale(1000)(X + i, backend=backend, tuning="full")

    with ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(pool.map(work, range(8))), 2 * (X + np.arange(8)[:, None]))
    assert len(contests) == 1


def test_a_subclass_with_its_own_reference_is_verified_by_it(rng):
    @dataclasses.dataclass(frozen=True)
    class Rectified(Float32SimtMatmul):
        def reference(self, a, b, out=None):
            return np.maximum(super().reference(a, b), 0)

    op = Rectified(5, 6, 7)
    a, b = op.samples(rng)[0]
    assert op.verify(np.maximum(a @ b, 0), a, b)
    assert not op.verify(a @ b, a, b)


def test_a_progress_bar_shows_only_on_a_terminal():
    command = [sys.executable, "-c", "import support; support.Scale(9).tune('cpu')"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    subprocess.run(command, stderr=terminal, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"Tuning Scale" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
