"""A bounded cache in memory."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from .locks import ForkSafe

V = TypeVar("V")


class Memo(ForkSafe, Generic[V]):
    """Keeps the `limit` values most recently asked for. Threads that want one value build it once.

    `peek` is a bare dictionary look-up for hot paths. It does not count as a use.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: OrderedDict[Hashable, V] = OrderedDict()
        self.peek: Callable[[Hashable], V | None] = self._values.get
        super().__init__()

    def _make_locks(self) -> None:
        self._lock = threading.RLock()
        self._building: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def get(self, key: Hashable, build: Callable[[], V]) -> V:
        with self._lock:
            turn = self._building.setdefault(key, threading.RLock())
        with turn:
            value = self.peek(key)
            if value is None:
                value = build()
            with self._lock:
                self._values[key] = value
                self._values.move_to_end(key)
                if len(self._values) > self._limit:
                    self._values.popitem(last=False)
        return value

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
