"""One small case of each family of kernels, with edges. `make sanitize` runs these."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import integers

from opkit import (
    BlockLayout,
    BlockSparseDot,
    BroadcastElementwise,
    Float32SimtMatmul,
    Reduce,
    TensorSpec,
    XdlopsGemm,
)

LAYOUT = BlockLayout.from_mask([[1, 0, 1], [1, 0, 0]] * 8, 32)
SPARSE = BlockSparseDot(72, LAYOUT, dtype="float16")
SAMPLED = SPARSE.clone(mode="sdd")
DENSE = XdlopsGemm(136, 72, 520)
X, ROW = TensorSpec((37, 1000), "float32"), TensorSpec(1000, "float32")
TURNED = TensorSpec(X.shape, "float32", (1, 37))

# An operator, and what its config must have.
FAMILIES = {
    "simt": (Float32SimtMatmul(9, 70, 130), {"tile": (8, 32, 32), "split_k": 2}),
    "gemv": (Float32SimtMatmul(1, 70, 130), {"sweep": (32, 128)}),
    "mma and pack": (XdlopsGemm(17, 25, 71, dtype="float32"), {"kernel": "mma"}),
    "sparse simt": (SPARSE.clone(dtype="float32"), {"kernel": "simt", "split_k": 4}),
    "sparse mma": (SPARSE, {"kernel": "mma", "split_k": 1}),
    "sampled mma": (SAMPLED, {"kernel": "mma"}),
    "wgmma": (DENSE, {"kernel": "wgmma", "cluster": 1, "split_k": 2}),
    "wgmma in clusters": (DENSE, {"kernel": "wgmma", "cluster": 2, "split_k": 1}),
    "sparse wgmma": (SPARSE, {"kernel": "wgmma"}),
    "sampled wgmma": (SAMPLED, {"kernel": "wgmma"}),
    "elementwise": (BroadcastElementwise(np.add, X, ROW), {}),
    "transposing": (BroadcastElementwise(np.add, X, X).specialize(X, TURNED), {}),
    "reduce along": (Reduce("sum", X), {}),
    "reduce across": (Reduce("max", X, axis=0), {}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_clean(cuda, rng, family):
    op, wanted = FAMILIES[family]
    if not (fitting := [c for c in op.search_space(cuda.target) if c.items() >= wanted.items()]):
        assert "wgmma" not in cuda.target.features  # such a target has every family
        pytest.skip(f"{cuda.target} has no such kernel")
    *specs, _ = op.specs.values()
    hosts = [integers(rng, *spec.shape).astype(spec.dtype) for spec in specs]
    arrays = [
        cuda.to_device(host) if spec.is_contiguous else cuda.to_device(host.T).T
        for host, spec in zip(hosts, specs, strict=True)
    ]
    result = op(*arrays, config=fitting[0]).T.numpy().T  # which also runs the strided copy
    assert_array_equal(result, op.reference(*hosts).astype(result.dtype))
