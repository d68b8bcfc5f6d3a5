"""Finds NVIDIA's bindings and NVRTC, which may be of CUDA 12 or 13, and names what to install.

An environment often holds both NVRTCs: PyTorch brings its own. The bindings would use whichever was
loaded first, so opkit chooses by what is installed, and loads that file itself.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ..common.errors import UnavailableError
from ..common.target import cuda_generation

Release: TypeAlias = tuple[int, int]

OLDEST = 12, 8
_FIRST_RELEASE = {103: (12, 9), 110: (13, 0), 121: (12, 9)}  # by generation, if after OLDEST
# By major release: the name of NVRTC's wheel, and the library in it.
_WHEELS = {
    13: ("nvidia_cuda_nvrtc", "nvidia/cu13/lib/libnvrtc.so.13"),
    12: ("nvidia_cuda_nvrtc_cu12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
}


@dataclass(frozen=True)
class Nvrtc:
    """One copy of the library. A wheel's is not loaded until it must compile, which takes 40 ms."""

    version: str
    path: Path

    @property
    def release(self) -> Release:
        major, minor, *_ = self.version.split(".")
        return int(major), int(minor)

    @functools.cached_property
    def library(self) -> ctypes.CDLL:
        mend = install_command(self.release[0]).replace("install", "install --force-reinstall")
        # It opens this by name, and not every release looks beside itself.
        builtins = self.path.with_name("libnvrtc-builtins.so.{}.{}".format(*self.release))
        try:
            if builtins.exists():
                ctypes.CDLL(str(builtins))
            library = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise UnavailableError(f"NVRTC {self.version} did not load ({error})", mend) from None
        if not f"{self.version}.".startswith(f"{(found := _version_of(library))}."):
            raise UnavailableError(f"{self.path} is NVRTC {found}, not {self.version}", mend)
        return library


def _version_of(library: ctypes.CDLL) -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@functools.cache
def _installed(name: str) -> tuple[str, Path] | None:
    """A package's version and folder. importlib.metadata would add 20 ms to a first call."""
    found = (path for folder in sys.path for path in Path(folder).glob(f"{name}-*.dist-info"))
    return next(((path.stem.partition("-")[2], path.parent.absolute()) for path in found), None)


def bindings_version() -> str:
    return (_installed("cuda_bindings") or ("",))[0]


@functools.cache
def _wheels() -> list[Nvrtc]:
    """That of the bindings' major release comes first, and otherwise the newer."""
    found = [
        Nvrtc(wheel[0], wheel[1] / library)
        for name, library in _WHEELS.values()
        if (wheel := _installed(name)) and (wheel[1] / library).exists()
    ]
    return sorted(found, key=lambda nvrtc: nvrtc.version[:3] != bindings_version()[:3])


@functools.cache
def _without_a_wheel() -> Nvrtc:
    """That of conda or of the CUDA toolkit."""
    try:
        path = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path
        return Nvrtc(_version_of(ctypes.CDLL(path)), Path(path))
    except (ImportError, RuntimeError, OSError):
        raise UnavailableError("the NVRTC library is missing", install_command()) from None


def _first_release(arch: str) -> Release:
    return _FIRST_RELEASE.get(cuda_generation(arch), OLDEST)


def find_nvrtc(arch: str) -> Nvrtc:
    copies, needed = _wheels() or [_without_a_wheel()], _first_release(arch)
    for nvrtc in copies:
        if nvrtc.release >= needed:
            return nvrtc
    raise UnavailableError(
        "NVRTC {} is too old for {}, which needs {}.{}".format(copies[0].version, arch, *needed),
        install_command(arch=arch),
    )


def install_command(major: int | None = None, arch: str = "sm_80") -> str:
    """For a major release of CUDA; by default, the one that the environment has begun with."""
    if major is None:
        versions = bindings_version(), *(nvrtc.version for nvrtc in _wheels())
        major = 12 if next(filter(None, versions), "").startswith("12.") else 13
    needed_major, needed_minor = _first_release(arch)
    if major == needed_major == 12:
        packages = f"'cuda-bindings==12.9.*' 'nvidia-cuda-nvrtc-cu12>=12.{needed_minor}'"
    else:
        packages = "'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'"
    return f"run: pip install {packages}"


def import_driver() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise UnavailableError(f"cuda-bindings is missing ({error})", install_command()) from None
