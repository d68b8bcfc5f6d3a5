"""A bounded cache in memory."""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class Memo(Generic[V]):
    """Keeps the `limit` values most recently asked for. Threads that want one value build it once.

    `peek` is a bare dictionary look-up for hot paths. It does not count as a use.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: OrderedDict[Hashable, V] = OrderedDict()
        self.peek: Callable[[Hashable], V | None] = self._values.get
        self._reset_locks()
        _MEMOS.add(self)

    def _reset_locks(self) -> None:
        self._lock = threading.RLock()
        self._building: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def get(self, key: Hashable, build: Callable[[], V]) -> V:
        with self._lock:
            turn = self._building.setdefault(key, threading.RLock())
        with turn:
            value = self.peek(key)
            if value is None:
                value = build()
            self.put(key, value)
        return value

    def put(self, key: Hashable, value: V) -> None:
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            if len(self._values) > self._limit:
                self._values.popitem(last=False)

    def clear(self) -> None:
        with self._lock:
            self._values.clear()


_MEMOS: weakref.WeakSet[Memo[Any]] = weakref.WeakSet()


def _after_fork() -> None:
    # The threads that held these locks do not exist in the child.
    for memo in _MEMOS:
        memo._reset_locks()


os.register_at_fork(after_in_child=_after_fork)
