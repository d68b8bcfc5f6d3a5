"""DLPack capsules for device memory.

NumPy builds the capsule, from an array that claims the device's address and is never read; the
device and dtype are then corrected. So the deleter is NumPy's C code, safe on any thread.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from .spec import HostArray, TensorSpec


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_VERSIONED_HEADER_BYTES = 32
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}  # by NumPy's kind; "V" is bfloat16
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Claim:
    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def stand_in(owner: object, pointer: int, spec: TensorSpec) -> HostArray:
    """A NumPy array of unsigned words with this address and layout. It must never be read."""
    itemsize = spec.dtype.itemsize
    interface = {
        "version": 3,
        "data": (pointer, False),
        "shape": spec.shape,
        "typestr": f"=u{itemsize}",
        "strides": tuple(stride * itemsize for stride in spec.strides),
    }
    if not spec.size:
        return np.empty(spec.shape, f"u{itemsize}")
    return np.asarray(_Claim(owner, interface))


def export(
    owner: object, pointer: int, spec: TensorSpec, device: tuple[int, int], versioned: bool
) -> Any:
    array = stand_in(owner, pointer, spec)
    capsule = array.__dlpack__(max_version=(1, 0) if versioned else None)
    address = _capsule_pointer(capsule, b"dltensor_versioned" if versioned else b"dltensor")
    tensor = _Tensor.from_address(address + versioned * _VERSIONED_HEADER_BYTES)
    tensor.data = pointer if spec.size else None
    tensor.device_type, tensor.device = device
    tensor.type_code = _TYPE_CODES[spec.dtype.kind]
    return capsule
