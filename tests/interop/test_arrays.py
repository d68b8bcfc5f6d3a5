"""JAX, and other producers of DLPack or __cuda_array_interface__."""

import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support import Exporter, Scale, SlowScale, integers

import opkit
from opkit.backends.runtime import cuda_array, dlpack
from opkit.interop import stream_handle
from opkit.interop.cupy_kind import CuPy

X = np.arange(64, dtype="f4")
BF16 = ml_dtypes.bfloat16
LAYOUT = opkit.BlockLayout.from_mask([[1, 0], [1, 1]], 8)


class OldExporter(Exporter):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream=stream)


def described(host, **changes):
    """Has nothing but the CUDA interface, which the fixture `as_gpu` lets describe host memory."""
    return SimpleNamespace(host=host, __cuda_array_interface__=host.__array_interface__ | changes)


class Restrided(Exporter):
    """Its capsule claims another first stride."""

    def __init__(self, array, stride):
        super().__init__(array)
        self.stride = stride

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        tensor = dlpack._Tensor.from_address(dlpack._capsule_pointer(capsule, b"dltensor"))
        tensor.strides[0] = self.stride
        return capsule


@pytest.fixture
def as_gpu(monkeypatch):
    """The cpu backend, noting which stream waits for which."""
    cpu, waits = opkit.get_backend("cpu"), []
    monkeypatch.setattr(cuda_array, "device", lambda interface: ("cpu", 0))
    monkeypatch.setattr(cpu, "event_record", lambda stream: stream)
    monkeypatch.setattr(cpu, "stream_wait", lambda *pair: waits.append(pair))
    monkeypatch.setattr(cpu, "waits", waits, raising=False)
    return cpu


@pytest.mark.parametrize("wrap", [Exporter, OldExporter])
def test_dlpack_producers_are_read_and_written_in_place(backend, wrap):
    x, whole = (
        torch.tensor(X, device=backend.torch_device),
        torch.zeros(131, device=backend.torch_device),
    )
    given, out = wrap(x), wrap(whole[3::2])
    assert_array_equal(Scale(64)(given).numpy(), 2 * X)
    assert given.streams == [{"cpu": None, "cuda": 1, "hip": 0}[backend.name]]
    assert Scale(64)(given, out=out) is out
    assert torch.equal(whole[3::2], 2 * x)
    assert whole.sum() == 2 * x.sum()


def test_every_way_to_call_takes_producers(backend):
    x, out, scratch = (torch.tensor(X, device=backend.torch_device) for _ in range(3))
    op, stream = Scale(64), backend.stream()
    assert op.specialize(Exporter(x)) == op
    op.enqueue(stream, Exporter(x), Exporter(out), workspace=Exporter(scratch))
    stream.synchronize()
    op.enqueue(None, out, out, workspace=Exporter(scratch))
    assert torch.equal(out, 4 * x)
    bound = op.bind(Exporter(x), out=(given := Exporter(out)))
    x += 1
    assert bound() is given
    assert torch.equal(out, 2 * x)
    op(given, out=given)
    assert torch.equal(out, 4 * x)


def test_the_kind_of_a_result(rng):
    a, b = integers(rng, 8, 8), integers(rng, 8, 8)
    op, standard = opkit.Float32SimtMatmul(8, 8, 8), Exporter(a)
    standard.__array_namespace__ = lambda: np
    for inputs, kind in [
        ((Exporter(a), Exporter(b)), opkit.DeviceArray),
        ((standard, opkit.get_backend("cpu").to_device(b)), np.ndarray),
        ((standard, torch.tensor(b)), torch.Tensor),
    ]:
        result = op(*inputs)
        assert type(result) is kind
        assert_array_equal(np.from_dlpack(result), a @ b)


def test_producers_run_on_an_emulating_backend():
    emulating = opkit.get_backend("cpu", emulate="sm_80")
    result = Scale(64)(Exporter(X), backend=emulating)
    assert result.backend is emulating
    assert_array_equal(result.numpy(), 2 * X)


