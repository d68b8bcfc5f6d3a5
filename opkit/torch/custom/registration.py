"""Definitions in torch's dispatcher, which is where tracers and tensor subclasses meet them.

Only a call tells which inputs are numbers and how many outputs there are, so all names have one
schema: input i is the tensor `x{i}` or the number `n{i}`. A name is thus registered only once, and
the argument `definition` tells its definitions apart. It is a token, and then the call's options as
the items of a dictionary.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import keyword
import re
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...backends.common.errors import ArgumentError
from ...call.dispatch import as_outputs
from .. import readings
from ..autograd import DEVICE_KEYS
from .definition import Backward, Definition, forms_of, recorded

MOST_INPUTS = 16
_NUMBERS = tuple(f"n{i}" for i in range(MOST_INPUTS))
# Saved programs hold this schema, so it must stay.
_SCHEMA = '({}, *, {}, str definition="") -> Tensor[]'.format(
    ", ".join(f"Tensor? x{i}=None" for i in range(MOST_INPUTS)),
    ", ".join(f"Scalar? {name}=None" for name in _NUMBERS),
)
_TOKEN = 12  # characters
_NAME = re.compile(r"([A-Za-z_]\w*)::([A-Za-z_]\w*)", re.ASCII)


def split(inputs: Sequence[Any]) -> tuple[list[Tensor | None], dict[str, Any]]:
    """The inputs as the schema takes them."""
    tensors = [x if isinstance(x, Tensor) else None for x in inputs]
    return tensors, {_NUMBERS[i]: x for i, x in enumerate(inputs) if not isinstance(x, Tensor)}


def _joined(tensors: Sequence[Any], numbers: dict[str, Any]) -> Sequence[Any]:
    inputs = [*tensors]
    if numbers:
        inputs += [None] * (MOST_INPUTS - len(inputs))
        inputs = [numbers.get(name, x) for name, x in zip(_NUMBERS, inputs, strict=True)]
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs


@functools.lru_cache(256)
def _options(text: str) -> dict[str, Any]:
    return dict(ast.literal_eval(f"{{{text}}}"))


def _launch(definition: Definition, inputs: Sequence[Any]) -> list[Tensor]:
    has_boxes = any(isinstance(x, Tensor) and x.is_cpu for x in inputs)
    if has_boxes and any(isinstance(x, Tensor) and readings.is_capturing(x) for x in inputs):
        raise ArgumentError(
            f"{definition.name}: a CUDA graph would keep the present value of a CPU tensor; "
            "pass a number, or compile without CUDA graphs"
        )
    if torch.is_grad_enabled():  # autograd has had its turn
        inputs = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in inputs]
    return [*as_outputs(definition.runner(*forms_of(inputs))(*inputs))]


class Registered:
    """One name, and all the definitions that it has had."""

    def __init__(self, namespace: str, name: str) -> None:
        self._definitions: dict[str, Definition] = {}
        library: Any = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
        library.define(name + _SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
        self._library = library  # whose end would unregister it all
        self.overload = getattr(getattr(torch.ops, namespace), name).default
        library.impl(name, self._kernel(_launch), "CompositeExplicitAutograd")
        library.impl(name, self._kernel(self._run_autograd), "Autograd", with_keyset=True)
        torch.library.register_fake(
            self.overload, self._kernel(Definition.fake_outputs), lib=library
        )

    def add(self, definition: Definition, *functions: Any) -> str:
        """Returns its `definition` argument, a digest of the functions' own code."""
        code = [_text(getattr(function, "__code__", None)) for function in functions]
        token = hashlib.sha256(repr((len(self._definitions), code)).encode()).hexdigest()[:_TOKEN]
        self._definitions[token] = self._definitions[""] = definition
        return token

    def _kernel(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(*arguments: Any, definition: str = "", **numbers: Any) -> Any:
            # A program that another process saved gets the latest.
            found = self._definitions.get(definition[:_TOKEN]) or self._definitions[""]
            if len(definition) > _TOKEN:
                found = found.given(_options(definition[_TOKEN:]))
            if arguments and type(arguments[0]) is torch._C.DispatchKeySet:
                return run(found, _joined(arguments[1:], numbers), arguments[0], definition)
            return run(found, _joined(arguments, numbers))

        return kernel

    def _run_autograd(
        self, definition: Definition, inputs: Sequence[Any], keys: Any, token: str
    ) -> Sequence[Tensor]:
        below = keys & torch._C._after_autograd_keyset

        def run(*inputs: Any) -> tuple[Tensor, ...]:
            # A compiled graph comes this way, and need not pay for dispatching again.
            if below.highestPriorityTypeId() in DEVICE_KEYS:
                return tuple(_launch(definition, inputs))
            tensors, numbers = split(inputs)
            with torch._C._AutoDispatchBelowAutograd():
                return tuple(self.overload.redispatch(below, *tensors, **numbers, definition=token))

        learns = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
        if learns or forward_ad._current_level >= 0:  # a tangent is refused, and not dropped
            return [*recorded(definition, run, *inputs)]
        return [*run(*inputs)]


def _text(code: Any) -> Any:
    """What of a function's code stays the same from one process to the next."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [*map(_text, code.co_consts)]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)


@functools.cache
def registered(name: str) -> Registered:
    parts = _NAME.fullmatch(name)
    if not parts or any(map(keyword.iskeyword, parts.groups())):
        raise ArgumentError(
            f'name: expected two identifiers, as in "mine::softmax", got {name!r:.80}'
        )
    try:
        if not hasattr(getattr(torch.ops, parts[1]), parts[2]):
            return Registered(*parts.groups())
    except (AttributeError, RuntimeError, ValueError) as error:
        raise ArgumentError(f"name: torch refuses {name}: {error}") from None
    raise ArgumentError(f"name: torch already has a {name} that custom_op did not define")


def _refuse(grad: Tensor, input: Tensor, name: str) -> Tensor:
    raise ArgumentError(f"{name} has no gradient; give custom_op a backward, or detach its inputs")


# torch.compile traces a backward pass that may never run, so the error has to wait in the graph.
_missing = torch.library.custom_op("opkit::missing_backward", _refuse, mutates_args=())
_missing.register_fake(lambda grad, input, name: torch.empty_like(input))


def missing_backward(name: str) -> Backward:
    def backward(
        grad: Any, inputs: tuple[Any, ...], output: Any, /, **options: Any
    ) -> list[Tensor | None]:
        grad = next(x for x in as_outputs(grad) if x is not None and x.is_floating_point())
        return [_missing(grad, x, name) if isinstance(x, Tensor) else None for x in inputs]

    return backward
