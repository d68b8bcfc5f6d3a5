"""Repeats the launches of a function of `custom_op`s, without its Python.

In decoding, the host takes longer over a layer's checks, look-ups and allocations than the device
over its kernels. So the second call with tensors of some forms is recorded, and later ones only
allocate and launch. A call that cannot be recorded runs the function as it is.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from ...backends.base import Backend
from ...backends.common.memo import Memo
from ...backends.common.numbers import ceil_div
from ...backends.runtime.plan import Plan
from ...call.dispatch import as_outputs
from ...call.route import RouteWithScalars
from ...call.routing import find, variable
from ..autograd import PLAIN
from ..product_plans import TENSORS, allocator

_ALIGNMENT = 256  # of each array in the scratch memory
_RESULT, _SCRATCH, _ZERO = -3, -2, -1  # the bases that follow the inputs' addresses

Place = tuple[int, int]
"""The index of a base address, and an offset. A scalar's bits are an offset from zero."""

recordings: dict[int, Recording] = {}
"""By thread. `custom_op` gives its calls to the one that is here."""


class Recording:
    """What a function launched, and where each array came from."""

    def __init__(self, pointers: Sequence[int]) -> None:
        self._places = {pointer: (i, 0) for i, pointer in enumerate(pointers)}
        self._steps: list[tuple[Plan, Any, list[Place]]] = []
        self._made: dict[int, Tensor] = {}  # kept, so that no address is used twice
        self._scratch_bytes = 0
        self._is_whole = len(self._places) == len(pointers)

    def call(self, run: Any, inputs: Sequence[Any]) -> Any:
        """`run(*inputs)`, where `run` is an operator's `__call__`."""
        route, pointers = find(run.__self__, len(inputs), inputs, None, None, None, None)
        result = run(*inputs)
        made = {x.data_ptr(): x for x in as_outputs(result)}
        if route is None or route.needs_copies((*inputs, *made.values()), [*pointers, *made]):
            self._is_whole = False
            return result
        if isinstance(route, RouteWithScalars):
            route.encode(inputs, pointers)
        pairs = zip(inputs, pointers, strict=True)
        places = [self._place(at) if isinstance(x, Tensor) else (_ZERO, at) for x, at in pairs]
        outputs = {at: self._reserve(x.nbytes) for at, x in made.items()}
        places += *outputs.values(), self._reserve(route.workspace_bytes)
        self._places |= outputs
        self._made |= made
        self._steps.append((route.plan, route.sizes, places))
        self._current_stream = route.current_stream
        # A capture cannot tune, and later calls must not inherit the config that it settled for.
        self._is_whole &= not route.backend.is_capturing(route.current_stream())
        return result

    def _place(self, pointer: int) -> Place:
        self._is_whole &= pointer in self._places
        return self._places.get(pointer, (_ZERO, 0))

    def _reserve(self, nbytes: int) -> Place:
        start = self._scratch_bytes
        self._scratch_bytes += ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT
        return (_SCRATCH, start) if nbytes else (_ZERO, 0)

    def replayer(self, result: Tensor) -> Callable[[list[int]], Tensor] | None:
        """A function of the inputs' addresses, if the steps alone made `result`."""
        made = self._made.get(result.data_ptr())
        if not self._is_whole or made is None or 0 in self._places or made.nbytes != result.nbytes:
            return None
        # The result gets memory of its own, and the arrays after it close the gap.
        _, start = self._places[result.data_ptr()]
        gap = ceil_div(made.nbytes, _ALIGNMENT) * _ALIGNMENT

        def moved(base: int, offset: int) -> Place:
            if base != _SCRATCH or offset < start:
                return base, offset
            return (_RESULT, 0) if offset == start else (base, offset - gap)

        steps = [(plan, sizes, [moved(*x) for x in places]) for plan, sizes, places in self._steps]
        allocate, current_stream = allocator(result.device), self._current_stream
        of_result = tuple(result.shape), result.stride(), result.dtype
        of_scratch = (self._scratch_bytes - gap,), (1,), torch.uint8

        def replay(bases: list[int]) -> Tensor:
            out, scratch, stream = allocate(*of_result), allocate(*of_scratch), current_stream()
            bases += out.data_ptr(), scratch.data_ptr(), 0
            for plan, sizes, places in steps:
                plan.run([bases[base] + offset for base, offset in places], stream, (), sizes)
            return out

        return replay


def is_intercepted() -> bool:
    """Whether a mode, a tracer or forward-mode autograd must see each operator."""
    return bool(_len_torch_dispatch_stack() or _is_tracing() or forward_ad._current_level >= 0)


def replayed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a `function` of hashable settings, and then of tensors or None.

    What it launches must follow from the settings and the tensors' forms, and not their values.
    """
    # False after one call, and the function itself if it could not be recorded.
    known: Memo[Any] = Backend.calls.follower(Memo(256))

    def record(key: Any, pointers: list[int], arguments: Sequence[Any]) -> Tensor:
        recordings[threading.get_ident()] = recording = Recording(pointers)
        try:
            result = function(*arguments)
        finally:
            del recordings[threading.get_ident()]
        if entry := known.find(key):
            entry.value = recording.replayer(result) or function
        return result

    @functools.wraps(function)
    def run(settings: Any, *tensors: Tensor | None) -> Tensor:
        if (
            torch.compiler.is_compiling()
            or is_intercepted()
            or _are_functorch_transforms_active()
            or torch._C._is_any_autocast_enabled()
        ):
            return function(settings, *tensors)
        parts, pointers = [settings, variable(b"OPKIT_TUNING"), variable(b"OPKIT_CACHE_DIR")], []
        for x in tensors:
            form: Any = None
            if x is not None:
                if type(x) not in PLAIN or x.is_nested or x.layout is not torch.strided:
                    return function(settings, *tensors)
                pointer, form = TENSORS.read(x)
                if form[-1]:  # it needs a gradient, or has no plain memory
                    return function(settings, *tensors)
                pointers.append(pointer)
            parts.append(form)
        replay = known.peek(key := tuple(parts))
        if replay is None:
            known.put(key, False)
        elif replay is False:
            return record(key, pointers, (settings, *tensors))
        elif replay is not function:
            result: Tensor = replay(pointers)
            return result
        return function(settings, *tensors)

    return run
