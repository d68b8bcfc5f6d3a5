"""The host's side of kernels/split_k.h."""

from __future__ import annotations

from dataclasses import dataclass

from ..backends.launch import Launch, Pointer, Struct
from ..backends.spec import ceil_div
from ..backends.target import Target
from .matrix import Index, Matrix

_THREADS = 256

ADD_SPLITS = """
extern "C" __global__ void add_splits(const float* partial, {out} out, GemmShape<Index> shape,
                                      Index batches) {{
  opkit::add_splits(partial, out, shape, batches);
}}
"""


def split_counts(blocks: int, slots: int, most: int) -> list[int]:
    """The splits worth trying for `blocks` blocks on a device that holds `slots` at once."""
    counts = (base << shift for shift in range(10) for base in (2, 3))
    return [1, *sorted(c for c in counts if c <= most and blocks * c <= 4 * slots)]


@dataclass(frozen=True)
class SplitK:
    """A batch of (m, n, k) products, with k cut into at most `asked` shares of whole `step`s."""

    batches: int
    m: int
    n: int
    k: int
    asked: int
    step: int

    @property
    def share(self) -> int:
        return max(1, ceil_div(self.k, self.asked * self.step)) * self.step

    @property
    def splits(self) -> int:
        return max(1, ceil_div(self.k, self.share))

    @property
    def partial(self) -> Matrix:
        pitch = ceil_div(self.n, 4) * 4
        return Matrix("workspace", self.m, self.n, (self.m * pitch, pitch, 1), True, 4)

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.batches * self.splits * self.partial.strides[0] * (self.asked > 1)

    def shape(self, index: Index) -> Struct:
        return Struct(*index(self.m, self.n, self.k, self.splits, self.share))

    def final_launch(self, target: Target, index: Index, out: Struct) -> Launch:
        runs = self.batches * self.partial.strides[0] // 4
        helpers = 1
        while helpers < min(32, self.splits // 2) and runs * helpers < 1024 * target.processors:
            helpers *= 2
        width = _THREADS // helpers
        arguments = Pointer("workspace"), out, self.shape(index), index(self.batches)[0]
        grid, shared = ceil_div(runs, width), 16 * _THREADS * (helpers > 1)
        return Launch("add_splits", grid, (width, helpers), arguments, shared_bytes=shared)
