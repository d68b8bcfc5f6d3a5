"""`opkit.grouped_matmul`: the operator that the operands' shapes ask for."""

from __future__ import annotations

import functools
from typing import Any

from ...backends.base import Backend
from ...backends.common.errors import ArgumentError, ArgumentTypeError
from ...backends.common.spec import TensorSpec
from ...core import checks
from ...expression import trace
from ..matmul.epilogue import checked_dtype
from ..matmul.matrix import BYTE_SCHEMES
from .gemm import GroupedGemm
from .groups import DTYPES


def gemm_for(
    a: TensorSpec, b: TensorSpec, ends: TensorSpec, *extras: TensorSpec, **options: Any
) -> GroupedGemm:
    """A call checks whatever this leaves out."""
    for name, spec, ranks, shape in (
        ("a", a, (2,), "(m, k)"),
        ("b", b, (2, 3), "(groups, k, n) or (k, n)"),
        ("ends", ends, (1,), "(groups,)"),
    ):
        if len(spec.shape) not in ranks:
            raise ArgumentError(
                f"grouped_matmul, operand {name}: expected shape {shape}, got {spec.shape}"
            )
    checked_dtype("grouped_matmul, operand a", a.dtype, DTYPES)
    if a.dtype != b.dtype:
        raise ArgumentTypeError(
            f"grouped_matmul, operand b: expected dtype {a.dtype}, like a, got {b.dtype}; the two "
            f"share one of {', '.join((*DTYPES, *BYTE_SCHEMES))}"
        )
    (m, k), ragged = a.shape, "m" if len(b.shape) == 3 else "k"
    sizes = m, b.shape[-1], k, (b if ragged == "m" else ends).shape[0]
    return GroupedGemm(*sizes, ragged=ragged, dtype=a.dtype, epilogue_operands=extras, **options)


class GroupedMatmul(GroupedGemm):
    """It stands for the operators of all shapes, so that a repeated call is one look-up."""

    def infer(self, *operands: Any) -> Any:
        named = zip(checks.operands(self), operands, strict=False)
        specs = {
            o.name: checks.packed_spec(f"grouped_matmul, operand {o.name}", x) for o, x in named
        }
        out_dtype = specs.pop("out").dtype if "out" in specs else None
        return gemm_for(*specs.values(), out_dtype=out_dtype, epilogue=self.epilogue)


@functools.lru_cache(256)
def _kept(epilogue: Any) -> GroupedMatmul:
    return GroupedMatmul(0, 0, 0, 0, epilogue=epilogue)


def grouped_matmul(
    a: Any,
    b: Any,
    ends: Any,
    *extras: Any,
    out: Any = None,
    epilogue: Any = None,
    stream: Any = None,
    backend: Backend | str | None = None,
    tuning: str | None = None,
) -> Any:
    """(rows, k) by (groups, k, n) gives (rows, n); (m, rows) by (rows, n) gives (groups, m, n).

    `ends` is int32, and says where each group's rows end. See `GroupedGemm`.
    """
    if epilogue is None and extras:
        raise ArgumentTypeError(
            f"grouped_matmul: expected an epilogue for the {len(extras)} operands after ends"
        )
    op = _kept(None if epilogue is None else trace(epilogue, 1 + len(extras)))
    return op(a, b, ends, *extras, out=out, stream=stream, backend=backend, tuning=tuning)
