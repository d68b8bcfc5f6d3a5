"""The host's side of kernels/product.h."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..backends.launch import Struct
from ..expression import Program
from .matrix import Index, Matrix, cpp

Scaling = Literal["kPlain", "kScaled", "kBlended"]

_FUNCTION = "EpilogueFunction"


@dataclass(frozen=True)
class Product:
    """A matmul's output, and what is done to the sums on their way there.

    `epilogue` takes a sum and an element of each of `extras`, which have the output's shape.
    """

    matrix: Matrix
    scaling: Scaling = "kPlain"
    alpha: float = 1
    beta: float = 0
    epilogue: Program | None = None
    extras: tuple[Matrix, ...] = ()

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.matrix, *self.extras

    def changed(self, change: Callable[[Matrix], Matrix]) -> Product:
        matrix, *extras = map(change, self.matrices)
        return dataclasses.replace(self, matrix=matrix, extras=tuple(extras))

    def transposed(self, really: bool = True) -> Product:
        return self.changed(Matrix.transposed) if really else self

    def prelude(self) -> str:
        """What a source needs ahead of `cpp_type`."""
        return self.epilogue.cpp(_FUNCTION) if self.epilogue else ""

    def cpp_type(self) -> str:
        rows = cpp("Rows", self.matrix.dtype, "Index", self.matrix.access(True))
        extras = (
            cpp("Extra", x.dtype, "Index", x.access(True), *map(bool, x.strides[1:]))
            for x in self.extras
        )
        return cpp("Product", rows, self.scaling, *([_FUNCTION, *extras] if self.epilogue else []))

    def argument(self, index: Index) -> Struct:
        matrices = (matrix.argument(index) for matrix in reversed(self.matrices))
        return Struct(*matrices, np.float32(self.alpha), np.float32(self.beta))
