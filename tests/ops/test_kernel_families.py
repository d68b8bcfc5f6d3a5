"""One small case of each family of kernels, with edges.

`make sanitize` runs these, and .ci/run compiles them with CUDA 12.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import in_parallel, integers
from support.other_builds import AsTuring, WithShippedBinaries

from opkit import (
    BlockLayout,
    BlockSparseAttention,
    BlockSparseDot,
    BroadcastElementwise,
    Float32SimtMatmul,
    GroupedGemm,
    Reduce,
    Target,
    TensorSpec,
    XdlopsGemm,
)
from opkit.cli import cache_file
from opkit.core import planning
from opkit.ops.grouped.gate_gradient import GateGradient
from opkit.ops.grouped.gated import GatedGemm
from opkit.ops.grouped.routing import SortChoices, SumRows
from opkit.ops.reduce.quantize import QuantizeRows

FLOAT8 = "float8_e4m3fn"
LAYOUT = BlockLayout.from_mask([[1, 0, 1], [1, 0, 0]] * 8, 32)
SPARSE = BlockSparseDot(72, LAYOUT, dtype="float16")
SAMPLED = SPARSE.clone(mode="sdd")
DENSE = XdlopsGemm(136, 72, 520)
GROUPED = GroupedGemm(264, 72, 136, 3)
GRADIENT = GroupedGemm(136, 72, 264, 3, ragged="k", trans_a=True)
GATED = GatedGemm(50, 264, 128, 72, 3, keeps=True)
QUERIES, KEYS = (TensorSpec((1, *sizes, 64), "float16") for sizes in ((4, 136), (2, 300)))
IDS = TensorSpec((1, 136), "int32"), TensorSpec((1, 300), "int32")
ATTENTION = BlockSparseAttention(
    QUERIES, KEYS, TensorSpec((1, 4, 3, 5), bool), segments=IDS, causal=True
)
DECODING = BlockSparseAttention(TensorSpec((1, 4, 3, 64), "float16"), KEYS)
X, ROW = TensorSpec((37, 1000), "float32"), TensorSpec(1000, "float32")
TURNED = TensorSpec(X.shape, "float32", (1, 37))
EXACT = Float32SimtMatmul, XdlopsGemm, BlockSparseDot, GroupedGemm, BroadcastElementwise, Reduce

# An operator, and what its config must have.
FAMILIES = {
    "simt": (Float32SimtMatmul(9, 70, 130), {"tile": (8, 32, 32), "split_k": 2}),
    "gemv": (Float32SimtMatmul(1, 70, 130), {"sweep": (32, 128)}),
    "mma and pack": (XdlopsGemm(17, 25, 71, dtype="float32"), {"kernel": "mma"}),
    "sparse simt": (SPARSE.clone(dtype="float32"), {"kernel": "simt", "split_k": 4}),
    "sparse mma": (SPARSE, {"kernel": "mma", "split_k": 1}),
    "skinny": (SPARSE.clone(m=5, transpose=True), {"kernel": "skinny"}),
    "sampled mma": (SAMPLED, {"kernel": "mma"}),
    "wgmma": (DENSE, {"kernel": "wgmma", "cluster": 1, "split_k": 2}),
    "wgmma in clusters": (DENSE, {"kernel": "wgmma", "cluster": 2, "split_k": 1}),
    "sparse wgmma": (SPARSE, {"kernel": "wgmma"}),
    "sampled wgmma": (SAMPLED, {"kernel": "wgmma"}),
    "grouped mma": (GROUPED, {"kernel": "mma"}),
    "grouped wgmma": (GROUPED, {"kernel": "wgmma", "cluster": 2}),
    "grouped wgmma along k": (GRADIENT, {"kernel": "wgmma", "cluster": 2}),
    "gated mma": (GATED, {"kernel": "mma"}),
    "gated wgmma": (GATED, {"kernel": "wgmma"}),
    "gate's gradient": (GateGradient(9, 3, 72), {}),
    "sorting choices": (SortChoices(300, 3, 7), {}),
    "summing rows": (SumRows(40, 9, 11, 1030, weights_dtype="float32"), {}),
    "quantizing": (QuantizeRows(3, 4104, "bfloat16"), {}),
    "mma in 8 bits": (XdlopsGemm(17, 25, 71, dtype="int8"), {"kernel": "mma"}),
    "wgmma in 8 bits": (DENSE.clone(dtype=FLOAT8), {"kernel": "wgmma", "split_k": 1}),
    "sparse wgmma in 8 bits": (SPARSE.clone(dtype=FLOAT8), {"kernel": "wgmma"}),
    "grouped wgmma in 8 bits": (GROUPED.clone(dtype="int8"), {"kernel": "wgmma"}),
    "attention": (ATTENTION, {"kernel": "tiled"}),
    "attention backward": (ATTENTION.clone(backward=True), {"kernel": "tiled"}),
    "attention of few queries": (DECODING, {"kernel": "tiled"}),
    "wgmma attention": (ATTENTION, {"kernel": "wgmma", "tile": (128, 128, False, True)}),
    "wgmma attention backward": (ATTENTION.clone(backward=True), {"kernel": "wgmma"}),
    "elementwise": (BroadcastElementwise(np.add, X, ROW), {}),
    "transposing": (BroadcastElementwise(np.add, X, X).specialize(X, TURNED), {}),
    "reduce along": (Reduce("sum", X), {}),
    "reduce across": (Reduce("max", X, axis=0), {}),
}


def configs_of(family, target):
    """The family's config, if the target has such a kernel, and the heuristic one."""
    op, wanted = FAMILIES[family]
    space = op.search_space(target) if op.is_available(target) else []
    fitting = [config for config in space if config.items() >= wanted.items()]
    assert fitting or "wgmma" not in target.features  # such a target has every family
    if not space:
        pytest.skip(f"{target} cannot run it")
    return [*fitting[:1], op.heuristics(target)]


