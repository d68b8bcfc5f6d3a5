"""Verifies a matrix product at a cost far below that of computing it.

On small integers the sums are exact, so one random combination of all the result's rows shows any
wrong element, and with it a single dropped step of k. On real numbers, a few rows in float64 show
a loss of precision. Products of int8 are exact on any sample.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ...backends.common.dtypes import DType, epsilon, is_float, is_float8, is_narrow
from ...backends.common.spec import HostArray
from ...base import Operator
from ...core.operand import Verdict
from ...sparsity.layout import BlockLayout
from ...tuning.verification import random_array, tiled, within
from .matrix import accumulator_dtype

_SAMPLED_ROWS = 6
_FUSED_ELEMENTS, _FUSED_PRODUCTS = 1 << 20, 1 << 32  # the most that are checked, and worked out
_ROWS, _COMBINED = "sampled rows of the result", "a sum over the result's rows"
_CHUNK = 1 << 18  # elements converted to float64 at a time

RightOperand = Callable[[HostArray, int], HostArray]
"""Multiplies a few float64 rows by the right operand, with its elements raised to a power."""

Epilogue = Callable[..., HostArray]
"""A function of accumulators and extra operands, with the keyword `precise`."""


def product_samples(op: Operator, depth: int, rng: np.random.Generator) -> list[list[HostArray]]:
    """Real numbers, and then integers whose sums of `depth` products the output holds exactly."""
    first, second = (operand.spec for operand in op.inputs[:2])
    exact = 2 / epsilon(op.outputs[0].spec.dtype) if is_float(first.dtype) else 2**31
    kept = min(
        1, (exact / 8) ** 2 / max(depth, 1)
    )  # a sum's deviation is an eighth of that at most

    def signs(count: int) -> HostArray:
        return rng.choice([-1, 1], count)

    whole = (
        tiled(first, signs),
        tiled(second, lambda count: signs(count) * (rng.random(count) < kept)),
    )
    real = [random_array(rng, operand.spec) for operand in op.inputs]
    if not is_float(first.dtype):
        real[:2] = (tiled(x, lambda count: rng.integers(-128, 128, count)) for x in (first, second))
    return [real, [*whole, *real[2:]]]


def _limits(dtype: DType) -> tuple[float, float]:
    """The least normal number and the greatest."""
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(info.smallest_normal), float(info.max)


def _is_whole(sample: HostArray) -> bool:
    return bool(np.isin(sample[..., :8, :8].astype(np.float64), (-1, 0, 1)).all())


def _weights(count: int) -> HostArray:
    rng = np.random.default_rng(1)
    weights: HostArray = rng.uniform(1, 2, (1, count)) * rng.choice([-1, 1], count)
    return weights


def combine_rows(
    weights: HostArray, matrix: HostArray, change: Callable[[HostArray], HostArray] = np.asarray
) -> HostArray:
    """`weights @ change(matrix)` in float64, with no float64 copy of the whole matrix."""
    if matrix.strides[-1] > matrix.strides[-2] and matrix.shape[-1] > 1:
        step = max(1, _CHUNK * matrix.shape[-1] // max(matrix.size, 1))
        parts = (matrix[..., i : i + step] for i in range(0, matrix.shape[-1], step))
        return np.concatenate([weights @ change(part.astype(np.float64)) for part in parts], -1)
    step = max(1, _CHUNK * matrix.shape[-2] // max(matrix.size, 1))
    total = weights[..., :0] @ matrix[..., :0, :].astype(np.float64)
    for i in range(0, matrix.shape[-2], step):
        total += weights[..., i : i + step] @ change(
            matrix[..., i : i + step, :].astype(np.float64)
        )
    return total


def dense_operand(b: HostArray) -> RightOperand:
    return lambda rows, power: combine_rows(rows, b, np.square if power == 2 else np.asarray)


def _check_combination(
    result: HostArray,
    weights: HostArray,
    expected: HostArray,
    exact: bool,
    added: HostArray | float = 0,
) -> Verdict:
    """Only values that were rounded leave room for error: unless `exact`, that is all of them."""
    if not is_float(result.dtype):
        room = 2**-45 * combine_rows(np.abs(weights), result, np.abs) + 1e-3  # for float64's own
        return within(_COMBINED, combine_rows(weights, result), expected, room)
    rounding = epsilon(result.dtype)
    least = 2 / rounding if exact else 0
    squares = combine_rows(weights**2, result, lambda x: x * x * (np.abs(x) >= least)) + added
    squares += np.sum(weights**2) * _limits(result.dtype)[0] ** 2
    room = 8 * rounding * np.sqrt(squares) + 1e-6 * exact
    return within(_COMBINED, combine_rows(weights, result), expected, room)


@dataclass(frozen=True)
class Claim:
    """That a result is `alpha * left @ right + beta * old`, for one of the `product_samples`."""

    left: HostArray
    right: RightOperand
    alpha: float = 1
    beta: float = 0
    old: Any = None
    input_rounding: float = 0

    def check(
        self, result: HostArray, epilogue: Epilogue | None, extras: Sequence[HostArray]
    ) -> Verdict:
        if not result.size:
            return Verdict()
        if not is_float(result.dtype):
            return self._check_integers(result, epilogue, extras)
        least, most = _limits(result.dtype)
        may_overflow = 8 * (abs(self.alpha) * self.left.shape[-1] ** 0.5 + abs(self.beta)) > most
        if epilogue or may_overflow:
            return self._check_rows(result, epilogue or (lambda sums, precise: sums), extras)
        if _is_whole(self.left):
            return self._check_all(result)
        rows = result.shape[-2]
        drawn = np.random.default_rng(1).integers(rows, size=_SAMPLED_ROWS)
        chosen = np.unique([0, rows - 1, *drawn])
        sums, room = self._sums(chosen, epsilon(result.dtype))
        return within(_ROWS, result[..., chosen, :], sums, room + least * epsilon(result.dtype))

    def _check_all(self, result: HostArray) -> Verdict:
        alpha, weights = self.alpha, _weights(result.shape[-2])
        expected = alpha * self.right(combine_rows(weights, self.left), 1)
        if not self.beta:
            exact = abs(alpha) == 1
            return _check_combination(
                result, weights, expected, exact, 1e-6 * alpha**2 * (not exact)
            )
        expected += self.beta * combine_rows(weights, self.old)
        added = self.beta**2 * combine_rows(weights**2, self.old, np.square)
        return _check_combination(result, weights, expected, False, added)

    def _sums(self, rows: HostArray, rounding: float) -> tuple[HostArray, HostArray]:
        """These rows of the sums, and the error that they may have once rounded."""
        part = self.left[..., rows, :].astype(np.float64)
        product = self.right(part, 1)
        added = self.beta * self.old[..., rows, :].astype(np.float64) if self.beta else 0
        room = 2 * rounding * (np.abs(self.alpha * product) + np.abs(added))
        if not _is_whole(self.left):
            spread = np.sqrt(self.right(part**2, 2))
            error = _sum_error(self.left, part.shape[-1], product, spread)
            error += self.input_rounding * (8 * spread + 2 * np.abs(product))
            room += abs(self.alpha) * error
        return self.alpha * product + added, room

    def _enough_rows(
        self, result: HostArray, extras: Sequence[HostArray]
    ) -> tuple[HostArray, list[HostArray]]:
        """Where rows cannot be combined: enough to cross every tile of a usual size, and those of
        the extras.
        """
        rows, depth = self.left.shape[-2:]
        count = min(_FUSED_ELEMENTS, _FUSED_PRODUCTS // max(depth, 1)) * rows // result.size
        chosen = np.linspace(0, rows - 1, min(rows, max(_SAMPLED_ROWS, count))).astype(np.intp)
        return chosen, [np.broadcast_to(extra, result.shape)[..., chosen, :] for extra in extras]

    def _check_integers(
        self, result: HostArray, epilogue: Epilogue | None, extras: Sequence[HostArray]
    ) -> Verdict:
        if not epilogue and (self.alpha, self.beta) == (1, 0):
            return self._check_all(result)
        chosen, parts = self._enough_rows(result, extras)
        sums = self.alpha * self.right(self.left[..., chosen, :].astype(np.float64), 1)
        sums += self.beta * self.old[..., chosen, :] if self.beta else 0
        expected = epilogue(sums, *parts) if epilogue else sums.astype(np.int64).astype(np.int32)
        # An epilogue's floats may round to either side of a whole number.
        room = 1 + 2**-20 * np.abs(expected) if epilogue else 0
        return within(_ROWS, result[..., chosen, :], expected, room)

    def _check_rows(
        self, result: HostArray, epilogue: Epilogue, extras: Sequence[HostArray]
    ) -> Verdict:
        chosen, parts = self._enough_rows(result, extras)
        rounding = epsilon(accumulator_dtype(self.left.dtype))
        sums, error = self._sums(chosen, rounding)
        # The epilogue's own steps round too, at the size of what it adds up.
        error += 8 * rounding * (1 + sum(np.abs(x.astype(np.float64)) for x in (sums, *parts)))
        most = _limits(result.dtype)[1]
        # The bounds take the kernel's dtypes, in which a step such as exp may overflow or cancel.
        expected, below, above, got = (
            np.clip(x, -most, most)
            for x in (
                *(
                    epilogue(sums + shift * error, *parts, precise=not shift)
                    for shift in (0, -1, 1)
                ),
                result[..., chosen, :].astype(np.float64),
            )
        )
        moved = np.maximum(np.abs(below - expected), np.abs(above - expected))
        room = 2 * moved + (2 * epsilon(result.dtype) + 64 * rounding) * (np.abs(expected) + 1)
        return within(_ROWS, np.where(np.isnan(room), expected, got), expected, room)


def _sum_error(operand: HostArray, depth: int, product: HostArray, spread: HostArray) -> HostArray:
    # It grows as a random walk's, unless the terms are alike, as a broadcast operand's are.
    alike = np.maximum(np.abs(product) - 6 * spread, 0)
    drift = depth * alike
    if is_narrow(operand.dtype):  # tensor cores cut each partial sum towards zero
        drift = drift + depth * spread + 1
    error: HostArray = epsilon(accumulator_dtype(operand.dtype)) * (
        8 * (depth**0.5 + 4) * spread + drift
    )
    if is_float8(operand.dtype):  # 128 terms at a time are cut to 14 bits of their partial sum
        error += 2**-7 * spread + 2**-6 * alike
    return error


def check_sampled(result: HostArray, a: HostArray, b: HostArray, layout: BlockLayout) -> Verdict:
    """Whether `result` is the layout's blocks of `a @ b`, for one of the `product_samples`."""
    if not result.size:
        return Verdict()
    block, whole = layout.block, _is_whole(a) or not is_float(a.dtype)
    # Each block's rows are combined, or else one of them is picked. Both cost 1/block of the work.
    weights = _weights(block) if whole else np.eye(block)[None, block // 3]
    padding = [(0, -size % block) for size in layout.shape]
    a = np.pad(a, (padding[0], (0, 0))) if padding[0][1] else a
    rows = combine_rows(weights, a.reshape(layout.grid[0], block, a.shape[1]))[:, 0]

    def in_blocks(power: int) -> HostArray:
        lines = np.pad(dense_operand(b)(rows**power, power), ((0, 0), padding[1]))
        picked: HostArray = lines.reshape(*layout.grid, 1, block)[layout.rows, layout.indices]
        return picked

    product = in_blocks(1)
    if whole:
        return _check_combination(result, weights, product, True)
    room = _sum_error(a, a.shape[1], product, np.sqrt(in_blocks(2)))
    room += 2 * epsilon(result.dtype) * np.abs(product)
    return within("a row of each block", result[:, None, block // 3], product, room)
