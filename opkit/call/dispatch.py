"""The ways to call an operator. A repeated call is one look-up, pointer patching and the launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import interop
from ..backends.base import Backend
from ..backends.common.errors import ArgumentError
from ..backends.registry import as_backend
from ..backends.runtime.array import as_host_array
from ..backends.runtime.stream import Stream
from ..core import checks, planning
from ..core.config import Config
from ..core.operand import Operand
from ..core.scalar import Scalar
from ..interop import readers, stream_handle
from ..tuning import tuner
from . import loans
from .routing import find

if TYPE_CHECKING:
    from ..base import Operator


def as_outputs(out: Any) -> tuple[Any, ...]:
    return tuple(out) if isinstance(out, tuple | list) else () if out is None else (out,)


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
    outs = (out,) if type(out) in readers else as_outputs(out)
    arrays = inputs + outs
    route, pointers = find(op, len(inputs), arrays, stream, backend, tuning, config)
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
        made = as_outputs(call(op, *loan.views[:count], out=loan.views[count:], **options))
        made = tuple(outs or map(loan.adopt, made))
    return made[0] if len(made) == 1 else made


def _call_on_host(
    op: Operator, inputs: Sequence[Any], outs: Sequence[Any], options: dict[str, Any]
) -> Any:
    op = op.infer(*inputs, *outs)
    stream, asked = options["stream"], options["backend"]
    backend = stream.backend if asked is None and isinstance(stream, Stream) else as_backend(asked)
    for i, first in enumerate(outs):
        if any(np.shares_memory(first, second) for second in outs[:i]):
            what = checks.label(op, op.outputs[i])
            raise ArgumentError(f"{what}: expected memory of its own, got another output's")

    def upload(operand: Operand, host: Any, read: bool = True) -> Any:
        if isinstance(operand, Scalar):
            return host
        if interop.uploads_transposed(host):
            return upload(operand, host.T, read).T
        if read:
            return backend.to_device(as_host_array(checks.label(op, operand), host))
        return backend.empty(host.shape, host.dtype)

    results = [upload(o, out, o.read) for o, out in zip(op.outputs, outs, strict=False)]
    declared = () if outs else op.outputs
    results += [backend.empty(operand.spec.shape, operand.spec.dtype) for operand in declared]
    options["backend"] = backend
    call(op, *map(upload, op.inputs, inputs), out=results, **options)
    hosts = [r.numpy() if r.spec.is_contiguous else r.T.numpy().T for r in results]
    for out, host in zip(outs, hosts, strict=False):
        out[...] = host
    answer = tuple(outs or hosts)
    return answer[0] if len(answer) == 1 else answer


def enqueue(
    op: Operator, stream: Any, arrays: tuple[Any, ...], workspace: Any, mode: Any, config: Any
) -> None:
    route, pointers = find(op, None, arrays, stream, None, mode, config)
    if route is None or (workspace is not None and loans.are_needed((*arrays, workspace))):
        with loans.Loan(op, (*arrays, workspace), len(op.inputs), stream) as loan:
            return enqueue(op, stream, loan.views[:-1], loan.views[-1], mode, config)
    kind = route.kind
    if workspace is not None:
        theirs = route.check_workspace(workspace, arrays, pointers)
        kind = theirs if kind is interop.OWN else kind
    handle = route.current_stream() if stream is None else stream_handle(stream, route.backend)
    with kind.moved_to(route.backend, handle, (*arrays, workspace)):
        route.run(arrays, arrays[route.inputs :], pointers, handle, workspace)


def prepare(op: Operator, backend: Backend, mode: Any) -> Config:
    config = tuner.choose(op, backend, tuner.as_mode(mode), may_time=True)
    planning.plan(op, backend, config)
    return config
