"""What makes an operator an immutable value, which caches can safely take as a key."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from .backends.errors import ArgumentTypeError
from .config import Config

_PLAIN = frozenset({bool, int, str, type(None)})  # the usual ones, which need no closer look
_NUMBERS = float, complex, np.generic


class _FrozenError(ArgumentTypeError, AttributeError):
    pass


def _exact(value: Any) -> tuple[Any, ...]:
    """A key in which 2, 2.0 and True differ, and so do 0.0 and -0.0: a kernel may tell."""
    if type(value) in _PLAIN:
        return type(value), value
    if isinstance(value, _NUMBERS):
        return type(value), np.asarray(value).tobytes()
    if isinstance(value, tuple):
        return type(value), *map(_exact, value)
    if isinstance(value, frozenset | Config):
        items = value.items() if isinstance(value, Config) else value
        return type(value), frozenset(map(_exact, items))
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.eq:  # type: ignore[union-attr]
        fields = (getattr(value, f.name) for f in dataclasses.fields(value) if f.compare)
        return type(value), value, *map(_exact, fields)
    return type(value), value


class Value:
    """The base of frozen dataclasses that are equal only if all that they hold is exactly so."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    _last_call: ClassVar[Any] = None, None, None  # dispatch.py's cache, and no part of the value

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # @dataclass writes its own, looser ones unless it finds these in the class itself.
        if "__eq__" not in vars(cls):
            cls.__eq__, cls.__hash__ = Value.__eq__, Value.__hash__  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        # A frozen dataclass lets a subclass that is not one itself get this far.
        raise _FrozenError(
            f"{type(self).__name__} is immutable, so it cannot set {name!r}: "
            "make that a field, and decorate the class with @dataclass(frozen=True)"
        )

    def __getstate__(self) -> dict[str, Any]:
        # What is cached may not hold for a copy, which `specialize` goes on to change.
        return {
            name: value
            for name, value in vars(self).items()
            if name != "_last_call"
            and not isinstance(getattr(type(self), name, None), cached_property)
        }

    def _compared(self) -> dict[str, Any]:
        """The fields that count, and what a constructor has stored beside the fields."""
        extras = vars(self).keys() - self.__dataclass_fields__.keys()
        names = [f.name for f in dataclasses.fields(self) if f.compare]
        if extras:
            names += sorted(extras & Value.__getstate__(self).keys())
        return {name: getattr(self, name) for name in names}

    @cached_property
    def _key(self) -> tuple[int, Hashable]:
        """With the hash first, since a call may ask for it."""
        key = type(self), *map(_exact, self._compared().values())
        return hash(key), key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and self._key == other._key

    def __hash__(self) -> int:
        return self._key[0]
