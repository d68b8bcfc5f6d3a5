"""A block-sparse product as the kernels see it, and what each family of kernels provides."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ...backends.launch import Launch
from ...backends.spec import HostArray
from ...backends.target import Target
from ...config import Config
from ...layout import BlockLayout
from ..matrix import Index, Matrix
from ..product import Product


@dataclass(frozen=True)
class Problem:
    """`out = a @ b.T`, with one of the three sparse.

    If `sampled`, `out` is the layout's blocks and `m` the inner size. Otherwise `a` has m rows and
    `b` is a batch of blocks: those of a block row of the layout make an output block column if
    `by_rows`, and else those of a block column. "dsd" is "dds" with everything transposed.
    """

    layout: BlockLayout
    m: int
    a: Matrix
    b: Matrix
    out: Product
    sampled: bool = False
    by_rows: bool = False

    def index(self, *counts: int) -> Index:
        return Index.covering((self.a, self.b, *self.out.matrices), *counts)

    @functools.cached_property
    def counts(self) -> NDArray[np.int64]:
        """How many blocks feed each output block column."""
        return column_counts(self.layout, self.by_rows)


def column_counts(layout: BlockLayout, by_rows: bool) -> NDArray[np.int64]:
    if by_rows:
        return np.diff(layout.indptr).astype(np.int64)
    return np.bincount(layout.indices, minlength=layout.grid[1])


class Kernels(Protocol):
    """One config of a family of kernels, applied to a problem."""

    def __init__(self, problem: Problem, target: Target, config: Config) -> None: ...

    @staticmethod
    def configs(problem: Problem, target: Target) -> Iterable[Config]:
        """The valid ones. They may depend on m only through its bucket."""

    def cycles(self) -> float:
        """An estimate of the time."""

    def source(self) -> str: ...

    def constants(self) -> Mapping[str, HostArray]: ...

    def workspace_bytes(self) -> int: ...

    def launches(self) -> Sequence[Launch]: ...
