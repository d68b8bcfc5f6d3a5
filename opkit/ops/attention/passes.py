"""Each kind of attention kernel: its tiles, its source and its launch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from ...backends.common.numbers import ceil_div
from ...backends.common.symbolic import lesser
from ...backends.common.target import Target
from ...backends.runtime.launch import Launch, Pointer, Struct
from ...codegen.names import cpp
from .problem import FORWARD, Form, Problem, Roles

_MOST_COLUMNS = 128  # of a gradient, that one thread block's registers hold
_KERNEL = """extern "C" __global__ void __launch_bounds__({bounds})
{name}({maps}const __grid_constant__ Pass<F> pass) {{
  {function}({given}pass);
}}
"""


@dataclass(frozen=True)
class TiledPass:
    """kernels/attention/tiled.h. A `tile` is the own lines, a step's lines, and a wave's."""

    name: str
    form: Form
    roles: Roles
    target: Target
    tile: tuple[Any, ...]
    splits: bool = False

    header: ClassVar[str] = "tiled"

    @classmethod
    def tiles(cls, form: Form, roles: Roles, target: Target) -> Iterator[tuple[Any, ...]]:
        """The most promising first."""
        block, widest = form.block[roles.keys], 128 if roles is FORWARD else 64
        longest = 64 if form.head_size <= widest else 32
        found = [(m, n, 16) for m in (64, 32, 16) for n in (64, 32, 16) if n <= min(longest, 2 * m)]
        found.sort(key=lambda tile: (-min(tile[:2]), -tile[0], tile[1]))
        if roles is FORWARD and form.head_size <= 128:
            found.insert(0, (128, 64 if form.head_size <= 64 else 32, 32))
        fitting = (t for t in found if t[0] <= block and cls("", form, roles, target, t).fits)
        return itertools.islice(fitting, 3)

    @property
    def slices(self) -> int:
        return 1 if self.roles is FORWARD else ceil_div(self.form.head_size, _MOST_COLUMNS)

    @property
    def width(self) -> int:
        return ceil_div(self.form.head_size, 16 * self.slices) * 16 * self.slices

    @property
    def threads(self) -> int:
        return int(self.tile[0] // self.tile[2] * self.target.wave_size)

    @property
    def shared_bytes(self) -> int:
        m, n, _ = self.tile
        lines = len(self.roles.own) * m + 4 * n
        return int(2 * lines * (self.width + 8) + self.roles.keys * 16 * n)

    @property
    def fits(self) -> bool:
        return self.shared_bytes <= self.target.shared_bytes_per_block

    def source(self) -> str:
        if self.roles is FORWARD:
            function = cpp("tiled_forward", "F", *self.tile, self.width, self.splits)
        else:
            shape = *self.tile, self.width, self.slices
            function = cpp("tiled_backward", "F", self.roles.keys, *shape)
        return _KERNEL.format(
            name=self.name, bounds=self.threads, function=function, maps="", given=""
        )

    def launch(self, problem: Problem, splits: int = 1, packed: int = 1) -> Launch:
        layers, rows = splits * self.slices, self.tile[0]
        partials = Pointer("workspace", problem.tail)
        argument = problem.argument(self.roles, rows, partials, packed, layers)
        blocks = layers * problem.tasks(self.roles.keys, rows, packed)
        return Launch(self.name, blocks, self.threads, [argument], shared_bytes=self.shared_bytes)


@dataclass(frozen=True)
class HopperPass:
    """kernels/attention/hopper.h. A `tile` is the own lines and those of a step.

    A forward one also says whether q stays in registers, and whether the consumers take turns.
    """

    name: str
    form: Form
    roles: Roles
    target: Target
    tile: tuple[Any, ...]

    header: ClassVar[str] = "hopper"

    @staticmethod
    def tiles(form: Form, roles: Roles, target: Target) -> Iterator[tuple[Any, ...]]:
        """The most promising first."""
        if "wgmma" not in target.features or form.head_size not in (64, 128) or form.block[0] < 64:
            return
        block, narrow = form.block[roles.keys], form.head_size == 64
        # A tile of several blocks does the work of their union, which a random mask makes large.
        heights = [64] if block < 32 else [64, 128] if form.masked and block < 128 else [128, 64]
        if roles.keys and not narrow:  # two thread blocks overlap their tasks' ends
            heights.sort()
        # Wide heads gain from holding q and from long steps, if segments leave the registers.
        roomy = not narrow and form.ids is None
        for m in heights:
            if roles is not FORWARD:
                longer = [(m, 128)] * (m > 64 and (narrow or (roomy and not roles.keys)))
                yield from [(m, 64), *longer] if roles.keys else [*longer, (m, 64)]
            elif m > 64:
                for holds, turns in itertools.product((roomy, not roomy), (not roomy, roomy)):
                    yield m, 128, holds, turns
                yield m, 64, True, True
            else:
                yield from [(m, 128, False, False)] * narrow
                yield m, 64, True, False

    @property
    def consumers(self) -> int:
        return int(self.tile[0] // 64)

    @property
    def resident(self) -> int:
        return 2 // self.consumers

    @property
    def shared_bytes(self) -> int:
        reserved = self.target.shared_bytes_per_processor - self.target.shared_bytes_per_block
        return self.target.shared_bytes_per_processor // self.resident - reserved

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    def source(self) -> str:
        shape = self.consumers, self.tile[1], self.shared_bytes
        if self.roles is FORWARD:
            function = cpp("hopper_forward", "F", *shape, *self.tile[2:])
        else:
            function = cpp("hopper_backward", "F", self.roles.keys, *shape)
        count = 2 + len(self.roles.own) + self.roles.keys
        return _KERNEL.format(
            name=self.name,
            bounds=f"{self.threads}, {self.resident}",
            function=function,
            maps=f"const __grid_constant__ Maps<{count}> maps, ",
            given="maps, ",
        )

    def launch(self, problem: Problem) -> Launch:
        roles, (m, n) = self.roles, self.tile[:2]
        unit = min(n, self.form.block[not roles.keys])
        maps = [problem.tensor_map(name, unit) for name in roles.other]
        maps += [problem.tensor_map(name, 64) for name in roles.own]
        maps += [problem.statistics_map(unit)] if roles.keys else []
        counter = Pointer("workspace", 4 * roles.keys)
        return Launch(
            self.name,
            lesser(problem.tasks(roles.keys, m), self.resident * self.target.processors),
            self.threads,
            [Struct(*maps), problem.argument(roles, m, counter)],
            shared_bytes=self.shared_bytes,
            early=True,
        )
