"""The trainable layer."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..backends.errors import ArgumentError, ArgumentTypeError
from ..backends.spec import as_integer, ceil_div
from ..layout import BlockLayout, as_block, as_density
from . import state
from .autograd import product
from .products import ACTIVATIONS, products_of

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def _chosen_layout(
    shape: tuple[int, int], block: int, density: Any, mask: Any
) -> BlockLayout | None:
    if mask is None:
        return None
    if density is not None:
        raise ArgumentError("expected density or mask, got both")
    layout = mask if isinstance(mask, BlockLayout) else BlockLayout.from_mask(mask, block, shape)
    if layout.shape != shape:
        raise ArgumentError(f"mask: expected a layout of shape {shape}, got {layout.shape}")
    return layout


def _random_layout(shape: tuple[int, int], block: int, density: float, seed: int) -> BlockLayout:
    """Block rows get equal shares, so that every output has as many inputs."""
    rows, columns = (ceil_div(size, block) for size in shape)
    rng = np.random.default_rng(seed)
    turns = rng.random((rows, columns)).argsort(axis=1) * rows + rng.permutation(rows)[:, None]
    return BlockLayout.from_mask(turns < round(density * rows * columns), block, shape)


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which nn.Linear would now read `tensor`."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype in _DTYPES[:3]:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def _autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


class BlockSparseLinear(nn.Module):
    """`activation(x @ W.T + bias)`, where only the blocks of W in `layout` exist, as `values`.

    They are those of `mask`, which is a BlockLayout or has one truth value a block; or a random
    `density` share, the same for the same `seed`; or else all.
    """

    values: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        block: int = 32,
        density: float | None = None,
        mask: Any = None,
        seed: int = 0,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        self.in_features = as_integer("in_features", in_features, 1)
        self.out_features = as_integer("out_features", out_features, 1)
        if activation not in (None, *ACTIVATIONS):
            names = ", ".join(ACTIVATIONS)
            raise ArgumentError(f"activation: expected None or one of {names}, got {activation!r}")
        if dtype not in (None, *_DTYPES):
            raise ArgumentTypeError(f"dtype: expected one of {_DTYPES}, got {dtype!r}")
        self.activation = activation
        shape, block = (self.out_features, self.in_features), as_block(block)
        layout = _chosen_layout(shape, block, density, mask) or _random_layout(
            shape, block, 1 if density is None else as_density(density), as_integer("seed", seed)
        )
        self.values = nn.Parameter(torch.empty(layout.values_shape, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        if bias:
            self.bias = nn.Parameter(torch.empty(shape[0], device=device, dtype=dtype))
        self._has_met_ddp = False
        self._adopt(layout)
        self.reset_parameters()

    @classmethod
    def from_dense(
        cls,
        linear: nn.Linear,
        block: int = 32,
        density: float | None = None,
        mask: Any = None,
        *,
        activation: str | None = None,
    ) -> Self:
        """A copy of `linear`'s blocks: those of `mask`, the largest `density` share, or else those
        that hold a non-zero.
        """
        if not isinstance(linear, nn.Linear):
            raise ArgumentTypeError(f"linear: expected an nn.Linear, got {type(linear).__name__}")
        w, shape = linear.weight, (linear.out_features, linear.in_features)
        host = w.detach() if w.is_meta else w.detach().cpu()
        layout = _chosen_layout(shape, block, density, mask) or BlockLayout.from_dense(
            host, block, density=density
        )
        # On the meta device, initialising takes no time and no random numbers.
        layer = cls(*shape[::-1], False, "meta", w.dtype, mask=layout, activation=activation)
        layer.values = nn.Parameter(layout.pack(host, drop=True).to(w.device), w.requires_grad)
        layer.bias = _copy(linear.bias)
        layer._adopt(layout)
        return layer.train(linear.training)

    def to_dense(self) -> nn.Module:
        """An nn.Linear with zeros for the absent blocks; with an activation, a Sequential."""
        linear = nn.Linear(self.in_features, self.out_features, False, "meta")
        linear.weight = nn.Parameter(self.layout.unpack(self.values), self.values.requires_grad)
        linear.register_parameter("bias", _copy(self.bias))
        if self.activation is None:
            return linear.train(self.training)
        return nn.Sequential(linear, ACTIVATIONS[self.activation][1]()).train(self.training)

    @property
    def layout(self) -> BlockLayout:
        """The pattern of W, whose shape is (out_features, in_features)."""
        return self._products.layout

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As nn.Linear does, for the mean number of inputs that an output has."""
        layout = self.layout
        bound = 1 / math.sqrt(max(self.in_features * layout.density, 1))
        self.values.uniform_(-bound, bound)
        if self.bias is not None:
            self.bias.uniform_(-bound, bound)
        # The padding of ragged blocks is never read, but it would count in a norm.
        for axis, places in enumerate((layout.rows, layout.indices)):
            if edge := layout.shape[axis] % layout.block:
                last = np.flatnonzero(places == layout.grid[axis] - 1)
                self.values.transpose(1, 1 + axis)[last, edge:] = 0

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise ArgumentTypeError(f"input: expected a tensor, got {type(input).__name__}")
        shape, values, bias = input.shape, self.values, self.bias
        if not shape or shape[-1] != self.in_features:
            raise ArgumentError(
                f"input: expected shape (..., {self.in_features}), got {tuple(shape)}"
            )
        if not torch.compiler.is_compiling() and not self._has_met_ddp:
            self._follow_ddp()
        if torch._C._is_any_autocast_enabled():
            input, values = _autocast(input), _autocast(values)
            bias = None if bias is None else _autocast(bias)
        if input.dtype != values.dtype:
            raise ArgumentTypeError(
                f"input: expected dtype {values.dtype}, like the layer, got {input.dtype}"
            )
        if input.device != values.device:
            raise ArgumentError(
                f"input: expected a tensor on {values.device}, like the layer, got {input.device}"
            )
        rows = input if len(shape) == 2 else input.reshape(-1, self.in_features)
        result = product(rows, values, bias, self._products.key, "forward", self.activation)
        return result if len(shape) == 2 else result.view(*shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={self.layout.block}, "
            f"density={self.layout.density:.3g}, activation={self.activation}"
        )

    def _adopt(self, layout: BlockLayout) -> None:
        self._products = products_of(layout)
        for name, tensor in state.tensors_of(layout, self.values.device).items():
            self.register_buffer(name, tensor)

    def _follow_ddp(self) -> None:
        """DDP gave each rank the first one's values and buffers, so that layout holds now."""
        if DistributedDataParallel._active_ddp_module is not None:
            entries = self._buffers | {"values": self.values}
            self._products = products_of(state.layout_in(entries, self.layout.shape))
            self._has_met_ddp = True

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        self._adopt(self.layout)  # `to_empty` and `type` spoil the buffers
        return self

    def _load_from_state_dict(self, entries: dict[str, Any], prefix: str, *rest: Any) -> None:
        own = {name: entries.get(prefix + name) for name in (*state.NAMES, "values")}
        if any(own[name] is not None for name in state.NAMES):
            try:
                layout = state.layout_in(own, self.layout.shape)
            except (ArgumentError, ArgumentTypeError) as error:
                what = prefix.rstrip(".") or type(self).__name__
                raise type(error)(f"cannot load {what}: {error}") from None
            if layout != self.layout:
                _resize(self.values, layout.values_shape)
                self._adopt(layout)
        super()._load_from_state_dict(entries, prefix, *rest)


def _copy(parameter: Tensor | None) -> nn.Parameter | None:
    if parameter is None:
        return None
    return nn.Parameter(parameter.detach().clone(), parameter.requires_grad)


def _resize(parameter: Tensor, shape: tuple[int, ...]) -> None:
    """In place, since an optimiser may hold it. Its data and gradient are lost."""
    dtype, parameter.grad = parameter.dtype, None
    # A graph that is still alive has noted the old shape, and only a new dtype voids that note.
    parameter.data = parameter.new_empty(0, dtype=torch.complex64)
    parameter.data = parameter.new_zeros(shape, dtype=dtype)
