"""DDP and FSDP2, with two gloo processes. Each `case_` function runs on both."""

import contextlib
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import output_of, start_python
from support.states import in_format_1
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import opkit
from opkit.torch import BlockSparseLinear, prepare, state

X = torch.linspace(-1, 1, 2 * 6 * 24).cos().view(2, 6, 24)  # a batch for each rank


def make(seed, density=0.5):
    torch.manual_seed(seed)
    return BlockSparseLinear(24, 16, block=8, density=density, seed=seed)


def shard(layer):
    mesh = distributed.init_device_mesh("cpu", (2,))
    return fully_shard(nn.Sequential(layer), mesh=mesh)


def check_step(model, layer, like, rank):
    """The output is that of `like`, and the gradients are the mean of the ranks'."""
    model.zero_grad()
    (y := model(X[rank])).square().sum().backward()
    expected = (dense := like.to_dense())(X)
    (expected.square().sum() / 2).backward()
    grads = [p.grad for p in layer.parameters()]
    grads = [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]
    packed = like.layout.pack(dense.weight.grad, drop=True)
    assert_close([y, *grads], [expected[rank], packed, dense.bias.grad])


def case_ddp_takes_the_first_ranks_layout_and_then_reads_none(rank, folder):
    for wrap in lambda m: m, lambda m: torch.compile(m, backend="aot_eager"):
        (layer := make(1 + rank))(X[rank])
        model, first = wrap(DistributedDataParallel(layer)), make(1)
        check_step(model, layer, first, rank)
        with mock.patch.object(state, "layout_in", side_effect=AssertionError):
            (model(X[0]) + model(X[1])).sum().backward()
        for name, tensor in make(2).state_dict().items():
            getattr(layer, name).detach().copy_(tensor)
        check_step(model, layer, make(2), rank)


def case_a_broadcast_state_is_followed(rank, folder):
    (layer := make(1 + rank))(X[0])
    for tensor in layer.state_dict().values():
        distributed.broadcast(tensor, 0)
    assert torch.equal(layer(X[0]), make(1)(X[0]))


def case_fsdp_trains_and_loads(rank, folder):
    model = shard(layer := make(2))
    check_step(model, layer, make(2), rank)
    if rank == 0:
        model.state_dict()  # which must not make this rank alone ask the other
    check_step(model, layer, make(2), rank)
    dcp.save(shard(make(1)).state_dict(), checkpoint_id=folder / "checkpoint")
    dcp.load(model.state_dict(), checkpoint_id=folder / "checkpoint")
    check_step(model, layer, make(1), rank)
    whole = nn.Sequential(make(2)).state_dict() if rank == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, whole, options=options)
    check_step(model, layer, make(2), rank)
    with pytest.raises(opkit.OpkitError, match="before fully_shard"):
        model.load_state_dict(shard(make(1, 1.0)).state_dict())
    check_step(model, layer, make(2), rank)


def case_fsdp_loads_format_1(rank, folder):
    model = shard(layer := make(2))
    dcp.save(in_format_1(nn.Sequential(make(1))), checkpoint_id=folder / "old")
    dcp.load(model.state_dict(), checkpoint_id=folder / "old")
    check_step(model, layer, make(1), rank)
    whole = in_format_1(nn.Sequential(make(2))) if rank == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, whole, options=options)
    check_step(model, layer, make(2), rank)


def case_fsdp_of_a_compiled_layer(rank, folder):
    (layer := make(1)).compile(backend="aot_eager", fullgraph=True)
    check_step(shard(layer), layer, make(1), rank)


def case_fsdp_initialises_ragged_blocks_from_meta(rank, folder):
    model = shard(layer := BlockSparseLinear(72, 72, device="meta", block=16))
    model.to_empty(device="cpu")
    layer.reset_parameters()
    prepare(model, 1)
    values = layer.values.full_tensor()
    assert values.count_nonzero() == layer.layout.unpack(values).count_nonzero() == 72 * 72
    x, weight = torch.ones(1, 72), layer.layout.unpack(values)
    assert_close(x @ weight.T + layer.bias.full_tensor(), model(x))


def case_fsdp_refuses_ranks_that_differ(rank, folder):
    with pytest.raises(opkit.OpkitError, match="different numbers of blocks"):
        shard(make(1, 0.5 + rank / 2))
    model = shard(make(1 + rank))
    with pytest.raises(opkit.OpkitError, match="different layouts"):
        model(X[rank])
    (model := shard(make(1)))(X[rank]).sum().backward()
    model.load_state_dict(shard(make(1 + rank)).state_dict())
    with pytest.raises(opkit.OpkitError, match="different layouts"):
        model(X[rank])


CASES = {name: case for name, case in globals().items() if name.startswith("case_")}


def run_rank(rank, folder):
    store, patience = f"file://{folder}/store", timedelta(seconds=60)
    distributed.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    for name, case in CASES.items():
        try:
            case(rank, folder)
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        (folder / f"{name}.{rank}").write_text(outcome)
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    code = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    with contextlib.ExitStack() as stack:
        ranks = [start_python(code, rank, folder, GLOO_SOCKET_IFNAME="lo") for rank in (0, 1)]
        for rank in ranks:
            stack.callback(rank.kill)
        for rank in ranks:
            output_of(rank)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks(outcomes, name):
    for rank in 0, 1:
        assert (outcome := (outcomes / f"{name}.{rank}").read_text()) == "passed", outcome


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
