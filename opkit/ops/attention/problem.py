"""One attention call in its kernels' terms: the host's side of kernels/attention/pass.h."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...backends.common.dtypes import DType
from ...backends.common.numbers import ceil_div
from ...backends.common.spec import TensorSpec
from ...backends.common.symbolic import greater, lesser
from ...backends.runtime.launch import Argument, Launch, Pointer, Struct, TensorMap, integer
from ...codegen.index import divisor, integers
from ...codegen.names import cpp
from ...codegen.scheduler import tile_grid

SMALL_THREADS = 256
_SPAN_LINES, _IN_SPAN, _RANGE_BYTES, _COUNTER_BYTES = 512, 32, 16, 16
_L2_BYTES = 24 << 20  # that the heads in flight may stream
_NULL = np.uint64(0)


class Form(NamedTuple):
    """All that a binary is specific to."""

    dtype: DType
    head_size: int
    block: tuple[int, int]
    masked: bool
    ids: DType | None

    def cpp_type(self) -> str:
        ids = np.dtype(bool) if self.ids is None else self.ids
        return cpp("Form", self.dtype, self.head_size, *self.block, self.masked, ids)


class Roles(NamedTuple):
    """The operands of a pass. `keys` says which side it owns."""

    keys: bool
    own: tuple[str, ...]
    other: tuple[str, str]
    results: tuple[str, ...]


FORWARD = Roles(False, ("q",), ("k", "v"), ("out",))
FOR_QUERIES = Roles(False, ("q", "d_out"), ("k", "v"), ("dq",))
FOR_KEYS = Roles(True, ("k", "v"), ("q", "d_out"), ("dk", "dv"))


@dataclass(frozen=True)
class Problem:
    """Query i may meet key j if `low <= j - i <= high`. All `specs` have heads before lines."""

    form: Form
    specs: Mapping[str, TensorSpec]
    low: int
    high: int
    scale: Argument

    @property
    def backward(self) -> bool:
        return "d_out" in self.specs

    @property
    def batch(self) -> int:
        return self.specs["q"].shape[0]

    def heads(self, keys: bool = False) -> int:
        return self.specs["k" if keys else "q"].shape[1]

    def length(self, keys: bool = False) -> int:
        return self.specs["k" if keys else "q"].shape[2]

    @property
    def group(self) -> int:
        return self.heads() // max(self.heads(True), 1)

    @property
    def pitch(self) -> int:
        """Between two heads' statistics. A backward pass reads them 16 bytes at a time."""
        return ceil_div(self.length(), 4) * 4 if self.backward else self.length()

    @property
    def plane(self) -> int:
        return self.batch * self.heads() * self.pitch

    # The workspace holds two counters, each side's ranges of ids, and then statistics or partials.

    def _spans(self, keys: bool) -> int:
        return 0 if self.form.ids is None else ceil_div(self.length(keys), _SPAN_LINES)

    def _ranges(self, keys: bool) -> int:
        return self.batch * self._spans(keys) * (_IN_SPAN + 1)

    @property
    def tail(self) -> int:
        return _COUNTER_BYTES + _RANGE_BYTES * (self._ranges(False) + self._ranges(True))

    def pointer(self, name: str) -> Argument:
        return Pointer(name) if name in self.specs else _NULL

    def _strides(self, name: str) -> Sequence[int]:
        if name not in self.specs:
            return 0, 0, 0, 0
        spec = self.specs[name]
        if name != "mask":
            return spec.strides
        shared = [0 if spec.shape[axis] == 1 else spec.strides[axis] for axis in (0, 1)]
        return *shared, *spec.strides[2:]

    def rows(self, name: str) -> Struct:
        return Struct(self.pointer(name), *integers(np.int64, *self._strides(name)[:3]))

    def tensor_map(self, name: str, lines: int) -> TensorMap:
        shape, strides = self.specs[name].shape, self.specs[name].strides
        steps = tuple(2 * stride for stride in strides[2::-1])
        return TensorMap(name, 2, shape[::-1], steps, (64, lines, 1, 1), 128)

    def statistics_map(self, lines: int) -> TensorMap:
        shape, steps = (self.pitch, self.batch * self.heads(), 2), (4 * self.pitch, 4 * self.plane)
        return TensorMap("workspace", 4, shape, steps, (lines, 1, 2), offset=self.tail)

    def _side(self, keys: bool) -> Struct:
        ids = "k_segments" if keys else "q_segments"
        strides = self._strides("mask")[3 if keys else 2], self._strides(ids)[0]
        start, spans = _COUNTER_BYTES + keys * _RANGE_BYTES * self._ranges(False), self._spans(keys)
        offsets = start + _RANGE_BYTES * self.batch * spans, start
        return Struct(
            *integers(np.int32, self.length(keys), spans),
            *integers(np.int64, *strides),
            self.pointer(ids),
            *(_NULL if self.form.ids is None else Pointer("workspace", at) for at in offsets),
        )

    def tasks(self, keys: bool, rows: int, packed: int = 1) -> int:
        """For tiles of so many `rows`, which `packed` heads share."""
        tiles = ceil_div(packed * self.length(keys), rows)
        return self.batch * (self.heads(keys) // packed) * tiles

    def argument(
        self,
        roles: Roles,
        rows: int,
        scratch: Argument = _NULL,
        packed: int = 1,
        layers: int = 1,
    ) -> Struct:
        """The `Pass`. Its `layers` are shares of the keys, or slices of a gradient."""
        keys = roles.keys
        band = (-self.high, -self.low) if keys else (self.low, self.high)
        pattern = Struct(
            self._side(keys),
            self._side(not keys),
            *integers(np.int32, *band),
            self.pointer("mask"),
            *integers(np.int64, *self._strides("mask")[:2]),
        )
        own_heads, tiles = self.heads(keys) // packed, ceil_div(packed * self.length(keys), rows)
        streamed = 4 * self.form.head_size * self.heads(not keys) * self.length(not keys)
        # Without a mask, neighbouring tiles read the same lines at about the same time.
        room = _L2_BYTES if self.form.masked else 2 * _L2_BYTES
        together = greater(room * own_heads // greater(streamed, 1), self.group)
        counts = layers * self.tasks(keys, rows, packed), tiles, layers, self.heads()
        names = (name for pair in roles[1:] for name in (*pair, "")[:2])
        return Struct(
            pattern,
            tile_grid(self.batch * own_heads, tiles, together),
            *(divisor(greater(count, 1)) for count in (own_heads, self.group, packed)),
            *integers(np.int32, *counts),
            self.scale,
            *map(self.rows, names),
            Pointer("workspace", self.tail) if self.backward else self.pointer("lse"),
            *integers(np.int64, self.pitch, self.plane),
            scratch,
        )

    def preparation(self, counts: bool) -> Launch:
        """Fills the workspace. It zeroes the counters if a pass `counts` its tasks."""
        threads = greater(self._ranges(False), self._ranges(True))
        threads = greater(threads, 8 * self.plane if self.backward else 2 * counts)
        argument = Struct(
            self._side(False),
            self._side(True),
            integer(self.batch),
            Pointer("workspace") if counts else _NULL,
            Pointer("workspace", self.tail),
            integer(self.plane),
            *(divisor(greater(count, 1)) for count in (self.pitch, self.heads())),
            *map(self.rows, ("out", "d_out")),
            *map(self.pointer, ("lse", "d_lse")),
        )
        blocks = ceil_div(threads, SMALL_THREADS)
        return Launch("attention_prepare", blocks, SMALL_THREADS, [argument])

    @property
    def reach(self) -> int:
        """At most how many keys the band leaves to all queries together."""
        count: int = lesser(self.length(True), self.length() + self.high - self.low)
        return count
