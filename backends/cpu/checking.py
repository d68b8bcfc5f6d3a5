"""The host's side of checker.h: tells a kernel where its operands are, and words what it found."""

from __future__ import annotations

import ctypes
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator

from ..base import Kernel
from ..errors import DeviceError
from ..launch import Launch, Pointer, pack
from ..locks import ForkSafe
from ..plan import Extents


class _Region(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_ulong), ("size", ctypes.c_ulong), ("name", ctypes.c_char_p))


class _Report(ctypes.Structure):
    _fields_ = (
        ("operands", ctypes.POINTER(_Region)),
        ("count", ctypes.c_long),
        ("site", ctypes.c_ulong),
        ("block", ctypes.c_uint * 3),
        ("thread", ctypes.c_uint * 3),
        ("fault", ctypes.c_char * 256),
    )


class _Turns(ForkSafe):
    """The checker's state is global, so launches take turns."""

    def _make_locks(self) -> None:
        self.lock = threading.Lock()


_turns = _Turns()


def _regions(launch: Launch, arguments: int, extents: Extents) -> Iterator[_Region]:
    """Where the memory that the arguments name now lies."""
    starts = ctypes.cast(arguments, ctypes.POINTER(ctypes.c_ulong))
    for position, argument in enumerate(launch.arguments):
        for at, pointer in pack(argument).pointers:
            assert isinstance(pointer, Pointer)  # the cpu has no tensor maps
            address = ctypes.c_ulong.from_address(starts[position] + at).value - pointer.offset
            low, high = extents[pointer.name]
            yield _Region(address + low, high - low, pointer.name.encode())


class CheckedKernel(Kernel):
    """Without `extents`, its accesses to global memory go unchecked."""

    def __init__(
        self, inner: Kernel, library: ctypes.CDLL, binary: bytes, extents: Extents | None = None
    ) -> None:
        self._inner, self._library, self._binary, self._extents = inner, library, binary, extents
        self.parameter_sizes = inner.parameter_sizes

    def within(self, extents: Extents) -> Kernel:
        return CheckedKernel(self._inner, self._library, self._binary, extents)

    def launcher(self, launch: Launch, arguments: int) -> Callable[[int], None]:
        inner = self._inner.launcher(launch, arguments)
        report = _Report.in_dll(self._library, "opkit_report")

        def run(stream: int) -> None:
            regions = [*_regions(launch, arguments, self._extents)] if self._extents else []
            with _turns.lock:
                report.operands = (_Region * len(regions))(*regions)
                report.count, report.fault = len(regions) if self._extents else -1, b""
                inner(stream)
                if report.fault:
                    raise DeviceError(
                        f"kernel {launch.kernel}, block {tuple(report.block)}, thread "
                        f"{tuple(report.thread)}: it {report.fault.decode(errors='replace')}"
                        + "".join(self._lines(report.site))
                    )

        return run

    def _lines(self, site: int) -> Iterator[str]:
        """Where an instruction comes from, innermost first."""
        if not (site and (program := shutil.which("addr2line"))):
            return
        with tempfile.NamedTemporaryFile() as file:
            file.write(self._binary)
            file.flush()
            command = [program, "--inlines", "--basenames", "-e", file.name, hex(site)]
            found = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        text = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(self._library, "opkit_text")))
        lines = text.decode(errors="replace").split("\n")
        for name, number in re.findall(r"^([^:\n]+):([1-9]\d*)", found, re.MULTILINE):
            if name == "kernel.cpp" and int(number) <= len(lines):
                yield f"\n  at line {number}: {lines[int(number) - 1].strip()}"
            else:
                yield f"\n  at {name}:{number}"
