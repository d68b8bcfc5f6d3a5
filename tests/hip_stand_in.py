"""A stand-in for libamdhip64.so with two devices, which the real hip-python loads.

The library only forwards each call to `Runtime`. Queued work runs as late as it may, and a free as
early, so a missing wait gives a wrong answer or a fault. A kernel runs as the cpu backend's
emulation of its source, with the argument bytes that the driver passed.
"""

import collections
import ctypes
import functools
import inspect
import itertools
import os
import subprocess
import threading
import time
from ctypes import c_float, c_int, c_size_t, c_uint, c_uint64
from types import SimpleNamespace

import numpy as np
import pytest
from amd_support import emulator
from hip import hip

import opkit
from opkit.backends.hip.compiler import HiprtcCompiler

Address = Handle = c_size_t
Status = hip.hipError_t
CARDS = [("gfx942:sramecc+:xnack-", 228, 64), ("gfx1030", 40, 32)]
MEMORY_BYTES = 1 << 28
GLOBAL_MODE, RELAXED_MODE = 0, 2
ARCH_NAME_OFFSET = 1160  # in hipDeviceProp_t, where hip-python has no setter for it


class RefusedError(Exception):
    """An error that the real runtime would return too, and that is no fault of the caller."""


class Queue:
    def __init__(self, device):
        self.device, self.work, self.done, self.capturing = device, collections.deque(), 0, False

    @property
    def end(self):
        return self.done + len(self.work)

    def run(self, until=None):
        while self.work and (until is None or self.done < until):
            self.done += 1
            self.work.popleft()()


class Thread(threading.local):
    device, mode, last_error = 0, GLOBAL_MODE, 0


def put(address, kind, value):
    kind.from_address(address).value = value


