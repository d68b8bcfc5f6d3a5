"""Makes writes to a layout's tensors move their version counters, by which a layer notices them."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor


class _Entry(Tensor):
    """A buffer as a state_dict has it. Results, copies and pickles are plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def detach(self) -> Tensor:
        return Tensor._make_subclass(_Entry, self)

    # A plain tensor's `data` has a version counter of its own, which hides writes.
    data = property(detach, Tensor.data.__set__)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.detach(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(Tensor.detach(self))


def plain(value: Any) -> Any:
    """Some of torch's dispatch modes refuse any subclass."""
    return Tensor._make_subclass(Tensor, value) if type(value) is _Entry else value


def is_watched(tensor: Tensor) -> bool:
    return "detach" in vars(tensor)


def watched(tensor: Tensor) -> Tensor:
    """A layer's buffer, on `tensor`'s memory; on a copy, if that has no version counter."""
    if is_watched(tensor) or type(tensor) not in (Tensor, _Entry):  # such as a fake tensor
        return tensor
    with torch.inference_mode(False):
        buffer = tensor.clone() if tensor.is_inference() else Tensor.detach(tensor)
    # torch.compile refuses a subclass as an operator's argument, so the object gets the methods.
    for name in "detach", "__deepcopy__", "__reduce_ex__":
        setattr(buffer, name, MethodType(getattr(_Entry, name), buffer))
    return buffer
