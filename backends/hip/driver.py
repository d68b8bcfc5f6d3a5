"""The hip backend: the HIP runtime, through hip-python."""

from __future__ import annotations

import ctypes
import dataclasses
import importlib
import os
from collections.abc import Callable
from typing import Any

from ..base import Kernel
from ..common.errors import ArgumentError, UnavailableError
from ..common.target import TARGETS, Target
from ..compiling.compiler import Compiled, Compiler
from ..gpu import GpuBackend
from ..runtime.launch import Launch
from . import code_object
from .compiler import HiprtcCompiler
from .libraries import INSTALL, INSTALL_ROCM, load_failure, release_name, runtime_fault

_RENAMED = {
    "MemAllocFromPoolAsync": "MallocFromPoolAsync",
    "MemFreeAsync": "FreeAsync",
    "MemAlloc": "Malloc",
    "MemFree": "Free",
    "CtxSynchronize": "DeviceSynchronize",
    "StreamCreate": "StreamCreateWithFlags",
    "EventCreate": "EventCreateWithFlags",
}
_ROCM_6_3 = 60_300_000
_MAX_THREADS = 2**32 - 1  # along one axis of a grid


def _text(field: bytes | str) -> str:
    return (field.decode() if isinstance(field, bytes) else field).partition("\0")[0]


class _HipKernel(Kernel):
    def __init__(self, backend: HipBackend, module: int, name: str, binary: bytes) -> None:
        self._backend = backend
        self._function = int(backend.call(backend.hip.hipModuleGetFunction, module, name.encode()))
        self.parameter_sizes = code_object.parameter_sizes(binary, name)

    def launcher(self, launch: Launch, arguments: int) -> Callable[[int], None]:
        backend, queue = self._backend, ctypes.c_void_p()
        if any(g * b > _MAX_THREADS for g, b in zip(launch.grid, launch.block, strict=True)):
            raise ArgumentError(
                f"kernel {launch.kernel} cannot launch on {backend.target}: {launch.grid} blocks "
                f"of {launch.block} are more than {_MAX_THREADS} threads along one axis"
            )
        function, addresses = ctypes.c_void_p(self._function), ctypes.c_void_p(arguments)
        packed = function, *launch.grid, *launch.block, launch.shared_bytes, queue, addresses, None
        launch_kernel, is_current = backend.launch_kernel, backend.is_current

        def run(stream: int) -> None:
            queue.value = stream
            if is_current():
                status = launch_kernel(*packed)
            else:
                status = backend.in_context(launch_kernel, *packed)
            if status:
                raise backend.error(f"launching {launch.kernel}", status)

        return run


