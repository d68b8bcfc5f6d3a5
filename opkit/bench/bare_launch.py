"""A peer for the host's time: a launch through the vendor's bindings and nothing else."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable
from typing import Any

from ..backends.base import Backend

_ADD = """extern "C" __global__ void add(const float* a, const float* b, float* out) {
  out[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x];
}"""


def bare_launch(backend: Backend, a: int, b: int, out: int) -> tuple[str, Callable[[], Any]]:
    """The function's name, and a call of it that adds 32 values at these addresses."""
    module = backend.module_load(backend.compiler.compile(_ADD, ["add"]))
    pointers = [ctypes.c_void_p(address) for address in (a, b, out)]
    packed = (ctypes.c_void_p * 3)(*map(ctypes.addressof, pointers))
    if backend.name == "hip":
        api = importlib.import_module("hip").hip
        find, launch, stream, extra = api.hipModuleGetFunction, api.hipModuleLaunchKernel, 0, None
    else:
        api = importlib.import_module("cuda.bindings.driver")
        find, launch, stream, extra = (
            api.cuModuleGetFunction,
            api.cuLaunchKernel,
            api.CUstream(0),
            0,
        )
    sizes = 1, 1, 1, 32, 1, 1, 0
    function = find(module, b"add")[1]
    call = functools.partial(launch, function, *sizes, stream, ctypes.addressof(packed), extra)
    vars(call).update(arguments=(pointers, packed))  # it has only their addresses
    return launch.__name__, call
