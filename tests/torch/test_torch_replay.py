"""Repeated calls of an expert layer and of attention replay their launches."""

import pytest
import torch

import opkit
from opkit.call import dispatch
from opkit.torch import attention, experts
from opkit.torch.custom.replay import replayed
from opkit.torch.expert_layer import Gate, layer


@pytest.fixture(autouse=True)
def nothing_recorded():
    opkit.Backend.calls.clear()


@pytest.fixture
def calls(monkeypatch):
    """The operators that are called, and not replayed."""
    found, find = [], dispatch.find
    monkeypatch.setattr(dispatch, "find", lambda op, *rest: found.append(op) or find(op, *rest))
    return found


def operands(device, tokens=12):
    shapes = (tokens, 32), (4, 32, 32), (4, 32, 16)
    halves = [torch.randn(shape, device=device).half() / 2 for shape in shapes]
    return [*halves, torch.randint(4, (tokens, 2), device=device), torch.rand(tokens, 2).to(device)]


def heads(device):
    return [torch.randn(1, 2, 20, 16, device=device).half() for _ in "qkv"]


def attend(scale, q, k, v):
    return attention(q, k, v, scale=scale).transpose(1, 2)


@pytest.mark.parametrize("tokens", [12, 0])
def test_experts_replay_on_other_tensors(device, calls, tokens):
    batches = [operands(device, tokens) for _ in range(5)]
    expected = [layer.__wrapped__(Gate("silu"), *x, None, None) for x in batches]
    got = [experts(*x) for x in batches[:2]]
    calls.clear()
    got += [experts(*x) for x in batches[2:]]
    assert all(map(torch.equal, got, expected))
    assert not (tokens and calls)


def test_gradients_and_errors_come_after_a_replay_too(device):
    x, *others = operands(device)
    for _ in range(3):
        experts(x, *others)
    assert experts(x.clone().requires_grad_(), *others).requires_grad
    with pytest.raises(opkit.ArgumentError, match="operand gate_up"):
        experts(x[:, :16], *others)


def test_each_setting_has_its_own_replay_and_a_view_keeps_its_strides(device, calls):
    run = replayed(attend)
    for turn in range(3):
        for scale in 0.5, 0.1:
            expected = attend(scale, *(inputs := heads(device)))
            calls.clear()
            got = run(scale, *inputs)
            assert torch.equal(got, expected) and got.stride() == expected.stride()
            assert bool(calls) == (turn < 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda scale, q, k, v: attend(scale, 2 * q, k, v),
        lambda scale, q, k, v: 2 * attend(scale, q, k, v),
        lambda scale, q, k, v: attend(scale, q, k, v)[:, :3],
        lambda scale, q, k, v: attend(scale, q[:, :, 1:], k, v),
    ],
)
def test_what_torch_computes_is_not_lost(device, function):
    run = replayed(function)
    for inputs in [heads(device) for _ in range(4)]:
        assert torch.equal(run(0.5, *inputs), function(0.5, *inputs))


def test_inputs_that_were_one_tensor_may_differ_later(device):
    run, (q, k, v) = replayed(attend), heads(device)
    for inputs in [(q, q, q)] * 3 + [(q, k, v)]:
        assert torch.equal(run(0.5, *inputs), attend(0.5, *inputs))
