"""Gives each step of an expression its dtype by NumPy 2's rules, and spells out the casts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.errors import ArgumentError, ArgumentTypeError
from ..backends.spec import as_dtype
from .operations import COMPARISONS, compute
from .program import Program
from .steps import HALVES, WEAK, WEAK_NAMES, Step, Steps, dtype_of, is_floating

_WEAK_OF_KIND = {"b": "Python bool", "i": "Python int", "f": "Python float"}
_TYPED_LIKE = dict.fromkeys(("sigmoid", "silu", "gelu", "erf"), "tanh")
_CHEAP_POWERS = {2: "square", 0.5: "sqrt", -1: "reciprocal"}


def type_name(given: Any) -> str:
    """For a dtype, or the class of a Python scalar."""
    is_weak = isinstance(given, type) and given in WEAK_NAMES
    return WEAK_NAMES[given] if is_weak else as_dtype(given).name


def _for_numpy(types: Sequence[str]) -> list[Any]:
    """NumPy has no rules for bfloat16, so float16 stands in; the two together are a float32."""
    if all(type_ in WEAK for type_ in types):
        return [*map(dtype_of, types)]
    stand_in = np.dtype("float32" if "float16" in types else "float16")
    special = {"bfloat16": stand_in, "Python int": int, "Python float": float}
    return [special[type_] if type_ in special else dtype_of(type_) for type_ in types]


def _from_numpy(dtype: Any, types: Sequence[str]) -> str:
    name = np.dtype(dtype).name
    return "bfloat16" if name == "float16" and "bfloat16" in types else name


def _common(types: Sequence[str]) -> str:
    examples = (x() if isinstance(x, type) else x for x in _for_numpy(types))
    return _from_numpy(np.result_type(*examples), types)


def _loop(name: str, types: Sequence[str]) -> list[str]:
    """The dtypes of an operation's operands and then of its result."""
    if name == "where":
        return ["bool", *[_common(types[1:])] * 3]
    if name == "relu":
        return [_common(types)] * 2
    if name.startswith("logical_"):
        return ["bool"] * (len(types) + 1)
    try:
        dtypes = getattr(np, _TYPED_LIKE.get(name, name)).resolve_dtypes((*_for_numpy(types), None))
    except TypeError:
        raise ArgumentTypeError(
            f"np.{name} does not take {' and '.join(types)}; convert with x.astype(dtype)"
        ) from None
    return [_from_numpy(dtype, types) for dtype in dtypes]


def _holds(type_: str, number: int) -> bool:
    limits = np.iinfo(dtype_of(type_))
    return limits.min <= number <= limits.max


def _require_fit(number: Any, type_: str) -> None:
    if "int" in type_ and isinstance(number, int) and not _holds(type_, number):
        raise ArgumentError(
            f"the Python integer {number} is out of bounds for {dtype_of(type_)}; "
            "use a NumPy scalar, or convert the other operand with x.astype(dtype)"
        )


class Promoter:
    """Rewrites steps so that each has a type, and operands of just the types that it works on."""

    def __init__(self, types: Sequence[str]) -> None:
        self._steps, self._arity = Steps(), len(types)
        for i, type_ in enumerate(types):
            self._steps.add(Step("input", (), type_, str(i)))

    def run(self, steps: Sequence[Step], results: Sequence[int]) -> Program:
        places = list(range(self._arity))
        for step in steps:
            places.append(self._rewrite(step, [places[i] for i in step.operands]))
        stored = [self._cast(places[i], dtype_of(self._type(places[i])).name) for i in results]
        return Program(self._arity, tuple(self._steps.all), tuple(stored))

    def _type(self, value: int) -> str:
        return self._steps.all[value].type

    def _number(self, value: int) -> Any:
        step = self._steps.all[value]
        return step.number if step.name == "constant" else None

    def _cast(self, value: int, to: str, name: str = "promote") -> int:
        """Only "astype" rounds a 16-bit intermediate that is already of its type."""
        if self._type(value) == to and not (name == "astype" and to in HALVES):
            return value
        if (number := self._number(value)) is None:
            return self._steps.add(Step(name, (value,), to))
        if self._type(value) in WEAK:
            _require_fit(number, to)
        try:
            with np.errstate(all="ignore"):
                exact = np.array(float(number) if is_floating(to) else number).astype(dtype_of(to))
        except OverflowError:
            raise ArgumentError(f"a captured integer is too large for {to}") from None
        return self._steps.add(Step.constant(to, exact))

    def _rewrite(self, step: Step, operands: list[int]) -> int:
        types = [*map(self._type, operands)]
        match step.name:
            case "constant":
                return self._steps.add(step)
            case "astype":
                return self._cast(operands[0], step.type or dtype_of(types[1]).name, "astype")
            case "assign":
                return self._assign(*operands)
            case "clip":
                return self._clip(*operands)
            case "round":
                return self._apply("rint", operands) if is_floating(types[0]) else operands[0]
        if step.text != "operator" or not all(type_ in WEAK for type_ in types):
            return self._apply(step.name, operands)
        # Python's operators keep its scalars weak, and count with its bools.
        if not step.name.startswith("bitwise_"):
            operands = [
                self._cast(x, "Python int") if type_ == "Python bool" else x
                for x, type_ in zip(operands, types, strict=True)
            ]
        result = self._apply(step.name, operands)
        return self._cast(result, _WEAK_OF_KIND[dtype_of(self._type(result)).kind])

    def _assign(self, old: int, new: int) -> int:
        """`x += y` keeps the dtype of an array x."""
        to, found = self._type(old), self._type(new)
        if to in WEAK:
            return new
        source, destination = _for_numpy([found, to])
        if not np.can_cast(source, destination, "same_kind"):
            raise ArgumentTypeError(
                f"an operator such as += cannot store {found} in {to}; write x = x + y instead"
            )
        return self._cast(new, to)

    def _clip(self, x: int, low: int, high: int) -> int:
        type_ = _common([*map(self._type, (x, low, high))])
        result = self._cast(x, type_)
        for name, bound, outward in (("maximum", low, -1), ("minimum", high, 1)):
            number = self._number(bound)
            if "int" in type_ and number and not _holds(type_, number) and number * outward > 0:
                continue
            result = self._apply(name, [result, self._cast(bound, type_)])
        return result

    def _apply(self, name: str, operands: list[int]) -> int:
        types = [*map(self._type, operands)]
        if name in COMPARISONS and "Python int" in types and not any(map(is_floating, types)):
            # Integers compare by value, even if the array's dtype cannot hold the scalar.
            weak = int(types[1] == "Python int")
            number, other = self._number(operands[weak]), _common(types)
            if number is None:
                types[weak] = "int64"
            elif not _holds(other, number):
                sides = np.array([0, 1 if number > 0 else -1])[:: 1 if weak else -1]
                return self._steps.add(Step.constant("bool", compute(name, *sides)))
        *wanted, result = _loop(name, types)
        operands = [self._cast(x, type_) for x, type_ in zip(operands, wanted, strict=True)]
        if name == "power" and (exponent := self._number(operands[1])) is not None:
            if exponent < 0 and not is_floating(result):
                raise ArgumentError(
                    "an integer cannot be raised to a negative integer; write x ** -1.0 or the like"
                )
            if exponent == 3:
                return self._apply("multiply", [self._apply("square", operands[:1]), operands[0]])
            if exponent in _CHEAP_POWERS:
                return self._apply(_CHEAP_POWERS[exponent], operands[:1])
        return self._steps.add(Step(name, tuple(operands), result))
