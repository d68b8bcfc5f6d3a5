"""Gradual pruning. Most tests make up their gradients, and so need no kernels."""

import copy
import runpy

import numpy as np
import pytest
import torch
from support import ROOT, exhaustive, output_of, run_python, start_python
from torch import distributed, nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import opkit
from opkit.torch import BlockSparseLinear, Pruner, sparsify

OPTIMIZERS = {
    "adam": lambda p: optim.Adam(p, amsgrad=True),
    "fused": lambda p: optim.AdamW(p, fused=True),
    "foreach": lambda p: optim.AdamW(p, foreach=True),
    "momentum": lambda p: optim.SGD(p, 0.01, momentum=0.9),
    "plain": lambda p: optim.SGD(p, 0.01),
    "nadam": optim.NAdam,
    "adagrad": optim.Adagrad,
}


def network(device="cpu", seed=0, width=32):
    """32 blocks in 8 block rows."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)).to(device)
    sparsify(model, width // 4, tokens=None)
    return model


def layers(model):
    return [layer for layer in model.modules() if isinstance(layer, BlockSparseLinear)]


def held(model):
    return sum(len(layer.values) for layer in layers(model))


def update(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()


def train(model, optimizer, pruner, steps, run=None):
    for step in steps:
        x = torch.randn(6, model[0].in_features, generator=torch.Generator().manual_seed(step))
        (run or model)(x.to(model[0].values.device)).square().mean().backward()
        optimizer.step()
        pruner.step()
        optimizer.zero_grad()


def test_the_schedule_is_cubic_and_ends_on_the_budget():
    model = nn.Sequential(BlockSparseLinear(100, 60, block=4), BlockSparseLinear(99, 97, block=4))
    optimizer = optim.Adam(model.parameters())
    pruner, changes = Pruner(model, optimizer, 0.2, start=2, end=12, every=3), {}
    for step in range(1, 20):
        update(model, optimizer)
        if pruner.step():
            changes[step] = held(model)
    assert changes == {5: 200 + 274, 8: 200 + 51, 11: 200 + 1, 12: 200}
    assert pruner.density == 0.2


def test_the_schedule_starts_from_the_blocks_held():
    layer = BlockSparseLinear(80, 80, block=8, density=0.6)
    pruner = Pruner(layer, optim.SGD(layer.parameters()), 0.2, start=0, end=2, every=1)
    assert [(pruner.step(), held(layer)) for _ in range(3)] == [(True, 25), (True, 20), (False, 20)]


def test_the_budget_is_shared_and_each_block_row_keeps_its_best():
    model = network()
    weak = np.array([[0, 1, 1, 1], [1, 1, 0, 1], [1, 1, 1, 1], [1, 1, 1, 0]], bool)
    with torch.no_grad():
        model[0].values[weak.ravel()] *= 1e-3
        model[0].values[9] *= 10
    model[2].requires_grad_(False)
    Pruner(model, optim.SGD(model[0].parameters()), 20 / 32, start=1, end=1).step()
    assert (model[0].layout.indices.tolist(), model[2].layout.density) == ([0, 2, 1, 3], 1)


def test_the_first_of_equal_blocks_survive():
    layer = BlockSparseLinear(24, 24, block=8, mask=[[1, 1, 1], [0, 0, 0], [0, 1, 1]])
    nn.init.zeros_(layer.values)
    Pruner(layer, optim.SGD(layer.parameters()), 1 / 3, start=0, end=1).step()
    assert layer.layout == opkit.BlockLayout.from_mask([[1, 1, 0], [0, 0, 0], [0, 1, 0]], 8)


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_surviving_blocks_train_as_if_nothing_had_happened(backend, make):
    model, whole = (network(backend.torch_device) for _ in range(2))
    optimizers = [make(m.parameters()) for m in (model, whole)]
    schedulers = [optim.lr_scheduler.StepLR(optimizer, 2) for optimizer in optimizers]
    pruner = Pruner(model, optimizers[0], 0.375, start=1, end=4, every=1)
    pairs = [*zip(layers(model), layers(whole), strict=True)]

    def part(small, tensor):
        return tensor[small.layout.rows * 4 + small.layout.indices]

    for _ in range(6):
        for small, large in pairs:
            large.values.grad = torch.randn_like(large.values)
            small.values.grad = part(small, large.values.grad)
        for stepper in (*optimizers, *schedulers, pruner):
            stepper.step()
        for small, large in pairs:
            assert_close(small.values, part(small, large.values))
            assert_close(small.values.grad, part(small, large.values.grad))
    assert held(model) == 12
    assert all(x.values.untyped_storage().nbytes() == x.values.nbytes for x in layers(model))


def test_adafactors_row_and_column_statistics_shrink():
    model = network()
    optimizer, layer = optim.Adafactor(model.parameters()), model[0]
    update(model, optimizer)
    before = copy.deepcopy(optimizer.state[layer.values])
    Pruner(model, optimizer, 0.25, start=0, end=1).step()
    kept = layer.layout.rows * 4 + layer.layout.indices
    expected = before | {key: before[key][kept] for key in ("row_var", "col_var")}
    assert_close(optimizer.state[layer.values], expected)
    update(model, optimizer)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_gradients_accumulate_across_a_pruning(backend, dtype):
    model, x = network(backend.torch_device), torch.randn(6, 32, device=backend.torch_device)
    pruner = Pruner(model, optim.SGD(model.parameters()), 0.5, start=0, end=1)
    with torch.autocast(x.device.type, dtype, enabled=bool(dtype)):
        (old_loss := model(x).float().sum()).backward()
        assert pruner.step() and old_loss.grad_fn  # whose graph still knows the old sizes
        layer, before = model[0], model[0].values.grad.clone()
        dense = nn.Sequential(layer.to_dense(), nn.Tanh(), model[2].to_dense())
        for each in model, dense:
            each(x).float().sum().backward()
    added = layer.layout.pack(dense[0].weight.grad, drop=True)
    assert_close(layer.values.grad, before + added, atol=1e-2, rtol=1e-2)


def test_a_compiled_model_trains_through_more_prunings_than_dynamo_recompiles(backend):
    torch.compiler.reset()
    results = []
    for is_compiled in False, True:
        model = network(backend.torch_device)
        optimizer = optim.SGD(model.parameters(), 0.1)
        run = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
        pruner = Pruner(run, optimizer, 0.25, start=0, end=24, every=1)
        train(model, optimizer, pruner, range(25), run)
        results.append(model.state_dict())
    assert_close(*results)


def test_training_resumes_in_a_new_process(tmp_path):
    model = network()
    optimizer = optim.AdamW(model.parameters())
    parts = model, optimizer, Pruner(model, optimizer, 0.25, start=0, end=6, every=2)
    train(*parts, range(3))
    torch.save([part.state_dict() for part in parts], path := tmp_path / "checkpoint.pt")
    assert parts[2].state_dict() == {"version": 1, "steps": 3, "initial_blocks": 32}
    train(*parts, range(3, 5))
    code = """
        import runpy, sys, torch, opkit.torch
        tests = runpy.run_path(sys.argv[1])
        model = tests["network"](seed=1)
        optimizer = torch.optim.AdamW(model.parameters())
        parts = model, optimizer, opkit.torch.Pruner(model, optimizer, 0.25, 0, 6, 2)
        for part, state in zip(parts, torch.load(sys.argv[2], weights_only=True)):
            part.load_state_dict(state)
        tests["train"](*parts, range(3, 5))
        torch.save(model.state_dict(), sys.argv[2])"""
    run_python(code, __file__, path)
    assert_close(torch.load(path), model.state_dict(), rtol=0, atol=0)


def test_what_cannot_be_pruned_is_refused():
    model, tied = network(), network()
    tied[2].values = tied[0].values
    sgd = optim.SGD(model.parameters())
    pruner, thin = Pruner(model, sgd), BlockSparseLinear(32, 8, block=8, density=0.25)
    meta = BlockSparseLinear(32, 8, block=8, device="meta")
    state = pruner.state_dict()
    for action, message in [
        (lambda: Pruner([model], sgd), "expected an nn.Module"),
        (lambda: Pruner(nn.Linear(8, 8), sgd), "call sparsify"),
        (lambda: Pruner(model, None), "expected a torch.optim.Optimizer"),
        (lambda: Pruner(model, optim.LBFGS(model.parameters())), "LBFGS keeps one history"),
        (lambda: Pruner(model, optim.SGD(model[0].parameters())), "lacks the values of 2"),
        (lambda: Pruner(tied, optim.SGD(tied.parameters())), "2 shares its values with 0"),
        (lambda: Pruner(model, sgd, 1.5), "expected 0 to 1"),
        (lambda: Pruner(model, sgd, 0.2), "keeps 6 blocks, but each of the 8 block rows"),
        (lambda: Pruner(thin, optim.SGD(thin.parameters()), 0.5), "hold only 1"),
        (lambda: Pruner(meta, optim.SGD(meta.parameters()), 0.5, 0, 1).step(), "meta device"),
        (lambda: Pruner(model, sgd, start=5, end=4), "end must be at least 5"),
        (lambda: Pruner(model, sgd, every=0), "every must be at least 1"),
        (lambda: pruner.load_state_dict([]), "expected a dict"),
        (lambda: pruner.load_state_dict(sgd.state_dict()), "version must be an integer"),
        (lambda: pruner.load_state_dict(state | {"version": 2}), "upgrade opkit"),
        (lambda: pruner.load_state_dict(state | {"steps": -1}), "steps must be at least 0"),
        (lambda: pruner.load_state_dict(state | {"initial_blocks": 33}), "this one has 32"),
    ]:
        with pytest.raises(opkit.OpkitError, match=message):
            action()
    assert pruner.state_dict() == state


@pytest.mark.parametrize("entry", [torch.ones(16 * 64), torch.ones(16, 16), [torch.ones(8, 8)]])
def test_state_that_cannot_be_divided_is_refused_at_the_first_step(entry):
    model = network()
    pruner = Pruner(model, optimizer := optim.SGD(model.parameters()))
    optimizer.state[model[2].values]["odd"] = entry
    with pytest.raises(opkit.OpkitError, match=r"its 'odd' for 2 .* among 16 blocks"):
        pruner.step()


def test_a_failed_step_changes_nothing():
    model = network()
    pruner = Pruner(model, optim.SGD(model.parameters()), start=0, end=1)
    model[2].values.data[3, 0, 0] = torch.inf
    with pytest.raises(opkit.OpkitError, match=r"cannot prune 2: .* not finite"):
        pruner.step()
    assert (held(model), pruner.state_dict()["steps"]) == (32, 0)


@pytest.mark.parametrize("part", ["eager_rank", *exhaustive("compiled_rank")])
def test_two_distributed_ranks(tmp_path, part):
    code = """
        import runpy, sys
        from torch import distributed
        tests, part, store, rank = sys.argv[1:]
        distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
        model = runpy.run_path(tests)[part](int(rank))
        print(model[0].layout.digest, model[2].layout.digest)
        distributed.destroy_process_group()"""
    arguments = __file__, part, tmp_path / "store"
    ranks = [start_python(code, *arguments, rank, GLOO_SOCKET_IFNAME="lo") for rank in (0, 1)]
    try:
        first, second = map(output_of, ranks)
        assert first == second
    finally:
        for rank in ranks:
            rank.kill()


def trainer(model, wrapper=None):
    outer = model if wrapper is None else wrapper
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return model, optimizer, Pruner(outer, optimizer, 0.375, start=0, end=4, every=2)


def follow(wrapper, parts, alone, steps):
    """The ranks, each with half of a batch, do what one process does with all of it."""
    for step in steps:
        train(*parts, [step], lambda x: wrapper(x.chunk(2)[distributed.get_rank()]))
        train(*alone, [step])
        assert_close(parts[0].state_dict(), alone[0].state_dict())


def eager_rank(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def hook(calls, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    options = "gradient_as_bucket_view", "static_graph", "find_unused_parameters"
    for option, is_given_wrapper in zip(options, (True, True, False), strict=True):
        wrapper = DistributedDataParallel(model := network(seed=rank), **{option: True})
        wrapper.register_comm_hook(calls := [], hook)
        parts = trainer(model, wrapper if is_given_wrapper else None)
        follow(wrapper, parts, alone := trainer(network()), range(7))
        assert (held(model), len(calls)) == (12, 7)

    # A checkpoint that is loaded after wrapping.
    wrapper = DistributedDataParallel(model := network())
    for part, saved in zip(parts := trainer(model), alone, strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    follow(wrapper, parts, alone, range(7, 10))

    late = [*(delayed := network())[0].named_parameters("0")]
    wrapper = DistributedDataParallel(
        delayed, delay_all_reduce_named_params=late, param_to_hook_all_reduce=delayed[2].bias
    )
    with pytest.raises(opkit.OpkitError, match="buffers that cannot shrink"):
        trainer(delayed, wrapper)
    mesh = distributed.init_device_mesh("cpu", (2,))
    with pytest.raises(opkit.OpkitError, match="shards its state"):
        Pruner(model, ZeroRedundancyOptimizer(model.parameters(), optim.Adam))
    fully_shard(sharded := network(), mesh=mesh)
    with pytest.raises(opkit.OpkitError, match="values of 0 are sharded"):
        trainer(sharded)
    fully_shard(dense := nn.Sequential(nn.Linear(8, 8)), mesh=mesh)
    with pytest.raises(opkit.OpkitError, match=r"cannot convert 0: .* DTensor"):
        sparsify(dense)

    # Ranks whose values have drifted apart.
    wrapper = DistributedDataParallel(model := network())
    torch.manual_seed(rank)
    nn.init.normal_(model[0].values)
    assert Pruner(wrapper, optim.SGD(model.parameters()), 0.5, start=0, end=1).step()
    return model


def compiled_rank(rank):
    """Each layer fills a bucket, so the graph is split between them."""
    model, alone = (network(width=512) for _ in range(2))
    compiled = torch.compile(DistributedDataParallel(model, bucket_cap_mb=1))
    follow(compiled, trainer(model, compiled), trainer(alone), range(6))
    return model


@pytest.mark.exhaustive
def test_the_example_prints_its_table(monkeypatch, capsys):
    sizes = "--width 32 --layers 1 --block 8 --context 8 --batch 2 --steps 10 --rate 0.01"
    monkeypatch.setattr("sys.argv", ["byte_gpt.py", *sizes.split()])
    runpy.run_path(str(ROOT / "docs/examples/pruning/byte_gpt.py"), run_name="__main__")
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[4:]]
    assert len(rows) == 6 and all(float(row[3]) < np.log(256) for row in rows)
