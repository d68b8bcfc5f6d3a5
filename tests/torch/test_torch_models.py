"""Whole models: sparsify, prepare, and the benchmark."""

import copy
import gc
import os
import pickle
import sys
import time

import pytest
import torch
from support import run_python
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import opkit
from opkit.bench import harness, mlp
from opkit.core import planning
from opkit.torch import BlockSparseLinear, LayerReport, prepare, report, serving, sparsify
from opkit.torch.product_plans import Form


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
    rows = [LayerReport("a", (1, 2), None, 0.5, speedup) for speedup in (1.5, 0.5, None)]
    assert str(opkit.torch.SparsifyReport([*rows, LayerReport("b", (1, 2), "why")])) == (
        "a (1, 2): density 0.5, faster, at 1.50x dense\n"
        "a (1, 2): density 0.5, slower, at 0.50x dense\n"
        "a (1, 2): density 0.5, not timed\n"
        "b (1, 2): skipped, as why"
    )


def test_the_speedup_counts_the_host(backend, monkeypatch):
    dense = nn.Linear(24, 16, device=backend.torch_device)
    sparse, calls = BlockSparseLinear.from_dense(dense, 8), []
    dense.register_forward_pre_hook(lambda *_: calls.append(1))
    sparse.register_forward_pre_hook(lambda *_: calls.append(4))
    monkeypatch.setattr(time, "perf_counter", lambda: sum(calls))
    assert report.measure_speedup(dense, sparse, 6) == 0.25


def test_the_report_ends_with_what_was_converted_and_missed():
    def layer():
        experts = nn.ParameterDict({"stacked": torch.ones(2, 2, 2)})
        return nn.ModuleDict({"linear": nn.Linear(10, 10, False), "experts": experts})

    layers = nn.ModuleList(layer() for _ in range(5))
    model = nn.ModuleDict({"words": nn.Embedding(44, 10), "layers": layers})
    model.small, model.norm = nn.Embedding(2, 2), nn.LayerNorm(8)
    found = pickle.loads(pickle.dumps(sparsify(model, 8)))
    assert found.converted == 0.5
    assert found.missed == {"words.weight": 0.44, "layers.*.experts.stacked": 0.04}
    assert str(found).splitlines()[-1] == (
        "Converted 50.0% of the parameters. Large weights that stay dense: "
        "words.weight (44.0%), layers.*.experts.stacked (4.0%)."
    )


def test_progress_shows_on_a_terminal(monkeypatch, capsys):
    sparsify(nn.Sequential(linear()))
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    sparsify(nn.Sequential(linear()))
    assert "Converting layers" in capsys.readouterr().err


def test_a_second_sparsify_says_what_it_left():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    sparsify(model, 8, 0.75, lambda name, layer: name == "0")
    assert skipped(model, density=0.5) == {"0": "it is already sparse, at density 0.75", "1": None}
    with pytest.warns(UserWarning, match="changed nothing.*Pruner"):
        found = sparsify(model, 8, 0.25)
    assert (found.converted, found.missed) == (0, {})
    assert [layer.layout.density for layer in model] == [0.75, 0.5]


@pytest.mark.parametrize("density", [None, 0, 0.25])
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_on_the_meta_device_takes_a_checkpoints_layouts(backend, density, assign):
    model = nn.Sequential(nn.Linear(24, 16, device=backend.torch_device))
    sparsify(model, 8, 0.5, tokens=None)
    with torch.device("meta"):
        fresh = nn.Sequential(nn.Linear(24, 16))
        sparsify(fresh, 8, density)
    assert all(parameter.is_meta for parameter in fresh.parameters())
    if not assign:
        fresh.to_empty(device=backend.torch_device)
    fresh.load_state_dict(model.state_dict(), assign=assign)
    x = torch.randn(6, 24, device=backend.torch_device)
    assert torch.equal(fresh(x), model(x))


