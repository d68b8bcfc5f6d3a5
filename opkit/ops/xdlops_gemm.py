"""Dense matmul on matrix cores."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..backends.errors import ArgumentError
from ..backends.spec import DType, ceil_div
from ..backends.target import Target
from ..config import Config
from ..operand import Verdict
from .gemm import as_flag, set_dtypes
from .gemm_job import GemmJob, JobGemm, TiledJob
from .hopper_gemm import HopperJob
from .matrix import bucket
from .matrix_cores import MATRIX_TILES
from .pack import Packing
from .split_k import split_counts

_DTYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class XdlopsGemm(JobGemm):
    """Matmul on the target's matrix cores. See `Gemm` for the arguments.

    `out_dtype` is by default `dtype`. float32 keeps its accuracy: where the cores lack it, each
    value is split into three bfloat16. With `tf32`, it may be rounded to 11 bits instead.
    """

    _: KW_ONLY
    dtype: Any = "float16"
    out_dtype: Any = None
    tf32: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        set_dtypes(self, _DTYPES)
        vars(self).update(tf32=as_flag("tf32", self.tf32))
        if self.tf32 and self.dtype != np.float32:
            raise ArgumentError(f"tf32: expected dtype float32 with it, got {self.dtype}")

    def dtypes(self) -> tuple[DType, DType]:
        return self.dtype, self.dtype if self.out_dtype is None else self.out_dtype

    @property
    def input_rounding(self) -> float:
        return 2**-11 if self.tf32 else 0

    def is_available(self, target: Target) -> Verdict:
        if any(family.shapes(target, self.dtype) for family in MATRIX_TILES.values()):
            return Verdict()
        return Verdict(f"opkit knows no matrix instruction of {target.arch} for {self.dtype}")

    def _configs(self, target: Target) -> Iterator[Config]:
        batches, m, n, k = bucket(self.batches), bucket(self.m), self.n, self.k
        thirds = self.dtype == np.float32 and not self.tf32
        yield from HopperJob.configs(target, batches, m, n, k, thirds)
        for family in MATRIX_TILES.values():
            factors = Packing(self._matrices[:2], family.takes, self.tf32).factors
            for shape in family.shapes(target, self.dtype):
                tile = family.of(shape, *factors)
                blocks = batches * ceil_div(m, tile.m) * ceil_div(n, tile.n)
                slots = tile.resident(target) * target.processors
                if slots and blocks <= target.max_grid[0]:
                    splits = split_counts(blocks, slots // 2, k // (4 * tile.k))
                    yield from (Config(**shape, split_k=count) for count in splits)

    def _job(self, target: Target, config: Config) -> GemmJob:
        a, b, _ = self._matrices
        out = self._product("kBlended" if self.beta else "kScaled", self.alpha, self.beta)
        if config.kernel == "wgmma":
            return HopperJob(target, a, b, out, self.tf32, config)
        family = MATRIX_TILES[config.kernel]
        packing = Packing((a, b), family.takes, self.tf32)
        return TiledJob(target, packing, out, family.of(config, *packing.factors), config.split_k)
