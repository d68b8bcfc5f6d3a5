"""What a user defined: the operator for each set of inputs, and its gradients."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import SymInt, Tensor

from ...backends.common.errors import ArgumentError, ArgumentTypeError
from ...backends.common.spec import TensorSpec
from ...backends.common.symbolic import Trace
from ...base import Operator
from ...call import described
from ...core.scalar import Scalar

Backward = Callable[..., Any]
Form = Any
"""All that decides the operator: a tensor's shape and dtype, or a number's type."""

_SYMBOLS: dict[type, type] = {torch.SymBool: bool, SymInt: int, torch.SymFloat: float}
NUMBERS = bool, int, float, np.generic, *_SYMBOLS


def forms_of(inputs: Sequence[Any]) -> list[Form]:
    return [(x.shape, x.dtype) if isinstance(x, Tensor) else type(x) for x in inputs]


def check_option(owner: str, key: str, value: Any) -> None:
    """A traced graph holds its options as text, so they must be literals."""
    for item in value if type(value) is tuple else (value,):
        if item is not None and type(item) not in (bool, int, str):
            raise ArgumentTypeError(
                f"{owner}, option {key}: expected None, a bool, an int, a str or a tuple of them, "
                f"got {type(item).__name__}"
            )


class Definition:
    def __init__(self, name: str, make: Callable[..., Operator], backward: Backward) -> None:
        self.name, self._make, self._backward = name, make, backward
        self.runner: Callable[..., Callable[..., Any]] = functools.lru_cache(1024)(self._runner)
        self._variants = functools.lru_cache(256, typed=True)(self._variant)

    def given(self, options: dict[str, Any]) -> Definition:
        """The definition whose `make` and `backward` also get these keywords."""
        try:
            return self._variants(repr(options), **options)
        except TypeError:  # one cannot be hashed
            return self._variant("", **options)

    def _variant(self, text: str, /, **options: Any) -> Definition:
        """`text` is only for the cache, to which (1, 0) and (True, False) are one key."""
        for key, value in options.items():
            check_option(self.name, key, value)
        make, backward = (functools.partial(f, **options) for f in (self._make, self._backward))
        return Definition(self.name, make, backward)

    def _operator(self, forms: Sequence[Form], may_stay_open: bool = False) -> Operator:
        given = [self._described(i, form) for i, form in enumerate(forms)]
        try:
            op = self._make(*given)
        except (AttributeError, TypeError) as error:
            raise ArgumentTypeError(
                f"{self.name}: could not make the operator from a TensorSpec for each tensor and a "
                f"type for each number, {len(given)} in all: {error}"
            ) from error
        if not isinstance(op, Operator):
            raise ArgumentTypeError(
                f"{self.name}: expected make to return an opkit.Operator, got {op!r:.80}"
            )
        # One that takes its shapes from each call finds a plan for new ones sooner by itself.
        if not may_stay_open or type(op).infer is Operator.infer:
            op = described.operator_for(op, given)
        if all(isinstance(operand, Scalar) for operand in op.inputs):
            raise ArgumentTypeError(f"{self.name}: expected a tensor among the inputs")
        return op

    def _described(self, position: int, form: Form) -> TensorSpec | type:
        if not isinstance(form, type):
            return TensorSpec(*form)
        if not issubclass(form, NUMBERS):
            raise ArgumentTypeError(
                f"{self.name}, input {position}: expected a tensor or a number, got {form.__name__}"
            )
        return _SYMBOLS.get(form, form)

    def _runner(self, *forms: Form) -> Callable[..., Any]:
        """The function that launches the operator on inputs of these forms."""
        op = self._operator(forms, may_stay_open=True)
        pairs = enumerate(zip(op.inputs, forms, strict=False))
        boxed = [i for i, (x, form) in pairs if isinstance(x, Scalar) and type(form) is tuple]
        if not boxed:
            return op.__call__
        return lambda *inputs: op(
            *(self._unboxed(i, x) if i in boxed else x for i, x in enumerate(inputs))
        )

    def _unboxed(self, position: int, tensor: Tensor) -> Any:
        if tensor.ndim or not tensor.is_cpu:
            raise ArgumentError(
                f"{self.name}, input {position}: expected a number, or a CPU tensor of shape (), "
                f"got one of shape {tuple(tensor.shape)} on {tensor.device}"
            )
        return tensor.item()

    def fake_outputs(self, inputs: Sequence[Any]) -> list[Tensor]:
        """The operator is made for opkit's symbolic sizes, and that is replayed on torch's."""
        forms = forms_of(inputs)
        sizes: list[Any] = [n for x in forms if type(x) is tuple for n in x[0] if type(n) is SymInt]
        hints = [n.node.hint for n in sizes]
        if None in hints:
            raise ArgumentError(f"{self.name}: cannot trace a size that depends on a tensor's data")

        def describe(values: Sequence[int]) -> tuple[Operator, Any]:
            take = iter(values).__next__

            def replaced(shape: Sequence[Any], dtype: Any) -> Form:
                return [take() if type(n) is SymInt else n for n in shape], dtype

            op = self._operator([replaced(*x) if type(x) is tuple else x for x in forms])
            return op, tuple(operand.shape for operand in op.outputs)

        trace = Trace(hints)
        try:
            op, expressions = describe(trace.inputs)
            replay = inspect.unwrap(trace.replayer(expressions))  # a cache cannot hash a SymInt
        except Exception:  # plain integers raise the error again, or else fix the sizes
            op, shapes = describe([*map(int, sizes)])
        else:
            shapes = replay(*sizes)
        pairs = zip(op.inputs, inputs, strict=True)
        tensors = {operand.name: x for operand, x in pairs if not isinstance(operand, Scalar)}
        like = next(iter(tensors.values()))
        # One input on the meta device brings a real call here too, whose result would be garbage.
        if not like.is_meta and (lacking := [name for name, x in tensors.items() if x.is_meta]):
            raise ArgumentError(
                f"{self.name}, operand {lacking[0]}: expected a tensor on {like.device}, got meta"
            )
        return [
            like.new_empty(shape, dtype=getattr(torch, operand.dtype.name))
            for shape, operand in zip(shapes, op.outputs, strict=True)
        ]

    def gradients(
        self, grads: tuple[Tensor, ...], inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]
    ) -> Sequence[Tensor | None]:
        grad, output = (grads[0], outputs[0]) if len(outputs) == 1 else (grads, outputs)
        found = self._backward(grad, inputs, output)
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) != len(inputs) or not all(isinstance(x, Tensor | None) for x in found):
            raise ArgumentTypeError(
                f"{self.name}: expected backward to return a tensor or None for each of the "
                f"{len(inputs)} inputs, got ({', '.join(type(x).__name__ for x in found)})"
            )
        return found


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, definition: Definition, run: Callable[..., Any], *inputs: Any) -> Any:
        result = run(*inputs)
        saved = [*inputs, *result] if type(result) is tuple else [*inputs, result]
        ctx.definition, ctx.numbers = definition, {}
        for i, x in enumerate(inputs):
            if not isinstance(x, Tensor):
                saved[i], ctx.numbers[i] = None, x
        ctx.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        inputs = tuple(ctx.numbers.get(i, saved[i]) for i in range(len(needs)))
        grads = tuple(grad.to_dense() for grad in grads)
        found = ctx.definition.gradients(grads, inputs, saved[len(inputs) :])
        return None, None, *(x if needed else None for x, needed in zip(found, needs, strict=True))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ArgumentError(f"{ctx.definition.name}: forward-mode gradients are not supported")


recorded: Any = super(torch.autograd.Function, _Recorded).apply  # without the wrapper in Python
"""`recorded(definition, run, *inputs)` is `run(*inputs)`, with a node in autograd's graph."""