def check(cuda, rng, family):
    op, config = FAMILIES[family][0], configs_of(family, cuda.target)[0]
    if not isinstance(op, EXACT):
        for inputs in op.samples(rng):
            assert op.verify(op(*inputs, backend=cuda, config=config), *inputs)
        return
    *specs, _ = op.specs.values()
    hosts = [integers(rng, *spec.shape).astype(spec.dtype) for spec in specs]
    if isinstance(op, GroupedGemm):
        hosts[2] = np.int32([131, 131, 260])
    arrays = [
        cuda.to_device(host) if spec.is_contiguous else cuda.to_device(host.T).T
        for host, spec in zip(hosts, specs, strict=True)
    ]
    result = op(*arrays, config=config).T.numpy().T  # which also runs the strided copy
    assert_array_equal(result, op.reference(*hosts).astype(result.dtype))


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_clean(cuda, rng, family):
    check(cuda, rng, family)


@pytest.mark.parametrize("family", FAMILIES)
def test_sm_75s_kernels_on_cuda(cuda, rng, family):
    check(AsTuring(), rng, family)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["cuda:sm_75", "cuda:sm_90a"])
def test_it_compiles_and_its_heuristic_config_does_not_spill(name, family):
    pytest.importorskip("cuda.bindings")
    op, target = FAMILIES[family][0], Target.parse(name)
    *_, built = in_parallel(lambda config: op.compile(target, config), configs_of(family, target))
    assert not any(used.spill_bytes for used in built.kernels.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_shipped_cuda_12_binaries_on_cuda(cuda, rng, cold_cache, monkeypatch, family):
    if not (export := os.environ.get("OPKIT_TEST_CUDA12_CACHE")):
        pytest.skip("OPKIT_TEST_CUDA12_CACHE does not name the file from `make cuda12`")
    cache_file.merge(Path(export))
    origins = [saved["origin"] for _, saved, _ in cache_file.contents()]
    (identity,) = {x["compiler"] for x in origins if x["target"] == str(cuda.target)}
    assert identity.startswith("nvrtc 12.")
    card = WithShippedBinaries(identity)
    with monkeypatch.context() as patch:  # later, only the strided copy may compile
        patch.setenv("OPKIT_COMPILE", "never")
        planning.compile(FAMILIES[family][0], card.compiler, configs_of(family, card.target)[0])
    check(card, rng, family)
