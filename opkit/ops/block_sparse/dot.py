"""Matmul with a block-sparse factor or result."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ...backends.errors import ArgumentError, ArgumentTypeError
from ...backends.launch import Launch
from ...backends.spec import DType, HostArray, as_integer
from ...backends.target import Target
from ...config import Config
from ...layout import BlockLayout
from ...operand import Operand, Verdict
from ..epilogue import Fusing
from ..gemm import as_flag, set_dtypes
from ..matrix import Matrix, bucket
from ..product_check import Claim, check_sampled, product_samples
from .hopper import HopperKernels, HopperSampledKernels
from .problem import Kernels, Problem
from .reference import dense_times_sparse, sampled_product
from .tiled import TiledKernels

_MODES = ("dds", "dsd", "sdd")
_DTYPES = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class BlockSparseDot(Fusing):
    """A product in which the matrix W, whose blocks are `layout`, is a factor or the result.

    | mode  | call            | computes                               | with `transpose` |
    | "dds" | `op(x, values)` | `x @ W`, x has m rows                  | `x @ W.T`        |
    | "dsd" | `op(values, x)` | `W @ x`, x has m columns               | `W.T @ x`        |
    | "sdd" | `op(a, b)`      | W's blocks of `a @ b`, of inner size m | refused          |

    `values` is `layout.pack(W)`. Absent blocks are skipped, not multiplied by zero. Sums are in
    float32, or in float64 for float64, and `out_dtype` is by default `dtype`. A dense result goes
    through `epilogue(sum, *extras)`; the extras follow in a call, and broadcast against it.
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

    def __post_init__(self) -> None:
        if not isinstance(self.layout, BlockLayout):
            raise ArgumentTypeError(f"layout: expected a BlockLayout, got {type(self.layout)}")
        if not isinstance(self.mode, str) or self.mode not in _MODES:
            raise ArgumentError(f"mode: expected one of {', '.join(_MODES)}, got {self.mode!r}")
        set_dtypes(self, _DTYPES)
        if self.out_dtype is not None and np.float64 in (self.dtype, self.out_dtype):
            raise ArgumentTypeError(
                f"out_dtype: expected float64 only for float64 inputs, and always for them; "
                f"got {self.out_dtype} for {self.dtype}"
            )
        vars(self).update(m=as_integer("m", self.m), transpose=as_flag("transpose", self.transpose))
        if self.transpose and self.mode == "sdd":
            raise ArgumentError('transpose: "sdd" has none; pass transposed views of a and b')
        if self.epilogue is not None and self.mode == "sdd":
            raise ArgumentError('epilogue: "sdd" takes none, as its result is not dense')
        self._set_epilogue(self.outputs[0].spec.shape)

    @property
    def _by_rows(self) -> bool:
        return self.transpose != (self.mode == "dsd")

    def _operands(self) -> list[Operand]:
        m, (rows, columns), values = self.m, self.layout.shape, self.layout.values_shape
        k, n = (columns, rows) if self._by_rows else (rows, columns)
        shapes: dict[str, tuple[int, ...]] = {"x": (m, k), "values": values, "out": (m, n)}
        if self.mode == "dsd":
            shapes = {"values": values, "x": (k, m), "out": (n, m)}
        elif self.mode == "sdd":
            shapes = {"a": (rows, m), "b": (m, columns), "out": values}
        out_dtype: DType = self.dtype if self.out_dtype is None else self.out_dtype
        return [
            Operand(name, shape, out_dtype if name == "out" else self.dtype, layout="any")
            for name, shape in shapes.items()
        ]

    @property
    def inputs(self) -> Sequence[Operand]:
        return [*self._operands()[:2], *self._extra_operands]

    @property
    def outputs(self) -> Sequence[Operand]:
        return self._operands()[2:]

    @functools.cached_property
    def _problem(self) -> Problem:
        of = {o.name: Matrix.of(o.name, self.specs[o.name]) for o in self.inputs[:2]}
        layout, out = self.layout, self._product().transposed(self.mode == "dsd")
        if self.mode == "sdd":
            return Problem(layout, self.m, of["a"], of["b"].transposed(), out, sampled=True)
        x, w = of["x"].transposed(self.mode == "dsd"), of["values"].transposed(not self._by_rows)
        return Problem(layout, self.m, x, w, out, by_rows=self._by_rows)

    def _families(self) -> tuple[type[Kernels], type[Kernels]]:
        return HopperSampledKernels if self.mode == "sdd" else HopperKernels, TiledKernels

    def _kernels(self, target: Target, config: Config) -> Kernels:
        return self._families()[config.kernel != "wgmma"](self._problem, target, config)

    def search_space(self, target: Target) -> Sequence[Config]:
        configs = (c for family in self._families() for c in family.configs(self._problem, target))
        return sorted(configs, key=lambda config: self._kernels(target, config).cycles())

    def constants(self, target: Target, config: Config) -> Mapping[str, HostArray]:
        return self._kernels(target, config).constants()

    def workspace_bytes(self, target: Target, config: Config) -> int:
        return self._kernels(target, config).workspace_bytes()

    def source(self, target: Target, config: Config) -> str:
        return self._problem.out.prelude() + self._kernels(target, config).source()

    def launches(self, target: Target, config: Config) -> Sequence[Launch]:
        return self._kernels(target, config).launches()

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
        depth = self.m if problem.sampled else problem.counts.max(initial=0) * self.layout.block
        return product_samples(self, int(depth), rng)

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
        skew = problem.counts.max(initial=0) * len(problem.counts) / max(layout.blocks, 1)
        pattern = [round(2 * math.log2(x)) if x else None for x in (layout.density, skew)]
        operands = [
            (x.dtype.name, x.layout_class) for x in (problem.a, problem.b, problem.out.matrix)
        ]
        sizes = bucket(self.m), layout.shape, layout.block
        return problem.sampled, problem.by_rows, sizes, pattern, operands

    def num_flops(self) -> int:
        return 2 * self.m * self.layout.blocks * self.layout.block**2
