import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import opkit
from opkit import BlockLayout


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 9), st.integers(0, 99))
def test_pack_and_unpack_agree_for_dense_and_scipy(rows, columns, block, seed):
    rng = np.random.default_rng(seed)
    w = rng.standard_normal((rows, columns)) * (rng.random((rows, columns)) < 0.03)
    layout, sparse = BlockLayout.from_dense(w, block), scipy.sparse.csc_array(w)
    assert layout == BlockLayout.from_scipy(sparse, block)
    values = layout.pack(w)
    assert values.any(axis=(1, 2)).all()
    assert_array_equal(layout.pack(sparse), values)
    assert_array_equal(layout.unpack(values), w)
    assert np.count_nonzero(values) == np.count_nonzero(w)


@pytest.mark.filterwarnings("ignore:Sparse BSR")
def test_values_are_in_the_order_that_torch_stores(rng):
    w = torch.tensor(np.kron(rng.random((5, 6)) < 0.4, np.ones((4, 4))) * rng.random((20, 24)))
    layout, bsr = BlockLayout.from_dense(w, 4), w.to_sparse_bsr((4, 4))
    assert_array_equal(layout.indptr, bsr.crow_indices())
    assert_array_equal(layout.indices, bsr.col_indices())
    assert torch.equal(layout.pack(w), bsr.values())


def test_scipy_zeros_are_kept_and_duplicates_summed():
    matrix = scipy.sparse.coo_array(([1.0, 2.0, 0.0], ([0, 0, 3], [1, 1, 3])), (4, 4))
    layout = BlockLayout.from_scipy(matrix, 2)
    assert layout.pack(matrix).tolist() == [[[0, 3], [0, 0]], [[0, 0], [0, 0]]]
    assert matrix.nnz == 3


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("stray", [1, np.nan])
def test_a_value_outside_the_layout_is_refused_unless_dropped(convert, stray):
    layout, w = BlockLayout.from_mask(np.eye(2), 2), np.eye(4)
    w[3, 0] = stray
    out = np.full((2, 2, 2), 7.0)
    with pytest.raises(ValueError, match=r"block \(1, 0\).*drop=True"):
        layout.pack(convert(w), out)
    assert_array_equal(out, 7)
    assert layout.pack(convert(w), out, drop=True) is out
    assert_array_equal(layout.unpack(out), np.eye(4))


def test_device_arrays_stay_of_their_kind(backend):
    w = np.eye(6, dtype="f4")
    layout = BlockLayout.from_dense(backend.to_device(w), 4)
    values = layout.pack(backend.to_device(w))
    assert values.backend is backend
    assert_array_equal(layout.unpack(values).numpy(), w)
    out = backend.empty(layout.values_shape, "f4")
    assert_array_equal(layout.pack(w, out=out).numpy(), values.numpy())

    tensor = torch.eye(6, dtype=torch.bfloat16, device=backend.name, requires_grad=True)
    assert torch.equal(layout.unpack(layout.pack(tensor)), tensor)


def test_a_layout_is_an_immutable_value():
    layout = BlockLayout.from_mask(np.eye(3), 8)
    same = pickle.loads(pickle.dumps(layout))
    assert same == layout
    assert hash(same) == hash(layout)
    assert layout != BlockLayout.from_mask(np.eye(3), 8, (23, 24))
    assert layout != BlockLayout.from_mask(np.eye(3), 4)
    with pytest.raises(AttributeError):
        layout.block = 4
    with pytest.raises(ValueError, match="WRITEABLE"):
        same.indices.flags.writeable = True


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: BlockLayout.from_mask(np.eye(2), 0), "block must be at least 1"),
        (lambda: BlockLayout.from_mask(np.eye(2), 129), "block must be at most 128"),
        (lambda: BlockLayout.from_mask(np.eye(2), 4, (9, 8)), r"expected shape \(3, 2\)"),
        (lambda: BlockLayout.from_dense(np.ones(4)), "expected a matrix"),
        (lambda: BlockLayout.from_dense([["a"]]), "real numbers"),
        (lambda: BlockLayout.from_scipy(np.eye(2)), "expected a SciPy sparse matrix"),
        (lambda: BlockLayout((4, 4), 2, [0, 1], [0]), "expected 3 entries"),
        (lambda: BlockLayout((4, 4), 2, [0, 2, 1], [0]), "rise from 0 to 1"),
        (lambda: BlockLayout((4, 4), 2, [0, 1, 1], [2]), "below 2, got 2"),
        (lambda: BlockLayout((4, 4), 2, [0, 1, 1], [-1]), "expected 0 to"),
        (lambda: BlockLayout((4, 4), 2, [0, 0, 2], [1, 0]), "block row 1 must ascend"),
        (lambda: BlockLayout.from_mask(np.eye(2), 2).pack(np.eye(5)), r"shape \(4, 4\)"),
        (lambda: BlockLayout.from_mask(np.eye(2), 2).unpack(np.eye(4)), r"shape \(2, 2, 2\)"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(opkit.OpkitError, match=message):
        build()
