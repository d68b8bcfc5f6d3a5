"""Launches resolved against a loaded module, ready to replay with new pointers."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from .compiler import Compiled, Compiler
from .errors import ArgumentError
from .launch import TENSOR_MAP_BYTES, Launch, Packed, TensorMap, pack, with_type_checks
from .memo import Memo
from .memory import Allocation

if TYPE_CHECKING:
    from .base import Backend, Kernel

Use = tuple[Allocation, bool]
"""Memory of opkit's own that a run touches, and whether it writes there."""

Extents = Mapping[str, tuple[int, int]]
"""For each name that a launch points to, its bytes as a half-open range around its address."""

_ARGUMENT_ALIGNMENT = TENSOR_MAP_BYTES  # the strictest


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


class _Template:
    """The argument bytes of a plan's launches, and the places in them that each run fills in."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.steps: list[tuple[Launch, Kernel, list[int]]] = []  # with each argument's offset
        self.pointers: list[tuple[int, int, int]] = []  # word, operand, offset
        self.maps: list[tuple[int, int, TensorMap]] = []  # byte, operand, map


class _Frame:
    """A filled-in copy of a template. One thread uses a frame at a time."""

    def __init__(self, backend: Backend, template: _Template) -> None:
        self._buffer = ctypes.create_string_buffer(len(template.data) + _ARGUMENT_ALIGNMENT)
        skipped = -ctypes.addressof(self._buffer) % _ARGUMENT_ALIGNMENT
        base = ctypes.addressof(self._buffer) + skipped
        data = memoryview(self._buffer).cast("B")[skipped : skipped + len(template.data)]
        data[:] = template.data
        self._words, self._patches = data.cast("Q"), template.pointers
        self._maps = [
            (i, map_.offset, backend.map_encoder(map_, base + at)) for at, i, map_ in template.maps
        ]
        self.pointers: list[int] = []
        self._lists, self.launchers = [], []
        for launch, kernel, starts in template.steps:
            self._lists.append((ctypes.c_void_p * len(starts))(*(base + at for at in starts)))
            self.launchers.append(kernel.launcher(launch, ctypes.addressof(self._lists[-1])))

    def point_to(self, pointers: list[int]) -> None:
        words, old = self._words, self.pointers
        for word, index, offset in self._patches:
            words[word] = pointers[index] + offset
        for index, offset, encode in self._maps:
            if not old or old[index] != pointers[index]:
                encode(pointers[index] + offset)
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


def compile_launches(compiler: Compiler, source: str, launches: Sequence[Launch]) -> Compiled:
    """The binary for `launches`, or an error if one of them could not run from it."""
    kernels = [launch.kernel for launch in launches]
    compiled = compiler.compile(with_type_checks(source, launches), kernels)
    for launch in launches:
        if all(launch.grid):
            launch.check(compiler.target, compiled.kernels[launch.kernel])
    return compiled


class Plan:
    """Compiles and checks `launches`. A run gives the addresses of `names`; `tables` stay."""

    def __init__(
        self,
        backend: Backend,
        source: str,
        launches: Sequence[Launch],
        names: Sequence[str],
        tables: Mapping[str, Allocation] | None = None,
        extents: Extents | None = None,
    ) -> None:
        self._backend = backend
        self._tables = tables or {}
        self._template = _Template()
        self._frames: list[_Frame] = []
        self._streams: set[int] = set()
        self._module: Module | None = None
        if not any(all(launch.grid) for launch in launches):
            return
        for launch in launches:
            launch.check(backend.target)  # spares compiling what cannot run
        self._module = backend.modules.load(compile_launches(backend.compiler, source, launches))
        for launch in launches:
            if all(launch.grid):
                kernel = self._module.kernel(launch.kernel)
                self._add(launch, kernel.within(extents) if extents else kernel, names)
        self._frames.append(_Frame(self._backend, self._template))

    def _add(self, launch: Launch, kernel: Kernel, names: Sequence[str]) -> None:
        arguments = [pack(argument) for argument in launch.arguments]
        _check_arguments(launch, arguments, kernel.parameter_sizes)
        template, starts = self._template, []
        for packed in arguments:
            starts.append(start := len(template.data))
            template.data += packed.data + bytes(-len(packed.data) % _ARGUMENT_ALIGNMENT)
            for at, pointer in packed.pointers:
                word = (start + at) // 8
                if pointer.name in names and isinstance(pointer, TensorMap):
                    template.maps.append((start + at, names.index(pointer.name), pointer))
                elif isinstance(pointer, TensorMap):
                    raise ArgumentError(f"a tensor map needs an operand, not {pointer.name!r}")
                elif pointer.name in names:
                    template.pointers.append((word, names.index(pointer.name), pointer.offset))
                elif table := self._tables.get(pointer.name):
                    memoryview(template.data).cast("Q")[word] = table.pointer + pointer.offset
                else:
                    raise ArgumentError(
                        f"kernel {launch.kernel} points to {pointer.name!r}, which is none of "
                        f"{', '.join(itertools.chain(names, self._tables))}"
                    )
        template.steps.append((launch, kernel, starts))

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
            frame = _Frame(self._backend, self._template)
        if frame.pointers != pointers:
            frame.point_to(pointers)
        for launcher in frame.launchers:
            launcher(stream)
        self._frames.append(frame)

    def replayer(self, pointers: list[int], stream: int, uses: Sequence[Use]) -> Callable[[], None]:
        """The cheapest way to repeat a run, for as long as the plan is kept."""
        if stream or uses or len(self._template.steps) != 1:
            return functools.partial(self.run, pointers, stream, uses)
        # There is nothing to order, the default stream is never captured, and no byte changes.
        self._meet(stream)
        frame = _Frame(self._backend, self._template)
        frame.point_to(pointers)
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
