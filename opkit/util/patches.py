"""Wraps a function of another package, where that package has no hook."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..backends.common.errors import UnavailableError

_done: set[Callable[..., Any]] = set()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of `owner.name` go to `wrapper(original, ...)`. A wrapper is installed only once."""
    if wrapper in _done:
        return
    if (original := getattr(owner, name, None)) is None:
        raise UnavailableError(
            f"opkit needs {owner.__name__}.{name}, which this release of its package lacks",
            "install a release that opkit's documentation names",
        )

    kind = type(inspect.getattr_static(owner, name))
    original = original.fget if kind is property else original

    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, kind(call) if kind in (staticmethod, property) else call)
    _done.add(wrapper)
