"""A layer follows the layout in its buffers, however that got there."""

import copy
import io

import pytest
import torch
from support.loaders import (
    ROUTES,
    by_buffers,
    make,
)
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import opkit
from opkit.torch import state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", ROUTES)
def test_any_route_brings_the_layout_with_the_values(pair, x, tmp_path, write, mode):
    (a, b), original = pair, copy.deepcopy(pair[1])
    with mode():
        for source, folder in (a, tmp_path / "there"), (original, tmp_path / "back"):
            folder.mkdir()
            b(x)
            write(source, b, folder)
            assert torch.equal(b(x), source(x))
            assert b.layout == source.layout


def test_a_state_that_was_taken_earlier(pair, x):
    a, b = pair
    taken = b.state_dict()
    b(x)
    for name, tensor in a.state_dict().items():
        taken[name].data.copy_(tensor)
    assert torch.equal(b(x), a(x))


def test_functional_call(pair, x):
    (a, b), own = pair, pair[1](x)

    def call(given):
        return torch.func.functional_call(b, given, x)

    for run in call, torch.compile(call, backend="aot_eager"):
        assert torch.equal(run(a.state_dict()), a(x))
    assert torch.equal(b(x), own)


def test_a_gradient_belongs_to_the_layout_of_its_forward_pass(pair, x):
    a, b = pair
    b.requires_grad_(False)
    expected, y = b.to_dense().weight.sum(0), b(x.requires_grad_())
    b.indices.copy_(a.indices)
    b.indptr.copy_(a.indptr)
    b(x)
    y.sum().backward()
    assert_close(x.grad[0], expected)


def test_damaged_buffers_raise_until_a_state_is_loaded(pair, x):
    a, b = pair
    b(x)
    b.indices.fill_(7)
    for action in lambda: b(x), b.to_dense:
        with pytest.raises(
            opkit.OpkitError, match="buffers hold no layout: indices: it is damaged"
        ):
            action()
    b.load_state_dict(a.state_dict())
    assert torch.equal(b(x), a(x))
    for name in state.NAMES:
        setattr(b, name, getattr(make(x.device, 0, 1.0), name))
    with pytest.raises(opkit.OpkitError, match=r"values: expected shape \(6, 8, 8\)"):
        b(x)


@pytest.mark.parametrize("keep_vars", [False, True])
def test_saved_states_hold_plain_tensors(keep_vars):
    torch.save(make("cpu", 1).state_dict(keep_vars=keep_vars), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert all(type(loaded[name]) is torch.Tensor for name in state.NAMES)
    assert b"opkit" not in file.getvalue()


def test_a_move_under_inference_mode_leaves_a_layer_that_loads_and_trains(pair, x):
    a, b = pair
    for source in copy.deepcopy(b), a:
        with torch.inference_mode():
            b.to(x.device)
        b.load_state_dict(source.state_dict())
        assert torch.equal(b(x), source(x))
    with torch.inference_mode():
        b.load_state_dict(make(x.device, 3, 1.0).state_dict())
    b(x).sum().backward()
    assert b.values.grad.shape == (6, 8, 8)


def test_a_layer_made_under_inference_mode(pair, x):
    with torch.inference_mode():
        (layer := make(x.device, 2))(x)
        by_buffers(pair[0], layer, None)
        assert torch.equal(layer(x), pair[0](x))


def test_a_meta_layer_keeps_its_layout(pair, x):
    a, loaded, assigned = pair[0], copy.deepcopy(make("meta", 1)), make("meta", 1)
    loaded.load_state_dict(dict(a.named_parameters()), strict=False, assign=True)
    assigned.values, assigned.bias = a.values, a.bias
    with FlopCounterMode(display=False):  # which, like a tracer, runs the registered operator
        assert torch.equal(loaded(x), a(x))
        with pytest.raises(opkit.OpkitError, match="on the meta device"):
            assigned(x)
    assert torch.equal(assigned(x), a(x))
