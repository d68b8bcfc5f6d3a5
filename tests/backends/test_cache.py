"""The caches in memory and on disk: keys, damage, limits, and many processes at once."""

import errno
import gc
import logging
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import Scale, Snippet, exhaustive, output_of, start_python

import opkit
from opkit.backends.common.memo import Memo
from opkit.backends.compiling import compiler, store

X = np.arange(64, dtype="f4")


def forget(backend):
    """Leaves only what a new process would find."""
    backend.trim()
    compiler._binaries.clear()


@pytest.mark.parametrize("count", [4, *exhaustive(16)])
def test_many_processes_fill_one_cache(cold_cache, count):
    code = """
        import numpy, support
        print(support.Scale(64)(numpy.ones(64, "f4"), backend="cpu", tuning="full").sum())"""
    processes = [start_python(code) for _ in range(count)]
    assert [output_of(process) for process in processes] == ["128.0"] * count
    files = [path for path in cold_cache.rglob("*") if path.is_file()]
    assert len(files) == 3  # the kernel, the tuner's fingerprint kernel, and the result
    assert all(store.read(path.relative_to(cold_cache)) for path in files)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"?" + b[-8:]],
    ids=["empty", "half", "one byte"],
)
def test_a_damaged_entry_is_rebuilt(backend, cold_cache, damage):
    Scale(64)(X, backend=backend, tuning="full")
    files = [path for path in cold_cache.rglob("*") if path.is_file()]
    for path in files:
        path.write_bytes(damage(path.read_bytes()))
    forget(backend)
    assert_array_equal(Scale(64)(X, backend=backend, tuning="full"), 2 * X)
    assert all(store.read(path.relative_to(cold_cache)) for path in files)


def test_a_header_edited_with_size_and_time_kept(backend, tmp_path):
    outer, inner = tmp_path / "outer.h", tmp_path / "inner.h"
    outer.write_text('#include "inner.h"\n')
    op = Snippet("out[t] = kValue;", prelude=f'#include "{outer}"')
    for value in (1, 2):
        inner.write_text(f"constexpr float kValue = {value};")
        os.utime(inner, (0, 0))
        backend.trim()
        assert_array_equal(op.on_range(backend), value)


def test_opkits_own_headers_are_read_once(backend, monkeypatch):
    Scale(64)(X, backend=backend)
    backend.trim()
    read, paths = Path.read_text, []
    monkeypatch.setattr(Path, "read_text", lambda p, *a, **k: paths.append(p) or read(p, *a, **k))
    assert_array_equal(Scale(32)(X[:32], backend=backend), 2 * X[:32])
    assert not [path for path in paths if path.is_relative_to(compiler._KERNELS)]


def test_two_classes_of_one_name(backend):
    def make(value):
        class Twin(Snippet):
            def source(self, target, config):
                return super().source(target, config).replace("VALUE", str(value))

        return Twin("out[t] = VALUE;")

    assert [make(value).on_range(backend)[0] for value in (1, 2)] == [1, 2]


@pytest.mark.parametrize("fault", ["unwritable", "full"])
def test_a_cache_that_cannot_be_written_warns_once(backend, cold_cache, monkeypatch, fault):
    if fault == "unwritable":
        cold_cache.write_text("a file, where the folder should be")
    else:
        write = Path.write_bytes

        def fill_up(path, data):
            write(path, data[:10])
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(Path, "write_bytes", fill_up)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for mode in ("full", "require"):
            assert_array_equal(Scale(64)(X, backend=backend, tuning=mode), 2 * X)
    assert ["OPKIT_CACHE_DIR" in str(warning.message) for warning in caught] == [True]
    assert not [path for path in cold_cache.rglob("*") if path.is_file()]


def test_compile_never(backend, cold_cache, monkeypatch):
    Scale(64)(X, backend=backend)
    forget(backend)
    monkeypatch.setenv("OPKIT_COMPILE", "never")
    assert_array_equal(Scale(64, factor=3)(X, backend=backend), 3 * X)
    with pytest.raises(opkit.CompileError, match="OPKIT_COMPILE=never"):
        Scale(64, prelude="// another source")(X, backend=backend)


def test_eight_threads_compile_once(backend, cold_cache, caplog):
    gate = threading.Barrier(8)

    def work(i):
        gate.wait()
        return Scale(64, factor=i)(X, backend=backend)

    with caplog.at_level(logging.INFO, "opkit"), ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(pool.map(work, range(8))), np.outer(range(8), X))
    assert caplog.text.count("compiled scale") == 1


