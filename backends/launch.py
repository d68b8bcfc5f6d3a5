"""A kernel launch with symbolic arguments, so that it is described once and replayed often."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .compiler import KernelResources
from .errors import ArgumentError, ArgumentTypeError
from .spec import as_integer, as_shape, ceil_div
from .target import Target

Dim3: TypeAlias = tuple[int, int, int]

_MAX_BLOCK_Z = 64
_NOT_YET_COMPILED = KernelResources()


@dataclass(frozen=True)
class Pointer:
    """The address of an operand, a constant or "workspace", plus `offset` bytes."""

    name: str
    offset: int = 0

    def __post_init__(self) -> None:
        vars(self).update(offset=as_integer("a pointer's offset", self.offset, None))


@dataclass(frozen=True, init=False)
class Struct:
    """A C struct passed by value. Its fields are arguments, laid out as a C compiler would."""

    fields: tuple[Argument, ...]

    def __init__(self, *fields: Argument) -> None:
        object.__setattr__(self, "fields", fields)


@dataclass(frozen=True)
class TensorMap:
    """How the copy engine of a target with "tma" sees an operand. Axes come fastest first.

    `strides` are the bytes between steps along all axes but the first. A copy moves a `box`, and
    `swizzle` is 0 or the span in bytes over which it is shuffled in shared memory.
    """

    name: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0
    offset: int = 0  # in bytes, from the operand's address


TENSOR_MAP_BYTES = 128

Argument: TypeAlias = "Pointer | Struct | TensorMap | np.generic[Any]"


@dataclass(frozen=True)
class Packed:
    """An argument's bytes, and the places in them that depend on an address."""

    data: bytes
    alignment: int
    pointers: tuple[tuple[int, Pointer | TensorMap], ...] = ()


def pack(argument: Argument) -> Packed:
    if isinstance(argument, Pointer):
        return Packed(bytes(8), 8, ((0, argument),))
    if isinstance(argument, TensorMap):
        return Packed(bytes(TENSOR_MAP_BYTES), TENSOR_MAP_BYTES, ((0, argument),))
    if isinstance(argument, np.generic) and not isinstance(argument, np.flexible):
        return Packed(argument.tobytes(), argument.dtype.alignment)
    if not isinstance(argument, Struct):
        raise ArgumentTypeError(
            f"the kernel argument {argument!r} has no C type: expected an opkit.Pointer, "
            "an opkit.Struct, or a NumPy scalar such as np.int32(n) or np.float32(x)"
        )
    data, alignment = b"", 1
    pointers: list[tuple[int, Pointer | TensorMap]] = []
    for field in map(pack, argument.fields):
        data += bytes(-len(data) % field.alignment)
        pointers += [(len(data) + at, pointer) for at, pointer in field.pointers]
        data += field.data
        alignment = max(alignment, field.alignment)
    return Packed(data + bytes(-len(data) % alignment), alignment, tuple(pointers))


def _dim3(name: str, sizes: int | Sequence[int]) -> tuple[int, ...]:
    shape = as_shape(sizes)
    if not 1 <= len(shape) <= 3:
        raise ArgumentError(f"a launch's {name} has one to three sizes, got {shape}")
    return (*shape, 1, 1)[:3]


@dataclass(frozen=True, init=False)
class Launch:
    """One kernel launch. `shared_bytes` is dynamic shared memory. An empty grid is skipped.

    With `early`, it may overlap the launch before it: see `await_previous_launch` in portable.h.
    """

    kernel: str
    grid: Dim3
    block: Dim3
    arguments: tuple[Argument, ...]
    shared_bytes: int
    cluster: Dim3
    early: bool

    def __init__(
        self,
        kernel: str,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        arguments: Sequence[Argument] = (),
        *,
        shared_bytes: int = 0,
        cluster: int | Sequence[int] = 1,
        early: bool = False,
    ) -> None:
        if not isinstance(arguments, Iterable):
            raise ArgumentTypeError(f"a launch's arguments must be a sequence, got {arguments!r}")
        if not (isinstance(kernel, str) and re.fullmatch(r"[A-Za-z_]\w*", kernel, re.ASCII)):
            raise ArgumentError(f"a kernel's name must be a C identifier, got {kernel!r}")
        vars(self).update(
            kernel=kernel,
            grid=_dim3("grid", grid),
            block=_dim3("block", block),
            arguments=tuple(arguments),
            shared_bytes=as_integer("shared_bytes", shared_bytes),
            cluster=_dim3("cluster", cluster),
            early=bool(early),
        )

    def check(self, target: Target, used: KernelResources = _NOT_YET_COMPILED) -> None:
        """Raise if the launch, with what its kernel uses, passes a limit of `target`."""
        x, y, z = self.block
        shared = self.shared_bytes + used.shared_bytes
        registers = used.registers * ceil_div(x * y * z, target.wave_size) * target.wave_size
        if not 0 < x * y * z <= target.threads_per_block:
            fault = f"{x * y * z} threads a block, not 1 to {target.threads_per_block}"
        elif z > _MAX_BLOCK_Z:
            fault = f"the block {self.block}, whose z is more than {_MAX_BLOCK_Z}"
        elif any(size > most for size, most in zip(self.grid, target.max_grid, strict=True)):
            fault = f"the grid {self.grid}, which is more than {target.max_grid}"
        elif shared > (most := target.shared_bytes_per_block):
            fault = f"{shared} bytes of static and dynamic shared memory, which is more than {most}"
        elif registers > (most := target.registers_per_processor):
            fault = f"{registers} registers a block, which is more than {most}"
        elif self.cluster != (1, 1, 1) and "clusters" not in target.features:
            fault = f"clusters of {self.cluster}, which the target does not have"
        elif any(not c or g % c for g, c in zip(self.grid, self.cluster, strict=True)):
            fault = f"clusters of {self.cluster}, which do not divide its grid {self.grid}"
        else:
            return
        raise ArgumentError(f"kernel {self.kernel} cannot launch on {target}: it asks for {fault}")


def with_type_checks(source: str, launches: Iterable[Launch]) -> str:
    """`source`, made to fail to compile if an integer is passed for a float or the like."""
    checks = set()
    for launch in launches:
        for position, argument in enumerate(launch.arguments):
            if isinstance(argument, np.generic) and not isinstance(argument, np.flexible):
                kind = {"b": "i", "i": "i", "u": "u"}.get(argument.dtype.kind, "f")
                checks.add(
                    f"static_assert(opkit_parameters::kTakes<decltype(::{launch.kernel}), "
                    f"{position}, '{kind}', {argument.itemsize}>, \"parameter {position} of kernel "
                    f'{launch.kernel} is of another type than its argument, a {argument.dtype}");'
                )
    if not checks:
        return source
    return "\n".join([source, '#include "opkit/parameters.h"', *sorted(checks), ""])