def test_gpt2s_conv1d_layers_are_converted(backend):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    model.to(backend.torch_device).transformer.h[0].mlp.c_fc.requires_grad_(False)
    masked = copy.deepcopy(model)
    prune.identity(model.transformer.h[0].mlp.c_proj, "bias")
    found = sparsify(model, 8, 0.5, lambda name, layer: layer.out_features > 16, tokens=6)
    converted = {row.name: row.shape for row in found if not row.skipped}
    assert [*converted.values()] == [(48, 16), (64, 16)]
    assert "transformer.wte.weight" in found.missed
    for name in converted:
        layer, old = model.get_submodule(name), masked.get_submodule(name)
        assert layer.layout == opkit.BlockLayout.from_dense(old.weight.detach().T, 8, density=0.5)
        assert (layer.training, layer.values.requires_grad) == (False, old.weight.requires_grad)
        old.weight.data = layer.layout.unpack(layer.layout.pack(old.weight.data.T, drop=True)).T
    ids = torch.arange(6, device=backend.torch_device)[None]
    assert_close(model(ids).logits, masked(ids).logits)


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
    planner = products.planner(Form("forward", torch.device("cpu"), dtype, True, "gelu"))
    for low, high in serving._buckets(300_000):
        sizes = low, high, (low + high) // 2, min(low + 1, high)
        ops = [planner.operator(m) for m in sizes]
        sources = [op.source(target, ops[1].heuristics(target)) for op in ops]
        assert set(sources) == set(sources[:2])


def test_the_mlp_benchmark():
    bench = harness.Harness(opkit.get_backend("cpu"), "none")
    inference, training = mlp.mlp(bench, 6, (32, 64), 16, 0.5, ["gelu"])
    assert training["peer_MB"] == 2 * inference["peer_MB"] == 4 * (2 * 32 * 64 + 96) / 1e6
    assert 0.5 < training["memory_over_peer"] < 0.7
    with pytest.raises(opkit.OpkitError, match="result 0 is wrong"):
        mlp._check("case", [], [torch.ones(2)], [-torch.ones(2)])


def test_a_first_call_takes_back_the_memory_that_torch_has_cached(backend, monkeypatch):
    freed, allocate = [], backend.allocate
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    monkeypatch.setattr(backend, "allocate", lambda n, on: allocate(n if freed else 2**60, on))
    backend.trim()
    layer = BlockSparseLinear(24, 56, device=backend.torch_device, block=8, density=0.3, seed=77)
    x = torch.randn(6, 24, device=backend.torch_device)
    assert_close(layer(x), layer.to_dense()(x))
    assert freed == [True]


@pytest.mark.exhaustive
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it would starve other tests")
def test_cuda_a_call_and_a_tuning_run_when_torch_has_cached_all_memory(cuda):
    code = """
        import contextlib, torch, opkit.torch

        def cache_all():
            held = []
            for size in 1 << 30, 1 << 25, 1 << 21, 1 << 19:
                with contextlib.suppress(torch.OutOfMemoryError):
                    while True:
                        held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))

        layer = opkit.torch.BlockSparseLinear(768, 768, device="cuda", density=0.25)
        x = torch.ones(8, 768, device="cuda")
        expected = layer.to_dense()(x)
        cache_all()
        torch.testing.assert_close(layer(x), expected)
        cache_all()
        print(opkit.Float32SimtMatmul(2048, 2048, 64).tune("cuda", "partial").mode)"""
    assert run_python(code) == "partial"


def test_after_prepare_no_row_count_plans_in_training(backend, monkeypatch):
    options = {"device": backend.torch_device, "block": 8, "density": 0.6}
    model = nn.Sequential(
        *(
            BlockSparseLinear(24, 24, seed=i, activation=a, **options)
            for i, a in enumerate(["gelu", None])
        )
    )
    dense = nn.Sequential(*(layer.to_dense() for layer in model))
    prepare(model, 20, training=True)
    monkeypatch.setattr(planning, "new_plan", None)
    for m in range(1, 21):
        x = torch.randn(m, 24, device=backend.torch_device, requires_grad=True)
        ours, theirs = (
            torch.autograd.grad(f(x).square().sum(), [x, *f.parameters()]) for f in (model, dense)
        )
        assert_close(ours[0], theirs[0])
        assert_close(ours[1], model[0].layout.pack(theirs[1], drop=True))


def test_plans_live_as_long_as_their_layer(backend):
    gc.collect()
    before = backend.memory_stats().in_use
    layer = BlockSparseLinear(24, 64, device=backend.torch_device, block=8, density=0.4, seed=78)
    layer(torch.ones(6, 24, device=backend.torch_device))
    assert backend.memory_stats().in_use > before
    del layer
    gc.collect()
    assert backend.memory_stats().in_use == before
