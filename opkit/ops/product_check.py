"""Verifies a matrix product at a cost far below that of computing it.

On small integers float32 sums are exact, so one random combination of all the result's rows shows
any wrong element, and with it a single dropped step of k. On real numbers, a few rows in float64
show a loss of precision.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..backends.spec import HostArray
from ..operand import Operand, Verdict
from ..verification import epsilon, random_array, tiled, within

_SAMPLED_ROWS = 6
_CHUNK = 1 << 18  # elements converted to float64 at a time

RightFactor = Callable[[HostArray, int], HostArray]
"""Multiplies a few float64 rows by the right factor, with its elements raised to a power."""


def product_samples(inputs: Sequence[Operand], rng: np.random.Generator) -> list[list[HostArray]]:
    return [
        [random_array(rng, operand.spec) for operand in inputs],
        [tiled(o.spec, lambda count: rng.choice([-2, -1, 1, 2], count)) for o in inputs],
    ]


def combine_rows(weights: HostArray, matrix: HostArray, power: int = 1) -> HostArray:
    """`weights @ matrix**power` in float64, with no float64 copy of the whole matrix."""
    if matrix.strides[-1] > matrix.strides[-2] and matrix.shape[-1] > 1:
        step = max(1, _CHUNK * matrix.shape[-1] // max(matrix.size, 1))
        starts = range(0, matrix.shape[-1], step)
        parts = [weights @ matrix[..., i : i + step].astype(np.float64) ** power for i in starts]
        return np.concatenate(parts, axis=-1)
    step = max(1, _CHUNK * matrix.shape[-2] // max(matrix.size, 1))
    total = weights[..., :0] @ matrix[..., :0, :].astype(np.float64)
    for i in range(0, matrix.shape[-2], step):
        total += (
            weights[..., i : i + step] @ matrix[..., i : i + step, :].astype(np.float64) ** power
        )
    return total


def check_product(
    result: HostArray,
    left: HostArray,
    right: RightFactor,
    alpha: float = 1,
    beta: float = 0,
    old: HostArray | None = None,
) -> Verdict:
    """Whether `result` is `alpha * left @ right + beta * old`, for one of the `product_samples`."""
    if not result.size:
        return Verdict()
    rng = np.random.default_rng(1)
    rows, depth = left.shape[-2:]
    rounding = epsilon(result.dtype)
    old = old if beta else None

    if np.isin(left[..., :8, :8], (-2, -1, 1, 2)).all():
        weights = rng.uniform(1, 2, (1, rows)) * rng.choice([-1, 1], rows)
        expected = alpha * right(combine_rows(weights, left), 1)
        squares = combine_rows(weights**2, result, 2)
        if old is not None:
            expected += beta * combine_rows(weights, old)
            squares += beta**2 * combine_rows(weights**2, old, 2)
        room = 8 * rounding * np.sqrt(squares) + 1e-9 * abs(alpha)
        return within("a sum over the result's rows", combine_rows(weights, result), expected, room)

    chosen = np.unique([0, rows - 1, *rng.integers(rows, size=_SAMPLED_ROWS)])
    part = left[..., chosen, :].astype(np.float64)
    product, spread = right(part, 1), np.sqrt(right(part**2, 2))
    # Errors of a sum grow as a random walk's, unless its terms are alike (a broadcast operand).
    drift = depth * np.maximum(np.abs(product) - 6 * spread, 0)
    room = abs(alpha) * epsilon(np.dtype(np.float32)) * (8 * (depth**0.5 + 4) * spread + drift)
    added = 0 if old is None else beta * old[..., chosen, :].astype(np.float64)
    room += 2 * rounding * (np.abs(alpha * product) + np.abs(added))
    return within(
        "sampled rows of the result", result[..., chosen, :], alpha * product + added, room
    )
