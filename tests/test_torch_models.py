"""Whole models: sparsify, prepare, and the benchmark."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import opkit
from opkit.bench import harness, mlp
from opkit.torch import BlockSparseLinear, LayerReport, convert, prepare, serving, sparsify


def linear():
    return nn.Linear(24, 24)


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called, self.inner = linear(), linear(), nn.ModuleDict({"deep": linear()})
        nn.init.ones_(self.called.weight)  # which is no part of the forward pass

    @property
    def dtype(self):
        return self.inner.deep.weight.dtype

    @torch.no_grad()
    def forward(self, x):
        return self.called(x.to(self.dtype)) @ self.read.weight


class Derived(Direct):
    def forward(self, x):
        return super().forward(x)


def apply_weight(x, layer):
    return x @ layer.weight


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.block = nn.ModuleList([linear()]), Direct()

    def forward(self, x):
        return sum(apply_weight(x, layer) for layer in self.layers)


def skipped(model, **options):
    return {row.name: row.skipped for row in sparsify(model, 8, **options)}


def test_layers_whose_weight_is_read_stay_dense():
    reason = "Derived reads its weight"
    assert skipped(Derived()) == {"read": reason, "called": None, "inner.deep": reason}
    found = skipped(Indirect())
    assert (found["layers.0"], found["block.called"]) == ("Indirect reads its weight", None)
    assert all(skipped(nn.TransformerEncoderLayer(8, 2, 16)).values())


def test_other_layers_that_stay_dense():
    names = "tied", "alias", "twice", "pruned", "normed", "lazy", "unwanted", "plain"
    model = nn.ModuleDict({name: linear() for name in names})
    model.alias.weight, model.again = nn.Parameter(model.tied.weight.detach()), model.twice
    prune.identity(model.pruned, "weight")
    nn.utils.parametrizations.weight_norm(model.normed)
    model.lazy, model.plain.bias = nn.LazyLinear(4), model.tied.bias
    assert skipped(model, filter=lambda name, layer: name != "unwanted") == {
        **dict.fromkeys(names[:3], "its weight is tied"),
        "pruned": "it has hooks, which would be lost",
        "normed": "this ParametrizedLinear may do more than nn.Linear",
        "lazy": "this LazyLinear may do more than nn.Linear",
        "unwanted": "the filter left it out",
        "plain": None,
    }
    assert isinstance(model.plain, BlockSparseLinear)
    assert model.plain.bias is model.tied.bias


def test_a_pruned_model_loads_into_a_converted_fresh_one(backend):
    model, fresh = (nn.Sequential(nn.Linear(24, 16)).to(backend.torch_device) for _ in range(2))
    (row,) = sparsify(model, 8, 0.5, tokens=6)
    assert (row.name, row.shape, row.density) == ("0", (16, 24), 0.5)
    assert (row.faster is None) == (backend.name == "cpu")
    sparsify(fresh, tokens=None)
    fresh.load_state_dict(model.state_dict())
    x = torch.randn(6, 24, device=backend.torch_device)
    assert_close(fresh(x), model[0].to_dense()(x))


def test_the_report_tells_which_is_faster():
    dense = nn.Linear(24, 16)
    assert convert.measure_speedup(dense, BlockSparseLinear.from_dense(dense, 8), 6) > 0
    rows = [LayerReport("a", (1, 2), None, 0.5, speedup) for speedup in (1.5, 0.5, None)]
    assert str(opkit.torch.SparsifyReport([*rows, LayerReport("b", (1, 2), "why")])) == (
        "a (1, 2): density 0.5, faster, at 1.50x dense\n"
        "a (1, 2): density 0.5, slower, at 0.50x dense\n"
        "a (1, 2): density 0.5, not timed\n"
        "b (1, 2): skipped, as why"
    )


def test_an_error_leaves_the_model_as_it_was():
    model = nn.Sequential(linear(), linear())
    nn.init.constant_(model[1].weight, torch.nan)
    for action, message in [
        (lambda: sparsify(model, density=0.5), "cannot convert 1: .*finite"),
        (lambda: sparsify(model, block=0), "block must be at least 1"),
        (lambda: sparsify(model, filter="0"), "filter: expected a function"),
        (lambda: sparsify(model[0]), "from_dense"),
        (lambda: sparsify([model]), "expected an nn.Module"),
        (lambda: prepare(model, 0), "max_tokens must be at least 1"),
        (lambda: prepare(BlockSparseLinear(8, 8, device="meta"), 1), "meta"),
    ]:
        with pytest.raises(opkit.OpkitError, match=message):
            action()
    assert [type(layer) for layer in model] == [nn.Linear] * 2


def test_after_prepare_no_batch_size_compiles(backend, cold_cache, monkeypatch):
    layer = BlockSparseLinear(24, 16, device=backend.torch_device, block=8, activation="gelu")
    x = torch.randn(12, 25, device=backend.torch_device)
    prepare(nn.Sequential(layer), 12)
    monkeypatch.setenv("OPKIT_COMPILE", "never")
    monkeypatch.setattr(opkit.BlockSparseDot, "heuristics", None)
    with torch.inference_mode():
        for m in range(1, 13):
            for view in x[:m, 1:], x[:m, 1:].clone():
                assert_close(layer(view), layer.to_dense()(view))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_ends_of_a_bucket_have_all_its_sources_on_hopper(dtype):
    target = opkit.Target.parse("cuda:sm_90a")
    products = BlockSparseLinear(512, 256, device="meta", block=32, density=0.25)._products
    for low, high in serving._buckets(300_000):
        sizes = low, high, (low + high) // 2, min(low + 1, high)
        ops = [products.operator("forward", m, dtype, True, "gelu") for m in sizes]
        sources = [op.source(target, ops[1].heuristics(target)) for op in ops]
        assert set(sources) == set(sources[:2])


def test_the_mlp_benchmark():
    bench = harness.Harness(opkit.get_backend("cpu"), "none")
    inference, training = mlp.mlp(bench, 6, (16, 32), 8, 0.5, ["gelu"])
    assert training["peer_MB"] == 2 * inference["peer_MB"] == 4 * (2 * 16 * 32 + 48) / 1e6
    assert 0.5 < training["memory_over_peer"] < 0.7
    with pytest.raises(opkit.OpkitError, match="result 0 is wrong"):
        mlp._check("case", [], [torch.ones(2)], [-torch.ones(2)])
