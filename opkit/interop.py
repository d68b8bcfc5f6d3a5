"""The kinds of array that calls take, each behind one small interface."""

from __future__ import annotations

import contextlib
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from .backends.array import DeviceArray, as_host_array
from .backends.base import Backend
from .backends.errors import ArgumentError, ArgumentTypeError
from .backends.memory import order_after
from .backends.registry import get_backend
from .backends.spec import HostArray, TensorSpec, alignment_of, as_dtype
from .backends.stream import Stream

Reader = Callable[[Any], tuple[int, Hashable]]
Matcher = Callable[[Sequence[Any]], list[int] | None]
"""Gives the addresses of arrays, or None unless they are laid out as the ones it was made for."""

# A tensor whose storage was freed gives its offset for an address. Below this, one is suspect.
_LOW_ADDRESS = 1 << 34


class Kind(ABC):
    """A library's device arrays."""

    read: Reader
    """An array's address, and a key for all else that a call depends on. Every call pays for it."""

    @abstractmethod
    def spec(self, array: Any) -> TensorSpec: ...

    @abstractmethod
    def backend(self, array: Any) -> Backend: ...

    @abstractmethod
    def allocator(self, backend: Backend, spec: TensorSpec) -> Callable[[int], Any]:
        """A function of a stream that makes a packed array for use on it."""

    @abstractmethod
    def to_host(self, array: Any) -> HostArray: ...

    @abstractmethod
    def write(self, array: Any, host: HostArray) -> None: ...

    def layout_fault(self, array: Any) -> str | None:
        """Why this array has no spec, if so."""
        return None

    def memory_fault(self, array: Any) -> str | None:
        """Why its elements cannot be read or written, if so. It includes `layout_fault`."""
        return None

    def fault(self, array: Any) -> str | None:
        """Why a kernel must not be run on it, if so. It includes `memory_fault`."""
        return None

    def marker(self, outputs: Sequence[Any]) -> Callable[[Sequence[Any]], object]:
        """A function that tells the library of a write to outputs like these."""
        return len  # there is nobody to tell, and nothing is cheaper

    def matcher(self, arrays: Sequence[Any]) -> Matcher | None:
        """A quicker way than `read` to recognise arrays like these, if there is one."""
        return None

    def hold(self, array: Any) -> Any:
        """An equal array that keeps the present memory alive, whatever becomes of `array`."""
        return array

    def current_stream(self, backend: Backend) -> Callable[[], int]:
        return int  # int() is 0, the default stream

    @contextlib.contextmanager
    def moved_to(self, backend: Backend, stream: int, arrays: Sequence[Any]) -> Iterator[None]:
        """Makes `arrays` safe to use on `stream`, and has new ones allocated for it."""
        yield


class _Own(Kind):
    def __init__(self) -> None:
        self.read = lambda array: (array.pointer, (array.spec, array.backend))

    def spec(self, array: DeviceArray) -> TensorSpec:
        return array.spec

    def backend(self, array: DeviceArray) -> Backend:
        return array.backend

    def allocator(self, backend: Backend, spec: TensorSpec) -> Callable[[int], Any]:
        return functools.partial(DeviceArray.allocate, backend, spec)

    def to_host(self, array: DeviceArray) -> HostArray:
        return array.numpy()

    def write(self, array: DeviceArray, host: HostArray) -> None:
        array.copy_from(host)


