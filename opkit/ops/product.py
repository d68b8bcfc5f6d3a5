"""The host's side of kernels/product.h."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..backends.launch import Struct
from .matrix import Index, Matrix, cpp


@dataclass(frozen=True)
class Product:
    """A matmul's output, and what is done to the sums on their way there."""

    matrix: Matrix
    scaling: Literal["kPlain", "kScaled", "kBlended"] = "kPlain"
    alpha: float = 1
    beta: float = 0

    def transposed(self, really: bool = True) -> Product:
        return dataclasses.replace(self, matrix=self.matrix.transposed(really))

    def cpp_type(self) -> str:
        rows = cpp("Rows", self.matrix.dtype, "Index", self.matrix.access(True))
        return cpp("Product", rows, self.scaling)

    def argument(self, index: Index) -> Struct:
        return Struct(self.matrix.argument(index), np.float32(self.alpha), np.float32(self.beta))
