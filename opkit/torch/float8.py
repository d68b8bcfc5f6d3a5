"""A sparse layer's inference in 8-bit floats, with a scale for each output row and each token."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.common.errors import ArgumentError, ArgumentTypeError
from ..backends.common.numbers import bucket
from ..backends.common.spec import TensorSpec
from ..base import Operator
from ..expression import Expression, trace
from ..ops.block_sparse.dot import BlockSparseDot
from ..ops.reduce.quantize import DTYPE, LARGEST, LEAST_SCALE, QuantizeRows
from ..sparsity.layout import BlockLayout
from .autograd import DTYPES
from .blocks import lines_of
from .product_plans import ACTIVATIONS, Form, Planner
from .products import Products, as_rows
from .readings import products_for_graph

FLOAT8: torch.dtype = getattr(torch, DTYPE)
INPUT_DTYPES = DTYPES[:3]


@torch.no_grad()
def quantized(values: Tensor, layout: BlockLayout) -> tuple[Tensor, Tensor]:
    """The blocks in 8 bits, and the scale of each row of the weight."""
    height, width = layout.shape
    scales = values.new_zeros(layout.grid[0] * layout.block, dtype=torch.float32)
    if values.is_meta:
        return values.to(FLOAT8), scales[:height].clone()
    rows, columns = (lines_of(layout, axis).to(values.device) for axis in (0, 1))
    exact = values.float().where((rows < height)[:, :, None] & (columns < width)[:, None], 0)
    largest = exact.abs().amax(2)
    if not largest.isfinite().all():
        raise ArgumentError("to_float8: the weight holds an infinity or a NaN")
    scales.scatter_reduce_(0, rows.flatten(), largest.flatten(), "amax")
    scales = (scales / LARGEST).clamp(LEAST_SCALE)
    return (exact / scales[rows, None]).to(FLOAT8), scales[:height].clone()


def check_state(values: Any, scales: Any, height: int) -> None:
    for name, entry, dtype in ("values", values, FLOAT8), ("scales", scales, torch.float32):
        if (found := getattr(entry, "dtype", entry)) != dtype:
            raise ArgumentError(f"{name}: expected a tensor of {dtype}, got {found!r:.40}")
    if scales.shape != (height,):
        raise ArgumentError(f"scales: expected shape {(height,)}, got {tuple(scales.shape)}")


@functools.cache
def _epilogue(bias: bool, activation: str | None) -> Expression:
    finish = ACTIVATIONS[activation][0] if activation else lambda acc: acc
    if bias:
        return trace(lambda acc, row, token, bias: finish(acc * row * token + bias))
    return trace(lambda acc, row, token: finish(acc * row * token))


class _Step(Planner):
    """One of the two kernels of a call. `form.dtype` is that of the call's input and result."""

    def operator(self, m: int, *pitches: int) -> Operator:
        (height, width), (mode, _, dtype, bias, activation) = self.layout.shape, self.form
        if mode == "quantize":
            return QuantizeRows(m, width, dtype)
        scales = TensorSpec(height, "float32"), TensorSpec((m, 1), "float32")
        return BlockSparseDot(
            m,
            self.layout,
            transpose=True,
            dtype=DTYPE,
            out_dtype=dtype,
            epilogue=_epilogue(bias, activation),
            epilogue_operands=[*scales, *[TensorSpec(height, dtype)] * bias],
        )

    def launch(self, m: int, tensors: Sequence[Tensor], held: Any) -> None:
        plan, (sizes, nbytes) = self.bound((m, *self.widths), bucket(m))
        workspace = self.allocate((nbytes,), (1,), torch.uint8) if nbytes else None
        pointers = [x.data_ptr() for x in tensors]
        pointers.append(0 if workspace is None else workspace.data_ptr())
        plan.run(pointers, self.current_stream(), (), sizes, held)


def steps(products: Products, form: Form) -> tuple[_Step, _Step]:
    """What takes the place of this forward product."""
    quantize = Form("quantize", form.device, form.dtype)
    return products.planner(quantize, _Step), products.planner(form._replace(mode="float8"), _Step)


def _checked(name: str, tensor: Tensor, shape: Sequence[int], dtype: Any, device: Any) -> Tensor:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        raise ArgumentError(
            f"{name}: expected shape {tuple(shape)} of {dtype} on {device}, got "
            f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
    return as_rows(tensor, False)


def _run(x: Tensor, values: Tensor, scales: Tensor, bias: Any, activation: Any, *rest: Any) -> Any:
    products, device = products_for_graph(*rest), x.device
    (height, width), leading = products.layout.shape, x.shape[:-1]
    x = _checked("input", x, (*leading, width), x.dtype, device)
    values = _checked("values", values, products.layout.values_shape, FLOAT8, device)
    scales = _checked("scales", scales, (height,), torch.float32, device)
    biases = [] if bias is None else [_checked("bias", bias, (height,), x.dtype, device)]
    form = Form("forward", device, x.dtype, bias is not None, activation)
    (quantize, multiply), m = steps(products, form), leading.numel()
    codes, tokens = x.new_empty((m, width), dtype=FLOAT8), x.new_empty(m, dtype=torch.float32)
    out = x.new_empty((*leading, height))
    quantize.launch(m, (x, codes, tokens), rest[0])
    multiply.launch(m, (codes, values, scales, tokens, *biases, out), rest[0])
    return out


def _describe(x: Tensor, values: Tensor, scales: Tensor, *rest: Any) -> Tensor:
    others = values, scales, *rest
    if not x.is_meta and any(isinstance(t, Tensor) and t.is_meta for t in others):
        raise ArgumentError("a BlockSparseLinear has a parameter or a buffer on the meta device")
    return x.new_empty((*x.shape[:-1], scales.shape[0]))


# An operator, so that tracing a backward pass passes, and only running one fails.
@torch.library.custom_op("opkit::refuse_float8_gradient", mutates_args=())
def _refuse(grad: Tensor, width: int) -> Tensor:
    raise ArgumentError("a BlockSparseLinear in 8 bits is for inference, and has no gradient")


def _note_width(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.width = inputs[0].shape[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _refuse(grad, ctx.width), *[None] * 7


# Saved programs name this operator, so its schema must stay.
_library: Any = torch.library.Library("opkit", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "block_sparse_float8(Tensor x, Tensor values, Tensor scales, Tensor? bias, str? activation, "
    "Tensor header, Tensor indptr, Tensor indices) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_operator = torch.ops.opkit.block_sparse_float8.default
_library.impl(_operator, _run, "CompositeExplicitAutograd")
torch.library.register_fake(_operator, _describe, lib=_library)
torch.library.register_autograd(_operator, _backward, setup_context=_note_width, lib=_library)
_refuse.register_fake(lambda grad, width: grad.new_empty((*grad.shape[:-1], width)))


def linear(x: Tensor, values: Tensor, scales: Tensor, bias: Any, *rest: Any) -> Tensor:
    """`rest` is the activation, and the layout's tensors."""
    if x.dtype not in INPUT_DTYPES:
        raise ArgumentTypeError(f"input: expected one of {INPUT_DTYPES}, got {x.dtype}")
    result: Tensor = _operator(x, values, scales, bias if bias is None else bias.to(x.dtype), *rest)
    return result