def test_bfloat16_crosses_both_protocols(as_gpu, rng):
    x, values = integers(rng, 4, 16), integers(rng, 3, 8, 8)
    op = opkit.BlockSparseDot(4, LAYOUT, dtype="bfloat16")
    result = op(Exporter(torch.tensor(x).bfloat16()), described(values.astype(BF16)))
    assert_array_equal(result.numpy().astype("f4"), x @ LAYOUT.unpack(values))


@pytest.mark.filterwarnings("ignore:Sparse BSR")
def test_layouts_take_producers(rng):
    values, out = integers(rng, 3, 8, 8), np.zeros((3, 8, 8), "f4")
    dense = LAYOUT.unpack(Exporter(values)).numpy()
    assert opkit.BlockLayout.from_dense(Exporter(dense), 8) == LAYOUT
    LAYOUT.pack(dense, out=Exporter(out))
    assert_array_equal(out, values)
    assert_array_equal(LAYOUT.to_torch(Exporter(values)).to_dense(), dense)


def test_a_named_stream_is_ordered_both_ways(as_gpu):
    stream, out = as_gpu.stream(), 0 * X
    Scale(64)(described(X[::-1], stream=7777), out=described(out), stream=stream)
    assert_array_equal(out, 2 * X[::-1])
    assert (as_gpu.waits[0], as_gpu.waits[-1]) == ((stream.handle, 7777), (7777, stream.handle))
    as_gpu.waits.clear()
    Scale(64)(described(X, stream=1), out=described(out))
    assert not as_gpu.waits


def test_a_producers_per_thread_stream_counts_as_the_default_one(as_gpu):
    stream = as_gpu.stream()
    Scale(64)(described(X, stream=2), out=described(0 * X, stream=2), stream=stream)
    assert as_gpu.waits == [(stream.handle, 0), (0, stream.handle)]


@pytest.mark.parametrize(("capturing", "expected"), [(False, 0), (True, 2)])
def test_only_a_capture_launches_on_a_per_thread_stream(monkeypatch, capturing, expected):
    """Handle 2 is another stream in each thread, so no array may remember it."""
    gpu = SimpleNamespace(name="cuda", device=0, torch_device="cuda:0")
    gpu.is_capturing = lambda handle: capturing and handle == 2
    theirs = type("Stream", (), {"ptr": 2, "__cuda_stream__": lambda self: (0, 2)})()
    cupy = SimpleNamespace(ndarray=type("ndarray", (), {}))
    cupy.cuda = SimpleNamespace(get_current_stream=lambda device: theirs)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 2, raising=False)
    handles = [
        CuPy(cupy).current_stream(gpu)(),
        opkit.interop.kind_of(torch.empty(0)).current_stream(gpu)(),
        stream_handle(theirs, gpu),
        stream_handle(SimpleNamespace(cuda_stream=2, device="cuda:0"), gpu),
    ]
    assert handles == [expected] * 4


def test_the_host_waits_only_for_a_write_that_no_stream_can_wait_for(as_gpu, monkeypatch):
    waits, out, op = [], 0 * X, Scale(64)
    op(Exporter(X))
    monkeypatch.setattr(as_gpu, "stream_synchronize", waits.append)
    op(Exporter(X))
    op(Exporter(X), out=described(out, stream=7777))
    op(Exporter(X), out=Exporter(out), stream=as_gpu.stream())
    assert not waits
    op(Exporter(X), out=Exporter(out))
    assert waits == [0]


def test_borrowed_memory_is_kept_just_until_its_work_is_done(as_gpu, monkeypatch):
    for busy in (False, True):
        monkeypatch.setattr(as_gpu, "event_is_done", lambda event, busy=busy: not busy)
        alive = weakref.ref(host := X.copy())
        Scale(64)(Exporter(host), out=Exporter(host))
        del host
        assert (alive() is not None) == busy
    monkeypatch.setattr(as_gpu, "event_is_done", lambda event: True)
    as_gpu.trim()
    assert alive() is None


