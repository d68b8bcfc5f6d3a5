"""Builds kernel source into a cubin with NVRTC. It needs neither a GPU nor the CUDA toolkit."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..compiler import Compiled, Compiler, KernelResources
from ..errors import CompileError, UnavailableError
from ..gpu import require_kernels
from ..target import Target

INSTALL = "run: pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'"


def import_bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise UnavailableError(f"cuda-python is missing ({error})", INSTALL) from None


@functools.cache
def _wheel_version() -> str | None:
    """Spares a process with a warm cache the 40 ms that loading the library takes."""
    pattern = "nvidia_cuda_nvrtc-13.*.dist-info"
    found = (path for folder in sys.path for path in Path(folder).glob(pattern))
    return next((path.stem.partition("-")[2] for path in found), None)


def _library_version() -> str:
    nvrtc = import_bindings("nvrtc")
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        raise UnavailableError("the NVRTC library is missing", INSTALL) from None
    return f"{major}.{minor}"


def _resources(log: str) -> dict[str, KernelResources]:
    """Reads ptxas's report."""

    def number(pattern: str, text: str) -> int:
        return int(found[1]) if (found := re.search(pattern, text)) else 0

    parts = re.split(r"Compiling entry function '(\w+)'", log)
    return {
        name: KernelResources(
            registers=number(r"Used (\d+) registers", text),
            spill_bytes=number(r"(\d+) bytes spill stores", text),
            shared_bytes=number(r"(\d+) bytes smem", text),
        )
        for name, text in zip(parts[1::2], parts[2::2], strict=True)
    }


class NvrtcCompiler(Compiler):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._version = f"nvrtc {_wheel_version() or _library_version()}"
        self._options = [
            f"--gpu-architecture={target.arch}",
            "--std=c++17",
            "--device-as-default-execution-space",
            "--ptxas-options=-v",
            "--no-source-include",
            "--no-cache",  # a hit in the driver's own cache comes with no resource report
            "-DOPKIT_CUDA",
            f"-DOPKIT_WAVE_SIZE={target.wave_size}",
        ]

    @property
    def identity(self) -> str:
        return " ".join([self._version, *self._options])

    def build(self, source: str, headers: Mapping[str, str], kernels: Sequence[str]) -> Compiled:
        _library_version()  # names the remedy if the library is missing
        nvrtc = import_bindings("nvrtc")
        failure = f"{', '.join(kernels)} did not compile for {self.target}"
        texts, names = [t.encode() for t in headers.values()], [n.encode() for n in headers]
        status, program = nvrtc.nvrtcCreateProgram(
            source.encode(), b"kernel.cu", len(names), texts, names
        )
        if status:
            raise CompileError(failure, status.name)
        try:
            options = [option.encode() for option in self._options]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            output = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, output)
            log = output.rstrip(b"\0").decode(errors="replace")
            if status:
                raise CompileError(failure, log or status.name)
            cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        return require_kernels(Compiled(bytes(cubin), _resources(log)), kernels, failure, log)
