"""The ways to call an operator. A repeated call is one look-up, pointer patching and the launch."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import checks, interop, loans, planning, tuning
from .backends.base import Backend
from .backends.errors import ArgumentError, ArgumentTypeError
from .backends.registry import as_backend
from .backends.stream import Stream
from .config import Config, as_config
from .interop import readers, stream_handle
from .route import Route, RouteWithScalars, uses
from .scalar import Scalar

if TYPE_CHECKING:
    from .base import Operator

_known = Backend.calls.peek
# os.environ.get takes a tenth of a launch's time. This is the dictionary behind it.
_variable = os.environ._data.get  # type: ignore[attr-defined]


def _outputs(out: Any) -> tuple[Any, ...]:
    return tuple(out) if isinstance(out, tuple | list) else () if out is None else (out,)


def _read(arrays: Sequence[Any], key: list[Hashable]) -> list[int]:
    pointers = []
    for array in arrays:
        pointer, layout = readers[type(array)](array)
        pointers.append(pointer)
        key.append(layout)
    return pointers


def _find(
    op: Operator,
    inputs: int | None,
    arrays: Sequence[Any],
    stream: Any,
    backend: Any,
    mode: Any,
    config: Any,
) -> tuple[Route | None, list[int]]:
    """The route for device arrays, and their addresses. None for host or borrowed ones.

    With `inputs` None, `arrays` must be all the operands, and on a device.
    """
    options = (
        inputs,
        backend,
        mode,
        config,
        _variable(b"OPKIT_TUNING"),
        _variable(b"OPKIT_CACHE_DIR"),
    )
    # An operator mostly meets the layouts that it met last. Seeing that is cheaper than hashing.
    last_options, last_route, match = op._last_call
    if options == last_options and (pointers := match(arrays)) and (route := last_route()):
        return route, pointers
    return _look_up(op, arrays, stream, options)


def _look_up(
    op: Operator, arrays: Sequence[Any], stream: Any, options: tuple[Any, ...]
) -> tuple[Route | None, list[int]]:
    inputs, backend, mode, config, *settings = options
    key = [op, options]
    try:
        pointers = _read(arrays, key)
        if route := _known(tuple(key)):
            if route.match:
                vars(op)["_last_call"] = options, weakref.ref(route), route.match
            return route, pointers
    except (KeyError, TypeError, RuntimeError):
        pass  # a new type of array, or something wrong that the checks will name

    if not (config is None or isinstance(config, Config)):
        return _look_up(op, arrays, stream, (inputs, backend, mode, as_config(config), *settings))
    if inputs is None:
        checks.count(op, "operands", checks.operands(op), len(arrays))
    if loans.are_needed(arrays):
        return None, []
    specs = checks.call(op, len(op.inputs) if inputs is None else inputs, arrays)
    if inputs is not None and not any(map(interop.kind_of, arrays)):
        return None, []
    place = checks.placement(op, arrays, backend)
    key = [op, options]
    pointers = _read(arrays, key)

    kinds = map(interop.kind_of, arrays)
    kind = next((k for k in kinds if k and k is not interop.OWN), interop.OWN)
    handle = kind.current_stream(place)() if stream is None else stream_handle(stream, place)
    capturing, mode = place.is_capturing(handle), tuning.as_mode(mode)
    special = op.specialize(*specs)

    def build() -> Route:
        if config is None:
            runs, chosen = special._decide(place, mode, may_time=not capturing)
        else:
            runs, chosen = special, planning.valid(special, place.target, config)
        has_scalars = any(isinstance(operand, Scalar) for operand in runs.inputs)
        return (RouteWithScalars if has_scalars else Route)(
            runs, place, chosen, specs, kind, arrays
        )

    # A capture may have settled for an untuned config, which later calls must not inherit.
    return build() if capturing else Backend.calls.get(tuple(key), build), pointers


def call(
    op: Operator,
    *inputs: Any,
    out: Any = None,
    stream: Any = None,
    backend: Backend | str | None = None,
    tuning: str | None = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Run the operator. Returns the output, or a tuple of them, of the inputs' kind."""
    outs = (out,) if type(out) in readers else _outputs(out)
    arrays = inputs + outs
    route, pointers = _find(op, len(inputs), arrays, stream, backend, tuning, config)
    if route is None:
        indirect = _call_on_loan if loans.are_needed(arrays) else _call_on_host
        options = {"stream": stream, "backend": backend, "tuning": tuning, "config": config}
        return indirect(op, inputs, outs, options)
    if stream is None:
        outs = route.run(arrays, outs, pointers, route.current_stream(), None)
    else:
        handle = stream_handle(stream, route.backend)
        with route.kind.moved_to(route.backend, handle, arrays):
            outs = route.run(arrays, outs, pointers, handle, None)
    return outs[0] if len(outs) == 1 else outs


def _call_on_loan(
    op: Operator, inputs: Sequence[Any], outs: Sequence[Any], options: dict[str, Any]
) -> Any:
    count = len(inputs)
    with loans.Loan(op, (*inputs, *outs), count, options["stream"], options["backend"]) as loan:
        # No variable may hold a view, or its memory could not go back when the loan ends.
        made = _outputs(call(op, *loan.views[:count], out=loan.views[count:], **options))
        made = tuple(outs or map(loan.adopt, made))
    return made[0] if len(made) == 1 else made


