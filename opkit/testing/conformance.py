"""What opkit asks of a backend. Run it on yours:

pytest --pyargs opkit.testing.conformance --opkit-backend=NAME
"""

from __future__ import annotations

import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkit
from opkit import Backend, Pointer, Struct

from . import check_operator
from .snippet import SLOW_COPY, Snippet

T = np.arange(64)
X = T.astype("f4")
DOUBLE = Snippet("out[t] = 2 * in[t];")


def test_it_describes_itself_and_refuses_a_device_that_is_not_there(backend: Backend) -> None:
    assert backend.name in opkit.available_backends()
    assert backend.target.backend == backend.name
    assert backend.device_name and backend.compiler.identity
    with pytest.raises(opkit.OpkitError):
        opkit.get_backend(backend.name, device=10**6)


# Memory


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", ml_dtypes.bfloat16, "uint32", "f8"])
def test_views_round_trip(backend: Backend, dtype: Any) -> None:
    host = (np.arange(120) % 7).reshape(4, 5, 6).astype(dtype)
    array = backend.to_device(host)
    for index in (np.s_[...], np.s_[1:, ::-2, 3], np.s_[2, 3, 4], np.s_[None, ..., :0]):
        assert_array_equal(array[index].numpy(), host[index], strict=True)
        assert_array_equal(array[index].T.numpy(), host[index].T, strict=True)
    array[:, ::2].copy_from(array[::-1, :3])
    host[:, ::2] = host[::-1, :3].copy()
    assert_array_equal(array.numpy(), host)


def test_memory_is_aligned_filled_and_given_back(backend: Backend) -> None:
    gc.collect()
    before = backend.memory_stats().in_use
    array = backend.to_device(np.zeros(7, "u1"))
    assert array.pointer % 256 == 0
    backend.fill(array.pointer + 1, 200, 5, 0)
    assert array.numpy().tolist() == [0, *[200] * 5, 0]
    del array
    assert backend.memory_stats().in_use == before


def test_running_out_of_memory_leaves_the_backend_usable(backend: Backend) -> None:
    with pytest.raises(opkit.OutOfMemoryError):
        backend.empty(2**48, "uint8")
    assert_array_equal(DOUBLE.on_range(backend), 2 * T)


# Kernels


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("__shared__ float s[64]; s[t] = in[t]; __syncthreads(); out[t] = s[63 - t];", 63 - T),
        ("extern __shared__ float s[]; s[t] = in[t]; __syncwarp(); out[t] = s[t ^ 1];", T ^ 1),
        ("out[t] = opkit::shuffle_xor(in[t], 5);", T ^ 5),
        ("out[t] = __shfl_sync(~0u, in[t], 3, 8);", T // 8 * 8 + 3),
        ("out[t] = __shfl_down_sync(~0u, in[t], 2, 32);", np.where(T % 32 < 30, T + 2, T)),
        ("out[t] = __shfl_up_sync(~0u, in[t], 2, 32);", np.where(T % 32 > 1, T - 2, T)),
        ("if (t >= 32) return; __syncthreads(); out[t] = 1;", T < 32),
        ("out[t] = sqrtf(in[t] * in[t]) + fmaxf(0, expf(0.0f)) + min(t, 1);", T + 1 + (T > 0)),
    ],
)
def test_threads_cooperate(backend: Backend, body: str, expected: Any) -> None:
    assert_array_equal(Snippet(body).on_range(backend), expected)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_atomics_across_a_three_dimensional_grid(backend: Backend, dtype: Any) -> None:
    body = "atomicAdd(out + t, in[blockIdx.y + 7 * blockIdx.z]);"
    op = Snippet(body, dtype=dtype, grid=(100, 7, 3), block=(4, 8, 2))
    assert_array_equal(op.on_range(backend), 100 * sum(range(21)))


def test_integer_atomics(backend: Backend) -> None:
    body = """atomicMax(out, in[t]), atomicMin(out + 1, -in[t]), atomicOr(out + 2, in[t]);
              if (atomicCAS(out + 3, 0, 7) == 0) atomicSub(out + 4, 1);"""
    assert Snippet(body, dtype="int32").on_range(backend)[:5].tolist() == [63, -63, 63, 7, -1]


def test_scalars_and_structs_arrive_and_their_sizes_are_checked(backend: Backend) -> None:
    pair = Struct(np.int8(-3), np.float64(0.5))
    op = Snippet(
        "out[t] = small + pair.a + pair.b + (big >> 40) + in[0];",
        prelude="struct Pair { signed char a; double b; };",
        parameters=", short small, Pair pair, long long big",
        arguments=(Pointer("in", 16), Pointer("out"), np.int16(100), pair, np.int64(7 << 40)),
    )
    assert_array_equal(op.on_range(backend), 100 - 3 + 0.5 + 7 + 4)
    with pytest.raises(opkit.ArgumentError, match="takes 2 arguments"):
        DOUBLE.clone(arguments=(Pointer("in"),)).on_range(backend)


def test_a_compile_error_has_the_compilers_log(backend: Backend) -> None:
    with pytest.raises(opkit.CompileError) as caught:
        Snippet("out[t] = undeclared;").on_range(backend)
    assert "undeclared" in caught.value.log


def test_a_matmul_is_right(backend: Backend) -> None:
    op = opkit.Float32SimtMatmul(9, 20, 33, beta=0.5)
    check_operator(op, backend, max_configs=1, views=(), targets=())


# Streams and threads


def test_device_arrays_are_ordered_across_streams(backend: Backend) -> None:
    first, second = backend.stream(), backend.stream()
    x, y, z = (backend.to_device(host) for host in (X, 0 * X, 0 * X))
    for op in DOUBLE, SLOW_COPY:
        op.prepare(backend)  # loading a kernel may wait for the device
    SLOW_COPY(x, out=y, stream=first)
    DOUBLE(y, out=z, stream=second)  # reads after a write
    DOUBLE(z, out=x, stream=second)
    assert_array_equal(x.numpy(), 4 * X)
    SLOW_COPY(x, out=y, stream=first)
    x.copy_from(X)  # writes after a read
    assert_array_equal(y.numpy(), 4 * X)


def test_events(backend: Backend) -> None:
    stream, other = backend.stream(), backend.stream()
    start = stream.record()
    SLOW_COPY(backend.to_device(X), out=backend.empty(64, "f4"), stream=stream)
    other.wait(stream)
    end = other.record()
    assert end.seconds_since(start) == -start.seconds_since(end) > 0


def test_an_input_may_be_dropped_while_its_kernel_is_queued(backend: Backend) -> None:
    stream, out = backend.stream(), backend.empty(64, "f4")
    SLOW_COPY(backend.to_device(X), out=out, stream=stream)
    litter = [backend.to_device(-X) for _ in range(4)]
    assert_array_equal(out.numpy(), X)
    assert_array_equal(litter[0].numpy(), -X)


def test_queued_launches_keep_their_own_arguments_on_any_thread(backend: Backend) -> None:
    def work(first: int) -> list[float]:
        stream = backend.stream()
        inputs = [backend.to_device(X + first + i) for i in range(8)]
        outputs = [DOUBLE(x, out=backend.empty(64, "f4"), stream=stream) for x in inputs]
        return [out.numpy()[0] for out in outputs]

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(np.ravel(list(pool.map(work, range(0, 32, 8)))), 2 * T[:32])
