"""`opkit.elementwise`: a function that fuses into one kernel, for operands of any shape."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from .backends.errors import ArgumentTypeError
from .backends.memo import Memo
from .expression import Expression, trace
from .expression.tracing import Traced, replay, takes_any_count
from .interop import readers
from .ops.elementwise import BroadcastElementwise

_OPTIONS = frozenset(BroadcastElementwise.__call__.__kwdefaults__ or ())


def _key(inputs: tuple[Any, ...]) -> Hashable:
    """The types, shapes and dtypes; None unless all are of types that calls have taken before."""
    key: list[Any] = []
    for x in inputs:
        if type(x) not in readers and type(x) is not np.ndarray:
            return None
        key += type(x), getattr(x, "shape", None), getattr(x, "dtype", None)
    return tuple(key)


class Fused:
    """Called as an operator is. It remembers the operator for each set of shapes and dtypes."""

    def __init__(self, function: Callable[..., Any] | Expression) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._function: Any = function
        self._operators: Memo[BroadcastElementwise] = Memo(256)
        self._traced: dict[int, Expression] = {}
        if not takes_any_count(function):
            expression = trace(function)
            self._traced[expression.arity] = expression

    def _expression(self, arity: int) -> Expression:
        if arity not in self._traced:
            self._traced[arity] = trace(self._function, arity)
        return self._traced[arity]

    def operator(self, *inputs: Any) -> BroadcastElementwise:
        """The operator for these arrays, specs and scalars."""
        return BroadcastElementwise(self._expression(len(inputs)), *inputs)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if options and not options.keys() <= _OPTIONS:
            raise ArgumentTypeError(
                f"elementwise: expected inputs by position, and only the keywords "
                f"{', '.join(sorted(_OPTIONS))}; got {min(options.keys() - _OPTIONS)}="
            )
        if any(isinstance(x, Traced) for x in inputs):  # part of a larger expression
            if options:
                raise ArgumentTypeError(f"cannot trace a call with {min(options)}=: use its result")
            return replay(self._expression(len(inputs)), *inputs)
        key = _key(inputs)
        if key is None:
            return self.operator(*inputs)(*inputs, **options)
        op = self._operators.peek(key) or self._operators.get(key, lambda: self.operator(*inputs))
        return op(*inputs, **options)

    def __reduce__(self) -> str | tuple[Any, ...]:
        is_fixed = not takes_any_count(self._function)
        # One expression cannot stand for a function whose count of inputs varies, but its name can.
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        if is_named and (not is_fixed or getattr(self._function, "__defaults__", None)):
            return name
        return Fused, (next(iter(self._traced.values())) if is_fixed else self._function,)


def elementwise(function: Callable[..., Any]) -> Fused:
    """`function` as one kernel, for arrays of any shapes that broadcast. Also a decorator."""
    return Fused(function)
