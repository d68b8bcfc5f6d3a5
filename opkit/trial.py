"""Runs and verifies the tuner's candidates on scratch data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .backends.array import DeviceArray
from .backends.base import Backend
from .backends.launch import Launch, Pointer
from .backends.plan import Plan
from .backends.spec import HostArray, ceil_div
from .operand import Verdict, reason_of
from .verification import random_array

if TYPE_CHECKING:
    from .base import Operator

_POISON = 0xFF  # NaN in every float type
_FINGERPRINT = """#include "opkit/fingerprint.h"
using opkit::int64, opkit::uint64;
extern "C" __global__ void fingerprint(const uint64* words, int64 count, uint64* total) {
  opkit::fingerprint(words, count, total);
}
"""


def _poison(array: DeviceArray) -> None:
    if array.allocation.nbytes:
        array.backend.fill(array.allocation.pointer, _POISON, array.allocation.nbytes, 0)


def _one_or_all(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


class Trial:
    """One sample on the device, laid out as the operator expects."""

    def __init__(
        self, op: Operator, backend: Backend, sample: Sequence[HostArray], rng: np.random.Generator
    ) -> None:
        self._op, self._backend = op, backend
        self._arrays = [DeviceArray.allocate(backend, spec) for spec in op.specs.values()]
        self._inputs, self._outputs = self._arrays[: len(op.inputs)], self._arrays[len(op.inputs) :]
        self._sample = list(sample)
        self._old = [random_array(rng, o.spec) if o.read else None for o in op.outputs]
        self._old_on_device = [None if old is None else backend.to_device(old) for old in self._old]
        self._totals = backend.empty(len(self._arrays), "uint64")
        self._hasher = Plan(backend, _FINGERPRINT, self._hash_launches(), self._hash_names())
        self._verdicts: dict[tuple[int, ...], Verdict] = {}
        self._upload()

    def _hash_names(self) -> list[str]:
        return [*map(str, range(len(self._arrays))), "totals"]

    def _hash_launches(self) -> list[Launch]:
        launches = []
        for i, array in enumerate(self._arrays):
            words = array.allocation.nbytes // 8
            blocks = min(ceil_div(words, 1024), 8 * self._backend.target.processors)
            arguments = Pointer(str(i)), np.int64(words), Pointer("totals", 8 * i)
            launches.append(Launch("fingerprint", blocks, 256, arguments))
        return launches

    def _fingerprints(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the inputs, and those of the outputs."""
        self._backend.fill(self._totals.pointer, 0, self._totals.spec.nbytes, 0)
        starts = [array.allocation.pointer for array in self._arrays]
        self._hasher.run([*starts, self._totals.pointer], 0)
        totals = tuple(self._totals.numpy().tolist())
        return totals[: len(self._inputs)], totals[len(self._inputs) :]

    def _upload(self) -> None:
        for i, array in enumerate(self._inputs):
            _poison(array)
            array.copy_from(self._sample[i])
            if array.spec.may_overlap_itself:  # then only some of the values could be kept
                self._sample[i] = array.numpy()
        self._intact = self._fingerprints()[0]

    def runner(self, plan: Plan, workspace: DeviceArray) -> Callable[[], None]:
        pointers = [array.pointer for array in (*self._arrays, workspace)]
        return functools.partial(plan.run, pointers, 0)

    def check(self, plan: Plan, workspace: DeviceArray) -> Verdict:
        """Run the plan. A result that has been judged before is not downloaded again."""
        _poison(workspace)
        for output, old in zip(self._outputs, self._old_on_device, strict=True):
            _poison(output)
            if old is not None:
                output.copy_from(old)
        self.runner(plan, workspace)()
        inputs, outputs = self._fingerprints()
        if inputs != self._intact:
            self._upload()
            return Verdict("it wrote to an input")
        if outputs not in self._verdicts:
            result = _one_or_all([output.numpy() for output in self._outputs])
            old = _one_or_all(self._old) if any(o.read for o in self._op.outputs) else None
            verdict = self._op.verify(result, *self._sample, out=old)
            self._verdicts[outputs] = Verdict(None if verdict else reason_of(verdict))
        return self._verdicts[outputs]
