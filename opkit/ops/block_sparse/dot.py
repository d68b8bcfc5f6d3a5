"""Matmul with a block-sparse operand or result."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ...backends.common.errors import ArgumentError, ArgumentTypeError
from ...backends.common.numbers import as_flag, as_integer, bucket
from ...backends.common.spec import HostArray
from ...backends.common.target import Target
from ...core.config import Config
from ...core.operand import Operand, Verdict
from ...sparsity.layout import BlockLayout
from ..family import FamilyOperator, Kernels
from ..matmul.epilogue import FLOATS, Fusing, out_dtype_of, set_dtypes
from ..matmul.matrix import Matrix
from ..matmul.matrix_cores import MATRIX_TILES
from ..matmul.verify import Claim, check_sampled, product_samples
from .eight_bits import RepackedKernels, as_read
from .hopper import HopperKernels, HopperSampledKernels
from .problem import SparseProblem
from .reference import dense_times_sparse, sampled_product
from .skinny import SkinnyKernels
from .tiled import TiledKernels

_MODES = ("dds", "dsd", "sdd")


class _Families(SparseProblem):
    @property
    def _hopper(self) -> type[HopperKernels | HopperSampledKernels]:
        return HopperSampledKernels if self.sampled else HopperKernels

    def configs(self, target: Target) -> Iterator[Config]:
        yield from self._hopper.configs(as_read(self, target, "wgmma"), target)
        yield from SkinnyKernels.configs(self, target)
        for kernel in *MATRIX_TILES, "simt":
            yield from TiledKernels.configs(as_read(self, target, kernel), target, kernel)

    def kernels(self, target: Target, config: Config) -> Kernels:
        family = {"wgmma": self._hopper, "skinny": SkinnyKernels}.get(config.kernel, TiledKernels)
        problem = as_read(self, target, config.kernel)
        kernels = family(problem, target, config)
        return RepackedKernels(kernels, problem, target) if problem.scratch else kernels


@dataclass(frozen=True)
class BlockSparseDot(FamilyOperator, Fusing):
    """A product in which the matrix W, whose blocks are `layout`, is an operand or the result.

    | mode  | call            | computes                               | with `transpose` |
    | "dds" | `op(x, values)` | `x @ W`, x has m rows                  | `x @ W.T`        |
    | "dsd" | `op(values, x)` | `W @ x`, x has m columns               | `W.T @ x`        |
    | "sdd" | `op(a, b)`      | W's blocks of `a @ b`, of inner size m | refused          |

    `values` is `layout.pack(W)`. Absent blocks are skipped, not multiplied by zero. Accumulators
    are float32, float64 or int32. `out_dtype` is by default `dtype`, or for 8 bits theirs.
    A dense result goes through `epilogue(acc, *extras)`; the extras follow in a call, and
    broadcast against it.
    """

    m: int
    layout: BlockLayout
    _: KW_ONLY
    mode: str = "dds"
    transpose: bool = False
    dtype: Any = "float32"
    out_dtype: Any = None
    epilogue: Any = None
    epilogue_operands: Any = None

    runtime_sizes = ("m", "epilogue_operands")

    def __post_init__(self) -> None:
        if not isinstance(self.layout, BlockLayout):
            raise ArgumentTypeError(f"layout: expected a BlockLayout, got {type(self.layout)}")
        if not isinstance(self.mode, str) or self.mode not in _MODES:
            raise ArgumentError(f"mode: expected one of {', '.join(_MODES)}, got {self.mode!r}")
        set_dtypes(self, (*FLOATS, "float64"))
        vars(self).update(m=as_integer("m", self.m), transpose=as_flag("transpose", self.transpose))
        if self.transpose and self.mode == "sdd":
            raise ArgumentError('transpose: "sdd" has none; pass transposed views of a and b')
        if self.epilogue is not None and self.mode == "sdd":
            raise ArgumentError('epilogue: "sdd" takes none, as its result is not dense')
        self._set_epilogue(self._shapes["out"])

    @property
    def _by_rows(self) -> bool:
        return self.transpose != (self.mode == "dsd")

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        m, (rows, columns), values = self.m, self.layout.shape, self.layout.values_shape
        k, n = (columns, rows) if self._by_rows else (rows, columns)
        if self.mode == "sdd":
            return {"a": (rows, m), "b": (m, columns), "out": values}
        if self.mode == "dsd":
            return {"values": values, "x": (k, m), "out": (n, m)}
        return {"x": (m, k), "values": values, "out": (m, n)}

    @functools.cached_property
    def _operands(self) -> list[Operand]:
        out_dtype = out_dtype_of(self)
        return [
            Operand(name, shape, out_dtype if name == "out" else self.dtype, layout="any")
            for name, shape in self._shapes.items()
        ]

    @property
    def inputs(self) -> Sequence[Operand]:
        return [*self._operands[:2], *self._extra_operands]

    @property
    def outputs(self) -> Sequence[Operand]:
        return self._operands[2:]

    @functools.cached_property
    def _problem(self) -> _Families:
        of = {o.name: Matrix.of(o.name, self.specs[o.name]) for o in self.inputs[:2]}
        layout, out = self.layout, self._output().transposed(self.mode == "dsd")
        if self.mode == "sdd":
            return _Families(layout, self.m, of["a"], of["b"].transposed(), out, sampled=True)
        x, w = of["x"].transposed(self.mode == "dsd"), of["values"].transposed(not self._by_rows)
        return _Families(layout, self.m, x, w, out, by_rows=self._by_rows)

    def reference(self, *inputs: Any, out: Any = None) -> HostArray:
        first, second, *extras = map(np.asarray, inputs)
        if self.mode == "sdd":
            return sampled_product(first, second, self.layout)
        if self.mode == "dsd":
            sums = dense_times_sparse(second.T, first, self.layout, self._by_rows).T
        else:
            sums = dense_times_sparse(first, second, self.layout, self._by_rows)
        return self._finish(sums, *extras)

    def samples(self, rng: np.random.Generator) -> Sequence[Sequence[HostArray]]:
        problem = self._problem
        depth = self.m if problem.sampled else problem.longest * self.layout.block
        return product_samples(self, depth, rng)

    def verify(self, result: Any, *inputs: Any, out: Any = None) -> Verdict:
        if type(self).reference is not BlockSparseDot.reference:  # a subclass computes otherwise
            return super().verify(result, *inputs, out=out)
        x, values, *extras = inputs
        if self.mode == "sdd":
            return check_sampled(result, x, values, self.layout)
        if self.mode == "dsd":
            extras = [np.broadcast_to(extra, result.shape).T for extra in extras]
            result, x, values = result.T, values.T, x

        def times_w(rows: HostArray, power: int) -> HostArray:
            return dense_times_sparse(rows, values, self.layout, self._by_rows, power)

        return Claim(x, times_w).check(result, self.epilogue and self._finish, extras)

    def tuning_key(self) -> Any:
        problem, layout = self._problem, self.layout
        skew = problem.longest * len(problem.counts) / max(layout.blocks, 1)
        pattern = [round(2 * math.log2(x)) if x else None for x in (layout.density, skew)]
        operands = [
            (x.dtype.name, x.access_class) for x in (problem.a, problem.b, problem.out.matrix)
        ]
        sizes = bucket(self.m), layout.shape, layout.block
        return problem.sampled, problem.by_rows, sizes, pattern, operands

    def num_flops(self) -> int:
        return 2 * self.m * self.layout.blocks * self.layout.block**2
