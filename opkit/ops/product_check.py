"""Verifies a matrix product at a cost far below that of computing it.

On small integers the sums are exact, so one random combination of all the result's rows shows any
wrong element, and with it a single dropped step of k. On real numbers, a few rows in float64 show
a loss of precision.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..backends.spec import HostArray
from ..base import Operator
from ..layout import BlockLayout
from ..operand import Verdict
from ..verification import epsilon, random_array, tiled, within
from .matrix import sum_dtype

_SAMPLED_ROWS = 6
_CHUNK = 1 << 18  # elements converted to float64 at a time

RightFactor = Callable[[HostArray, int], HostArray]
"""Multiplies a few float64 rows by the right factor, with its elements raised to a power."""


def product_samples(op: Operator, depth: int, rng: np.random.Generator) -> list[list[HostArray]]:
    """Real numbers, and then integers whose sums of `depth` products the output holds exactly."""
    first, second = (operand.spec for operand in op.inputs[:2])
    exact = 2 / epsilon(op.outputs[0].spec.dtype)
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
    return [real, [*whole, *real[2:]]]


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


def dense_factor(b: HostArray) -> RightFactor:
    return lambda rows, power: combine_rows(rows, b, np.square if power == 2 else np.asarray)


def _check_combination(
    result: HostArray,
    weights: HostArray,
    expected: HostArray,
    exact: bool,
    added: HostArray | float = 0,
) -> Verdict:
    """Only values that were rounded leave room for error: unless `exact`, that is all of them."""
    rounding = epsilon(result.dtype)
    least = 2 / rounding if exact else 0
    squares = combine_rows(weights**2, result, lambda x: x * x * (np.abs(x) >= least)) + added
    room = 8 * rounding * np.sqrt(squares) + 1e-6 * exact
    return within("a sum over the result's rows", combine_rows(weights, result), expected, room)


def check_product(
    result: HostArray,
    left: HostArray,
    right: RightFactor,
    alpha: float = 1,
    beta: float = 0,
    old: HostArray | None = None,
    input_rounding: float = 0,
) -> Verdict:
    """Whether `result` is `alpha * left @ right + beta * old`, for one of the `product_samples`."""
    if not result.size:
        return Verdict()
    rows, depth = left.shape[-2:]
    old = old if beta else None

    if _is_whole(left):
        weights = _weights(rows)
        expected = alpha * right(combine_rows(weights, left), 1)
        if old is None:
            return _check_combination(
                result, weights, expected, abs(alpha) == 1, 1e-6 * alpha**2 * (abs(alpha) != 1)
            )
        expected += beta * combine_rows(weights, old)
        added = beta**2 * combine_rows(weights**2, old, np.square)
        return _check_combination(result, weights, expected, False, added)

    chosen = np.unique([0, rows - 1, *np.random.default_rng(1).integers(rows, size=_SAMPLED_ROWS)])
    part = left[..., chosen, :].astype(np.float64)
    product, spread = right(part, 1), np.sqrt(right(part**2, 2))
    added = np.zeros(1) if old is None else beta * old[..., chosen, :].astype(np.float64)
    room = abs(alpha) * _sum_error(left, depth, product, spread)
    room += abs(alpha) * input_rounding * (8 * spread + 2 * np.abs(product))
    room += 2 * epsilon(result.dtype) * (np.abs(alpha * product) + np.abs(added))
    return within(
        "sampled rows of the result", result[..., chosen, :], alpha * product + added, room
    )


def _sum_error(factor: HostArray, depth: int, product: HostArray, spread: HostArray) -> HostArray:
    # It grows as a random walk's, unless the terms are alike, as a broadcast operand's are.
    drift = depth * np.maximum(np.abs(product) - 6 * spread, 0)
    if factor.itemsize == 2:  # tensor cores cut each partial sum towards zero
        drift = drift + depth * spread + 1
    error: HostArray = epsilon(sum_dtype(factor.dtype)) * (8 * (depth**0.5 + 4) * spread + drift)
    return error


def check_sampled(result: HostArray, a: HostArray, b: HostArray, layout: BlockLayout) -> Verdict:
    """Whether `result` is the layout's blocks of `a @ b`, for one of the `product_samples`."""
    if not result.size:
        return Verdict()
    block, whole = layout.block, _is_whole(a)
    # Each block's rows are combined, or else one of them is picked. Both cost 1/block of the work.
    weights = _weights(block) if whole else np.eye(block)[None, block // 3]
    padding = [(0, -size % block) for size in layout.shape]
    a = np.pad(a, (padding[0], (0, 0))) if padding[0][1] else a
    rows = combine_rows(weights, a.reshape(layout.grid[0], block, a.shape[1]))[:, 0]

    def in_blocks(power: int) -> HostArray:
        lines = np.pad(dense_factor(b)(rows**power, power), ((0, 0), padding[1]))
        picked: HostArray = lines.reshape(*layout.grid, 1, block)[layout.rows, layout.indices]
        return picked

    product = in_blocks(1)
    if whole:
        return _check_combination(result, weights, product, True)
    room = _sum_error(a, a.shape[1], product, np.sqrt(in_blocks(2)))
    room += 2 * epsilon(result.dtype) * np.abs(product)
    return within("a row of each block", result[:, None, block // 3], product, room)
