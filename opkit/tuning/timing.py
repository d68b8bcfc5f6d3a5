"""Times device work with events, from a cold cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..backends.base import Backend
from ..backends.common.numbers import ceil_div


class Stopwatch:
    """Times functions that queue work on the default stream."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._filler = backend.empty(2 * backend.cache_bytes, "uint8")

    def _flush(self) -> None:
        # Once would empty the cache. More keeps the device busy while the host queues the work,
        # so that the host's time is not counted.
        if size := self._filler.spec.nbytes:
            for _ in range(4):
                self._backend.fill(self._filler.pointer, 0, size, 0)

    def time(self, functions: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
        """Each function's times in seconds. They take turns, so that throttling hits all alike.

        On an H100, a timing's place in the order moves it by up to 1 µs, often in alternation. So
        the rounds go in pairs, forwards and then backwards, and a time is the mean of a pair.
        """
        stream, pair = self._backend.default_stream, [*functions, *reversed(functions)]
        marks = []
        for function in pair * ceil_div(rounds, 2):
            self._flush()
            start = stream.record()
            function()
            marks.append((start, stream.record()))
        seconds = np.reshape([end.seconds_since(start) for start, end in marks], (-1, len(pair)))
        means: list[list[float]] = ((seconds + seconds[:, ::-1]) / 2).T[: len(functions)].tolist()
        return means
