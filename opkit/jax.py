"""Operators inside JAX's transformations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .backends.common.errors import ArgumentError, ArgumentTypeError
from .backends.runtime.array import as_host_array
from .backends.runtime.stream import Stream
from .base import Operator
from .call import described
from .core import checks
from .core.operand import Operand
from .core.scalar import Scalar
from .interop.foreign import FOREIGN, require_jax_dtype
from .util import extras

__all__ = ["call"]

_jax = extras.require("jax")
_buffer_callback = extras.require("jax.experimental.buffer_callback").buffer_callback


def call(op: Operator, *inputs: Any) -> Any:
    """`op(*inputs)` as JAX arrays, also inside `jax.jit` and `jax.vmap`."""
    if not isinstance(op, Operator):
        raise ArgumentTypeError(f"opkit.jax.call: expected an opkit.Operator, got {op!r:.80}")
    checks.count(op, "inputs", op.inputs, len(inputs))
    given = [
        checks.packed_spec(checks.label(op, operand), x) if _is_array(x) else x
        for operand, x in zip(op.inputs, inputs, strict=True)
    ]
    op = described.operator_for(op, given)
    results = [_result(op, operand) for operand in op.outputs]
    values = [_value(op, *each) for each in zip(op.inputs, inputs, strict=True)]
    if not any(isinstance(x, _jax.Array) for x in values):
        raise ArgumentTypeError(f"{type(op).__name__}: opkit.jax.call needs an array as an input")
    if not any(map(_is_traced, values)):  # XLA would compile for each new size and number
        return op(*values)
    outputs = _traced_call(op, values, results)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _is_array(value: Any) -> bool:
    return isinstance(value, _jax.Array | np.ndarray)


def _is_traced(value: Any) -> bool:
    return isinstance(value, _jax.core.Tracer)


def _result(op: Operator, operand: Operand) -> Any:
    require_jax_dtype(checks.label(op, operand), operand.dtype)
    return _jax.ShapeDtypeStruct(operand.shape, operand.dtype)


def _value(op: Operator, operand: Operand, given: Any) -> Any:
    """A JAX array, or a number for a scalar whose value is known."""
    if not isinstance(operand, Scalar):
        if not _is_array(given):
            raise ArgumentTypeError(
                f"{checks.label(op, operand)}: expected a JAX or NumPy array, got {given!r:.80}"
            )
        require_jax_dtype(checks.label(op, operand), operand.dtype)
        if isinstance(given, np.ndarray):
            given = as_host_array(checks.label(op, operand), given)
        return _jax.numpy.asarray(given)
    if _is_array(given) and given.shape:
        raise ArgumentError(f"{checks.label(op, operand)}: expected shape (), got {given.shape}")
    if _is_array(given) and not _is_traced(given):
        given = np.asarray(given)[()]
    operand.bits(type(op).__name__, given.dtype.type(0) if _is_traced(given) else given)
    return given


def _traced_call(op: Operator, values: Sequence[Any], results: Sequence[Any]) -> Any:
    # The compiled function keeps `launch`, which therefore must keep no tracer.
    numbers = {i: x for i, x in enumerate(values) if not _is_array(x)}
    arrays = {i: x for i, x in enumerate(values) if i not in numbers}
    on_device = [i for i in arrays if isinstance(op.inputs[i], Scalar)]

    def launch(context: Any, outputs: Sequence[Any], buffers: dict[int, Any]) -> None:
        backend = FOREIGN.backend(outputs[0])
        handle = 0 if backend.name == "cpu" else context.stream
        inputs = numbers | buffers
        for i in on_device:  # a kernel takes it by value, so the host has to wait for it
            inputs[i] = FOREIGN.view(buffers[i], backend, handle).numpy()[()]
        op.enqueue(Stream(backend, handle), *(inputs[i] for i in sorted(inputs)), *outputs)

    return _buffer_callback(launch, results, vmap_method="sequential")(arrays)
