"""A new size or scalar plans nothing, and gives the result that planning it would."""

import gc
import logging
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support import Scale, integers

import opkit
from opkit import (
    BlockLayout,
    BlockSparseDot,
    Float32SimtMatmul,
    Launch,
    Operand,
    Pointer,
    Scalar,
    Struct,
    Target,
    TensorSpec,
    XdlopsGemm,
)
from opkit.core import planning
from opkit.ops import family
from opkit.primitives import integer
from opkit.testing import VIEWS, check_operator
from opkit.testing.views import spec_in
from opkit.tuning import tuner

LAYOUT = BlockLayout.from_mask(np.tri(4), 16)
AFFINE = opkit.elementwise(lambda x, row, s: x * s + row)


@dataclass(frozen=True)
class Axpy(opkit.Operator):
    """`x * scale + shift`, with a run-time size and two scalars."""

    n: int

    runtime_sizes = ("n",)

    @property
    def inputs(self):
        return [
            Operand("x", self.n, "float32"),
            Scalar("scale", "float32"),
            Scalar("shift", "int8"),
        ]

    @property
    def outputs(self):
        return [Operand("y", self.n, "float32")]

    def search_space(self, target):
        return [opkit.Config(threads=threads) for threads in (32, 64)]

    def source(self, target, config):
        return """struct Rest { signed char shift; short n; };
        extern "C" __global__ void axpy(const float* x, float* y, float scale, Rest rest) {
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < rest.n) y[i] = x[i] * scale + rest.shift;
        }"""

    def size(self):
        return integer(self.n, np.int16)

    def launches(self, target, config):
        _, scale, shift = self.inputs
        arguments = Pointer("x"), Pointer("y"), scale, Struct(shift, self.size())
        return [Launch("axpy", -(-self.n // config.threads), config.threads, arguments)]

    def reference(self, x, scale, shift, out=None):
        return x.astype(np.float64) * scale + shift


def cases(dtype):
    """For m rows: a function, its inputs' shapes, and its answer."""
    w = np.arange(LAYOUT.blocks * 256).reshape(LAYOUT.values_shape) % 3 - 1.0
    dense = LAYOUT.unpack(w)
    return {
        "matmul": lambda m: (opkit.matmul, [(2, m, 64), (64, 24)], np.matmul),
        "split": lambda m: (Float32SimtMatmul(m, 8, 2048), [(m, 2048), (2048, 8)], np.matmul),
        "repacked": lambda m: (XdlopsGemm(m, 9, 33, dtype=dtype), [(m, 33), (33, 9)], np.matmul),
        "dds": lambda m: (
            BlockSparseDot(m, LAYOUT, dtype=dtype),
            [(m, 64), w],
            lambda x, _: x @ dense,
        ),
        "sdd": lambda m: (
            BlockSparseDot(8 * m, LAYOUT, mode="sdd", dtype=dtype),
            [(64, 8 * m), (8 * m, 64)],
            lambda a, b: LAYOUT.pack(a @ b, drop=True),
        ),
        "elementwise": lambda m: (
            lambda x, row: AFFINE(x, row, m % 3),
            [(m, 24), (24,)],
            lambda x, row: x * (m % 3) + row,
        ),
        "reduce": lambda m: (
            opkit.Reduce("sum", TensorSpec((m, 40), dtype), 1),
            [(m, 40)],
            lambda x: x.sum(1),
        ),
    }


@pytest.mark.parametrize("library", ["opkit", "torch"])
@pytest.mark.parametrize("name", cases("f4"))
def test_new_sizes_of_a_class_plan_nothing(backend, rng, planned, name, library):
    dtype = "float32" if name == "split" else "float16"
    for m in 133, 129, 141, 144, 137, 133:
        function, shapes, answer = cases(dtype)[name](m)
        hosts = [integers(rng, *s) if isinstance(s, tuple) else s for s in shapes]
        arrays = [backend.to_device(host.astype(dtype)) for host in hosts]
        if library == "torch":
            result = function(*map(torch.from_dlpack, arrays)).cpu().numpy()
        else:
            result = function(*arrays).numpy()
        assert_array_equal(result, answer(*hosts).astype(dtype))
    assert len(planned) == 1


@pytest.mark.parametrize("name", cases("f4"))
def test_the_edges_of_classes(backend, rng, tier, name):
    dtype = "float32" if name == "split" else "float16"
    for m in tier(
        [5, 6, 7, 8, 0, 1, 2, 3, 4, 9, 63, 64, 65, 127, 128, 129, 255, 257, 6, 0], every=9
    ):
        function, shapes, answer = cases(dtype)[name](m)
        hosts = [integers(rng, *s) if isinstance(s, tuple) else s for s in shapes]
        result = function(*(backend.to_device(host.astype(dtype)) for host in hosts))
        assert_array_equal(result.numpy(), answer(*hosts).astype(dtype))


def test_a_known_class_still_checks_each_call(backend, planned):
    x = backend.to_device(np.arange(300, dtype="f4"))
    for n in 100, 101:
        Axpy(n)(x[:n], 1.0, 0, out=backend.empty(n, "f4"))
    for action, message in [
        (lambda: Axpy(102)(x[:103], 1.0, 0, out=backend.empty(102, "f4")), "x: expected shape"),
        (lambda: Axpy(102)(x[:102], 1.0, 0, out=backend.empty(101, "f4")), "y: expected shape"),
        (lambda: Axpy(102)(x[:102], 1.0, 128, out=backend.empty(102, "f4")), "bounds for int8"),
        (lambda: Axpy(102)(x[:102], "1", 0), "scale: expected a real number"),
    ]:
        with pytest.raises(opkit.OpkitError, match=message):
            action()
    Axpy(104)(x[:104], 2.0, 0, out=x[4:108])  # which overlap
    assert_array_equal(x.numpy()[4:108], 2 * np.arange(104))
    assert len(planned) == 1
    for n in 105, 106:  # these need a copy
        assert_array_equal(Axpy(n)(x[::-1][:n], 1, 0).numpy(), x.numpy()[::-1][:n])


def test_bound_calls_of_one_class_keep_their_own_sizes(backend):
    x, y = (backend.to_device(np.ones(100, "f4")) for _ in range(2))
    calls = [Axpy(n).bind(x[:n], n, -1, out=y[:n]) for n in (100, 90, 80)]
    for call in calls * 2:
        call()
    assert y.numpy().tolist() == [79] * 80 + [89] * 10 + [99] * 10


def test_plans_that_share_a_frame_keep_their_own_arguments(backend, rng):
    layouts = [BlockLayout.from_mask(np.roll(np.eye(4), shift, 1), 16) for shift in (0, 1)]
    x, w = (integers(rng, *shape).astype("f2") for shape in ((144, 64), (4, 16, 16)))
    xs, values = [backend.to_device(host) for host in (x, -x)], backend.to_device(w)
    out = backend.empty((144, 64), "f2")
    frames = set()
    for which, m, side in rng.choice([0, 1], (40, 3)).tolist():
        m, op = 137 + m, BlockSparseDot(137 + m, layouts[which], dtype="float16")
        op(xs[side][:m], values, out=out[:m])
        assert_array_equal(out.numpy()[:m], (-x if side else x)[:m] @ layouts[which].unpack(w))
    for layout in layouts:
        for m in 139, 140:  # the second has the plan of its class
            op = BlockSparseDot(m, layout, dtype="float16")
            plan = op.bind(xs[0][:m], values, out=out[:m])._route.plan
        frames.add(plan._frames)
    assert len(frames) == 1


def test_scalars_are_run_time_data(backend, planned):
    x = backend.to_device(np.ones(5, "f4"))
    for scale, shift in (0.5, -128), (3.0, 127), (-1.0, 0):
        assert Axpy(5)(x, scale, shift).numpy().tolist() == [scale + shift] * 5
    assert len(planned) == 1
    assert Axpy(5)(np.ones(5, "f4"), np.float32(2), True, backend=backend).tolist() == [3] * 5
    check_operator(Axpy(70), backend, targets=())


def test_declared_sizes_share_a_tuning_result(backend, cold_cache):
    Axpy(100).tune(backend)
    for n in 65, 128:
        Axpy(n)(backend.empty(n, "f4"), 1, 1, tuning="require")
    with pytest.raises(opkit.TuningError):
        Axpy(129)(backend.empty(129, "f4"), 1, 1, tuning="require")


class Converts(Axpy):
    def size(self):
        return np.int16(self.n)


class Branches(Axpy):
    def size(self):
        return integer(self.n if self.n % 2 else self.n - 1, np.int16)


class Discerns(Axpy):
    def size(self):
        return integer(self.n if type(self.n) is int else 0, np.int16)


@pytest.mark.parametrize(("cls", "plans"), [(Converts, 6), (Branches, 2), (Discerns, 6)])
def test_hooks_may_do_anything_with_a_size(backend, planned, cls, plans):
    for n in range(70, 76):
        out = backend.to_device(np.zeros(n, "f4"))
        cls(n)(backend.to_device(np.ones(n, "f4")), 1, 0, out=out)
        assert out.numpy().sum() == cls(n).size()
    assert len(planned) == plans


def test_logging_does_not_change_what_is_planned(backend, planned, caplog):
    with caplog.at_level(logging.DEBUG, "opkit"):
        for n in 70, 71:
            Axpy(n)(backend.empty(n, "f4"), 1, 0)
    assert len(planned) == caplog.text.count("uses the heuristic") == 1


def test_bad_declarations(backend):
    class Misspelt(Axpy):
        runtime_sizes = ("rows",)

    class Backwards(Axpy):
        outputs = (Scalar("y", "float32"),)

    for action, message in [
        (lambda: Misspelt(4)(backend.empty(4, "f4"), 1, 0), "runtime_sizes: expected a tuple"),
        (lambda: Backwards(4).specs, "only an input can be a Scalar"),
        (lambda: integer(2**31), "out of bounds for int32"),
        (lambda: integer(1, "float32"), "expected an integer dtype"),
    ]:
        with pytest.raises(opkit.OpkitError, match=message):
            action()


def test_an_explicit_config_is_checked_without_ranking(monkeypatch):
    target = Target.parse("cuda:sm_90a")
    for op in XdlopsGemm(300, 64, 64), BlockSparseDot(300, LAYOUT, dtype="float16"):
        config = op.search_space(target)[-1]
        with monkeypatch.context() as patch:
            patch.setattr(family, "_ranked", None)
            assert planning.valid(op.clone(m=400), target, dict(config)) == config


@pytest.mark.parametrize("name", ["cuda:sm_90a", "hip:gfx942"])
def test_the_typical_problem_has_the_configs_of_its_class(rng, name):
    target = Target.parse(name)
    for i in range(120):
        m, dtype = (
            int(rng.choice([1, 2, 3, 5, 8, 70, 520, 4097])),
            ("float16", "float32")[i % 4 == 0],
        )
        layout = BlockLayout.from_mask(rng.random((3, 9)) < rng.random() ** 2, (6, 32)[i % 5 > 0])
        op = BlockSparseDot(m, layout, mode=("dds", "dsd", "sdd")[i % 3], dtype=dtype)
        op = op if i % 7 < 5 else XdlopsGemm(m, 1 + i, 40, dtype=dtype, batch=1 + i % 3)
        views = rng.choice([*VIEWS, *["packed"] * 6], 3)
        op = op.specialize(*map(spec_in, op.specs.values(), views))
        assert set(op._problem.configs(target)) == set(op.search_space(target)), (op, views)


def test_an_operator_in_every_step_outlives_the_others(backend, planned, monkeypatch):
    monkeypatch.setattr(backend.calls, "_limit", 4)
    steady, x = Scale(100), torch.ones(100, device=backend.torch_device)
    for n in range(1, 20):
        steady(x)
        Scale(n)(x[:n])
    assert planned.count(steady) == 1


def test_memory_stays_bounded_over_ever_new_sizes(backend, monkeypatch):
    backend.trim()
    monkeypatch.setattr(backend.calls, "_limit", 16)
    x = backend.empty(1024, "f4")

    def held_after(sizes):
        for n in sizes:
            Axpy(n)(x[:n], 1, 1)
        gc.collect()
        return len(gc.get_objects())

    before = held_after(range(513, 800))
    assert held_after(range(800, 1024)) - before < 100


def test_a_new_size_leaves_few_objects_for_the_collector(backend):
    backend.trim()
    x, counts = torch.ones(1024, device=backend.torch_device), []
    for sizes in range(513, 520), range(520, 720):
        for n in sizes:
            Axpy(n)(x[:n], 1, 1)
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 200 * 13


def test_a_driver_that_reads_the_first_grid_does_not_narrow_the_class(planned, monkeypatch):
    cpu, regridder, grids = opkit.get_backend("cpu"), opkit.Kernel.regridder, []
    monkeypatch.setattr(
        opkit.Kernel,
        "regridder",
        lambda kernel, x, at: grids.append(int(x.grid[0])) or regridder(kernel, x, at),
    )
    cpu.trim()
    gc.collect()
    for n in 2100, 3000, 4000:
        Axpy(n)(cpu.empty(n, "f4"), 1, 0)
    assert len(planned) == len(grids) == 1


def test_an_operator_that_declares_nothing_gains_too(backend, planned, cold_cache, monkeypatch):
    class Plain(Axpy):
        runtime_sizes = ()

    monkeypatch.setattr(tuner, "_race", lambda _, runners: {c: 1 / c.threads for c in runners})
    assert Plain(80).tune(backend).winner != Plain(80).heuristics(backend.target)
    for n in range(70, 90):
        assert Plain(n)(backend.to_device(np.ones(n, "f4")), 2, 1).numpy().tolist() == [3] * n
    assert [op.n for op in planned] == [70, 71, 80]  # the last has a tuning result of its own
