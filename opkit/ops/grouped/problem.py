"""A grouped product in its kernels' terms."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...backends.common.numbers import bucket
from ...backends.runtime.launch import Argument, Pointer, Struct, integer
from ...codegen.index import Index
from ...codegen.names import cpp
from ...expression import Program
from ..matmul.matrix import Matrix
from ..matmul.output import Output

_FUNCTION = "GateFunction"


@dataclass(frozen=True)
class Gathered(Matrix):
    """The rows that the operand "sources" lists, of a matrix that has `held` rows."""

    held: int = 0

    @property
    def row_major(self) -> bool:
        return True

    def operand_type(self) -> str:
        return cpp("GatheredOperand", self.dtype, "Index", self.access(True))

    def argument(self, index: Index) -> Struct:
        return Struct(super().argument(index), Pointer("sources"), integer(self.held - 1))


@dataclass(frozen=True)
class Alternating(Matrix):
    """Its rows, taken in turn from the first half and from the second."""

    @property
    def row_major(self) -> bool:
        return True

    def operand_type(self) -> str:
        return cpp("AlternatingOperand", self.dtype, "Index", self.access(True))

    def argument(self, index: Index) -> Struct:
        return Struct(super().argument(index), integer(self.rows // 2, np.int64))


@dataclass(frozen=True)
class Gate:
    """The host's side of `GatedOutput`. `kept` names the outputs for gate and up, if any."""

    function: Program
    scalars: tuple[Argument, ...]
    interleaved: bool
    biased: bool
    kept: tuple[str, ...]

    def prelude(self) -> str:
        return self.function.cpp(_FUNCTION)

    def cpp_type(self, out: Matrix, out_type: str) -> str:
        form = 1 + len(self.kept), out.dtype, self.interleaved, self.biased
        return cpp("GatedOutput", _FUNCTION, out_type, *form)

    def argument(self, out: Matrix, outs: Sequence[Struct]) -> Struct:
        bias = Pointer("bias") if self.biased else np.uint64(0)
        return Struct(*outs, bias, integer(out.columns), *self.scalars)


@dataclass(frozen=True)
class GroupedProblem:
    """`out = a @ b.T`, where the operand "ends" divides m or k into groups.

    With a `gate`, the rows of `a` are gathered, and `out` has half as many columns as `b` has rows.
    """

    a: Matrix
    b: Matrix
    out: Output
    groups: int
    ragged: str
    gate: Gate | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.out.matrix.rows, self.b.rows, self.b.columns

    @property
    def bucketed_sizes(self) -> tuple[int, int, int]:
        """As a tuning key has them."""
        m, n, k = self.sizes
        return (bucket(m), n, k) if self.ragged == "m" else (m, n, bucket(k))

    @property
    def operands(self) -> tuple[Matrix, Matrix]:
        a, rows = self.a, self.out.matrix.rows
        if self.gate:
            a = Gathered(a.name, 1, rows, a.columns, a.strides, a.aligned, a.dtype, held=a.rows)
        return a, self.b

    @property
    def outputs(self) -> list[Output]:
        kept = self.gate.kept if self.gate else ()
        return [self.out, *(Output(dataclasses.replace(self.out.matrix, name=x)) for x in kept)]

    @property
    def halved(self) -> bool:
        """Whether a tile takes its lines of `b` from both halves."""
        return self.gate is not None and not self.gate.interleaved

    @property
    def suits_matrix_cores(self) -> bool:
        """They take int8 only in pairs along k, which a group's end may part."""
        return self.ragged == "m" or self.a.dtype != np.int8

    def tuning_key(self) -> tuple[object, ...]:
        matrices = self.a, self.b, self.out.matrix
        layouts = [(x.access_class, str(x.dtype)) for x in matrices]
        gate = self.gate and (self.gate.interleaved, self.gate.biased, self.gate.kept)
        return self.bucketed_sizes, self.groups, self.ragged, layouts, bool(self.out.extras), gate

    def typical(self) -> Self:
        """The groups' sizes are unknown, so finer classes of row counts would choose no better."""
        m, n, k = map(int, self.bucketed_sizes)
        groups, width = int(self.groups), int(self.out.matrix.columns)
        weights, results = (groups, 1) if self.ragged == "m" else (1, groups)
        a, b = self.a.like(1, m, k), self.b.like(weights, n, k)
        out = self.out.like(results, m, width)
        return dataclasses.replace(self, a=a, b=b, out=out, groups=groups)
