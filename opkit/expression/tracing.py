"""Runs a Python function on stand-ins, which record what is done to them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ..backends.common.dtypes import as_dtype
from ..backends.common.errors import ArgumentTypeError, OpkitError
from .graph import Expression
from .operations import NAMES
from .steps import WEAK, Step, Steps

_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_OTHER_OPERATORS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "absolute",
    "invert": "invert",
}
_SUPPORTED = (
    "use operators, NumPy's arithmetic and math ufuncs, np.where, np.clip, x.astype(dtype), "
    "or opkit.relu, gelu, silu, sigmoid and erf"
)
_ALL_DTYPES = "a function is traced once, for all dtypes"
_MOST_STEPS = 4096  # a kernel unrolls them for each value of a thread, which is slow to compile
_ONE_ELEMENT = "an expression sees one element at a time"


def _refuse(what: str, advice: str = _SUPPORTED) -> NoReturn:
    raise ArgumentTypeError(f"cannot trace {what}: {advice}")


class _NoAttributeError(ArgumentTypeError, AttributeError):
    pass


@dataclass(frozen=True, eq=False)
class _DTypeOf:
    """`x.dtype`, which is not known while tracing."""

    value: Traced

    def __eq__(self, other: object) -> NoReturn:
        _refuse("a test of x.dtype", _ALL_DTYPES)

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoAttributeError(f"cannot trace x.dtype.{name}: {_ALL_DTYPES}")


def _place(steps: Steps, value: Any) -> int:
    """The step for a traced value or a captured number."""
    if isinstance(value, Traced):
        if value._steps is not steps:
            _refuse("a value from another traced function", "pass it as an input")
        return value._at
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        return steps.add(Step.constant(as_dtype(value.dtype).name, value))
    for name, kind in WEAK.items():
        if isinstance(value, kind):
            return steps.add(Step.constant(name, value))
    if hasattr(value, "shape") or isinstance(value, list | tuple):
        _refuse(f"a captured {type(value).__name__}", "pass an array as an input of the function")
    _refuse(f"the {type(value).__name__} {value!r:.40}", "expected a real number or a traced value")


def record(name: str, *operands: Any, type_: str = "", text: str = "") -> Traced:
    steps = next(x._steps for x in operands if isinstance(x, Traced))
    places = tuple(_place(steps, x) for x in operands)
    return Traced(steps, steps.add(Step(name, places, type_, text)))


def replay(expression: Expression, *inputs: Any) -> Any:
    """The results of `expression` for these inputs, of which some are being traced."""
    steps = next(x._steps for x in inputs if isinstance(x, Traced))
    places = [_place(steps, x) for x in inputs]
    for step in expression.steps[expression.arity :]:
        places.append(steps.add(step._replace(operands=tuple(places[i] for i in step.operands))))
    results = tuple(Traced(steps, places[i]) for i in expression.results)
    return results[0] if len(results) == 1 else results


def _astype(x: Any, dtype: Any, copy: bool = True) -> Traced:
    if isinstance(dtype, _DTypeOf):
        return record("astype", x, dtype.value)
    return record("astype", x, type_=as_dtype(dtype).name)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is None or high is None:
        a = a if low is None else record("maximum", a, low, text="clip")
        return a if high is None else record("minimum", a, high, text="clip")
    return record("clip", a, low, high)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: lambda condition, x, y: record("where", condition, x, y),
    np.clip: _clip,
    np.astype: _astype,
    np.round: lambda a: record("round", a),
    np.full_like: lambda a, fill_value: _astype(fill_value, a.dtype),
    np.zeros_like: lambda a: _astype(0, a.dtype),
    np.ones_like: lambda a: _astype(1, a.dtype),
}


class Traced:
    """Stands for each element of an array in turn."""

    def __init__(self, steps: Steps, at: int) -> None:
        self._steps, self._at = steps, at

    astype, clip = _astype, _clip

    @property
    def dtype(self) -> _DTypeOf:
        return _DTypeOf(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__":
            _refuse(f"np.{name}.{method}", f"{_ONE_ELEMENT}; opkit.Reduce reduces")
        if options:
            _refuse(f"np.{name} with {min(options)}=", "use x.astype(dtype) or np.where instead")
        if ufunc is np.divmod:
            return record("floor_divide", *operands), record("remainder", *operands)
        if name not in NAMES:
            _refuse(f"the ufunc {name}")
        return record(name, *operands)

    def __array_function__(self, function: Any, types: Any, given: Any, options: Any) -> Any:
        what = f"np.{function.__name__}"
        if function not in _FUNCTIONS:
            _refuse(what, f"{_ONE_ELEMENT}; {_SUPPORTED}")
        signature = inspect.signature(_FUNCTIONS[function])
        try:
            signature.bind(*given, **options)
        except TypeError:
            form = f"{what}({', '.join(signature.parameters)})"
            _refuse(f"{what} with these arguments", f"only {form} is supported")
        return _FUNCTIONS[function](*given, **options)

    @classmethod
    def __torch_function__(cls, function: Any, *rest: Any, **options: Any) -> NoReturn:
        _refuse(f"torch's {function.__name__}", f"pass tensors as inputs, and {_SUPPORTED}")

    def __divmod__(self, other: Any) -> Any:
        return np.divmod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return np.divmod(other, self)

    def __bool__(self) -> NoReturn:
        _refuse(
            "if, and, or, not, min() or max() on a traced value",
            "write np.where(condition, a, b), &, |, ~, np.minimum or np.maximum",
        )

    def __float__(self, *arguments: Any, **options: Any) -> NoReturn:
        _refuse(
            "a conversion to a number or an array, as by float(x), np.float32(x) or math.exp(x)",
            "write x.astype(dtype), and NumPy's functions such as np.exp(x)",
        )

    __int__ = __index__ = __complex__ = __round__ = __trunc__ = __array__ = __float__

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse("indexing", f"{_ONE_ELEMENT}; index the array before the call")

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoAttributeError(f"cannot trace x.{name}: {_ONE_ELEMENT}; {_SUPPORTED}")


def _operator(name: str, order: int = 1) -> Callable[..., Traced]:
    def apply(*operands: Any) -> Traced:
        if len(operands) > 2:
            _refuse("pow() with a modulus", "write x ** y % z")
        return record(name, *operands[::order], text="operator")

    return apply


def _in_place(name: str) -> Callable[..., Traced]:
    return lambda old, other: record("assign", old, _operator(name)(old, other))


for _method, _name in (_ARITHMETIC | _OTHER_OPERATORS).items():
    setattr(Traced, f"__{_method}__", _operator(_name))
    if _method in _ARITHMETIC:
        setattr(Traced, f"__r{_method}__", _operator(_name, -1))
        setattr(Traced, f"__i{_method}__", _in_place(_name))


def _counts(function: Any) -> tuple[int, float]:
    """The least and the greatest number of inputs that it takes."""
    if isinstance(function, np.ufunc):
        return function.nin, function.nin
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a builtin with no signature
        return 1, math.inf
    named = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    most = math.inf if any(p.kind == p.VAR_POSITIONAL for p in parameters) else len(named)
    return max(sum(p.default is p.empty for p in named), int(most == math.inf)), most


def takes_any_count(function: Any) -> bool:
    return callable(function) and _counts(function)[1] == math.inf


def trace(function: Callable[..., Any] | Expression, arity: int | None = None) -> Expression:
    """What `function` does to `arity` inputs: by default, to its parameters with no default.

    It may return one value or a tuple of them. An expression is returned as it is.
    """
    if isinstance(function, Expression) and arity in (None, function.arity):
        return function
    if isinstance(function, Expression):
        raise ArgumentTypeError(f"the function takes {function.arity} inputs, got {arity}")
    if not callable(function):
        raise ArgumentTypeError(f"expected a function to trace, got {function!r:.80}")
    least, most = _counts(function)
    steps, arity = Steps(_MOST_STEPS), least if arity is None else arity
    if not least <= arity <= most:
        raise ArgumentTypeError(f"the function takes {least} inputs, got {arity}")
    inputs = [Traced(steps, steps.add(Step("input", text=str(i)))) for i in range(arity)]
    try:
        returned = function(*inputs)
    except (TypeError, ValueError) as error:
        if isinstance(error, OpkitError):
            raise
        if isinstance(error.__cause__, OpkitError):  # NumPy wraps a failed conversion
            raise error.__cause__ from None
        raise ArgumentTypeError(f"cannot trace the function ({error}): {_SUPPORTED}") from error
    results = returned if isinstance(returned, tuple | list) else [returned]
    if returned is None or not results:
        _refuse("a function that returns nothing", "return a value, or a tuple of them")
    places = tuple(_place(steps, result) for result in results)
    return Expression(arity, tuple(steps.all), places)
