"""Integer tensors that an average of equal copies leaves as they were.

An average is taken in floats, where 23 may come out as 22.999998, and `copy_` truncates that.
"""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor


def rounded(average: Tensor) -> Tensor:
    """The integers that equal copies had. Where the copies differed it is -1, which is refused."""
    nearest = (average := average.as_subclass(Tensor)).round()
    return nearest.where(torch.isclose(average, nearest, rtol=1e-6, atol=0), -1).int()


class _Term(Tensor):
    """A term of an average, or a sum with one. It is rounded even into a plain integer tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and args[0].dtype == torch.int32 and args[1].is_floating_point():
            return args[0].copy_(rounded(args[1]), *args[2:], **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _inherited(name: str) -> Any:
    """A method whose result is as safe to average as its tensor."""

    def method(self: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if name == "mul" and any(isinstance(x, float) for x in arguments):
            self = Tensor.double(self)  # in float32, a long moving average drifts
        result: Tensor = getattr(Tensor, name)(self, *arguments, **options)
        kind = _Term if result.is_floating_point() else _Rounding
        if result is not self and not result.requires_grad:
            result = result.as_subclass(kind)
        return result

    return method


class _Rounding(Tensor):
    """Only these members differ from a plain tensor's. Other results, and pickles, are plain."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    clone, cpu, to, float = map(_inherited, ("clone", "cpu", "to", "float"))
    mul = __mul__ = __rmul__ = _inherited("mul")

    def copy_(self, other: Any, non_blocking: bool = False) -> Tensor:
        is_average = isinstance(other, Tensor) and other.is_floating_point()
        return Tensor.copy_(self, rounded(other) if is_average else other, non_blocking)

    def detach(self) -> Tensor:
        return Tensor._make_subclass(_Rounding, self)

    # A plain tensor's `data` has a version counter of its own, which hides writes.
    data = property(detach, Tensor.data.__set__)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return Tensor.clone(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.detach(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(Tensor.detach(self))


def plain(value: Any) -> Any:
    """Some of torch's dispatch modes refuse any subclass."""
    return Tensor._make_subclass(Tensor, value) if type(value) is _Rounding else value


def is_guarded(tensor: Tensor) -> bool:
    return "copy_" in vars(tensor)


def guarded(tensor: Tensor) -> Tensor:
    """A buffer that rounds, on `tensor`'s memory; on a copy, if that has no version counter."""
    if is_guarded(tensor) or type(tensor) not in (Tensor, _Rounding):  # such as a fake tensor
        return tensor
    with torch.inference_mode(False):
        buffer = tensor.clone() if tensor.is_inference() else Tensor.detach(tensor)
    # torch.compile refuses a subclass as an operator's argument, so the object gets the methods.
    for name in "copy_", "detach", "__deepcopy__", "__reduce_ex__":
        setattr(buffer, name, MethodType(getattr(_Rounding, name), buffer))
    return buffer
