"""A traced function, applied to each element of operands that broadcast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import checks, verification
from ..backends.launch import Launch, Pointer
from ..backends.spec import HostArray, TensorSpec, as_dtype, common_shape
from ..backends.target import Target
from ..base import Operator
from ..config import Config
from ..expression import Expression, Program, cpp_type, trace
from ..operand import Operand, Verdict
from ..primitives import Broadcast
from ..scalar import Scalar
from .elementwise_walks import FlatTiles, SquareTiles, tiling
from .matrix import bucket

_SOURCE = """#include "opkit/elementwise.h"
{functor}
extern "C" __global__ void __launch_bounds__({threads}) elementwise(
    {parameters}) {{
  opkit::{function}(shape, [&](auto place) {{
    constexpr int kCount = decltype(place)::kCount;
    {before}
    OPKIT_UNROLL
    for (int i = 0; i < kCount; ++i) {call};
    {after}
  }});
}}
"""


def _describe(position: int, given: Any) -> TensorSpec | type:
    """An array's spec, or a scalar's type."""
    type_ = given if isinstance(given, type) else type(given)
    if issubclass(type_, np.generic):
        return as_dtype(type_).type
    weak = next((kind for kind in (bool, int, float) if issubclass(type_, kind)), None)
    return weak or checks.packed_spec(f"BroadcastElementwise, operand in{position}", given)


def _exact_sample(rng: np.random.Generator, spec: TensorSpec) -> HostArray:
    """Floats whose sums and products need no rounding, so that comparisons of them are sure."""
    if not verification.is_float(spec.dtype):
        return verification.random_array(rng, spec)
    return verification.tiled(spec, lambda count: rng.integers(-64, 64, count) / 16 + 1 / 32)


@dataclass(frozen=True, init=False)
class BroadcastElementwise(Operator):
    """`function` of arrays that broadcast as in NumPy, and of scalars, in one kernel.

    Each operand is given by an example: an array, a `TensorSpec` or a number. Of a number only the
    type counts, and each call passes its value.
    """

    function: Expression
    operands: tuple[TensorSpec | type, ...]

    def __init__(
        self,
        function: Callable[..., Any] | Expression,
        *examples: Any,
        operands: Sequence[Any] = (),
    ) -> None:
        described = tuple(_describe(i, x) for i, x in enumerate((*examples, *operands)))
        vars(self).update(function=trace(function, len(described)), operands=described)
        _ = self.outputs  # raises now if the shapes or dtypes do not go together

    @functools.cached_property
    def _program(self) -> Program:
        return self.function.typed(*(x if isinstance(x, type) else x.dtype for x in self.operands))

    @functools.cached_property
    def inputs(self) -> Sequence[Operand]:
        return tuple(
            Scalar(f"in{i}", x, self._program.promotions(i))
            if isinstance(x, type)
            else Operand(f"in{i}", x.shape, x.dtype, layout="any")
            for i, x in enumerate(self.operands)
        )

    @functools.cached_property
    def outputs(self) -> Sequence[Operand]:
        shape = common_shape(*(x.shape for x in self.operands if isinstance(x, TensorSpec)))
        return tuple(
            Operand(f"out{i}", shape, dtype, layout="any", in_place=True)
            for i, dtype in enumerate(self._program.dtypes)
        )

    @functools.cached_property
    def _broadcast(self) -> Broadcast:
        arrays = [o for o in (*self.outputs, *self.inputs) if not isinstance(o, Scalar)]
        return Broadcast({operand.name: self.specs[operand.name] for operand in arrays})

    @functools.cached_property
    def _tiling(self) -> FlatTiles | SquareTiles:
        return tiling(self._broadcast, [operand.name for operand in self.outputs])

    @property
    def merged_shape(self) -> tuple[int, ...]:
        """The shape that the kernel walks, with as few axes as the operands allow."""
        return self._broadcast.shape

    @property
    def classes(self) -> tuple[str, ...]:
        """How each input is indexed: "same", "scalar", "row", "column", "channel", "middle",
        "general" or "transposed".
        """
        special = {o.name: "scalar" for o in self.inputs if o.spec.size == 1}
        special |= dict.fromkeys(self._tiling.turned, "transposed")
        return tuple(special.get(o.name) or self._broadcast.class_of(o.name) for o in self.inputs)

    def search_space(self, target: Target) -> Sequence[Config]:
        return self._tiling.configs()

    def source(self, target: Target, config: Config) -> str:
        walk = self._tiling.walk(config)
        parameters, before, values = [f"{walk.shape[0]} shape"], [], []
        for name, spec in self.specs.items():
            by_value = f"opkit::Scalar<{cpp_type(spec.dtype)}>"
            parameters.append(f"{walk.views[name][0] if name in walk.views else by_value} {name}")
            values.append(f"{name}_values.at[i]" if name in walk.views else f"{name}.value")
        inputs = [o.name for o in self.inputs if o.name in walk.views]
        before += [f"auto {name}_values = place.read({name});" for name in inputs]
        before += [f"place.turn({name}_values);" for name in self._tiling.turned]
        before += [
            f"opkit::Vector<{cpp_type(o.spec.dtype, computed=True)}, kCount> {o.name}_values;"
            for o in self.outputs
        ]
        assigned = f"{values.pop()} = " if len(self.outputs) == 1 else ""
        return _SOURCE.format(
            functor=self._program.cpp("Function"),
            threads=config.threads,
            parameters=",\n    ".join(parameters),
            function=walk.function,
            before="\n    ".join(before),
            call=f"{assigned}Function{{}}({', '.join(values)})",
            after="\n    ".join(f"place.write({o.name}, {o.name}_values);" for o in self.outputs),
        )

    def launches(self, target: Target, config: Config) -> Sequence[Launch]:
        walk = self._tiling.walk(config)
        views = (
            walk.views[name][1] if name in walk.views else Pointer(name) for name in self.specs
        )
        arguments, shared = (walk.shape[1], *views), walk.shared_bytes
        return [Launch("elementwise", walk.blocks, config.threads, arguments, shared_bytes=shared)]

    def reference(self, *inputs: Any, out: Any = None) -> Any:
        results = self._program.evaluate(*inputs, precise=True)
        return results[0] if len(results) == 1 else results

    def samples(self, rng: np.random.Generator) -> Sequence[Sequence[Any]]:
        arrays = [(operand, _exact_sample(rng, operand.spec)) for operand in self.inputs]
        return [[x[()] if isinstance(operand, Scalar) else x for operand, x in arrays]]

    def verify(self, result: Any, *inputs: Any, out: Any = None) -> Verdict:
        # In float64 a value might fall on the other side of a step, such as that of np.floor.
        expected = self._program.evaluate(*inputs)
        return verification.compare(
            self.outputs, result, expected[0] if len(expected) == 1 else expected
        )

    def tuning_key(self) -> Any:
        dtypes = [spec.dtype.name for spec in self.specs.values()]
        return [repr(self.function), dtypes, self.classes, [*map(bucket, self.merged_shape)]]
