"""The host's side of kernels/pack.h."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..backends.launch import Argument, Launch, Pointer
from ..backends.spec import as_dtype, ceil_div
from ..backends.target import Target
from .matrix import Index, Matrix

_THREADS = 256

_SOURCE = """
extern "C" __global__ void pack_{name}({factor} from, {word}* to, Index batches, Index lines,
                                       Index depth, Index runs) {{
  pack<{scheme}>(from, to, batches, lines, depth, runs);
}}
"""


class _Pass:
    """The packing of one factor, `offset` bytes into the workspace."""

    def __init__(self, factor: Matrix, tf32: bool, offset: int) -> None:
        whole = factor.dtype.itemsize == 2
        scheme = "kWhole" if whole else "kTf32" if tf32 else "kThirds"
        turned = not factor.row_major and scheme != "kTf32"
        self.source = source = factor.transposed(turned)
        # Long rows start on a cache line. The copy engine reads thirds 32 at a time, edge or not.
        unit = 64 if source.columns > 256 else 32 if scheme == "kThirds" else 8
        self.runs = ceil_div(source.columns, unit) * unit // 8
        self.batches = source.batches if source.strides[0] else min(source.batches, 1)
        words = {"kWhole": 1, "kTf32": 2, "kThirds": 3}[scheme]
        pitch = 8 * self.runs * words
        self.nbytes = ceil_div(2 * self.batches * source.rows * pitch, 256) * 256
        self.packed = Matrix(
            "workspace",
            source.batches,
            source.rows,
            source.columns * (2 if scheme == "kTf32" else 1),
            (source.rows * pitch * (self.batches > 1), pitch, 1),
            aligned=True,
            dtype=factor.dtype if whole else as_dtype("bfloat16"),
            offset=offset,
            scheme=scheme,
        ).transposed(turned)


class Packing:
    """Rewrites the factors that a kernel does not take. `factors` are the ones for it to read."""

    def __init__(
        self, factors: Sequence[Matrix], takes: Callable[[Matrix], bool], tf32: bool = False
    ) -> None:
        self._passes: list[_Pass] = []
        self.factors, self.nbytes = list(factors), 0
        for i, factor in enumerate(factors):
            if not takes(factor):
                self._passes.append(new := _Pass(factor, tf32, self.nbytes))
                self.factors[i] = new.packed
                self.nbytes += new.nbytes

    @property
    def sources(self) -> list[Matrix]:
        return [one.source for one in self._passes]

    def cycles(self, target: Target) -> float:
        moved = self.nbytes + sum(x.nbytes for x in self.sources)
        return 4000 * len(self._passes) + moved / (12 * target.processors)

    def source(self) -> str:
        return "".join(
            _SOURCE.format(
                name=one.source.name,
                factor=one.source.factor_type(),
                word="float" if one.packed.scheme == "kTf32" else one.packed.dtype,
                scheme=one.packed.scheme,
            )
            for one in self._passes
        )

    def launches(self, index: Index) -> list[Launch]:
        launches: list[Launch] = []
        for one in self._passes:
            x, to = one.source, Pointer("workspace", one.packed.offset)
            sizes = index(one.batches, x.rows, x.columns, one.runs)
            arguments: list[Argument] = [x.argument(index), to, *sizes]
            grid = ceil_div(one.batches * x.rows * one.runs, _THREADS)
            launches.append(
                Launch(f"pack_{x.name}", grid, _THREADS, arguments, early=bool(launches))
            )
        return launches