class HipBackend(GpuBackend):
    name = "hip"
    runtime = "HIP"
    dlpack_device_type = 10
    _frees_on_first_stream = True

    def __init__(self, device: int = 0) -> None:
        try:
            self.hip = hip = importlib.import_module("hip").hip
        except (ImportError, AttributeError) as error:
            raise UnavailableError(f"hip-python is missing ({error})", INSTALL) from None
        self._bind(hip, "hip", _RENAMED)
        self._start(device)
        card = self._check("hipGetDeviceProperties", hip.hipGetDeviceProperties(device))
        # Code built for the bare architecture runs with any setting of ":sramecc" and ":xnack".
        arch = _text(card.gcnArchName).partition(":")[0]
        target = Target(
            backend=self.name,
            arch=arch,
            processors=card.multiProcessorCount,
            wave_size=card.warpSize,
            shared_bytes_per_block=card.sharedMemPerBlock,
            shared_bytes_per_processor=card.maxSharedMemoryPerMultiProcessor,
            threads_per_processor=card.maxThreadsPerMultiProcessor,
        )
        if known := TARGETS.get(str(target)):
            target = dataclasses.replace(known, processors=target.processors)
        super().__init__(target, device, _text(card.name) or arch)
        self.cache_bytes = card.l2CacheSize
        self.launch_kernel = self._direct("hipModuleLaunchKernel")
        self._capture_status = self._direct("hipStreamIsCapturing")
        # hip-python's wrapper has no way to pass the new mode in.
        self._exchange_mode = self._direct("hipThreadExchangeStreamCaptureMode")
        self._binaries: dict[int, bytes] = {}
        self._pool = self._create_pool() if card.memoryPoolsSupported else None

    def _start(self, device: int) -> None:
        if fault := runtime_fault(self.hip):
            raise load_failure("HIP runtime", fault)
        _, version = self.hip.hipRuntimeGetVersion()
        status, self._devices = self.hip.hipGetDeviceCount()
        if status:
            remedy = "check rocminfo, HIP_VISIBLE_DEVICES and the permissions of /dev/kfd"
            raise UnavailableError(f"HIP did not start ({status.name})", remedy)
        if version < _ROCM_6_3:
            raise UnavailableError("the HIP runtime is older than 6.3", INSTALL_ROCM)
        if device >= self._devices:
            raise ArgumentError(f"device: expected an index below {self._devices}, got {device}")
        self.versions = {"HIP runtime": release_name(version)}

    def _create_pool(self) -> Any:
        hip = self.hip
        properties = hip.hipMemPoolProps()
        properties.allocType = hip.hipMemAllocationType.hipMemAllocationTypePinned
        properties.location.type = hip.hipMemLocationType.hipMemLocationTypeDevice
        properties.location.id = self.device
        pool = self.call(hip.hipMemPoolCreate, properties)
        keep, everything = hip.hipMemPoolAttr.hipMemPoolAttrReleaseThreshold, ctypes.c_uint64(-1)
        self.call(hip.hipMemPoolSetAttribute, pool, keep, ctypes.addressof(everything))
        return pool

    @staticmethod
    def has_hardware() -> bool:
        settings = (os.environ.get(f"{api}_VISIBLE_DEVICES") for api in ("HIP", "ROCR", "CUDA"))
        return os.path.exists("/dev/kfd") and not {"", "-1"} & set(settings)

    @classmethod
    def make_compiler(cls, target: Target) -> Compiler:
        return HiprtcCompiler(target)

    @property
    def torch_device(self) -> str:
        return f"cuda:{self.device}"  # torch's ROCm builds keep CUDA's names

    def _direct(self, name: str) -> Callable[..., int]:
        """A runtime function with no argument conversion."""
        address = self._check(name, self.hip.hipGetProcAddress(name.encode(), 600, 0))
        function: Callable[..., int] = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
        return function

    def _status_name(self, status: int) -> str:
        # The runtime also keeps the error, and torch would blame its next launch for it.
        self.hip.hipGetLastError()
        return next((e.name for e in self.hip.hipError_t if e == status), f"error {status}")

    def is_current(self) -> bool:
        """Whether stream 0 means this device to the calling thread."""
        return os.getpid() == self._process and (
            self._devices == 1 or self.hip.hipGetDevice()[1] == self.device
        )

    def in_context(self, function: Callable[..., Any], *arguments: Any) -> Any:
        hip = self.hip
        if os.getpid() != self._process:
            raise self._forked()
        previous = self._check("hipGetDevice", hip.hipGetDevice())
        self._check("hipSetDevice", hip.hipSetDevice(self.device))
        mode = ctypes.byref(ctypes.c_int(hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed))
        self._exchange_mode(mode)
        try:
            return function(*arguments)
        finally:
            self._exchange_mode(mode)
            hip.hipSetDevice(previous)

    def module_load(self, compiled: Compiled) -> int:
        module = super().module_load(compiled)
        self._binaries[module] = compiled.binary  # the runtime keeps a pointer to it, not a copy
        return module

    def module_kernel(self, module: int, name: str) -> Kernel:
        return _HipKernel(self, module, name, self._binaries[module])

    def module_unload(self, module: int) -> None:
        binary = self._binaries.pop(module)  # first, since the handle may be reused at once
        super().module_unload(module)
        del binary

    def _reserved_bytes(self) -> int:
        reserved = self.hip.hipMemPoolAttr.hipMemPoolAttrReservedMemCurrent
        nbytes = ctypes.c_uint64()
        self.call(self.hip.hipMemPoolGetAttribute, self._pool, reserved, ctypes.addressof(nbytes))
        return nbytes.value

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        by_address = self.hip.hipMemcpyKind.hipMemcpyDefault
        self.call(self.hip.hipMemcpyAsync, to, source, nbytes, by_address, stream)

    def event_is_done(self, event: int) -> bool:
        if not (done := super().event_is_done(event)):
            self.hip.hipGetLastError()  # some releases keep "not ready" as an error, too
        return done

    def dlpack_stream(self, stream: int | None) -> int | None:
        # DLPack calls the default stream 0 or None, and -1 asks for no ordering.
        if stream in (1, 2):
            raise BufferError(f"DLPack does not allow stream {stream} on ROCm: the default is 0")
        return None if stream == -1 else stream or 0