class _Torch(Kind):
    """Reads tensors directly, which is five times cheaper than DLPack."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        grad_enabled = torch.is_grad_enabled

        def read(t: Any) -> tuple[int, Hashable]:
            pointer = t.data_ptr()
            unfit = (t.requires_grad and grad_enabled()) or t.is_neg()
            unfit = unfit or (pointer < _LOW_ADDRESS and self.memory_fault(t) is not None)
            return pointer, (t.shape, t.stride(), t.dtype, t.device, pointer & 15, unfit)

        self.read = readers[torch.Tensor] = read

    def spec(self, array: Any) -> TensorSpec:
        return TensorSpec(array.shape, array.dtype, array.stride(), alignment_of(array.data_ptr()))

    def backend(self, array: Any) -> Backend:
        device = array.device
        on_rocm = device.type == "cuda" and self._torch.version.hip
        return get_backend("hip" if on_rocm else device.type, device=device.index or 0)

    def layout_fault(self, array: Any) -> str | None:
        if array.layout != self._torch.strided or array.is_nested:
            return f"expected a strided tensor, got one with layout {array.layout}"
        if not self._torch._C._has_storage(array):
            return "expected a tensor with storage, got a wrapper such as those of torch.vmap"
        return None

    def memory_fault(self, array: Any) -> str | None:
        if (fault := self.layout_fault(array)) or not array.numel():
            return fault
        storage = array.untyped_storage()
        if storage.device.type == "meta":
            return "expected a tensor with data, got a meta or fake one"
        last = sum((n - 1) * stride for n, stride in zip(array.shape, array.stride(), strict=True))
        start = array.storage_offset() * array.element_size()
        needed = start + (last + 1) * array.element_size()
        has = storage.nbytes() if array.data_ptr() > start else 0
        if has < needed:
            return f"expected {needed} bytes of storage, got {has}: it is freed, or only a wrapper"
        return None

    def fault(self, array: Any) -> str | None:
        if fault := self.memory_fault(array):
            return fault
        if array.device.type not in ("cpu", "cuda"):
            return f"expected a tensor on cpu or cuda, got one on {array.device}"
        if array.requires_grad and self._torch.is_grad_enabled():
            return "it requires grad, and no gradient would flow; use .detach() or torch.no_grad()"
        if array.is_neg():
            return "it is a lazily negated view; use .resolve_neg()"
        return None

    def allocator(self, backend: Backend, spec: TensorSpec) -> Callable[[int], Any]:
        torch = self._torch
        empty, shape, dtype = torch.empty, spec.shape, getattr(torch, spec.dtype.name)
        device = torch.device(backend.torch_device)
        return lambda stream: empty(shape, dtype=dtype, device=device)

    def to_host(self, array: Any) -> HostArray:
        # NumPy and torch do not share a bfloat16, so values cross as integers of their size.
        tensor = array.detach().resolve_neg().cpu()
        dtype = as_dtype(tensor.dtype)
        host: HostArray = tensor.view(getattr(self._torch, f"int{8 * dtype.itemsize}")).numpy()
        return host.view(dtype)

    def write(self, array: Any, host: HostArray) -> None:
        with self._torch.no_grad():
            array.copy_(self._torch.from_numpy(host.view(f"i{host.itemsize}")).view(array.dtype))

    def matcher(self, arrays: Sequence[Any]) -> Matcher | None:
        torch, count = self._torch, len(arrays)
        grad_enabled = torch.is_grad_enabled
        try:
            # torch.compile's guard: type, device, dtype, shape, strides and flags in one C call.
            guards = torch._C._dynamo.guards.TensorGuards
            same = guards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        except (AttributeError, TypeError):  # not all are tensors, or this torch has moved it
            return None
        needs_no_grad = any(array.requires_grad for array in arrays)

        def addresses(given: Sequence[Any]) -> list[int] | None:
            if len(given) != count or not same(*given) or (needs_no_grad and grad_enabled()):
                return None
            pointers = []
            for array in given:
                pointer = array.data_ptr()
                if pointer & 15 or pointer < _LOW_ADDRESS:
                    return None
                pointers.append(pointer)
            return pointers

        return addresses if addresses(arrays) else None

    def marker(self, outputs: Sequence[Any]) -> Callable[[Sequence[Any]], object]:
        # By the version, autograd sees that a tensor which it saved has been overwritten.
        bump: Callable[[Sequence[Any]], object] = self._torch._C._increment_version
        if all(isinstance(output, self._torch.Tensor) for output in outputs):
            return bump
        return lambda given: bump([x for x in given if isinstance(x, self._torch.Tensor)])

    def hold(self, array: Any) -> Any:
        return array.detach()

    def current_stream(self, backend: Backend) -> Callable[[], int]:
        if backend.name == "cpu":
            return super().current_stream(backend)
        # torch.cuda.current_stream() would cost more than the launch.
        return functools.partial(self._torch._C._cuda_getCurrentRawStream, backend.device)

    @contextlib.contextmanager
    def moved_to(self, backend: Backend, stream: int, arrays: Sequence[Any]) -> Iterator[None]:
        current = self.current_stream(backend)()
        if backend.name == "cpu" or stream == current:
            yield
            return
        cuda, device = self._torch.cuda, backend.device
        theirs = cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        if backend.is_capturing(current) or not backend.is_capturing(stream):
            order_after(backend, stream, [current])
        for array in arrays:
            if isinstance(array, self._torch.Tensor):
                array.record_stream(theirs)
        with cuda.stream(theirs):
            yield


OWN = _Own()
_torch_kind = functools.cache(_Torch)

readers: dict[type, Reader] = {DeviceArray: OWN.read}
"""The reader of each array type that has been seen."""


def kind_of(array: Any) -> Kind | None:
    """None for whatever is not a device array. torch is used only if the caller imported it."""
    kind: Kind
    if isinstance(array, DeviceArray):
        kind = OWN
    elif (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        kind = _torch_kind(torch)
    else:
        return None
    readers[type(array)] = kind.read
    return kind


def address_of(array: Any) -> int:
    """For a device array whose type `kind_of` has seen."""
    return readers[type(array)](array)[0]


def is_host(array: Any) -> bool:
    return isinstance(array, np.ndarray | np.generic)


def spec_of(array: Any) -> TensorSpec:
    """The layout in which a kernel would meet `array`."""
    if isinstance(array, TensorSpec):
        return array
    if kind := kind_of(array):
        return kind.spec(array)
    spec = TensorSpec(array.shape, array.dtype)
    if uploads_transposed(array):
        return TensorSpec(
            spec.shape, spec.dtype, TensorSpec(spec.shape[::-1], "int8").strides[::-1]
        )
    return spec


def uploads_transposed(host: HostArray) -> bool:
    """Host arrays are packed on their way to the device, but column-major ones go as they are."""
    return host.flags.f_contiguous and not host.flags.c_contiguous


def require_memory(name: str, array: Any) -> None:
    if (kind := kind_of(array)) and (fault := kind.memory_fault(array)):
        raise ArgumentError(f"{name}: {fault}")


def to_host(name: str, array: Any) -> HostArray:
    require_memory(name, array)
    kind = kind_of(array)
    return kind.to_host(array) if kind else as_host_array(name, array)


def deliver(host: HostArray, like: Any, out: Any = None) -> Any:
    """`host` written into `out`, or else as a new array of `like`'s kind and device."""
    if out is None:
        if not (kind := kind_of(like)):
            return host
        backend = kind.backend(like)
        make = kind.allocator(backend, TensorSpec(host.shape, host.dtype))
        out = make(kind.current_stream(backend)())
    if kind := kind_of(out):
        kind.write(out, host)
    else:
        out[...] = host
    return out


def stream_handle(stream: Any, backend: Backend) -> int:
    if isinstance(stream, Stream):
        if stream.backend is backend:
            return stream.handle
        where = str(stream.backend)
    elif hasattr(stream, "cuda_stream"):
        if (where := str(stream.device)) == backend.torch_device:
            return int(stream.cuda_stream)
    else:
        raise ArgumentTypeError(f"stream: expected an opkit or torch stream, got {stream!r}")
    raise ArgumentError(f"stream: expected one on {backend}, like the operands, got one on {where}")
