"""Inputs that a call passes by value."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .backends.errors import ArgumentError, ArgumentTypeError
from .backends.spec import as_dtype
from .interop import readers
from .operand import Operand

_TAKES = {
    "b": ("a bool", (bool, np.bool_)),
    "i": ("an integer", (int, np.integer, np.bool_)),
    "f": (
        "a real number",
        (float, int, np.floating, np.integer, np.bool_, as_dtype("bfloat16").type),
    ),
}


@dataclass(frozen=True, init=False)
class Scalar(Operand):
    """A number. Its bits take the place of an address, so a kernel gets them by `Pointer(name)`.

    An integer must also lie in the range of each integer dtype in `fits`.
    """

    kind: str
    limits: tuple[tuple[str, int, int], ...]

    def __init__(self, name: str, dtype: Any, fits: Iterable[str] = ()) -> None:
        super().__init__(name, (), dtype)
        kind = {"b": "b", "i": "i", "u": "i"}.get(self.spec.dtype.kind, "f")
        names = [x for x in (*sorted(fits), self.spec.dtype.name) if kind == "i" and "int" in x]
        limits = tuple((x, np.iinfo(x).min, np.iinfo(x).max) for x in names)
        vars(self).update(kind=kind, limits=limits)

    def admit(self, owner: str, value: Any) -> None:
        """Check `value`, and let later calls with a number of its type find their route."""
        self.bits(owner, value)
        readers[type(value)] = lambda number: (0, None)

    def bits(self, owner: str, value: Any) -> int:
        expected, types = _TAKES[self.kind]
        if not isinstance(value, types):
            raise ArgumentTypeError(
                f"{owner}, operand {self.name}: expected {expected}, got {value!r:.80}"
            )
        for name, low, high in self.limits:
            if not low <= int(value) <= high:
                raise ArgumentError(
                    f"{owner}, operand {self.name}: {value} is out of bounds for {name}; "
                    "use a NumPy scalar of a wider dtype"
                )
        try:
            return int.from_bytes(np.array(value, self.spec.dtype).tobytes(), "little")
        except OverflowError as error:
            raise ArgumentError(f"{owner}, operand {self.name}: {error}") from None
