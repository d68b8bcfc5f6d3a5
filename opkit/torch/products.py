"""The three products of a linear layer whose weight W has one layout.

| mode      | a        | b          | result                  |
| "forward" | (m, in)  | W's values | `a @ W.T`               |
| "input"   | (m, out) | W's values | `a @ W`                 |
| "weight"  | (m, out) | (m, in)    | W's blocks of `a.T @ b` |
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..backends.errors import ArgumentError
from ..backends.spec import ALIGNMENT, TensorSpec
from ..config import Config
from ..expression.activations import gelu, relu, silu
from ..layout import BlockLayout
from ..ops.block_sparse.dot import BlockSparseDot
from ..ops.matrix import bucket

ACTIVATIONS: dict[str, tuple[Callable[[Any], Any], type[torch.nn.Module]]] = {
    "relu": (relu, torch.nn.ReLU),
    "gelu": (gelu, torch.nn.GELU),
    "silu": (silu, torch.nn.SiLU),
}
_OPERATORS_KEPT = 256

_alive: weakref.WeakValueDictionary[str, Products] = weakref.WeakValueDictionary()


def products_of(layout: BlockLayout) -> Products:
    return _alive.setdefault(layout.digest, Products(layout))


def products_named(key: str) -> Products:
    """A traced graph can hold a string, but not a layout."""
    try:
        return _alive[key]
    except KeyError:
        raise ArgumentError(
            "a traced graph needs a block layout that no BlockSparseLinear has any longer; "
            "keep its layer, or trace it again"
        ) from None


def _aligned(tensor: Tensor) -> Tensor:
    """`tensor` if it runs the same kernel as a new one of its shape, or else such a copy."""
    fits = tensor.is_contiguous()
    if not fits and tensor.ndim == 2:
        (pitch, step), width = tensor.stride(), tensor.shape[1]
        fits = step == 1 and pitch > width and not (pitch | width) * tensor.itemsize % ALIGNMENT
    if fits and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _operator(
    layout: BlockLayout, mode: str, m: int, dtype: torch.dtype, bias: bool, activation: str | None
) -> BlockSparseDot:
    if mode != "forward":
        return BlockSparseDot(m, layout, mode="dds" if mode == "input" else "sdd", dtype=dtype)
    epilogue: Callable[..., Any] | None = ACTIVATIONS[activation][0] if activation else None
    if not bias:
        return BlockSparseDot(m, layout, transpose=True, dtype=dtype, epilogue=epilogue)
    return BlockSparseDot(
        m,
        layout,
        transpose=True,
        dtype=dtype,
        epilogue=lambda acc, bias: epilogue(acc + bias) if epilogue else acc + bias,
        epilogue_operands=[TensorSpec(layout.shape[0], dtype)],
    )


class Products:
    """Layers with equal layouts share one of these, from `products_of`."""

    def __init__(self, layout: BlockLayout) -> None:
        self.layout, self.key = layout, layout.digest
        # A kept operator remembers its last call, which makes the next one cheaper.
        self.operator = functools.lru_cache(_OPERATORS_KEPT)(functools.partial(_operator, layout))
        self._configs: dict[Hashable, Config] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return products_of, (self.layout,)

    def fix_config(self, config: Config, device: torch.device, m: int, *form: Any) -> None:
        """For forward products of m's bucket. `form` is the rest of `operator`'s arguments."""
        self._configs[device, "forward", bucket(m), form] = config

    def shape(self, mode: str, m: int) -> tuple[int, ...]:
        if mode == "weight":
            return self.layout.values_shape
        return m, self.layout.shape[mode == "input"]

    def run(
        self, a: Tensor, b: Tensor, bias: Tensor | None, mode: str, activation: str | None
    ) -> Tensor:
        m, form = a.shape[0], (a.dtype, bias is not None, activation)
        config = self._configs.get((a.device, mode, bucket(m), form)) if self._configs else None
        a, b, extras = _aligned(a), _aligned(b), () if bias is None else (_aligned(bias),)
        op = self.operator(mode, m, *form)
        result: Tensor = op(a.T if mode == "weight" else a, b, *extras, config=config)
        return result
