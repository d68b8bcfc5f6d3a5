"""Finds a call's route: the last one, a cached one, one for its class of sizes, or a new one."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import interop
from ..backends.base import Backend
from ..backends.common.errors import ArgumentError
from ..backends.common.memo import Memo
from ..backends.common.spec import TensorSpec
from ..backends.runtime.cuda_array import spec_in_bytes
from ..core import checks, planning, runtime_sizes
from ..core.config import Config, as_config
from ..interop import readers, stream_handle
from ..tuning import results, tuner
from . import loans, operands
from .route import Route, new_route
from .traces import Traces

if TYPE_CHECKING:
    from ..base import Operator

_calls = Backend.calls
_find, _touch = _calls.find, _calls.touch
_classes: Memo[Traces[Route]] = _calls.follower(Memo(1024))
# os.environ.get takes a tenth of a launch's time. This is the dictionary behind it.
variable = os.environ._data.get  # type: ignore[attr-defined]


class _Options(NamedTuple):
    """With `inputs` None, the arrays must be all the operands, and on a device."""

    inputs: int | None
    backend: Any
    mode: Any
    config: Any
    default_mode: Any
    cache_folder: Any


def find(
    op: Operator,
    inputs: int | None,
    arrays: Sequence[Any],
    stream: Any,
    backend: Any,
    mode: Any,
    config: Any,
) -> tuple[Route | None, list[int]]:
    """The route for device arrays, and their addresses. None for host or borrowed ones."""
    options = inputs, backend, mode, config, variable(b"OPKIT_TUNING"), variable(b"OPKIT_CACHE_DIR")
    # An operator mostly meets the arrays that it met last. Seeing that is cheaper than hashing.
    last_options, last_entry, match = op._last_call
    if options == last_options and (pointers := match(arrays)) and (entry := last_entry()):
        try:
            _touch(entry)
            return entry.value, pointers
        except KeyError:
            pass
    return _look_up(op, arrays, stream, options)


def _read(arrays: Sequence[Any]) -> tuple[list[int], list[Any]]:
    pointers, forms = [], []
    for array in arrays:
        pointer, form = readers[type(array)](array)
        pointers.append(pointer)
        forms.append(form)
    return pointers, forms


def _look_up(
    op: Operator, arrays: Sequence[Any], stream: Any, options: tuple[Any, ...]
) -> tuple[Route | None, list[int]]:
    try:
        pointers, forms = _read(arrays)
        if entry := _find((op, options, *forms)):
            _touch(entry)
            if match := entry.value.matcher(arrays):
                vars(op)["_last_call"] = options, weakref.ref(entry), match
            return entry.value, pointers
    except (KeyError, TypeError, RuntimeError):
        pass  # a new type of array, or something wrong that the checks will name
    else:
        class_key, sizes = _class_of(op, options, forms)
        if (traces := _classes.peek(class_key)) and (found := traces.find(sizes)):
            route, measures = found
            if op.runtime_sizes or not results.may_exist(op, route.backend):
                return _keep(op, options, forms, route.resized(*measures)), pointers
    asked = _Options(*options)
    if not (asked.config is None or isinstance(asked.config, Config)):
        return _look_up(op, arrays, stream, tuple(asked._replace(config=as_config(asked.config))))
    return _plan(op, arrays, stream, asked)


def _keep(op: Operator, options: Any, forms: Sequence[Any], route: Route) -> Route:
    # The garbage collector forgets plain tuples of numbers, but never a torch.Size. The more that
    # it has to track, the more often it stops to walk all of the process's objects.
    kept: Route = _calls.put((op, options, *[(tuple(x[0]), *x[1:]) for x in forms]), route)
    return kept


def _class_of(op: Operator, options: Any, forms: Sequence[Any]) -> tuple[Hashable, list[int]]:
    """A key for the calls that differ from this one only in sizes of the same magnitude."""
    fields, sizes = runtime_sizes.split(op)
    key = [fields, options]
    for shape, strides, *rest in forms:
        sizes += *shape, *strides
        key += len(shape), (math.prod(shape) - 1).bit_length(), *rest
    return tuple(key), sizes


def _plan(
    op: Operator, arrays: Sequence[Any], stream: Any, options: _Options
) -> tuple[Route | None, list[int]]:
    """Reads the arrays into specs, checks the specs, and plans."""
    if options.inputs is None:
        checks.count(op, "operands", checks.operands(op), len(arrays))
    kinds = [*map(interop.kind_of, arrays)]
    if loans.are_needed_for(kinds):
        return None, []
    inputs = len(op.inputs) if options.inputs is None else options.inputs
    given = operands.read(op, inputs, arrays, kinds)
    special, specs = operands.specialized(op, given)
    operands.require_writable(special, arrays[inputs:])
    if options.inputs is not None and not any(kinds):
        return None, []
    place = operands.placement(special, arrays, kinds, options.backend)
    lead = next((kind for kind in kinds if kind and kind is not interop.OWN), interop.OWN)
    handle = lead.current_stream(place)() if stream is None else stream_handle(stream, place)
    mode = tuner.as_mode(options.mode)
    pointers, forms = _read(arrays)

    def decide(special: Operator, may_time: bool) -> tuple[Operator, Config]:
        if options.config is None:
            return special._decide(place, mode, may_time)
        return special, planning.valid(special, place.target, options.config)

    if mode in tuner.TIMED_MODES and place.is_capturing(handle):
        # It may have to settle for an untuned config, which later calls must not inherit.
        return new_route(*decide(special, False), place, specs, lead, arrays), pointers
    runs, config = decide(special, True)
    route = new_route(runs, config, place, specs, lead, arrays)

    def plan_again(symbols: list[int]) -> tuple[Route, Any]:
        take = iter(symbols).__next__
        again = runtime_sizes.replaced(op, lambda size: take())
        stand_ins = [_stand_in(*each, take) for each in zip(given, kinds, strict=True)]
        special, specs = operands.specialized(again, stand_ins)
        if op.runtime_sizes:
            runs, chosen = decide(special, False)
        else:  # its tuning key would pin every size, so each call looks for a result instead
            runs, chosen = special, planning.valid(special, place.target, options.config)
        if chosen != config:
            raise ArgumentError(f"it chose {chosen} for stand-ins, and {config} for integers")
        return route.resizable(runs, config, specs)

    class_key, sizes = _class_of(op, options, forms)
    traces = _classes.get(class_key, Traces)
    # Hooks that did not ask for stand-ins meet them only once a size has been seen to change.
    is_due = op.runtime_sizes or (
        traces.has_met_others(sizes) and special is op and not results.may_exist(op, place)
    )
    if is_due and not place.checking:  # which needs each size's extents
        traces.add(sizes, plan_again)
    return _keep(op, options, forms, route), pointers


def _stand_in(given: Any, kind: interop.Kind | None, take: Callable[[], int]) -> Any:
    """A spec with symbolic sizes, in the order of the reader's shape and strides."""
    if kind is None:
        return given
    shape, strides = [take() for _ in given.shape], [take() for _ in given.shape]
    make = spec_in_bytes if kind.strides_in_bytes else TensorSpec
    return make(shape, given.dtype, strides, given.alignment)