# ruff: noqa: N802
class Runtime:
    """Its `hip` methods are the library's functions. A failed assertion goes into `faults`."""

    def __init__(self, folder):
        self.faults, self.failing, self.launches = [], {}, []
        self.version, self.thread = 60_342_134, Thread()
        self.blocks, self.events, self.modules, self.functions, self.pools = {}, {}, {}, {}, {}
        self.streams, self._default_streams = {}, [Queue(i) for i in range(len(CARDS))]
        self._handles, self._lock = itertools.count(0x7F00_0000_0000, 16), threading.RLock()
        self._sources, self._callbacks = {}, {}
        self._load(folder)
        compile_ = HiprtcCompiler.compile

        def remember_source(compiler, source, kernels):
            built = compile_(compiler, source, kernels)
            self._sources[built.binary] = source, kernels, compiler.target
            return built

        HiprtcCompiler.compile = remember_source

    def _load(self, folder):
        names = [name for name in dir(self) if name.startswith("hip")]
        library, words = folder / "lib/libamdhip64.so", ", ".join("abcdefghijk")
        typed = words.replace(", ", ", long ")
        forward = "int (*{0}_)(long {1}); int {0}(long {1}) {{ return {0}_({2}); }}"
        source = "\n".join(['extern "C" {', *(forward.format(n, typed, words) for n in names), "}"])
        library.parent.mkdir()
        command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        self._library = ctypes.CDLL(str(library))
        for name in names:
            kinds = [
                p.annotation for p in inspect.signature(getattr(self, name)).parameters.values()
            ]
            callback = ctypes.CFUNCTYPE(c_int, *kinds)(functools.partial(self._call, name))
            self._callbacks[name] = callback
            slot = Address.in_dll(self._library, f"{name}_")
            slot.value = ctypes.cast(callback, ctypes.c_void_p).value
        with pytest.MonkeyPatch.context() as patch:  # hiprtc stays the real one
            patch.setenv("ROCM_PATH", os.fspath(folder))
            assert hip.hipGetDeviceCount()[1] == len(CARDS)

    def _call(self, name, *arguments):
        with self._lock:
            try:
                if name in self.failing:
                    raise RefusedError(self.failing[name])
                return getattr(self, name)(*arguments) or 0
            except RefusedError as error:
                self.thread.last_error = int(error.args[0])
            except Exception as error:
                self.faults.append(f"{name}: {error!r}")
                self.thread.last_error = int(Status.hipErrorInvalidValue)
            return self.thread.last_error

    def _new(self, table, out, **fields):
        put(out, Handle, handle := next(self._handles))
        table[handle] = SimpleNamespace(device=self.thread.device, **fields)

    def queue(self, stream):
        return self.streams[stream] if stream else self._default_streams[self.thread.device]

    def _may_block(self):
        capturing = any(queue.capturing for queue in self.streams.values())
        assert not capturing or self.thread.mode == RELAXED_MODE, "it would spoil a capture"

    def _touch(self, address, nbytes=1):
        """False for an address that is not the device's."""
        for start, block in self.blocks.items():
            if start <= address < start + block.nbytes:
                assert block.state == "live", f"memory is used while it is {block.state}"
                assert address + nbytes <= start + block.nbytes, "past the end of an allocation"
                return True
        return False

    def live_bytes(self):
        return sum(block.nbytes for block in self.blocks.values() if block.state != "freed")

    def hipRuntimeGetVersion(self, out: Address):
        put(out, c_int, self.version)

    def hipGetProcAddress(
        self, name: ctypes.c_char_p, out: Address, version: c_int, flags: c_uint64, found: Address
    ):
        put(found, c_int, 0)
        put(out, Address, ctypes.cast(self._library[name.decode()], ctypes.c_void_p).value)

    def hipGetLastError(self):
        error, self.thread.last_error = self.thread.last_error, 0
        return error

    def hipGetDeviceCount(self, out: Address):
        put(out, c_int, len(CARDS))

    def hipGetDevice(self, out: Address):
        put(out, c_int, self.thread.device)

    def hipSetDevice(self, device: c_int):
        assert 0 <= device < len(CARDS)
        self.thread.device = device

    def hipGetDevicePropertiesR0600(self, out: Address, device: c_int):
        card = hip.hipDeviceProp_t.fromObj(out)
        arch, card.multiProcessorCount, card.warpSize = CARDS[device]
        card.sharedMemPerBlock = card.maxSharedMemoryPerMultiProcessor = 65536
        card.maxThreadsPerMultiProcessor, card.l2CacheSize = 2048, 4096
        for at, text in ((0, f"Stand-in {device}\0"), (ARCH_NAME_OFFSET, f"{arch}\0")):
            ctypes.memmove(out + at, text.encode(), len(text))

    def hipThreadExchangeStreamCaptureMode(self, at: Address):
        mode = c_int.from_address(at)
        assert GLOBAL_MODE <= mode.value <= RELAXED_MODE
        mode.value, self.thread.mode = self.thread.mode, mode.value

    def hipDeviceSynchronize(self):
        self._may_block()
        for queue in (self.queue(0), *self.streams.values()):
            if queue.device == self.thread.device:
                queue.run()

    def hipMemPoolCreate(self, out: Address, properties: Address):
        pinned, no_handles, on_device = 1, 0, 1
        expected = [pinned, no_handles, on_device, self.thread.device]
        assert list((c_int * 4).from_address(properties)) == expected
        self._new(self.pools, out, threshold=0, reserved=0)

    def hipMemPoolSetAttribute(self, pool: Handle, which: c_int, value: Address):
        assert which == hip.hipMemPoolAttr.hipMemPoolAttrReleaseThreshold
        self.pools[pool].threshold = c_uint64.from_address(value).value

    def hipMemPoolGetAttribute(self, pool: Handle, which: c_int, out: Address):
        assert which == hip.hipMemPoolAttr.hipMemPoolAttrReservedMemCurrent
        put(out, c_uint64, self.pools[pool].reserved)

    def hipMemPoolTrimTo(self, pool: Handle, keep: c_size_t):
        self.pools[pool].reserved = max(keep, self.live_bytes())

    def hipMallocFromPoolAsync(self, out: Address, nbytes: c_size_t, pool: Handle, stream: Handle):
        assert nbytes > 0
        assert self.pools[pool].device == self.queue(stream).device
        if nbytes + self.live_bytes() > MEMORY_BYTES:
            raise RefusedError(Status.hipErrorOutOfMemory)
        memory = np.full(nbytes + 256, 0xFF, np.uint8)  # kept for good: no address comes twice
        put(out, Address, start := memory.ctypes.data + -memory.ctypes.data % 256)
        block = self.blocks[start] = SimpleNamespace(memory=memory, nbytes=nbytes, state="promised")
        self.pools[pool].reserved += nbytes
        self.queue(stream).work.append(lambda: setattr(block, "state", "live"))

    def hipFreeAsync(self, pointer: Address, stream: Handle):
        self.queue(stream).run()
        assert self._touch(pointer)
        self.blocks[pointer].state = "freed"

    def hipMemcpyAsync(
        self, to: Address, source: Address, nbytes: c_size_t, kind: c_int, stream: Handle
    ):
        def copy():
            assert self._touch(to, nbytes) | self._touch(source, nbytes)
            ctypes.memmove(to, source, nbytes)

        assert kind == hip.hipMemcpyKind.hipMemcpyDefault
        self.queue(stream).work.append(copy)

    def hipMemsetD8Async(self, to: Address, byte: ctypes.c_ubyte, nbytes: c_size_t, stream: Handle):
        def fill():
            assert self._touch(to, nbytes)
            ctypes.memset(to, byte, nbytes)

        self.queue(stream).work.append(fill)

    def hipStreamCreateWithFlags(self, out: Address, flags: c_uint):
        assert flags == hip.hipStreamNonBlocking
        put(out, Handle, handle := next(self._handles))
        self.streams[handle] = Queue(self.thread.device)

    def hipStreamSynchronize(self, stream: Handle):
        self._may_block()
        assert not self.queue(stream).capturing
        self.queue(stream).run()

    def hipStreamIsCapturing(self, stream: Handle, out: Address):
        put(out, c_int, self.queue(stream).capturing)

    def hipStreamWaitEvent(self, stream: Handle, event: Handle, flags: c_uint):
        assert flags == 0
        self.queue(stream).work.append(self.events[event].reach)

    def hipEventCreateWithFlags(self, out: Address, flags: c_uint):
        assert flags == hip.hipEventDefault
        self._new(self.events, out)

    def hipEventRecord(self, handle: Handle, stream: Handle):
        event, queue = self.events[handle], self.queue(stream)
        assert event.device == queue.device
        queue.work.append(lambda: setattr(event, "time", time.perf_counter()))
        event.reach = functools.partial(queue.run, queue.end)

    def hipEventSynchronize(self, event: Handle):
        self._may_block()
        self.events[event].reach()

    def hipEventQuery(self, event: Handle):
        if not hasattr(self.events[event], "time"):
            raise RefusedError(Status.hipErrorNotReady)

    def hipEventElapsedTime(self, out: Address, start: Handle, end: Handle):
        put(out, c_float, 1e3 * (self.events[end].time - self.events[start].time))

    def hipEventDestroy(self, event: Handle):
        del self.events[event]

    def hipModuleLoadData(self, out: Address, image: Address):
        self._may_block()

        def is_image(binary):  # in pieces, so as not to read past a shorter one
            pieces = ((at, binary[at : at + 64]) for at in range(0, len(binary), 64))
            return all(ctypes.string_at(image + at, len(piece)) == piece for at, piece in pieces)

        source, kernels, target = self._sources[next(filter(is_image, self._sources))]
        assert CARDS[self.thread.device][0].startswith(target.arch)
        host = emulator(target.arch if target.wave_size == 64 else "gfx1100")
        self._new(self.modules, out, host=host.modules.load(host.compiler.compile(source, kernels)))

    def hipModuleGetFunction(self, out: Address, module: Handle, name: ctypes.c_char_p):
        kernel = self.modules[module].host.kernel(name.decode())
        self._new(self.functions, out, module=module, name=name.decode(), kernel=kernel)

    def hipModuleUnload(self, module: Handle):
        del self.modules[module]

    def hipModuleLaunchKernel(
        self, handle: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        x: c_uint, y: c_uint, z: c_uint, shared_bytes: c_uint, stream: Handle,
        parameters: Address, extra: Address,
    ):  # fmt: skip
        function, queue = self.functions[handle], self.queue(stream)
        assert (function.device, extra) == (queue.device, 0)
        grid, sizes = (grid_x, grid_y, grid_z), function.kernel.parameter_sizes
        launch = opkit.Launch(function.name, grid, (x, y, z), shared_bytes=shared_bytes)
        places = zip((Address * len(sizes)).from_address(parameters), sizes, strict=True)
        values = [ctypes.create_string_buffer(ctypes.string_at(*at), at[1] + 8) for at in places]
        self.launches.append((launch, stream))

        def run():
            assert function.module in self.modules, "the module is unloaded"
            for value, size in zip(values, sizes, strict=True):
                for word in np.frombuffer(value, np.uint64, size // 8).tolist():
                    self._touch(word)
            copies = (Address * len(values))(*map(ctypes.addressof, values))
            function.kernel.launcher(launch, ctypes.addressof(copies))(0)

        queue.work.append(run)