def test_read_only_arrays_are_inputs_only(as_gpu):
    op, frozen = Scale(64), X.copy()
    op(Exporter(X), out=Exporter(0 * X))  # so that a route is known
    frozen.flags.writeable = False
    for array in Exporter(frozen), described(frozen):
        assert_array_equal(op(array).numpy(), 2 * X)
        for action in (
            lambda a: op(Exporter(X), out=a),
            lambda a: op.bind(Exporter(X), out=a),
            lambda a: op.enqueue(None, Exporter(X), a),
            lambda a: op.enqueue(None, Exporter(X), Exporter(0 * X), workspace=a),
        ):
            with pytest.raises(opkit.ArgumentError, match=r"(y|workspace): .*read-only"):
                action(array)
    assert_array_equal(frozen, X)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_negative_stride_may_come_as_unsigned(as_gpu, dtype):
    double, size = opkit.elementwise(lambda x: x + x), np.dtype(dtype).itemsize
    for wrap in (
        lambda x: Restrided(x, 2**64 // size - 1),
        lambda x: described(x, strides=(2**64 - size,)),
    ):
        whole = np.arange(200).astype(dtype)
        for out in np.s_[:64], np.s_[60:124], np.s_[136:]:  # below, across and above the input
            expected = 2 * whole[127:63:-1]
            double(wrap(whole[127:63:-1]), out=Exporter(whole[out]))
            assert_array_equal(whole[out], expected)


def test_an_export_says_when_it_is_a_copy(backend):
    array = backend.to_device(X)
    for view, copy, copied in (array, None, 0), (array, True, 1), (array[::-1], None, 1):
        capsule = view.__dlpack__(max_version=(1, 0), copy=copy)
        address = dlpack._capsule_pointer(capsule, b"dltensor_versioned")
        assert dlpack._Header.from_address(address).flags == copied << 1
    with pytest.raises(opkit.ArgumentError, match="read-only"):
        Scale(64)(array, out=Exporter(array[::-1]))


def test_masked_elements_are_refused_and_never_read_as_data(backend):
    x = np.ma.masked_array(np.float32([[1, 2e10]]), mask=[[0, 1]])
    layout = opkit.BlockLayout.from_dense(x.data, 1)
    for action in (
        lambda: opkit.Reduce("sum", x)(x, backend=backend),
        lambda: opkit.matmul(x.T, x.data, backend=backend),
        lambda: opkit.Float32SimtMatmul(1, 2, 1, beta=1)(x.data[:, :1], x.data, out=x),
        lambda: backend.to_device(x),
        lambda: backend.empty(x.shape, x.dtype).copy_from(x),
        lambda: opkit.relu(x),
        lambda: opkit.BlockLayout.from_mask(x),
        lambda: layout.pack(x),
        lambda: layout.unpack(x.reshape(2, 1, 1)),
    ):
        with pytest.raises(opkit.ArgumentError, match=r"masked elements.*\.filled\(value\)"):
            action()
    with pytest.raises(opkit.ArgumentError, match="Scale, operand x: got an array with masked"):
        Scale(64)(np.ma.masked_array(X, mask=True), backend=backend)
    assert_array_equal(Scale(64)(np.ma.masked_array(X, mask=False), backend=backend), 2 * X)


def test_bad_producers_are_named(as_gpu):
    def faked(device=1, capsule=None):
        return SimpleNamespace(
            __dlpack_device__=lambda: (device, 0), __dlpack__=lambda **_: capsule
        )

    for array, message in [
        (faked(device=8), "no backend for DLPack device type 8"),
        (faked(capsule="text"), "expected an unused capsule"),
        (Exporter(torch.ones(64, requires_grad=True)), "did not share its memory.*gradient"),
        (Exporter(X.astype("c8")), "unsupported dtype 'complex64'"),
        (Exporter(X > 0), "expected dtype float32, got bool"),
        (Exporter(X[0, ...]), r"expected shape \(64,\), got \(\)"),
        (described(X, mask=X), "no mask"),
        (described(X, strides=(6,)), "whole 4-byte elements"),
        (Restrided(X, 2**58), "fits in memory"),
        (described(X, strides=(-(2**48),)), "fits in memory"),
        (described(X, data=(X.ctypes.data + 1, False)), "the address of a float32"),
        (described(X, data=(0, False)), "the address of a float32, got 0x0"),
        (described(np.zeros(64, "i1,i1")), "unsupported dtype"),
        (SimpleNamespace(__cuda_array_interface__={}), "KeyError"),
        (Exporter, "expected a NumPy array"),
    ]:
        with pytest.raises(opkit.OpkitError, match=f"Scale, operand x: .*{message}"):
            Scale(64)(array)
    with pytest.raises(opkit.ArgumentError, match="y: expected a device array, got a NumPy"):
        Scale(64)(Exporter(X), out=0 * X)


def test_a_gpus_stream_is_refused_on_the_cpu():
    stream = type("Stream", (), {"__cuda_stream__": lambda self: (0, 1), "device_id": 3})()
    with pytest.raises(opkit.ArgumentError, match=r"stream: expected one on cpu.*on GPU 3"):
        Scale(64)(torch.tensor(X), stream=stream)


def test_device_arrays_have_the_cuda_interface_only_on_cuda(backend):
    array = backend.to_device(X.reshape(8, 8))[1:, ::2]
    assert hasattr(array, "__cuda_array_interface__") == (backend.name == "cuda")
    interface = cuda_array.export(array.pointer, array.spec)
    assert cuda_array.read(interface) == (array.pointer, array.spec, False)


def test_jax_in_jax_out(jax, to_jax, rng):
    x, values = integers(rng, 4, 16), integers(rng, 3, 8, 8)
    given = to_jax(x.astype(BF16))
    packed = LAYOUT.pack(to_jax(LAYOUT.unpack(values).astype(BF16)))
    result = opkit.BlockSparseDot(4, LAYOUT, dtype="bfloat16")(given * 2, packed)
    assert isinstance(packed, jax.Array)
    assert (result.dtype, result.devices()) == (BF16, given.devices())
    assert_array_equal(np.asarray(-result, "f4"), -2 * x @ LAYOUT.unpack(values))
    assert Scale(0)(to_jax(X[:0])).shape == (0,)


def test_an_operator_that_infers_its_shapes_takes_producers(jax, to_jax, rng):
    a, b = integers(rng, 8, 8), integers(rng, 8, 8)
    result = opkit.matmul(to_jax(a), Exporter(to_jax(b)))
    assert isinstance(result, jax.Array)
    assert_array_equal(result, a @ b)


def test_jax_arrays_are_not_written_or_traced(jax, to_jax):
    op, x, deleted = Scale(64), to_jax(X), to_jax(X) + 1
    deleted.delete()
    for action, message in [
        (lambda: op(x, out=x), "y: .*read-only"),
        (lambda: jax.jit(op.__call__)(x), "x: .*tracer.*opkit.jax.call"),
        (lambda: jax.grad(lambda x: op(x).sum())(x), "x: .*tracer"),
        (lambda: op(deleted), "x: .*did not share"),
    ]:
        with pytest.raises(opkit.ArgumentError, match=message):
            action()
    assert_array_equal(x, X)


def test_a_result_that_jax_would_cut_is_refused(jax, to_jax):
    x = to_jax(np.int32([2**30] * 4))
    op = opkit.Reduce("sum", x)
    with pytest.raises(opkit.ArgumentTypeError, match=r"cut int64 to 32 bits.*jax_enable_x64"):
        op(x)
    with jax.enable_x64(True):
        assert op(x).item() == 2**32


def test_jax_is_ordered_both_ways(to_jax):
    x, expected = to_jax(X), X
    for _ in range(3):  # the first round loads the kernels
        x, expected = -SlowScale(64)(x + 1), -2 * (expected + 1)
        assert_array_equal(x, expected)
