"""Random problems for every operator. OPKIT_TEST_PROBLEMS says how many: on a GPU, try 5000."""

import itertools
import os

import numpy as np
import pytest
from matmul_checks import run_guarded
from random_problems import MAKERS, problems
from support import in_parallel, integers

COUNT = int(os.environ.get("OPKIT_TEST_PROBLEMS", 10))
SEED = int(os.environ.get("OPKIT_TEST_SEED", 0))
PER_KERNEL = 17  # so that 5000 problems take 295 kernels


def run(backend, op, config, views, rng):
    *hosts, old = (integers(rng, *spec.shape).astype(spec.dtype) for spec in op.specs.values())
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
