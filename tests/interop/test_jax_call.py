"""opkit.jax.call, inside JAX's transformations and outside them."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import Scale, SlowScale

import opkit

X = np.arange(64, dtype="f4")
SPEC = opkit.TensorSpec(64, "f4")
TIMES = opkit.BroadcastElementwise(lambda x, factor: x * factor, SPEC, float)


@pytest.fixture(params=["eager", "jit"])
def wrap(request, jax):
    return jax.jit if request.param == "jit" else lambda function: function


def test_a_call_is_ordered_with_the_work_around_it(jax, to_jax, wrap):
    step = wrap(lambda x: -opkit.jax.call(SlowScale(64), x + 1))
    x, expected = to_jax(X), X
    for _ in range(3):
        x, expected = step(x), -2 * (expected + 1)
    assert isinstance(x, jax.Array)
    assert x.devices() == to_jax(X).devices()
    assert_array_equal(x, expected)


@pytest.mark.parametrize("rows", [3, 0])
def test_several_outputs_of_other_dtypes_and_shapes(to_jax, wrap, rows):
    fused = opkit.elementwise(lambda a, b: (a + b, a > b))
    a, b = X[: 4 * rows].reshape(4, rows).astype(ml_dtypes.bfloat16), X[:4].astype("bfloat16")
    both = wrap(lambda a, b: opkit.jax.call(fused.operator(a.T, b), a.T, b))
    total, greater = both(to_jax(a), to_jax(b))
    assert_array_equal(np.asarray(total), a.T + b, strict=True)
    assert_array_equal(np.asarray(greater), b < a.T, strict=True)


def test_a_workspace_and_a_result_of_no_axes(to_jax, wrap):
    total = wrap(lambda x: opkit.jax.call(opkit.Reduce("sum", x), x))
    assert total(to_jax(np.ones(1 << 18, "f4"))) == 1 << 18


def test_scalars_are_numbers_or_arrays(to_jax, wrap):
    times = wrap(lambda x, factor: opkit.jax.call(TIMES, x, factor))
    for factor in 3.0, 5.0, to_jax(np.float32(7)):
        assert_array_equal(times(to_jax(X), factor), X * float(factor))
    assert_array_equal(wrap(lambda x: opkit.jax.call(TIMES, x, 0.5))(to_jax(X)), X / 2)


def test_constants_inside_jit(jax, to_jax):
    x = to_jax(X)
    for constant in X, x:
        add = jax.jit(lambda y, constant=constant: y + opkit.jax.call(Scale(64), constant))
        assert_array_equal(add(x), 3 * X)


def test_vmap_scan_and_a_custom_gradient(jax, to_jax):
    double = jax.custom_vjp(lambda x: opkit.jax.call(Scale(64), x))
    double.defvjp(lambda x: (double(x), None), lambda _, grad: (double(grad),))
    rows = np.stack([X, -X])
    with jax.checking_leaks():
        assert_array_equal(jax.jit(jax.vmap(double))(to_jax(rows)), 2 * rows)
    assert_array_equal(jax.lax.fori_loop(0, 3, lambda _, x: double(x), to_jax(X)), 8 * X)
    assert_array_equal(jax.jit(jax.grad(lambda x: (double(x) ** 2).sum()))(to_jax(X)), 8 * X)


def test_refusals(jax, wrap):
    call, blend = opkit.jax.call, opkit.Float32SimtMatmul(8, 8, 8, beta=1)
    for action, message in [
        (lambda x: call(opkit.matmul, x, x), "expected an opkit.Operator"),
        (lambda x: call(Scale(64), x, x), "expected 1 inputs"),
        (lambda x: call(Scale(63), x), r"x: expected shape \(63,\)"),
        (lambda x: call(Scale(64), x.astype("int32")), "x: expected dtype float32"),
        (lambda x: call(Scale(64), SPEC), "x: expected a JAX or NumPy array"),
        (lambda x: call(Scale(64), np.ma.masked_array(X, True)), "x: got an array with masked"),
        (lambda x: call(TIMES, x, x), r"in1: expected shape \(\)"),
        (lambda x: call(TIMES, x, "2"), "in1: expected a real number"),
        (lambda x: call(blend, *[x.reshape(8, 8)] * 2), "old values are read"),
        (lambda x: call(opkit.Reduce("sum", i := x.astype("int32")), i), "jax_enable_x64"),
    ]:
        with pytest.raises(opkit.OpkitError, match=message):
            wrap(action)(jax.numpy.asarray(X))
