"""Attention that skips absent blocks, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from ...backends.common.numbers import as_flag, as_integer
from ...backends.common.spec import ALIGNMENT, HostArray, TensorSpec
from ...backends.common.symbolic import lesser
from ...backends.common.target import Target
from ...backends.runtime.launch import Launch
from ...base import Operator
from ...core.config import Config
from ...core.operand import Operand, Verdict
from ...core.scalar import Scalar
from ...sparsity.layout import BlockLayout
from ...tuning.verification import random_array
from . import checks, kernels
from .problem import Form, Problem
from .reference import Reference

_NO_WINDOW = 2**29
_OF_HEADS = "q", "k", "v", "out", "d_out", "dq", "dk", "dv"
_SCALE = Scalar("scale", "float32")


def block_mask(layout: BlockLayout) -> HostArray:
    mask = np.zeros((1, 1, *layout.grid), bool)
    mask[..., layout.rows, layout.indices] = True
    return mask


class _Heads(Operand):
    """Its rows must start on 16 bytes, and lie where TMA can step."""

    def accepts(self, spec: TensorSpec) -> bool:
        *steps, last = spec.strides
        even = all(0 <= step < 2**39 and step % 8 == 0 for step in steps)
        return last == 1 and even and spec.alignment == ALIGNMENT


@dataclass(frozen=True)
class BlockSparseAttention(Operator):
    """`opkit.attention` as an operator. Of arrays or specs, the shapes and dtypes count.

    Its inputs are q, k and v, and then those that it was made with: a mask that is an array, the
    segments of the queries and of the keys, and a scale. With `backward`, it also takes the output,
    the log-sum-exp, the output's gradient and, with `return_lse`, that of the log-sum-exp; it gives
    dq, dk and dv. Without `heads_first`, arrays of heads are (B, L, H, D).
    """

    q: Any
    k: Any
    mask: Any = None
    _: KW_ONLY
    block: Any = checks.DEFAULT_BLOCK
    causal: bool = False
    window: int | None = None
    segments: Any = None
    scale: Any = None
    return_lse: bool = False
    heads_first: bool = True
    backward: bool = False

    runtime_sizes: ClassVar[tuple[str, ...]] = "q", "k", "mask", "window", "segments"

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in "causal", "return_lse", "heads_first", "backward":
            fields[name] = as_flag(name, fields[name])
        if self.window is not None:
            fields["window"] = as_integer("window", self.window, 1)
        fields["block"] = checks.as_block(self.block, self.mask)
        fields["scale"] = None if self.scale is None else float
        self._check_operands()

    def _check_operands(self) -> None:
        fields = vars(self)
        fields["q"], fields["k"] = checks.queries_and_keys(self.q, self.k, self.heads_first)
        if self.mask is not None:
            fields["mask"] = checks.as_mask(self.mask, self._sizes, self.block)
        if self.segments is not None:
            fields["segments"] = checks.as_segments(self.segments, self._sizes)

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        """The batch, the heads, the queries and the keys."""
        q, k = self.q.shape, self.k.shape
        return (*q[:3], k[2]) if self.heads_first else (q[0], q[2], q[1], k[1])

    def _like(self, spec: TensorSpec, *names: str) -> list[Operand]:
        return [_Heads(name, spec.shape, spec.dtype, layout="rows") for name in names]

    def _statistic(self, name: str) -> Operand:
        return Operand(name, self._sizes[:3], "float32")

    @functools.cached_property
    def inputs(self) -> Sequence[Operand]:
        found = [*self._like(self.q, "q"), *self._like(self.k, "k", "v")]
        if isinstance(self.mask, TensorSpec):
            found.append(Operand("mask", self.mask.shape, bool, layout="any"))
        for side, ids in zip("qk", self.segments or (), strict=False):
            found.append(Operand(f"{side}_segments", ids.shape, ids.dtype, layout="rows"))
        found += [_SCALE] * bool(self.scale)
        if self.backward:
            out, d_out = self._like(self.q, "out", "d_out")
            found += (
                out,
                self._statistic("lse"),
                d_out,
                *[self._statistic("d_lse")] * self.return_lse,
            )
        return tuple(found)

    @property
    def outputs(self) -> Sequence[Operand]:
        if self.backward:
            return [*self._like(self.q, "dq"), *self._like(self.k, "dk", "dv")]
        return [*self._like(self.q, "out"), *[self._statistic("lse")] * self.return_lse]

    @functools.cached_property
    def _problem(self) -> Problem:
        specs, (_, _, queries, keys) = dict(self.specs), self._sizes
        if not self.heads_first:
            specs |= {n: checks.with_heads_first(specs[n]) for n in _OF_HEADS if n in specs}
        if isinstance(self.mask, BlockLayout):
            specs["mask"] = TensorSpec((1, 1, *self.mask.grid), bool)
        size, ids = int(self.q.shape[3]), self.segments and self.segments[0].dtype
        form = Form(self.q.dtype, size, self.block, self.mask is not None, ids)
        side = (_NO_WINDOW if self.window is None else lesser(self.window, _NO_WINDOW)) - 1
        band = keys - queries - side, keys - queries + (0 if self.causal else side)
        return Problem(form, specs, *band, _SCALE if self.scale else np.float32(size**-0.5))

    def is_available(self, target: Target) -> Verdict:
        if not target.features & {"mma.sync", "mfma"}:
            return Verdict("it has no matrix instruction that opkit uses; those need sm_80 or MFMA")
        return Verdict()

    def search_space(self, target: Target) -> Sequence[Config]:
        return [*kernels.configs(self._problem.form, target, self.backward, not all(self._sizes))]

    def _kernels(self, target: Target, config: Config) -> kernels.Forward | kernels.Backward:
        family = kernels.Backward if self.backward else kernels.Forward
        return family(self._problem, target, config)

    def source(self, target: Target, config: Config) -> str:
        return self._kernels(target, config).source()

    def launches(self, target: Target, config: Config) -> Sequence[Launch]:
        return self._kernels(target, config).launches()

    def workspace_bytes(self, target: Target, config: Config) -> int:
        return self._kernels(target, config).workspace_bytes()

    def constants(self, target: Target, config: Config) -> Mapping[str, HostArray]:
        return self._fixed_mask()

    def _fixed_mask(self) -> dict[str, HostArray]:
        return {"mask": block_mask(self.mask)} if isinstance(self.mask, BlockLayout) else {}

    def num_flops(self) -> int:
        """Within the band of `causal` and `window`. Only a layout's density is known."""
        (batch, heads, queries, keys), problem = self._sizes, self._problem
        ends = (
            np.clip(np.arange(queries) + d, 0, keys).sum() for d in (problem.high + 1, problem.low)
        )
        scores = batch * heads * int(next(ends) - next(ends)) * getattr(self.mask, "density", 1)
        return round((10 if self.backward else 4) * problem.form.head_size * scores)

    def samples(self, rng: np.random.Generator) -> Sequence[Sequence[HostArray]]:
        """A quarter of the blocks, and documents with padding at the end."""

        def draw(name: str, spec: TensorSpec) -> HostArray:
            if name == "mask":
                return rng.random(spec.shape) < max(0.25, 2 / max(spec.shape[3], 3))
            if name.endswith("segments"):
                ids = (np.linspace(0, 2.02, spec.shape[1]) ** 2).astype(int)
                return np.resize(np.where(ids < 4, ids, -1), spec.shape).astype(spec.dtype)
            if name == "scale":
                return np.array(0.8 * self.q.shape[3] ** -0.5, spec.dtype)
            # Gradients are defined for any output and log-sum-exp, so no forward pass is needed.
            if name == "lse":
                return rng.uniform(2, 3, spec.shape).astype(spec.dtype)
            return random_array(rng, spec)

        return [[draw(operand.name, operand.spec) for operand in self.inputs]]

    def _by_name(self, operands: Sequence[Operand], arrays: Sequence[Any]) -> dict[str, Any]:
        """With heads before lines."""
        named = {o.name: np.asarray(x) for o, x in zip(operands, arrays, strict=True)}
        turned = () if self.heads_first else named.keys() & _OF_HEADS
        return named | {name: named[name].swapaxes(1, 2) for name in turned}

    def _reference(self, inputs: Sequence[Any]) -> Reference:
        arrays = self._by_name(self.inputs, inputs) | self._fixed_mask()
        return Reference(self._problem, arrays, float(arrays.get("scale", self.q.shape[3] ** -0.5)))

    def reference(self, *inputs: Any, out: Any = None) -> Any:
        results = tuple(np.zeros(operand.shape) for operand in self.outputs)
        named = self._by_name(self.outputs, results)
        for name, at, values, _ in self._reference(inputs).pieces(sampled=False):
            if name in named:
                named[name][at] = values
        return results if len(results) > 1 else results[0]

    def verify(self, result: Any, *inputs: Any, out: Any = None) -> Verdict:
        results = result if len(self.outputs) > 1 else [result]
        return self._reference(inputs).verify(self._by_name(self.outputs, results))
