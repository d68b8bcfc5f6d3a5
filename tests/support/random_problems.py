"""Seeded problems for every operator, in series that need one kernel each.

A series fixes what shapes a kernel: dtypes, views, the expression, the config and each size's
remainder. Its problems differ in sizes, masks, scalars and data.
"""

import itertools
import random

import numpy as np

import opkit
from opkit import TensorSpec
from opkit.core import planning
from opkit.testing.views import VIEWS, spec_in

FLOATS = ("float16", "bfloat16", "float32")
DTYPES = (*FLOATS, "float64", "int32", "int64")
BYTES = ("float8_e4m3fn", "float8_e5m2", "int8")
ALIGNED = [("packed",), ("packed", "padded"), ("packed", "padded", "column-major")]
# All are exact on small integers, so that results compare with ==.
EPILOGUES = [None, None, lambda acc, x: opkit.relu(acc + x), lambda acc, x, y: acc * x - y]
FUNCTIONS = [lambda x, y, z: np.maximum(x * y + z, 0), lambda x, y, z: np.where(x > y, z, x)]


class Dice:
    """`pick` gives the same throughout a series; `size` and `rng` change with the attempt."""

    def __init__(self, series, attempt):
        self.pick = random.Random(series).choice
        self.rng = np.random.default_rng([series, attempt])
        self._first = random.Random(f"sizes {series}")
        # The fastest kernels take nothing but aligned operands and whole blocks of 16-bit floats.
        self.tidy = self.pick([False, True])

    def size(self, most, unit=8):
        """A quarter stay as they are, so that even a rare kernel comes up again."""
        first = self._first.random()
        power = first if self.rng.random() < 0.25 else self.rng.random()
        units, rest = int((most / unit + 1) ** power), self.pick([0, 0, 1, 4, 7])
        return units * unit - (0 if self.tidy else rest % unit)

    def broadcast(self, shape, dtype):
        return TensorSpec([self.pick([1, size, size]) for size in shape], dtype)

    def fused(self, shape):
        epilogue = self.pick(EPILOGUES)
        count = epilogue.__code__.co_argcount - 1 if epilogue else 0
        extras = [self.broadcast(shape, self.pick(FLOATS)) for _ in range(count)]
        return {"epilogue": epilogue, "epilogue_operands": extras}


def dense(dice, kind, **options):
    m = dice.pick([1, 3, *[dice.size(300)] * 8])
    n, k, batch = dice.size(300), dice.size(1000), dice.pick([None, None, 1 + dice.size(3, 1)])
    return kind(
        *(m, n, k),
        trans_a=dice.pick([False, True]),
        trans_b=dice.pick([False, True]),
        batch=batch,
        alpha=dice.pick([1, dice.rng.choice([-2, 0.5])]),
        beta=dice.pick([0, 0, dice.rng.choice([1, -0.5])]),
        **dice.fused((m, n)),
        **options,
    )


def simt_matmul(dice):
    return dense(dice, opkit.Float32SimtMatmul)


def xdlops_gemm(dice):
    dtype, out_dtype = dice.pick(FLOATS), dice.pick([None, "float32"])
    tf32 = dtype == "float32" and dice.pick([False, True])
    return dense(dice, opkit.XdlopsGemm, dtype=dtype, out_dtype=out_dtype, tf32=tf32)


