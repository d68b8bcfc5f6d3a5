"""All that a call needs, worked out once for operands of given kinds and layouts."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import checks, interop, planning
from .backends.array import DeviceArray
from .backends.base import Backend
from .backends.dlpack import stand_in
from .backends.errors import ArgumentError
from .backends.plan import Use
from .backends.spec import ALIGNMENT, TensorSpec
from .backends.strided_copy import copy_plan
from .config import Config
from .scalar import Scalar

if TYPE_CHECKING:
    from .base import Operator

_log = logging.getLogger("opkit")


def shares_memory(a: TensorSpec, at_a: int, b: TensorSpec, at_b: int) -> bool:
    try:
        views = stand_in(None, at_a, a), stand_in(None, at_b, b)
        return np.shares_memory(*views, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def uses(arrays: Sequence[Any], inputs: int) -> list[Use]:
    """What of opkit's own memory is among `arrays`, of which those after `inputs` are written."""
    return [(a.allocation, i >= inputs) for i, a in enumerate(arrays) if isinstance(a, DeviceArray)]


class Route:
    """Runs `op`, already specialised, on arrays like `arrays`, which may lack the outputs.

    `kind` decides the stream, and provides new outputs and scratch memory.
    """

    def __init__(
        self,
        op: Operator,
        backend: Backend,
        config: Config,
        specs: Sequence[TensorSpec],
        kind: interop.Kind,
        arrays: Sequence[Any],
    ) -> None:
        self.op, self.backend, self.kind, self.specs = op, backend, kind, specs
        self.plan = planning.plan(op, backend, config)
        self.current_stream = kind.current_stream(backend)
        self.operands = checks.operands(op)
        self.inputs = inputs = len(op.inputs)
        self._make_outputs = [kind.allocator(backend, operand.spec) for operand in op.outputs]
        self.workspace_bytes = op.workspace_bytes(backend.target, config)
        self.make_workspace = kind.allocator(backend, TensorSpec(self.workspace_bytes, "uint8"))
        self.match = kind.matcher(arrays)
        self._mark_written = kind.marker(arrays[inputs:])
        self._has_own = kind is interop.OWN or any(isinstance(a, DeviceArray) for a in arrays)
        self._staged = [i for i, spec in enumerate(op.specs.values()) if spec != specs[i]]
        for i in self._staged:
            _log.info("%s: copying it, as the kernel does not take %s", self._label(i), specs[i])
        self._direct = not (self._staged or self.workspace_bytes)
        self._apart: list[int] = []  # the latest addresses that proved not to overlap
        self._ranges = [
            (i, j, low, high)
            for i, j in itertools.combinations(range(len(specs)), 2)
            for low, high in self._harmful_distances(i, j)
        ]

    def _harmful_distances(self, i: int, j: int) -> list[tuple[int, int]]:
        """The open ranges of distance from operand i to j at which an overlap may matter."""
        a, b = self.specs[i], self.specs[j]
        if j < self.inputs or not (a.size and b.size) or isinstance(self.operands[i], Scalar):
            return []
        low, high = a.extent[0] - b.extent[1], a.extent[1] - b.extent[0]
        alike = (a.shape, a.strides, a.dtype.itemsize) == (b.shape, b.strides, b.dtype.itemsize)
        if alike and i < self.inputs and self.operands[j].in_place:
            return [(low, 0), (0, high)]
        return [(low, high)]

    def _label(self, index: int) -> str:
        return checks.label(self.op, self.operands[index])

    def run(
        self,
        arrays: tuple[Any, ...],
        outs: tuple[Any, ...],
        pointers: list[int],
        stream: int,
        workspace: Any,
    ) -> tuple[Any, ...]:
        """Queue the operator on `arrays`, which end in `outs`, and return those or new outputs.

        It takes over `pointers`, the arrays' addresses.
        """
        if outs:
            self._mark_written(outs)
        else:
            for make in self._make_outputs:
                outs += (output := make(stream),)
                pointers.append(interop.address_of(output))
            arrays += outs
        if self._direct:
            pointers.append(0)
            for i, j, low, high in () if pointers == self._apart else self._ranges:
                if low < pointers[j] - pointers[i] < high:
                    break
            else:
                self._apart = pointers
                self.plan.run(pointers, stream, uses(arrays, self.inputs) if self._has_own else ())
                return outs
            pointers.pop()
        self.run_with_scratch(list(arrays), pointers, stream, workspace)
        return outs

    def needs_copies(self, pointers: Sequence[int]) -> bool:
        return bool(self._overwritten(pointers) or self._staged)

    def _overwritten(self, pointers: Sequence[int]) -> set[int]:
        """The inputs that share memory with an output."""
        found = set()
        for i, j, low, high in self._ranges:
            near = low < pointers[j] - pointers[i] < high
            if near and shares_memory(self.specs[i], pointers[i], self.specs[j], pointers[j]):
                if i >= self.inputs:
                    raise ArgumentError(
                        f"{self._label(j)}: expected memory of its own, "
                        f"got memory that {self.operands[i].name} shares"
                    )
                found.add(i)
        return found

    def run_with_scratch(
        self, arrays: list[Any], pointers: list[int], stream: int, workspace: Any
    ) -> None:
        copies_back = []
        for i in sorted(self._overwritten(pointers).union(self._staged)):
            if i not in self._staged:
                _log.debug("%s: copying it, as an output overlaps it", self._label(i))
            spec = self.op.specs[self.operands[i].name]
            theirs = arrays[i], pointers[i], self.specs[i]
            arrays[i], pointers[i] = self._scratch_like(spec, stream)
            ours = arrays[i], pointers[i], spec
            if i < self.inputs or self.operands[i].read:
                self._copy(theirs, ours, stream)
            if i >= self.inputs:
                copies_back.append((ours, theirs))
        if workspace is None and self.workspace_bytes:
            workspace = self.make_workspace(stream)
        pointers.append(0 if workspace is None else interop.address_of(workspace))
        self.plan.run(pointers, stream, uses([*arrays, workspace], self.inputs))
        for ours, theirs in copies_back:
            self._copy(ours, theirs, stream)

    def _scratch_like(self, spec: TensorSpec, stream: int) -> tuple[Any, int]:
        start, nbytes = spec.placement
        owner = self.kind.allocator(self.backend, TensorSpec(nbytes, "uint8"))(stream)
        return owner, interop.address_of(owner) + start

    def _copy(
        self, source: tuple[Any, int, TensorSpec], to: tuple[Any, int, TensorSpec], stream: int
    ) -> None:
        used = uses((source[0], to[0]), 1)
        copy_plan(self.backend, source[2], to[2]).run([source[1], to[1]], stream, used)

    def check_workspace(self, workspace: Any, pointers: Sequence[int]) -> interop.Kind:
        """The kind of a caller's workspace, or an error if it will not do."""
        kind = interop.kind_of(workspace)
        if kind and (fault := kind.fault(workspace)):
            raise ArgumentError(f"workspace: {fault}")
        if kind is None or kind.backend(workspace) is not self.backend:
            raise ArgumentError(
                f"workspace: expected a device array on {self.backend}, got {workspace!r:.80}"
            )
        checks.writable("workspace", workspace)
        spec, address = kind.spec(workspace), interop.address_of(workspace)
        if spec != spec.packed() or spec.nbytes < self.workspace_bytes:
            raise ArgumentError(
                f"workspace: expected at least {self.workspace_bytes} contiguous bytes aligned to "
                f"{ALIGNMENT}, got {spec.nbytes} bytes as {spec}"
            )
        for operand, other, at in zip(self.operands, self.specs, pointers, strict=True):
            if not isinstance(operand, Scalar) and shares_memory(spec, address, other, at):
                raise ArgumentError(f"workspace: it shares memory with operand {operand.name}")
        return kind


class RouteWithScalars(Route):
    """A class of its own, so that other calls pay nothing for scalars."""

    @functools.cached_property
    def _scalars(self) -> list[tuple[int, Scalar]]:
        return [(i, o) for i, o in enumerate(self.operands) if isinstance(o, Scalar)]

    def encode(self, arrays: Sequence[Any], pointers: list[int]) -> None:
        """Put the bits of each scalar in the place of its address."""
        for i, operand in self._scalars:
            pointers[i] = operand.bits(type(self.op).__name__, arrays[i])

    def run(
        self,
        arrays: tuple[Any, ...],
        outs: tuple[Any, ...],
        pointers: list[int],
        stream: int,
        workspace: Any,
    ) -> tuple[Any, ...]:
        self.encode(arrays, pointers)
        return super().run(arrays, outs, pointers, stream, workspace)
