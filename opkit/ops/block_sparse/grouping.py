"""Groups block columns whose patterns are alike, so that they share more of what they load."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ...backends.spec import HostArray, ceil_div

_WINDOW = 384  # columns that are compared with each other; every group size divides it
_MOST_INPUTS = 2048  # a window that touches more is too sparse for its columns to share much
_SWAP_ROUNDS = 3


def group_columns(
    columns: HostArray, inputs: HostArray, count: int, size: int
) -> NDArray[np.int32]:
    """(groups, size) column numbers, padded with higher ones, so that groups touch few inputs.

    Column `columns[i]` touches `inputs[i]`, and there are `count` columns.
    """
    grouped = np.arange(ceil_div(count, size) * size, dtype=np.int32)
    order = np.argsort(columns, kind="stable")
    window = _WINDOW // size * size
    bounds = np.searchsorted(columns[order], np.arange(0, len(grouped) + window, window))
    for number, first in enumerate(range(0, len(grouped), window)):
        width, own = min(window, len(grouped) - first), order[bounds[number] : bounds[number + 1]]
        touched, position = np.unique(inputs[own], return_inverse=True)
        if 1 < size < width and 0 < len(touched) <= _MOST_INPUTS:
            pattern = np.zeros((width, len(touched)), np.float32)
            pattern[columns[own] - first, position] = 1
            grouped[first : first + width] = (
                first + _improve(pattern, _gather(pattern, size)).ravel()
            )
    return grouped.reshape(-1, size)


def places(groups: HostArray) -> HostArray:
    """Each column's index in the flattened `groups`."""
    return np.argsort(groups.ravel())


def _gather(pattern: HostArray, size: int) -> HostArray:
    """Starts each group with the longest column left, and adds those that fit it best."""
    lengths, chosen = pattern.sum(axis=1), []
    taken = np.zeros(len(pattern), np.float32)
    for i in range(len(pattern)):
        if i % size == 0:
            union = np.zeros(pattern.shape[1], np.float32)
        # Inputs that a column shares, beyond those that chance would give one of its length.
        score = pattern @ union - lengths * union.mean() if i % size else lengths
        chosen.append(best := int(np.argmax(score + taken)))
        taken[best], union = -np.inf, np.maximum(union, pattern[best])
    return np.reshape(chosen, (-1, size))


def _improve(pattern: HostArray, groups: HostArray) -> HostArray:
    """Swaps columns between groups while that lowers the total of inputs touched."""
    size, members = groups.shape[1], groups.ravel()
    group = np.arange(len(members)) // size
    for _ in range(_SWAP_ROUNDS * size):
        own = pattern[members]
        others = np.repeat(own.reshape(len(groups), size, -1).sum(axis=1), size, axis=0) - own
        # adds[i, j]: the inputs that column j would add to its new group in column i's place.
        adds = (others == 0).astype(np.float32) @ own.T
        change = adds - adds.diagonal()[:, None]
        change = np.where(group[:, None] == group, 0, change + change.T)
        partner, gain = change.argmin(axis=1), change.min(axis=1)
        busy: set[int] = set()
        for i in np.argsort(gain, kind="stable")[: np.count_nonzero(gain < 0)].tolist():
            j = partner[i]
            if busy.isdisjoint(pair := (i // size, j // size)):
                members[i], members[j] = members[j], members[i]
                busy.update(pair)
        if not busy:
            break
    return members.reshape(groups.shape)
