"""BlockSparseLinear in 8 bits."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from support import exhaustive
from torch import nn
from torch.testing import assert_close

import opkit
from opkit.core import planning
from opkit.ops.reduce.quantize import QuantizeRows
from opkit.torch import BlockSparseLinear, Pruner, prepare

FLOAT8 = torch.float8_e4m3fn


def wide(device="cpu", seed=0, **options):
    """Its last blocks are ragged, and its rows differ in size by far more than 8 bits span."""
    torch.manual_seed(seed)
    options = {"block": 32, "density": 0.5, "activation": "relu"} | options
    layer = BlockSparseLinear(112, 72, device=device, seed=seed, **options)
    with torch.no_grad():
        layer.values *= torch.logspace(-6, 3, 32, device=device)[:, None]
    return layer


def tokens(device="cpu", count=5):
    torch.manual_seed(1)
    return (torch.randn(count, 112) * torch.logspace(-4, 4, count)[:, None]).to(device)


def rounded(x):
    scales = (x.abs().amax(-1, keepdim=True) / 448).clamp(2.0**-126)
    return (x * (1 / scales)).to(FLOAT8).float() * scales


def assert_same(layer, other):
    assert layer.values.dtype == FLOAT8
    assert_close(layer.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert torch.equal(layer(tokens()), other(tokens()))


def test_each_row_and_each_token_has_its_own_scale(backend):
    layer, x = wide(backend.torch_device), tokens(backend.torch_device)
    before = layer.to_dense()[0].weight
    assert layer.to_float8() is layer is layer.to_float8()
    dense = layer.to_dense()
    assert ((dense[0].weight - before).norm(dim=1) <= 0.04 * before.norm(dim=1)).all()
    x[1] = 0
    room = 2**-9 * (x.abs() @ before.abs().T) + 1e-6
    assert ((layer(x) - dense(rounded(x))).abs() <= room).all()
    assert torch.equal(layer(x.T.contiguous().T[None]), layer(x)[None])
    assert torch.equal(layer(x[:0]), layer(x)[:0])
    x[2] = torch.nan
    assert layer(x).isnan().any(1).tolist() == [False, False, True, False, False]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("width", "dtype"), [(4104, "bfloat16"), (77, "float16")])
def test_the_kernel_that_rounds_rows(backend, width, dtype):
    opkit.testing.check_operator(QuantizeRows(3, width, dtype), backend, views=())


def test_the_padding_of_ragged_blocks_has_no_say():
    layer = wide(density=1)
    clean = copy.deepcopy(layer)
    padding = layer.layout.pack(np.ones(layer.layout.shape), drop=True) == 0
    layer.values.detach()[torch.from_numpy(padding)] = torch.nan
    assert_same(layer.to_float8(), clean.to_float8())


def test_a_cast_spares_the_values_and_the_scales():
    layer = wide().to_float8()
    cast = copy.deepcopy(layer).half()
    assert cast.bias.dtype == cast.to_dense()[0].weight.dtype == torch.float16
    assert_close((cast.values, cast.scales), (layer.values, layer.scales), rtol=0, atol=0)


@pytest.mark.exhaustive
def test_autocast_sets_the_results_dtype():
    layer, x = wide(bias=False).to_float8(), tokens()
    with torch.autocast("cpu", torch.bfloat16):
        result = layer(x)
    assert_close(result, layer(x.bfloat16()), rtol=0, atol=0)


@pytest.mark.parametrize("compiler", ["aot_eager", *exhaustive("inductor")])
def test_it_compiles_and_refuses_only_a_backward_pass(backend, compiler):
    layer = wide(backend.torch_device).to_float8()
    compiled = torch.compile(layer, backend=compiler, fullgraph=True, dynamic=True)
    for count in 5, 7:
        x = tokens(backend.torch_device, count).requires_grad_()
        assert torch.equal(compiled(x), layer(x))
    for run in layer, compiled:
        with pytest.raises(opkit.ArgumentError, match="for inference"):
            run(x).sum().backward()


def test_a_prepared_layer_plans_nothing(backend, monkeypatch):
    prepare(layer := wide(backend.torch_device, seed=3).to_float8(), 8)
    monkeypatch.delattr(planning, "new_plan")
    assert layer(tokens(backend.torch_device, 7)).shape == (7, 72)


def test_a_state_makes_any_layer_one_of_8_bits():
    layer, file = wide().to_float8(), io.BytesIO()
    torch.save(layer.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert saved["header"].tolist() == [2, 0, 0, 0, 1]
    assert set(saved) == {"values", "bias", "scales", "header", "indptr", "indices"}
    for other in wide(seed=1), wide(density=1).to_float8(), wide("meta"):
        other.load_state_dict(saved, assign=other.values.is_meta)
        assert_same(other, layer)


def test_a_head_trains_on_a_layer_in_8_bits():
    layer, x = wide().to_float8(), tokens()
    head = nn.Linear(72, 1, bias=False, dtype=x.dtype)
    head(layer(x)).sum().backward()
    assert_close(head.weight.grad[0], layer(x).sum(0))


def test_an_assigned_state_brings_its_dtype():
    layer, other = wide().float().to_float8(), wide("meta").half()
    other.load_state_dict(layer.state_dict(), assign=True)
    assert_close(other.to_dense().state_dict(), layer.to_dense().state_dict())


def test_pickles_and_copies():
    layer, file = wide().to_float8(), io.BytesIO()
    torch.save(layer, file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False), layer)
    assert_same(pickle.loads(pickle.dumps(layer)), layer)
    assert_same(copy.deepcopy(layer), layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": None}, "scales: expected a tensor of torch.float32"),
        ({"scales": torch.ones(72).half()}, "scales: expected a tensor of torch.float32"),
        ({"scales": torch.ones(3)}, r"scales: expected shape \(72,\)"),
        ({"values": torch.ones(6, 32, 32)}, "values: expected a tensor of torch.float8_e4m3fn"),
        ({"header": torch.tensor([2, 0, 0, 0, 2])}, "header: it is damaged"),
        ({"header": torch.tensor([4, 0, 0, 0, 1])}, "format 4.*upgrade"),
        (dict.fromkeys(["header", "indptr", "indices"]), "scales, but not the header"),
        (dict.fromkeys(["header", "indptr", "indices", "scales"]), "but not their scales"),
    ],
)
def test_a_damaged_state_changes_nothing(change, message):
    entries, layer = wide(seed=1).to_float8().state_dict() | change, wide()
    with pytest.raises(opkit.ArgumentError, match=message):
        layer.load_state_dict({k: v for k, v in entries.items() if v is not None}, strict=False)
    assert_close(layer.state_dict(), wide().state_dict())


def test_what_8_bits_rule_out_is_refused():
    layer, broken = wide().to_float8(), wide()
    nn.init.constant_(broken.values, torch.inf)
    cast = layer.state_dict() | {"values": layer.values.to(broken.values.dtype)}
    for call, message in (
        (lambda: layer.load_state_dict(wide().state_dict()), "in 8 bits and the state is not"),
        (lambda: torch.func.functional_call(wide(), cast, tokens()), "call to_float8"),
        (layer.reset_parameters, "cannot be initialised"),
        (lambda: Pruner(layer, torch.optim.SGD([layer.bias]), 0.4), "prune before to_float8"),
        (lambda: layer(tokens().double()), "input: expected one of"),
        (lambda: layer(tokens()[:, 1:]), r"expected shape \(..., 112\)"),
        (wide().double().to_float8, "got torch.float64"),
        (broken.to_float8, "an infinity or a NaN"),
    ):
        with pytest.raises(opkit.OpkitError, match=message):
            call()
