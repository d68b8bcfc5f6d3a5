"""Loaders that write tensors themselves read the states of 0.1.0."""

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.loaders import by_accelerate, by_dcp, make
from support.states import in_format_1
from torch.testing import assert_close

import opkit
from opkit.torch import state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("write", [by_dcp, by_accelerate])
def test_loaders_that_write_tensors_read_format_1(pair, x, tmp_path, write):
    a, b = pair
    b(x)
    write(a, b, tmp_path, in_format_1)
    assert torch.equal(b(x), a(x))
    assert_close(b.state_dict(), a.state_dict())


@pytest.mark.parametrize("write", [by_dcp, by_accelerate])
@pytest.mark.parametrize(("name", "change"), [("indices", 4), ("indices", -4), ("header", 1)])
def test_such_a_loader_hides_no_damage(pair, x, tmp_path, write, name, change):
    damaged = in_format_1(pair[0])
    damaged[name][0] += change
    with pytest.raises(opkit.OpkitError, match="buffers hold no layout"):
        write(*pair, tmp_path, lambda _: damaged)
        pair[1](x)


def test_accelerate_offloads_the_buffers_of_format_1():
    a, b, x = make("cpu", 1), make("cpu", 2), torch.randn(6, 24)
    accelerate.cpu_offload(b, "cpu", offload_buffers=True, state_dict=in_format_1(a))
    assert torch.equal(b(x), a(x)) and torch.equal(b(x), a(x))


def test_format_1_beside_other_entries_with_a_planner_that_flattens_nothing(pair, x, tmp_path):
    a, b = pair
    dcp.save(in_format_1(a) | {"step": 7}, checkpoint_id=tmp_path)
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.load(loaded := b.state_dict() | {"step": 0}, checkpoint_id=tmp_path, planner=planner)
    assert_close(loaded, a.state_dict() | {"step": 7})
    assert torch.equal(b(x), a(x))


def test_such_a_loader_leaves_other_tensors_of_those_names_alone(tmp_path):
    make("cpu", 1).state_dict()
    stored = {name: torch.arange(4, dtype=torch.int32) for name in state.NAMES}
    dcp.save(stored, checkpoint_id=tmp_path)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in stored.items()}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert_close(loaded, stored)