def block_sparse_dot(dice):
    block = dice.pick([16, 32, 64, 128] if dice.tidy else [1, 3, 8, 16, 32, 48, 64])
    mode, dtype = dice.pick(["dds", "dsd", "sdd"]), dice.pick(DTYPES[: 2 if dice.tidy else 4])
    shape = [dice.size(640, block) for _ in range(2)]
    mask = dice.rng.random([-(-size // block) for size in shape]) < dice.rng.random()
    mask.flat[dice.rng.integers(mask.size)] = True
    layout = opkit.BlockLayout.from_mask(mask, block, shape)
    op = opkit.BlockSparseDot(dice.size(300), layout, mode=mode, dtype=dtype)
    if mode == "sdd":
        return op
    op = op.clone(transpose=dice.pick([False, True]))
    return op.clone(**dice.fused(op.specs["out"].shape))


def grouped_gemm(dice):
    m, n, k, groups = dice.size(300), dice.size(300), dice.size(600), 1 + dice.size(8, 1)
    return opkit.GroupedGemm(
        *(m, n, k, groups),
        ragged=dice.pick("mk"),
        trans_a=dice.pick([False, True]),
        trans_b=dice.pick([False, True]),
        dtype=dice.pick(FLOATS[:2]),
        out_dtype=dice.pick([None, "float32"]),
        **dice.fused((groups, m, n)),
    )


def eight_bits(dice):
    dtype = dice.pick(BYTES)
    op = dice.pick([xdlops_gemm, block_sparse_dot, grouped_gemm])(dice)
    if isinstance(op, opkit.Gemm):  # int8 takes only whole factors
        op = op.clone(tf32=False, alpha=2 * op.alpha, beta=2 * op.beta)
    if dtype != "int8":
        return op.clone(dtype=dtype, out_dtype=dice.pick(FLOATS))
    extras = [TensorSpec(x.shape, "int32") for x in op.epilogue_operands or ()]
    return op.clone(dtype=dtype, out_dtype=None, epilogue_operands=extras)


def any_shape(dice):
    rank = dice.pick([1, 2, 2, 3, 4])
    return [dice.size(100_000 ** (1 / rank)) for _ in range(rank)]


def broadcast_elementwise(dice):
    shape = any_shape(dice)
    specs = [dice.broadcast(shape[dice.pick([0, 0, 1]) :], dice.pick(DTYPES)) for _ in range(2)]
    return opkit.BroadcastElementwise(dice.pick(FUNCTIONS), TensorSpec(shape, "float16"), *specs)


def reduce(dice):
    x = TensorSpec(any_shape(dice), dice.pick(DTYPES))
    axes = [axis for axis in range(len(x.shape)) if dice.pick([False, True])] or [-1]
    kind = dice.pick(["sum", "sum", "sum", "min", "max", "any", "all"])
    return opkit.Reduce(kind, x, axes, dice.pick([False, True]), dice.pick([None, np.square]))


MAKERS = (
    simt_matmul,
    xdlops_gemm,
    block_sparse_dot,
    broadcast_elementwise,
    reduce,
    grouped_gemm,
    eight_bits,
)


def kind_of(config):
    return config.get("kernel"), *config


def unsplit(config):
    return {**config, "split_k": 1}


def problems(make, series, target):
    """Endless (operator, config, views, generator for the data), all with the same source."""
    first, source, seen = None, None, set()
    for attempt in itertools.count():
        dice = Dice(series, attempt)
        op = make(dice)
        choices = dice.pick(ALIGNED) if dice.tidy else VIEWS
        views = [dice.pick(choices) for _ in op.specs]
        op = op.specialize(*map(spec_in, op.specs.values(), views))
        if first is None:
            space = planning.search_space(op, target)
            kinds = [*dict.fromkeys(map(kind_of, space))]
            kind = dice.pick(kinds + [kind for kind in kinds if "wgmma" in kind] * 2)
            first = dice.pick([config for config in space if kind_of(config) == kind])
            source = op.source(target, first)
        if op in seen and attempt < 300:  # sizes repeat only in a series that has few
            continue
        if isinstance(op, opkit.Gemm) and op.source(target, first) != source:
            continue  # before its search space, which is slow to list
        seen.add(op)
        alike = [c for c in op.search_space(target) if unsplit(c) == unsplit(first)]
        if alike := [config for config in alike if op.source(target, config) == source]:
            yield op, alike[dice.rng.integers(len(alike))], views, dice.rng
