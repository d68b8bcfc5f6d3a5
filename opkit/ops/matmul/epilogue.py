"""What dense and block-sparse matmuls share to fuse an expression into their output."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from ...backends.common.dtypes import DType, as_dtype, is_float
from ...backends.common.errors import ArgumentError, ArgumentTypeError
from ...backends.common.spec import HostArray, TensorSpec
from ...base import Operator
from ...codegen.broadcast import broadcast_strides
from ...core import checks
from ...core.operand import Operand
from ...expression import Program, trace
from .matrix import BYTE_SCHEMES, Matrix, accumulator_dtype, result_dtype
from .output import Output, Scaling

FLOATS = "float16", "bfloat16", "float32"
# By the accumulators' dtype.
_RESULTS = {"float32": FLOATS, "float64": ("float64",), "int32": ("int32",)}


def broadcast(spec: TensorSpec, shape: Sequence[int]) -> TensorSpec:
    return TensorSpec(shape, spec.dtype, broadcast_strides(spec, len(shape)), spec.alignment)


def checked_dtype(what: str, dtype: Any, floats: Sequence[str]) -> DType:
    """That of a product's operands, which is one of `floats` or has 8 bits."""
    checked, allowed = as_dtype(dtype), (*floats, *BYTE_SCHEMES)
    if checked.name not in allowed:
        raise ArgumentTypeError(f"{what}: expected one of {', '.join(allowed)}, got {checked}")
    return checked


def set_dtypes(op: Any, floats: Sequence[str]) -> None:
    """Checks and normalises an operator's `dtype` and `out_dtype`."""
    dtype = checked_dtype("dtype", op.dtype, floats)
    out_dtype = result_dtype(dtype) if op.out_dtype is None else as_dtype(op.out_dtype)
    if out_dtype.name not in (allowed := _RESULTS[accumulator_dtype(dtype).name]):
        raise ArgumentTypeError(
            f"out_dtype: expected {'one of ' * (len(allowed) > 1)}{', '.join(allowed)} for {dtype} "
            f"inputs, got {out_dtype}"
        )
    # None, so that it follows `dtype` in a clone.
    vars(op).update(dtype=dtype, out_dtype=None if out_dtype == result_dtype(dtype) else out_dtype)


def out_dtype_of(op: Any) -> DType:
    return result_dtype(op.dtype) if op.out_dtype is None else as_dtype(op.out_dtype)


def _as_int32(values: HostArray) -> HostArray:
    """Cut towards zero and wrapped, as an accumulator holds them."""
    with np.errstate(invalid="ignore"):
        return values.astype(np.int64).astype(np.int32).astype(np.float64)


class Fusing(Operator):
    """An operator of two operands and one output, with the fields `epilogue` and
    `epilogue_operands`. The epilogue's operands are the last inputs.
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
        end = len(self.inputs)
        return self.clone(epilogue_operands=operands[end - len(self._extra_operands) : end])

    def _program(self, extras: Iterable[Any]) -> Program:
        dtypes = accumulator_dtype(self.inputs[0].spec.dtype), *(extra.dtype for extra in extras)
        program: Program = self.epilogue.typed(*dtypes)
        if is_float(program.dtypes[0]) and not is_float(dtypes[0]):
            raise ArgumentTypeError(
                f"epilogue: it gives {program.dtypes[0]}, and a product of int8 is stored as "
                'int32; end it with .astype("int32"), or scale the result with opkit.elementwise'
            )
        return program

    @property
    def _fused_shape(self) -> tuple[int, ...]:
        """What the epilogue's operands broadcast to."""
        return self.specs["out"].shape

    @functools.cached_property
    def _fused(self) -> tuple[Program | None, tuple[Matrix, ...]]:
        if self._is_open:
            raise ArgumentError(
                f"{type(self).__name__}: the specs of the epilogue's operands are not known yet; "
                "give epilogue_operands=, or use specialize()"
            )
        shape, names = self._fused_shape, [o.name for o in self._extra_operands]
        extras = tuple(Matrix.of(name, broadcast(self.specs[name], shape)) for name in names)
        return self.epilogue and self._program(extras), extras

    def _output(self, scaling: Scaling = "kPlain", alpha: float = 1, beta: float = 0) -> Output:
        return Output(Matrix.of("out", self.specs["out"]), scaling, alpha, beta, *self._fused)

    def _finish(self, accumulators: HostArray, *extras: Any, precise: bool = True) -> HostArray:
        """The epilogue in float64, or unless `precise` in the dtypes that a kernel uses."""
        held = np.asarray if is_float(self.inputs[0].spec.dtype) else _as_int32
        results: HostArray = held(accumulators)
        if self.epilogue:
            hosts = [*map(np.asarray, extras)]
            results = held(self._program(hosts).evaluate(results, *hosts, precise=precise)[0])
        return results.astype(np.float64, copy=False)
