"""An average of states keeps their layout, or is refused if they have two."""

import copy
import io

import pytest
import torch
from support.loaders import (
    make,
)
from torch.optim import swa_utils
from torch.testing import assert_close

import opkit
from opkit.torch import BlockSparseLinear, state


def test_averaging_equal_layouts_changes_nothing(device):
    layer = BlockSparseLinear(768, 768, device=device, block=16, density=0.5)
    ema = swa_utils.get_ema_multi_avg_fn(0.9999)
    averaged = swa_utils.AveragedModel(layer, multi_avg_fn=ema, use_buffers=True)
    by_hand, given = copy.deepcopy(layer), layer.state_dict()
    for _ in range(3):
        averaged.update_parameters(layer)
        for name, tensor in by_hand.state_dict().items():
            tensor.copy_(tensor * 0.9999 + given[name] * (1 - 0.9999))
    soup = {name: tensor * 0.9999 + tensor * (1 - 0.9999) for name, tensor in given.items()}
    assert averaged.module.layout == by_hand.layout == layer.layout
    for stored in averaged.module.state_dict(), by_hand.state_dict(), soup:
        for assign in False, True:
            (fresh := BlockSparseLinear(768, 768, device=device)).load_state_dict(
                stored, True, assign
            )
            assert_close(fresh.state_dict(), given)


def from_a_file(stored):
    torch.save(stored, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_moving_average_of_two_files_keeps_the_layout(device, in_place):
    layer = BlockSparseLinear(96, 96, device=device, block=8, density=0.25)
    average, other = (from_a_file(layer.state_dict()) for _ in range(2))
    for decay in 1 - torch.logspace(-7, 0, 200, dtype=torch.float64).numpy():
        for name, tensor in other.items():
            mixed = float(decay) * average[name] + float(1 - decay) * tensor
            average[name] = average[name].copy_(mixed) if in_place else mixed
    assert all(torch.equal(average[name], other[name]) for name in state.NAMES)
    (fresh := BlockSparseLinear(96, 96, device=device)).load_state_dict(average)
    assert fresh.layout == layer.layout


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_soup_of_many_states_keeps_the_layout(dtype):
    layer = BlockSparseLinear(768, 768, block=16, density=0.5)
    soup = {name: sum([t.to(dtype) / 10] * 10) for name, t in layer.state_dict().items()}
    (fresh := BlockSparseLinear(768, 768)).load_state_dict(soup)
    assert fresh.layout == layer.layout


def test_stochastic_weight_averaging_keeps_the_layout():
    averaged = swa_utils.AveragedModel(layer := make("cpu", 1), use_buffers=True)
    for _ in range(3):
        averaged.update_parameters(layer)
    assert_close(averaged.module.state_dict(), layer.state_dict())


@pytest.mark.parametrize("cast", [torch.float32, torch.int8])
@pytest.mark.parametrize("share", [0.5, 1e-4])
def test_an_average_of_files_with_two_layouts_is_refused(pair, share, cast):
    a, b = (from_a_file(layer.state_dict()) for layer in pair)
    mixed = {name: (a[name] * (1 - share) + b[name] * share).to(cast) for name in state.NAMES}
    with pytest.raises(opkit.OpkitError, match="average of different layouts"):
        pair[0].load_state_dict(a | mixed)
    assert_close(pair[0].state_dict(), a)


def test_an_average_of_two_layouts_is_refused(pair, x):
    a, b = pair
    ema = swa_utils.get_ema_multi_avg_fn(0.9)
    averaged = swa_utils.AveragedModel(a, multi_avg_fn=ema, use_buffers=True)
    averaged.update_parameters(a)
    averaged.update_parameters(a)
    assert_close(averaged(x), a(x))
    averaged.update_parameters(b)
    with pytest.raises(opkit.OpkitError, match="average of different layouts"):
        averaged(x)
