"""Launches resolved against a loaded module, ready to replay with new pointers."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from .compiler import Compiled
from .errors import ArgumentError
from .launch import Launch, Packed, pack
from .memo import Memo
from .memory import Allocation

if TYPE_CHECKING:
    from .base import Backend, Kernel

Use = tuple[Allocation, bool]
"""Memory of opkit's own that a run touches, and whether it writes there."""

_ARGUMENT_ALIGNMENT = 16


class Module:
    """A loaded binary, and the streams that have launched from it."""

    def __init__(self, backend: Backend, compiled: Compiled) -> None:
        self.handle = backend.module_load(compiled)
        self.kernel = functools.cache(functools.partial(backend.module_kernel, self.handle))
        self.streams: set[int] = set()


class Modules:
    """A backend's loaded modules. One is unloaded when no plan and no queued work needs it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._loaded: Memo[Module] = Memo(256)
        self._dropped: deque[tuple[int, set[int]]] = deque()

    def load(self, compiled: Compiled) -> Module:
        def build() -> Module:
            module = Module(self._backend, compiled)
            weakref.finalize(module, self._dropped.append, (module.handle, module.streams))
            return module

        return self._loaded.get(compiled.binary, build)

    def collect(self) -> None:
        """Unload what was dropped. It may block, so it is not for use during a capture."""
        for _ in range(len(self._dropped)):
            try:
                handle, streams = self._dropped.popleft()
            except IndexError:  # another thread took it
                return
            if any(map(self._backend.is_capturing, streams)):
                self._dropped.append((handle, streams))
                continue
            for stream in streams:
                self._backend.stream_synchronize(stream)
            self._backend.module_unload(handle)


class _Frame:
    """The argument bytes of all of a plan's launches. One thread uses a frame at a time."""

    def __init__(self, steps: Sequence[tuple[Launch, Kernel, list[int]]], template: bytes) -> None:
        self._buffer = (ctypes.c_longdouble * (len(template) // 8 + 1))()  # aligned to 16
        ctypes.memmove(self._buffer, template, len(template))
        base = ctypes.addressof(self._buffer)
        self._lists = [(ctypes.c_void_p * len(at))(*(base + a for a in at)) for *_, at in steps]
        self._words = memoryview(self._buffer).cast("B").cast("Q")
        self.pointers: list[int] | None = None
        self.launchers = [
            kernel.launcher(launch, ctypes.addressof(arguments))
            for (launch, kernel, _), arguments in zip(steps, self._lists, strict=True)
        ]

    def point_to(self, pointers: list[int], patches: Sequence[tuple[int, int, int]]) -> None:
        words = self._words
        for word, index, offset in patches:
            words[word] = pointers[index] + offset
        self.pointers = pointers


def _check_arguments(launch: Launch, given: Sequence[Packed], sizes: Sequence[int]) -> None:
    if len(given) != len(sizes):
        raise ArgumentError(
            f"kernel {launch.kernel} takes {len(sizes)} arguments, but its launch has {len(given)}"
        )
    for position, (packed, size) in enumerate(zip(given, sizes, strict=True)):
        if len(packed.data) != size:
            raise ArgumentError(
                f"parameter {position} of kernel {launch.kernel} has {size} bytes, but "
                f"{launch.arguments[position]!r} has {len(packed.data)}"
            )


class Plan:
    """Compiles and checks `launches`. A run gives the addresses of `names`; `tables` stay."""

    def __init__(
        self,
        backend: Backend,
        source: str,
        launches: Sequence[Launch],
        names: Sequence[str],
        tables: Mapping[str, Allocation] | None = None,
    ) -> None:
        self._backend = backend
        self._tables = tables or {}
        self._steps: list[tuple[Launch, Kernel, list[int]]] = []
        self._patches: list[tuple[int, int, int]] = []
        self._template = bytearray()
        self._frames: list[_Frame] = []
        self._streams: set[int] = set()
        self._module: Module | None = None
        if not any(all(launch.grid) for launch in launches):
            return
        for launch in launches:
            launch.check(backend.target)
        compiled = backend.compiler.compile(source, [launch.kernel for launch in launches])
        self._module = backend.modules.load(compiled)
        for launch in launches:
            if all(launch.grid):
                self._add(launch, self._module.kernel(launch.kernel), names)
        self._frames.append(_Frame(self._steps, bytes(self._template)))

    def _add(self, launch: Launch, kernel: Kernel, names: Sequence[str]) -> None:
        arguments = [pack(argument) for argument in launch.arguments]
        _check_arguments(launch, arguments, kernel.parameter_sizes)
        starts = []
        for packed in arguments:
            starts.append(start := len(self._template))
            self._template += packed.data + bytes(-len(packed.data) % _ARGUMENT_ALIGNMENT)
            for at, pointer in packed.pointers:
                word = (start + at) // 8
                if pointer.name in names:
                    self._patches.append((word, names.index(pointer.name), pointer.offset))
                elif table := self._tables.get(pointer.name):
                    memoryview(self._template).cast("Q")[word] = table.pointer + pointer.offset
                else:
                    raise ArgumentError(
                        f"kernel {launch.kernel} points to {pointer.name!r}, which is none of "
                        f"{', '.join(itertools.chain(names, self._tables))}"
                    )
        self._steps.append((launch, kernel, starts))

    def run(self, pointers: list[int], stream: int, uses: Sequence[Use] = ()) -> None:
        """Queue the launches. `pointers` is kept, so the caller must not change it later."""
        if stream and self._backend.is_capturing(stream):
            for resource in (self, *(allocation for allocation, _ in uses)):
                self._backend.pin(resource)
        else:
            if stream not in self._streams:
                self._meet(stream)
            for allocation, write in uses:
                allocation.use(stream, write)
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = _Frame(self._steps, bytes(self._template))
        if frame.pointers != pointers:
            frame.point_to(pointers, self._patches)
        for launcher in frame.launchers:
            launcher(stream)
        self._frames.append(frame)

    def replayer(self, pointers: list[int], stream: int, uses: Sequence[Use]) -> Callable[[], None]:
        """The cheapest way to repeat a run, for as long as the plan is kept."""
        if stream or uses or len(self._steps) != 1:
            return functools.partial(self.run, pointers, stream, uses)
        # There is nothing to order, the default stream is never captured, and no byte changes.
        self._meet(stream)
        frame = _Frame(self._steps, bytes(self._template))
        frame.point_to(pointers, self._patches)
        replay = functools.partial(frame.launchers[0], stream)
        vars(replay)["frame"] = frame  # the launcher knows only its address
        return replay

    def _meet(self, stream: int) -> None:
        self._backend.modules.collect()
        for table in self._tables.values():
            table.use(stream, write=False)
        if self._module:
            self._module.streams.add(stream)
        self._streams.add(stream)
