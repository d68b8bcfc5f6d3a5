"""The function that `custom_op` returns. Eager calls go round the dispatcher, which is slow."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active
from torch.compiler import is_dynamo_compiling

from ...backends.common.errors import ArgumentError, ArgumentTypeError
from ...base import Operator
from ..autograd import PLAIN
from .definition import NUMBERS, Backward, Definition, check_option, recorded
from .registration import MOST_INPUTS, missing_backward, registered, split
from .replay import is_intercepted, recordings


def custom_op(
    name: str, make: Callable[..., Operator], *, backward: Backward | None = None
) -> Callable[..., Any]:
    """An operator as a function of tensors and numbers, for autograd and `torch.compile`.

    `make` gets a `TensorSpec` for each tensor and the type of each number, and returns the
    operator. `backward(grad, inputs, output)` returns a gradient or None for each input. With
    several outputs, `grad` and `output` are tuples. Both also get a call's keywords.
    """
    if not isinstance(name, str):
        raise ArgumentTypeError(f'name: expected text such as "mine::softmax", got {name!r:.80}')
    if not callable(make) or isinstance(make, Operator):
        raise ArgumentTypeError(
            f"make: expected a function that returns an operator, got {make!r:.80}"
        )
    if not (backward is None or callable(backward)):
        raise ArgumentTypeError(f"backward: expected a function or None, got {backward!r:.80}")
    entry = registered(name)
    definition = Definition(name, make, backward or missing_backward(name))
    token, overload = entry.add(definition, make, backward), entry.overload

    def dispatched(inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if len(inputs) > MOST_INPUTS:
            raise ArgumentError(f"{name}: can trace {MOST_INPUTS} inputs, got {len(inputs)}")
        for x in inputs:
            if not isinstance(x, (Tensor, *NUMBERS)):
                raise ArgumentTypeError(f"{name}: expected tensors and numbers, got {type(x)}")
            if isinstance(x, Tensor) and x.is_nested:
                raise ArgumentTypeError(f"{name}: expected dense tensors, got a nested one")
        tensors, numbers = split([_guarded(x) if isinstance(x, float) else x for x in inputs])
        text = ""
        for key, value in options.items():
            fixed = _fixed(value)
            check_option(name, key, fixed)
            text += f"{key!r}:{fixed!r},"
        outputs = overload(*tensors, **numbers, definition=token + text)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def function(*inputs: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            return dispatched(inputs, options)
        if _are_functorch_transforms_active():
            raise ArgumentError(f"{name}: torch.vmap and torch.func are not supported")
        if is_intercepted():
            return dispatched(inputs, options)
        forms: list[Any] = []
        learns = False
        for x in inputs:
            if type(x) in PLAIN and not x.is_nested:
                forms.append((x.shape, x.dtype))
                learns = learns or x.requires_grad
            elif isinstance(x, Tensor):
                return dispatched(inputs, options)
            else:
                forms.append(type(x))
        chosen = definition.given(options) if options else definition
        run = chosen.runner(*forms)
        try:
            if learns and is_grad_enabled():
                return recorded(chosen, run, *inputs)
            if recordings and (recording := recordings.get(get_ident())):
                return recording.call(run, inputs)
            return run(*inputs)
        except ArgumentError:
            if not any(map(_lacks_values, inputs)):
                raise
        return dispatched(inputs, options)

    function.__name__ = function.__qualname__ = name.partition("::")[2]
    return function


def _guarded(number: float) -> Any:
    """With no guard, Inductor can run the graph of one value of a symbolic float for another."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

    return guard_scalar(number)


def _fixed(option: Any) -> Any:
    """Dynamo makes a symbol of an integer that has changed."""
    if type(option) is tuple:
        return tuple(map(_fixed, option))
    return _guarded(option) if type(option) is int else option


def _lacks_values(x: Any) -> bool:
    """Whether it is a tensor that only the dispatcher can make sense of."""
    return isinstance(x, Tensor) and (x.is_meta or x.is_neg() or x._is_zerotensor())