def test_the_memo_drops_what_was_least_recently_used():
    memo = Memo(2)
    for key in "abac":
        memo.get(key, key.upper)
    assert [memo.peek(key) for key in "abc"] == ["A", None, "C"]


def test_a_module_is_unloaded_only_when_no_call_needs_it(backend, monkeypatch):
    unloaded, unload = [], backend.module_unload
    monkeypatch.setattr(backend, "module_unload", lambda m: unloaded.append(m) or unload(m))
    x = backend.to_device(X)
    bound = Snippet("out[t] = in[t] + t;").bind(x, out=backend.empty(64, "f4"))
    module = bound._route.plan._module.handle

    def evict():
        backend.modules._loaded.clear()
        backend.trim()
        Scale(64)(x)

    evict()
    assert module not in unloaded
    assert_array_equal(bound().numpy(), 2 * X)
    del bound
    evict()
    assert module in unloaded


def test_an_entry_of_format_1_still_opens(cold_cache):
    cold_cache.mkdir()
    checksum = b"5256e6b8152ce1eb74cc46a50b99fa86a0934b924b9c75f3cab8dab82d799811"
    (cold_cache / "entry").write_bytes(b"opkit 1 " + checksum + b'\n{"a": 1}\nbytes\n')
    assert store.read("entry") == ({"a": 1}, b"bytes\n")


class Echo(opkit.Compiler):
    """Its binaries are 10 kB, and cost no time."""

    identity = "echo"

    def build(self, source, headers, kernels):
        return opkit.Compiled(source.encode() * 10_000, {})


def test_the_least_recently_used_binaries_are_evicted(cold_cache, monkeypatch, caplog):
    monkeypatch.setenv("OPKIT_CACHE_LIMIT", "35 kB")
    echo, result = Echo(opkit.Target.parse("cpu")), f"tuning/{'0' * 40}/{'0' * 40}"
    store.write(result, {}, bytes(50_000))
    (cold_cache / "binaries").mkdir()
    (cold_cache / "binaries/notes.txt").write_bytes(bytes(50_000))
    for source in "abcade":
        for name, status in store.entries("binaries").items():  # the clock may be coarse
            os.utime(cold_cache / name, (0, status.st_mtime - 10))
        compiler._binaries.clear()
        with caplog.at_level(logging.INFO, "opkit"):
            echo.compile(source, [])
    assert {store.read(name)[1][:1] for name in store.entries("binaries")} == {b"a", b"d", b"e"}
    assert caplog.text.count("evicted") == 2
    assert store.read(result) and (cold_cache / "binaries/notes.txt").exists()


def test_a_bad_limit_is_a_warning_to_a_call(cold_cache, monkeypatch):
    monkeypatch.setenv("OPKIT_CACHE_LIMIT", "lots")
    with pytest.warns(RuntimeWarning, match="OPKIT_CACHE_LIMIT: expected a size"):
        Echo(opkit.Target.parse("cpu")).compile("a", [])
    assert len(store.entries("binaries")) == 1


def test_the_log_tells_each_compile_hit_and_choice(backend, cold_cache, caplog):
    with caplog.at_level(logging.DEBUG, "opkit"):
        Scale(64).prepare(backend)
        Scale(63).prepare(backend)
        forget(backend)
        Scale(64).prepare(backend)
    assert all("uses the heuristic Config(threads=64" in line for line in caplog.messages[::2])
    assert [line.replace(str(backend.target), "it")[:25] for line in caplog.messages[1::2]] == [
        "compiled scale for it in ",
        "found scale for it in mem",
        "found scale for it in the",
    ]


def test_memory_stays_bounded_over_ever_new_shapes(backend, monkeypatch):
    """With small caches, a few hundred shapes show whatever would grow over 100,000."""
    backend.trim()
    for memo in backend.calls, backend.plans:
        monkeypatch.setattr(memo, "_limit", 16)
    x = backend.empty(1000, "f4")

    def held_after(sizes):
        for n in sizes:
            Scale(n)(x[:n])
        gc.collect()
        return len(gc.get_objects()), backend.memory_stats().in_use

    first, second = held_after(range(513, 600)), held_after(range(600, 1000))
    assert second[0] - first[0] < 100
    assert second[1] == first[1]
