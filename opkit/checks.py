"""Checks of a call's operands. They all run before anything is launched or written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from . import interop
from .backends.base import Backend
from .backends.errors import ArgumentError, ArgumentTypeError
from .backends.registry import as_backend
from .backends.spec import TensorSpec
from .operand import Operand
from .scalar import Scalar

if TYPE_CHECKING:
    from .base import Operator

_Operator = TypeVar("_Operator", bound="Operator")


def label(op: Operator, operand: Operand) -> str:
    return f"{type(op).__name__}, operand {operand.name}"


def operands(op: Operator) -> list[Operand]:
    """The inputs and then the outputs."""
    declared = [*op.inputs, *op.outputs]
    names = [operand.name for operand in declared]
    if len({*names, "workspace"}) <= len(names):
        raise ArgumentError(
            f'{type(op).__name__}: operands need distinct names other than "workspace", got {names}'
        )
    return declared


def count(op: Operator, what: str, declared: Sequence[Operand], given: int) -> None:
    if given != len(declared):
        names = ", ".join(operand.name for operand in declared)
        raise ArgumentTypeError(
            f"{type(op).__name__}: expected {len(declared)} {what} ({names}), got {given}"
        )


def _is_array_or_spec(array: Any) -> bool:
    return bool(interop.kind_of(array) or interop.is_host(array) or isinstance(array, TensorSpec))


def packed_spec(what: str, array: Any) -> TensorSpec:
    """The shape and dtype of an array or a spec."""
    if not _is_array_or_spec(array):
        raise ArgumentTypeError(f"{what}: expected an array or a TensorSpec, got {array!r:.80}")
    try:
        return TensorSpec(*interop.shape_and_dtype(array))
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{what}: {error}") from None


def inferred(op: _Operator, arrays: Sequence[Any]) -> _Operator:
    if len(arrays) != len(op.inputs):
        count(op, "operands", operands(op), len(arrays))
    return op.infer(*arrays)


def specs(op: Operator, arrays: Sequence[Any]) -> list[TensorSpec]:
    """A spec for every operand, from arrays or specs for the inputs and optionally the outputs."""
    declared = operands(op)
    found = [operand.spec for operand in declared]
    for i, (operand, array) in enumerate(zip(declared, arrays, strict=False)):
        if isinstance(operand, Scalar):
            continue
        if not _is_array_or_spec(array):
            raise _not_an_array(op, operand, array)
        if (kind := interop.kind_of(array)) and (fault := kind.layout_fault(array)):
            raise ArgumentError(f"{label(op, operand)}: {fault}")
        operand.check(type(op).__name__, *interop.shape_and_dtype(array))
        found[i] = interop.spec_of(array)
    return found


def _not_an_array(op: Operator, operand: Operand, value: Any) -> Exception:
    return ArgumentTypeError(
        f"{label(op, operand)}: expected a NumPy array, or a device array with DLPack or "
        f"__cuda_array_interface__, got {type(value).__module__}.{type(value).__name__}"
    )


def call(op: Operator, inputs: int, arrays: Sequence[Any]) -> list[TensorSpec]:
    """Check a call whose first `inputs` arrays are inputs, and return every operand's spec."""
    try:
        hash(op)
    except TypeError as error:
        raise ArgumentTypeError(
            f"{type(op).__name__} must be a frozen dataclass with hashable fields ({error})"
        ) from None
    count(op, "inputs", op.inputs, inputs)
    outputs = arrays[inputs:]
    if outputs:
        count(op, "outputs", op.outputs, len(outputs))
    elif read := next((operand for operand in op.outputs if operand.read), None):
        raise ArgumentError(f"{label(op, read)}: its old values are read, so out= is required")
    for operand, array in zip(operands(op), arrays, strict=False):
        kind = interop.kind_of(array)
        if isinstance(operand, Scalar):
            operand.admit(type(op).__name__, array)
        elif not (kind or interop.is_host(array)):
            raise _not_an_array(op, operand, array)
        if kind and (fault := kind.fault(array)):
            raise ArgumentError(f"{label(op, operand)}: {fault}")
    found = specs(inferred(op, arrays), arrays)
    for operand, array in zip(op.outputs, outputs, strict=False):
        writable(label(op, operand), array)
    return found


def writable(what: str, array: Any) -> None:
    interop.require_memory(what, array)
    kind = interop.kind_of(array)
    if kind.is_read_only(array) if kind else not array.flags.writeable:
        raise ArgumentError(f"{what}: expected a writable array, got a read-only one")
    if kind:
        spec = kind.spec(array)
    else:
        spec = TensorSpec(array.shape, array.dtype, [s // array.itemsize for s in array.strides])
    if spec.may_overlap_itself:
        raise ArgumentError(
            f"{what}: expected an address of its own for each element, "
            f"got strides {spec.strides} for shape {spec.shape}"
        )


def placement(op: Operator, arrays: Sequence[Any], asked: Backend | str | None) -> Backend:
    """The one device that all of `arrays` are on, which must be the one `asked` for."""
    backend = None
    for operand, array in zip(operands(op), arrays, strict=False):
        if isinstance(operand, Scalar):
            continue
        kind = interop.kind_of(array)
        if kind is None:
            raise ArgumentError(
                f"{label(op, operand)}: expected a device array, got a NumPy array on the host; "
                "copy it with backend.to_device()"
            )
        found = kind.backend(array)
        backend = backend or (found if asked is None else as_backend(asked, found.device))
        # An emulating cpu backend is another Backend on the same memory, but with its own pool.
        same_device = (found.name, found.device) == (backend.name, backend.device)
        if found is not backend and (kind is interop.OWN or not same_device):
            raise ArgumentError(
                f"{label(op, operand)}: expected an array on {backend}, got one on {found}"
            )
    return backend or as_backend(asked)
