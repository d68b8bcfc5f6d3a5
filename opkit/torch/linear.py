"""The trainable layer."""

from __future__ import annotations

import functools
import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from ..backends.common.errors import ArgumentError, ArgumentTypeError, prefixed
from ..backends.common.numbers import as_integer, ceil_div
from ..sparsity.layout import BlockLayout, as_block, as_density
from . import distributed, float8, old_states, pretrained, readings, state
from .autograd import (
    DTYPES,
    PLAIN,
    Source,
    autocast,
    check_input,
    check_place,
    eager_linear,
    traced_linear,
)
from .blocks import choose_layout, gather, lines_of
from .buffers import is_watched, watched
from .product_plans import ACTIVATIONS
from .products import Products, products_of

_UNSEEN = (None,) * 5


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


class BlockSparseLinear(nn.Module):
    """`activation(x @ W.T + bias)`, where only the blocks of W in `layout` exist, as `values`.

    They are those of `mask`, which is a BlockLayout or has one truth value a block; or a random
    `density` share, the same for the same `seed`; or else all.
    """

    values: Tensor
    bias: Tensor | None
    scales: Tensor  # only after `to_float8`
    _wide_dtype: torch.dtype | None = None  # from then on, what `values` would have been
    # These buffers are the layout. The private members only save reading them.
    header: Tensor
    indptr: Tensor
    indices: Tensor
    _last: Products  # as last set or called: all that is left of the layout on the meta device
    _seen: tuple[Any, ...] = _UNSEEN  # the last call's buffers, their versions' sum, and its Source
    _agreed: object = None  # the state of the buffers that FSDP's ranks have compared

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
        if dtype not in (None, *DTYPES):
            raise ArgumentTypeError(f"dtype: expected one of {DTYPES}, got {dtype!r}")
        self.activation = activation
        shape, block = (self.out_features, self.in_features), as_block(block)
        layout = _chosen_layout(shape, block, density, mask) or _random_layout(
            shape, block, 1 if density is None else as_density(density), as_integer("seed", seed)
        )
        self.values = nn.Parameter(torch.empty(layout.values_shape, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        if bias:
            self.bias = nn.Parameter(torch.empty(shape[0], device=device, dtype=dtype))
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
        layout = _chosen_layout(shape, block, density, mask) or choose_layout(w, block, density)
        # On the meta device, initialising takes no time and no random numbers.
        layer = cls(*shape[::-1], False, "meta", w.dtype, mask=layout, activation=activation)
        layer.values = nn.Parameter(gather(w, layout), w.requires_grad)
        layer.bias = _copy(linear.bias)
        layer._adopt(layout)
        return layer.train(linear.training)

    def to_dense(self) -> nn.Module:
        """An nn.Linear with zeros for the absent blocks; with an activation, a Sequential."""
        linear = nn.Linear(self.in_features, self.out_features, False, "meta")
        if self._wide_dtype is None:
            weight = self.layout.unpack(self.values)
        else:
            weight = self.layout.unpack(self.values.float()) * self.scales[:, None]
        linear.weight = nn.Parameter(weight.to(self._dtype), self.values.requires_grad)
        linear.register_parameter("bias", _copy(self.bias))
        if self.activation is None:
            return linear.train(self.training)
        return nn.Sequential(linear, ACTIVATIONS[self.activation][1]()).train(self.training)

    def to_float8(self) -> Self:
        """Rounds W to float8_e4m3fn in place, for inference, with `scales` for its rows.

        Each call then rounds its input likewise, with a scale for each token.
        """
        if self._wide_dtype is None:
            self._require_convertible()
            self._become_float8(*float8.quantized(self.values, self.layout))
        return self

    def _require_convertible(self) -> None:
        if (dtype := self.values.dtype) not in float8.INPUT_DTYPES:
            raise ArgumentTypeError(f"8 bits need one of {float8.INPUT_DTYPES}, got {dtype}")
        if "values" not in self._parameters or distributed.mesh_of(self.values) is not None:
            raise ArgumentError("8 bits need plain values, not sharded or parametrized ones")

    def _become_float8(self, values: Tensor, scales: Tensor) -> None:
        layout, self._wide_dtype = self.layout, self.values.dtype
        self.values = nn.Parameter(values, requires_grad=False)
        self.requires_grad_(False).register_buffer("scales", scales)
        self._adopt(layout)

    @property
    def _dtype(self) -> torch.dtype:
        return self._wide_dtype or self.values.dtype

    @property
    def layout(self) -> BlockLayout:
        """The pattern of W, whose shape is (out_features, in_features)."""
        return self._products.layout

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As nn.Linear does, for the mean number of inputs that an output has."""
        if self._wide_dtype is not None:
            raise ArgumentError("a BlockSparseLinear in 8 bits cannot be initialised")
        layout = self.layout
        bound = 1 / math.sqrt(max(self.in_features * layout.density, 1))
        self.values.uniform_(-bound, bound)
        if self.bias is not None:
            self.bias.uniform_(-bound, bound)
        # The padding of ragged blocks is never read, but it would count in a norm.
        for axis in 0, 1:
            if layout.shape[axis] % layout.block and not self.values.is_meta:
                outside = (lines_of(layout, axis) >= layout.shape[axis]).unsqueeze(2 - axis)
                padding = distributed.placed_like(outside.expand(layout.values_shape), self.values)
                self.values.masked_fill_(padding, 0)

    def forward(self, input: Tensor) -> Tensor:
        # A small call's time is all host time, so this path spares look-ups and Python calls.
        if (
            is_dynamo_compiling()
            or type(input) not in PLAIN
            or _len_torch_dispatch_stack()
            or _is_tracing()
            or self._wide_dtype is not None
        ):
            return self._forward_traced(input)
        parameters: dict[str, Any] = self._parameters
        try:
            values, bias = parameters["values"], parameters["bias"]
        except KeyError:  # a hook or a wrapper has made it an attribute
            values, bias = self.values, self.bias
        if type(values) not in PLAIN or values.is_meta:
            return self._forward_traced(input)
        buffers: dict[str, Any] = self._buffers
        header, indptr, indices, versions, source = self._seen
        if (
            buffers["header"] is not header
            or buffers["indptr"] is not indptr
            or buffers["indices"] is not indices
            or header._version + indptr._version + indices._version != versions
        ):
            source = self._look(values)
        if _is_any_autocast_enabled():
            input, values, bias = autocast(input), autocast(values), autocast(bias)
        try:
            result: Tensor = eager_linear(input, values, bias, self.activation, source)
        except Exception as error:
            try:  # the product has refused its operands: say why in the layer's terms
                check_input(input, values, self.in_features)
            except (ArgumentError, ArgumentTypeError) as reason:
                raise reason from None
            if torch._C._are_functorch_transforms_active():
                raise ArgumentError("torch.func cannot transform a BlockSparseLinear") from error
            raise
        return result

    def _forward_traced(self, input: Any) -> Tensor:
        """For tracers, tensor subclasses, the meta device and 8 bits."""
        if not isinstance(input, Tensor):
            raise ArgumentTypeError(f"input: expected a tensor, got {type(input).__name__}")
        if input.layout == torch.jagged:
            return self._forward_jagged(input)
        values, tensors = self.values, (self.header, self.indptr, self.indices)
        if self._wide_dtype is not None:
            check_place(input, values, self.in_features)
            operands = autocast(input), values, self.scales, self.bias
            return float8.linear(*operands, self.activation, *tensors)
        check_input(input, values, self.in_features)
        return traced_linear(input, values, self.bias, self.activation, tensors, self.out_features)

    def _forward_jagged(self, input: Any) -> Tensor:
        if input._ragged_idx == input.ndim - 1:
            raise ArgumentError("input: its last axis must not be the jagged one")
        return torch.nested.nested_tensor_from_jagged(
            self.forward(input.values()),
            input.offsets(),
            input.lengths(),
            input._ragged_idx,
            input._maybe_min_seqlen,
            input._maybe_max_seqlen,
        )

    def extra_repr(self) -> str:
        layout = self.layout
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={layout.block}, "
            f"density={layout.density:.3g}, activation={self.activation}"
        ) + (", float8" if self._wide_dtype else "")

    @property
    def _products(self) -> Products:
        """Those of the layout that the buffers hold now."""
        tensors = self._tensors()
        return readings.products_in(tensors, for_call=False) if _have_data(tensors) else self._last

    def _tensors(self) -> list[Tensor]:
        """The layout's buffers. A loader may have put other tensors in their place."""
        buffers: dict[str, Any] = self._buffers
        buffers.update({name: watched(buffers[name]) for name in state.NAMES})
        return [buffers[name] for name in state.NAMES]

    def _look(self, values: Tensor) -> Source:
        """Reads the buffers for a call on `values`."""
        if not _have_data(self._tensors()):  # only the parameters were loaded
            self._adopt(self._last.layout, values.device)
        tensors = self._tensors()
        products = readings.products_in(tensors, for_call=True)
        if state.is_float8(tensors[0]):
            raise ArgumentError("the state is of a layer in 8 bits; call to_float8() first")
        state.check_fit(products.layout, (self.out_features, self.in_features), values)
        self._last = products
        self._seen = *tensors, sum(tensor._version for tensor in tensors), (products, tensors)
        return products, tensors

    def _adopt(self, layout: BlockLayout, device: torch.device | None = None) -> None:
        """In new buffers, since graphs and state_dicts may hold the old ones."""
        self._last, self._seen = products_of(layout), _UNSEEN
        self._agreed = self._agreed and ()
        is_float8 = self._wide_dtype is not None
        tensors = state.tensors_of(layout, device or self.values.device, is_float8)
        self._buffers.update(zip(state.NAMES, tensors, strict=True))
        if _have_data(tensors):
            readings.remember(tensors, self._last)
        pretrained.patch_models(is_float8)  # here, since every way of making a layer comes by
        old_states.patch_loaders()

    def _set_layout(self, layout: BlockLayout, values: Tensor) -> None:
        """The parameter stays the same object, with `values` as its data and no gradient."""
        state.check_fit(layout, (self.out_features, self.in_features), values)
        parameter = self.values
        if distributed.mesh_of(parameter) is None:
            _replace_data(parameter, values)
        elif distributed.mesh_of(values) is not None and values.shape == parameter.shape:
            parameter.grad = None
            parameter.detach().copy_(values)
        else:
            raise ArgumentError(
                f"a sharded layer takes only sharded values of shape {tuple(parameter.shape)}; "
                "give it its layout before fully_shard"
            )
        self._adopt(layout)

    def __setattr__(self, name: str, value: Any) -> None:
        # fully_shard sets `values` as it shards them, and as it gathers them for a call. All ranks
        # do so together and outside compiled code, so here they can compare their layouts.
        if name == "values" and (old := self._parameters.get(name)) is not None:
            was, will_be = distributed.mesh_of(old), distributed.mesh_of(value)
            if was is None and will_be is not None and self._agreed is None:
                distributed.require_agreement(will_be, "numbers of blocks", tuple(value.shape))
                self._agreed = ()
            elif was is not None and will_be is None:
                now = [(id(tensor), tensor._version) for tensor in self._tensors()]
                if now != self._agreed:
                    distributed.require_agreement(was, "layouts", self.layout.digest)
                    self._agreed = now
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        layout, members = self.layout, super().__getstate__()  # type: ignore[no-untyped-call]
        kept = {k: v for k, v in members.items() if k not in ("_last", "_seen", "_agreed")}
        if self._wide_dtype is not None:  # torch pickles 8-bit floats, but cannot unpickle them
            kept["_parameters"] = self._parameters | {"values": self.values.view(torch.uint8)}
        return kept | {"_layout": layout}

    def __setstate__(self, members: dict[str, Any]) -> None:
        members = dict(members)
        members.pop("_has_met_ddp", None)  # 0.1.0 stored this, and `_products`
        layout = members.pop("_layout", None) or members.pop("_products").layout
        super().__setstate__(members)  # type: ignore[no-untyped-call]
        if self._wide_dtype is not None:
            self.values = nn.Parameter(self.values.view(float8.FLOAT8), requires_grad=False)
        self._adopt(layout, self.indices.device)

    def _apply(self, fn: Any, *arguments: Any, **options: Any) -> Self:
        products, before = self._products, self.indices
        if self._wide_dtype is not None:
            self._wide_dtype = fn(self.values.new_empty(0, dtype=self._wide_dtype)).dtype
            fn = functools.partial(_uncast, fn, (self.values, self.scales))
        super()._apply(fn, *arguments, **options)  # type: ignore[no-untyped-call]
        if self.indices is not before:  # `to_empty` and `type` spoil the buffers
            self._adopt(products.layout, self.indices.device)
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        if _have_data(tensors := self._tensors()):
            # A collective, NumPy or a raw pointer may write into the state, and no counter moves.
            readings.doubt(tensors)
            self._seen = _UNSEEN
        old_states.patch_loaders()  # which may have been imported after the layer was made
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, entries: dict[str, Any], prefix: str, *rest: Any) -> None:
        given = [entries.get(prefix + name) for name in state.NAMES]
        values, has_layout = entries.get(prefix + "values"), any(t is not None for t in given)
        with prefixed(f"cannot load {prefix.rstrip('.') or type(self).__name__}"):
            layout = state.layout_in(given) if has_layout else None
            is_float8 = state.is_float8(given[0]) if has_layout else self._wide_dtype is not None
            if layout is not None or values is not None:
                self._check_format(is_float8, values, entries.get(prefix + "scales"))
            if layout is not None:
                # The state's own tensors may be of format 1, or an average.
                tensors = state.tensors_of(layout, "cpu", is_float8)
                self._make_room(layout, tensors, values)
        if rest[0].get("assign_to_params_buffers") and isinstance(values, Tensor):
            # The layout follows the values to their device, in tensors that no one else holds.
            self._adopt(self._last.layout if has_layout else self.layout, values.device)
            tensors = self._tensors()
        if has_layout:
            entries = entries | {prefix + k: t for k, t in zip(state.NAMES, tensors, strict=True)}
        super()._load_from_state_dict(entries, prefix, *rest)
        if self._wide_dtype is not None and self.bias is not None:
            self._wide_dtype = self.bias.dtype  # which `assign` may have changed
        if has_layout and _have_data(tensors := self._tensors()):
            readings.remember(tensors, self._last)  # the next call may be captured, and cannot read

    def _check_format(self, is_float8: bool, values: Any, scales: Any) -> None:
        """A state's values mean nothing without their scales, and a cast would spoil those."""
        if is_float8:
            float8.check_state(values, scales, self.out_features)
        elif self._wide_dtype is not None:
            raise ArgumentError("the layer is in 8 bits and the state is not; load it first")
        elif scales is not None:
            raise ArgumentError("the state has scales, but not the header of a layer in 8 bits")
        elif getattr(values, "dtype", None) == float8.FLOAT8:
            raise ArgumentError("the state has values in 8 bits, but not their scales and header")

    def _make_room(self, layout: BlockLayout, tensors: list[Tensor], values: Any) -> None:
        state.check_fit(layout, (self.out_features, self.in_features), values)
        if state.is_float8(tensors[0]) and self._wide_dtype is None:
            self._require_convertible()
            scales = self.values.new_empty(self.out_features, dtype=torch.float32)
            self._become_float8(torch.empty_like(self.values, dtype=float8.FLOAT8), scales)
        forms = [(t.shape, t.dtype) for t in tensors]
        if layout != self._last.layout or forms != [(t.shape, t.dtype) for t in self._tensors()]:
            is_sharded = distributed.mesh_of(self.values) is not None
            self._set_layout(layout, values if is_sharded else self.values.new_zeros(values.shape))


def _have_data(tensors: list[Tensor]) -> bool:
    return any(is_watched(tensor) and not tensor.is_meta for tensor in tensors)


def _uncast(fn: Any, kept: tuple[Tensor, ...], tensor: Tensor) -> Tensor:
    """`fn(tensor)`, but the `kept` tensors keep their dtypes."""
    result: Tensor = fn(tensor)
    is_cast = result.dtype != tensor.dtype and any(tensor is one for one in kept)
    return tensor.to(result.device) if is_cast else result


def _copy(parameter: Tensor | None) -> nn.Parameter | None:
    if parameter is None:
        return None
    return nn.Parameter(parameter.detach().clone(), parameter.requires_grad)


def _replace_data(parameter: Tensor, values: Tensor) -> None:
    """In place, since an optimiser may hold it."""
    with torch.inference_mode(parameter.is_inference()):
        data = values.detach().to(parameter, copy=values.is_inference()).contiguous()
        parameter.grad = None
        # A graph that is still alive has noted the old shape, and only a new dtype voids that note.
        parameter.data = parameter.new_empty(0, dtype=torch.complex64)
        parameter.data = data
