"""What dense and block-sparse matmuls share to fuse an expression into their output."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from .. import checks
from ..backends.errors import ArgumentError, ArgumentTypeError
from ..backends.spec import HostArray, TensorSpec
from ..base import Operator
from ..expression import Program, trace
from ..operand import Operand
from ..primitives import broadcast_strides
from .matrix import Matrix, sum_dtype
from .product import Product, Scaling


def broadcast(spec: TensorSpec, shape: Sequence[int]) -> TensorSpec:
    return TensorSpec(shape, spec.dtype, broadcast_strides(spec, len(shape)), spec.alignment)


class Fusing(Operator):
    """An operator of two factors and one output, with the fields `epilogue` and
    `epilogue_operands`. The epilogue's operands follow the factors.
    """

    epilogue: Any
    epilogue_operands: Any

    def _set_epilogue(self, shape: tuple[int, ...]) -> None:
        """Checks and normalises the two fields, for an output of this shape."""
        given = self.epilogue_operands
        if given is not None and not isinstance(given, tuple | list):
            raise ArgumentTypeError(
                f"epilogue_operands: expected a tuple of arrays or TensorSpecs, got {given!r:.80}"
            )
        if self.epilogue is None:
            if given:
                raise ArgumentError("epilogue_operands: expected an epilogue to take them")
            vars(self).update(epilogue_operands=None)
            return
        traced = trace(self.epilogue, None if given is None else 1 + len(given))
        if len(traced.results) != 1 or not traced.arity:
            raise ArgumentTypeError(
                "epilogue: expected a function of the sum and any extra operands with one result, "
                f"got one of {traced.arity} inputs with {len(traced.results)}"
            )
        if given is not None and len(given) != traced.arity - 1:
            raise ArgumentTypeError(
                f"epilogue_operands: expected {traced.arity - 1} of them, got {len(given)}"
            )
        specs = tuple(self._extra_spec(i, x, shape) for i, x in enumerate(given or ()))
        vars(self).update(epilogue=traced, epilogue_operands=specs or None)

    def _extra_spec(self, position: int, given: Any, shape: tuple[int, ...]) -> TensorSpec:
        what = f"{type(self).__name__}, operand extra{position}"
        spec = checks.packed_spec(what, given)
        sizes = zip(spec.shape[::-1], shape[::-1], strict=False)
        if len(spec.shape) > len(shape) or any(own not in (1, size) for own, size in sizes):
            raise ArgumentError(
                f"{what}: expected a shape that broadcasts to {shape}, got {spec.shape}"
            )
        return spec

    @property
    def _is_open(self) -> bool:
        return bool(self.epilogue and self.epilogue.arity > 1 and not self.epilogue_operands)

    @property
    def _extra_operands(self) -> list[Operand]:
        """Until their specs are known, scalars stand in."""
        count = self.epilogue.arity - 1 if self.epilogue else 0
        specs = self.epilogue_operands or [TensorSpec((), "float32")] * count
        return [Operand(f"extra{i}", x.shape, x.dtype, layout="any") for i, x in enumerate(specs)]

    def infer(self, *operands: Any) -> Self:
        if not self._is_open:
            return self
        return self.clone(epilogue_operands=operands[2 : len(self.inputs)])

    def _program(self, extras: Iterable[Any]) -> Program:
        dtypes = sum_dtype(self.inputs[0].spec.dtype), *(extra.dtype for extra in extras)
        program: Program = self.epilogue.typed(*dtypes)
        return program

    @functools.cached_property
    def _fused(self) -> tuple[Program | None, tuple[Matrix, ...]]:
        if self._is_open:
            raise ArgumentError(
                f"{type(self).__name__}: the specs of the epilogue's operands are not known yet; "
                "give epilogue_operands=, or use specialize()"
            )
        shape, names = self.specs["out"].shape, [o.name for o in self._extra_operands]
        extras = tuple(Matrix.of(name, broadcast(self.specs[name], shape)) for name in names)
        return self.epilogue and self._program(extras), extras

    def _product(self, scaling: Scaling = "kPlain", alpha: float = 1, beta: float = 0) -> Product:
        return Product(Matrix.of("out", self.specs["out"]), scaling, alpha, beta, *self._fused)

    def _finish(self, sums: HostArray, *extras: Any, precise: bool = True) -> HostArray:
        """The epilogue in float64, or unless `precise` in the dtypes that a kernel uses."""
        if not self.epilogue:
            return sums
        hosts = [*map(np.asarray, extras)]
        return self._program(hosts).evaluate(sums, *hosts, precise=precise)[0].astype(np.float64)
