"""Random problems for every operator. OPKIT_TEST_PROBLEMS says how many: on a GPU, try 5000."""

import itertools
import os

import numpy as np
import pytest
from support import in_parallel, integers
from support.attention import Case
from support.matmul_checks import run_guarded
from support.random_problems import MAKERS, Dice, problems

COUNT = int(os.environ.get("OPKIT_TEST_PROBLEMS", 10))
SEED = int(os.environ.get("OPKIT_TEST_SEED", 0))
PER_KERNEL = 17  # so that 5000 problems take 295 kernels


def run(backend, op, config, views, rng):
    *hosts, old = (integers(rng, *spec.shape).astype(spec.dtype) for spec in op.specs.values())
    if "ends" in op.specs:  # the second sample has empty groups, and rows of none
        hosts[2] = op.samples(rng)[1][2]
    old = old if op.outputs[0].read else np.full_like(old, 77)
    expected = np.asarray(op.reference(*hosts, out=old))
    with np.errstate(over="ignore"):  # a long sum may pass the range of float16
        run_guarded(op, backend, config, [*map(np.asarray, hosts)], old, views, expected)


@pytest.mark.parametrize("make", MAKERS, ids=lambda make: make.__name__)
def test_no_mismatch(backend, make):
    count = -(-COUNT // len(MAKERS))

    def run_series(first):
        series = SEED * 10**6 + first + MAKERS.index(make)
        drawn = problems(make, series, backend.target)
        for op, *rest in itertools.islice(drawn, min(PER_KERNEL, count - first)):
            try:
                run(backend, op, *rest)
            except Exception as error:
                error.add_note(f"series {series}: {op}, {rest[0]}, views {rest[1]}")
                raise

    in_parallel(run_series, range(0, count, PER_KERNEL))


def attention(dice):
    """What `pick` gives fixes the binaries."""
    rng, sides = dice.rng, [64, 128] if dice.tidy else [16, 32, 64, 128]
    heads = rng.integers(1, 3) * np.array([rng.integers(1, 4), 1])
    lengths = (int(most ** rng.random() ** 0.5) for most in (300, 700))
    size = dice.pick([64, 128] if dice.tidy else range(8, 257, 8))
    return Case(
        (rng.integers(1, 3), *heads, *lengths, size),
        dice.pick(["float16", "bfloat16"]),
        (dice.pick(sides), dice.pick([16, 32, 64, 128])),
        density=dice.pick([None, rng.random(), rng.random()]),
        shared_mask=rng.random() < 0.5,
        segmented=dice.pick([False, True]),
        causal=rng.random() < 0.5,
        window=int(rng.integers(1, 300)) if rng.random() < 0.3 else None,
    )


@pytest.mark.exhaustive
def test_no_mismatch_in_attention(backend):
    def run_series(series):
        for attempt in range(PER_KERNEL):
            case = attention(dice := Dice(SEED * 10**6 + series, attempt))
            spaces = (case.operator(backward=b).search_space(backend.target) for b in (False, True))
            results = case.run(backend, *map(dice.pick, spaces))
            case.check(results, case.expected(results[0]))

    in_parallel(run_series, range(0, -(-COUNT // len(MAKERS)), PER_KERNEL))