def _call_on_host(
    op: Operator, inputs: Sequence[Any], outs: Sequence[Any], options: dict[str, Any]
) -> Any:
    stream, asked = options["stream"], options["backend"]
    backend = stream.backend if asked is None and isinstance(stream, Stream) else as_backend(asked)
    for i, first in enumerate(outs):
        if any(np.shares_memory(first, second) for second in outs[:i]):
            what = checks.label(op, op.outputs[i])
            raise ArgumentError(f"{what}: expected memory of its own, got another output's")

    def upload(host: Any, read: bool = True) -> Any:
        if interop.uploads_transposed(host):
            return upload(host.T, read).T
        return backend.to_device(host) if read else backend.empty(host.shape, host.dtype)

    results = [upload(out, operand.read) for out, operand in zip(outs, op.outputs, strict=False)]
    declared = () if outs else checks.inferred(op, inputs).outputs
    results += [backend.empty(operand.spec.shape, operand.spec.dtype) for operand in declared]
    by_value = {i for i, operand in enumerate(op.inputs) if isinstance(operand, Scalar)}
    uploaded = tuple(x if i in by_value else upload(x) for i, x in enumerate(inputs))
    options["backend"] = backend
    call(op, *uploaded, out=results, **options)
    hosts = [r.numpy() if r.spec.is_contiguous else r.T.numpy().T for r in results]
    for out, host in zip(outs, hosts, strict=False):
        out[...] = host
    answer = tuple(outs or hosts)
    return answer[0] if len(answer) == 1 else answer


def enqueue(
    op: Operator, stream: Any, arrays: tuple[Any, ...], workspace: Any, mode: Any, config: Any
) -> None:
    route, pointers = _find(op, None, arrays, stream, None, mode, config)
    if route is None or (workspace is not None and loans.are_needed((*arrays, workspace))):
        with loans.Loan(op, (*arrays, workspace), len(op.inputs), stream) as loan:
            return enqueue(op, stream, loan.views[:-1], loan.views[-1], mode, config)
    kind = route.kind
    if workspace is not None:
        theirs = route.check_workspace(workspace, pointers)
        kind = theirs if kind is interop.OWN else kind
    handle = route.current_stream() if stream is None else stream_handle(stream, route.backend)
    with kind.moved_to(route.backend, handle, (*arrays, workspace)):
        route.run(arrays, arrays[route.inputs :], pointers, handle, workspace)


def prepare(op: Operator, backend: Backend, mode: Any) -> Config:
    config = tuning.choose(op, backend, tuning.as_mode(mode), may_time=True)
    planning.plan(op, backend, config)
    return config


class BoundCall:
    """An operator tied to its arrays, which it keeps alive. Call it to launch.

    The first launch on a stream other than torch's current one waits for that one. Later launches
    there do not: ordering them against torch's work is the caller's part, as for any raw kernel.
    Nor does it notice a tensor that moves, as by `resize_`, or tell autograd of its writes.
    """

    def __init__(
        self, op: Operator, inputs: tuple[Any, ...], out: Any, stream: Any, mode: Any, config: Any
    ) -> None:
        if out is None:
            raise ArgumentTypeError(f"{type(op).__name__}: bind needs out=, got None")
        checks.count(op, "inputs", op.inputs, len(inputs))
        arrays = inputs + _outputs(out)
        if loans.are_needed(arrays):
            with loans.Loan(op, arrays, len(inputs), stream) as loan:
                arrays = loan.views
        route, self._pointers = _find(op, None, arrays, stream, None, mode, config)
        assert route
        if stream is not None:
            stream_handle(stream, route.backend)
        # A copy, so that the cache can still drop its own when a tuning result outdates it.
        self._route, self._stream, self._out = copy.copy(route), stream, out
        self._arrays = tuple(kind.hold(a) if (kind := interop.kind_of(a)) else a for a in arrays)
        if isinstance(route, RouteWithScalars):
            route.encode(arrays, self._pointers)
        self._needs_copies = route.needs_copies(self._pointers)
        self._replays: dict[int, Callable[[], None]] = {}

    def __call__(self, stream: Any = None) -> Any:
        route = self._route
        if stream is None:
            stream = self._stream
        handle = route.current_stream() if stream is None else stream_handle(stream, route.backend)
        if replay := self._replays.get(handle):
            replay()
        else:
            with route.kind.moved_to(route.backend, handle, self._arrays):
                self._launch_first(handle)
        return self._out

    def _launch_first(self, stream: int) -> None:
        route = self._route
        if self._needs_copies:
            route.run_with_scratch(list(self._arrays), list(self._pointers), stream, None)
            return
        workspace = route.backend.pool.allocate(route.workspace_bytes, stream)
        pointers = [*self._pointers, workspace.pointer]
        used = uses(self._arrays, route.inputs) + [(workspace, True)] * bool(workspace.nbytes)
        route.plan.run(pointers, stream, used)
        self._replays[stream] = route.plan.replayer(pointers, stream, used)
