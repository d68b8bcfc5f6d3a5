"""A layer follows the layout in its buffers, however that got there and however it is run."""

import copy
import gc
import io
import weakref

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from support import run_python
from support.states import in_format_1
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opkit
from opkit.torch import BlockSparseLinear, inductor, product_plans, readings, state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def x(device):
    return torch.randn(6, 24, device=device)


@pytest.fixture
def reads(monkeypatch):
    """It grows each time that a layout is read, which on a GPU waits for the device."""
    found, read = [], state.layout_in
    monkeypatch.setattr(state, "layout_in", lambda entries: found.append(1) or read(entries))
    return found


def make(device, seed, density=0.5):
    return BlockSparseLinear(24, 16, device=device, block=8, density=density, seed=seed)


@pytest.fixture
def pair(device):
    a, b = make(device, 1), make(device, 2)
    assert a.layout != b.layout
    return a, b


def by_dcp(source, target, folder, stored=nn.Module.state_dict):
    dcp.save(stored(source), checkpoint_id=folder)
    dcp.load(target.state_dict(), checkpoint_id=folder)


def by_accelerate(source, target, folder, stored=nn.Module.state_dict):
    save_file(stored(source), file := str(folder / "model.safetensors"))
    accelerate.load_checkpoint_in_model(target, file, device_map={"": target.values.device.type})


def by_buffers(source, target, folder):
    for name in source.state_dict():
        getattr(target, name).detach().copy_(getattr(source, name).detach())


def by_data(source, target, folder):
    for name, tensor in target.state_dict().items():
        tensor.data.copy_(source.state_dict()[name])


def by_pointer(source, target, folder):
    """No version counter moves, as with a collective."""
    for name, tensor in target.state_dict().items():
        torch.from_dlpack(tensor).copy_(source.state_dict()[name])


def by_assignment(source, target, folder):
    target.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)


def by_loading(source, target, folder):
    target.load_state_dict(source.state_dict())


ROUTES = by_dcp, by_accelerate, by_buffers, by_data, by_pointer, by_assignment, by_loading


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


def test_a_compiled_layer_follows_every_route(pair, x, tmp_path):
    run = torch.compile(layer := make(x.device, 2), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for turn, write in enumerate(ROUTES):
            run(x)
            write(pair[turn % 2], layer, tmp_path)
            assert torch.equal(run(x), pair[turn % 2](x)), write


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


def test_the_steady_state_reads_no_layout(pair, x, reads):
    layer = pair[0]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")

    def steps():
        for run in layer, compiled:
            checkpoint(run, x, use_reentrant=False).sum().backward()
            with torch.inference_mode():
                run(x)
        assert "density" in repr(layer.to(x.device))

    steps()
    reads.clear()
    steps()
    assert not reads


def test_a_call_that_is_captured_reads_no_layout(pair, x, reads, monkeypatch):
    a, b = pair
    same, other, written = copy.deepcopy(a), copy.deepcopy(b), copy.deepcopy(b)
    for layer, write in (same, by_loading), (other, by_loading), (written, by_buffers):
        write(a, layer, None)
    monkeypatch.setattr(readings, "is_capturing", lambda tensor: True)
    reads.clear()
    assert torch.equal(same(x), a(x)) and torch.equal(other(x), a(x))
    with pytest.raises(opkit.OpkitError, match="before the capture"):
        written(x)
    assert not reads


def graph_call(layer, x, out):
    """As in Inductor's code."""
    tensors = x, layer.values, layer.header, layer.indptr, layer.indices, layer.bias
    options = {"mode": "forward", "activation": None, "signature": (x.shape, out.shape)}
    inductor.opkit_block_sparse_product(*tensors, out=out, **options)
    return out


@torch.no_grad()
def test_a_graphs_calls_with_one_signature(pair, x, tmp_path):
    layer, out = make(x.device, 2), x.new_empty(6, 16)
    unaligned = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    for turn, write in enumerate(ROUTES):
        write(pair[turn % 2], layer, tmp_path)
        expected = pair[turn % 2].to_dense()(x)
        for given in x, x, x, unaligned, x[:5], x:
            assert_close(
                graph_call(layer, given, out[: len(given)].zero_()), expected[: len(given)]
            )
        assert_close(layer(x[:4]), expected[:4])
    with pytest.raises(opkit.OpkitError, match=r"expects a result of shape \(5, 16\)"):
        graph_call(layer, x, out[:5])


@torch.no_grad()
def test_a_graph_follows_buffers_whose_memory_has_moved():
    a, b, x, out = make("cpu", 1), make("cpu", 2), torch.randn(6, 24), torch.empty(6, 16)
    graph_call(b, x, out)
    by_pointer(a, b.share_memory(), None)
    assert torch.equal(graph_call(b, x, out), a(x))


@torch.no_grad()
def test_a_capture_of_a_graph_holds_the_header(monkeypatch):
    layer, x, out = make("cpu", 1), torch.randn(6, 24), torch.empty(6, 16)
    for _ in range(2):
        graph_call(layer, x, out)
    planner, pinned = layer._products._latest["forward"].planner, []
    monkeypatch.setattr(planner, "current_stream", lambda: 1)
    monkeypatch.setattr(planner.backend, "is_capturing", bool)
    monkeypatch.setattr(planner.backend, "pin", pinned.append)
    for rows in 6, 5:
        pinned.clear()
        graph_call(layer, x[:rows], out[:rows])
        assert any(held is layer.header for held in pinned)


@torch.no_grad()
def test_a_captured_call_leaves_the_tuning_to_a_later_one(monkeypatch):
    layer, x, timed, choose = make("cpu", 1), torch.randn(6, 24), [], product_plans.choose
    monkeypatch.setenv("OPKIT_TUNING", "partial")
    monkeypatch.setattr(
        product_plans,
        "choose",
        lambda op, backend, _, may_time: (
            timed.append(may_time) or choose(op, backend, "none", False)
        ),
    )
    opkit.get_backend("cpu").trim()
    for is_captured in True, False, False:
        monkeypatch.setattr(product_plans.Planner, "is_captured", lambda _, now=is_captured: now)
        layer(x)
    assert timed == [False, True]


def test_a_result_is_made_on_the_layers_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", lambda *_: "current")
    monkeypatch.setattr(torch, "empty_strided", lambda *_, dtype, device: str(device))
    allocators = [product_plans.allocator(torch.device("cuda", index)) for index in (0, 1)]
    assert [make((2,), (1,), torch.uint8) for make in allocators] == ["current", "cuda:1"]


def test_a_dropped_layer_frees_its_tables(device, x):
    layer = BlockSparseLinear(24, 16, device=device, block=8, mask=[[0, 1, 0], [1, 1, 1]])
    layer(x)
    products = weakref.ref(layer._products)
    del layer
    gc.collect()
    gc.collect()
    assert products() is None


class Block(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.layer = make(*arguments)

    def forward(self, x):
        return self.layer(x).tanh()


def test_one_graph_serves_layers_of_equal_shape(device, x):
    backend = CompileCounterWithBackend("aot_eager")
    for seed in range(12):
        expected = (block := Block(device, seed))(x)
        block.compile(fullgraph=True, backend=backend)
        assert torch.equal(block(x), expected)
    assert backend.frame_count == 1


def test_two_graphs_serve_all_numbers_of_blocks_if_parameters_may_be_dynamic(device, x):
    backend = CompileCounterWithBackend("aot_eager")
    static = "force_parameter_static_shapes", "force_nn_module_property_static_shapes"
    with torch._dynamo.config.patch(dict.fromkeys(static, False)):
        for blocks in range(2, 7):
            block = Block(device, 0, blocks / 6)
            expected = torch.autograd.grad(block(x).sum(), block.layer.values)
            block.compile(fullgraph=True, backend=backend)
            assert_close(torch.autograd.grad(block(x).sum(), block.layer.values), expected)
    assert backend.frame_count == 2


def test_an_exported_program_runs_in_a_process_with_no_layer(device, x, tmp_path):
    model = nn.Sequential(nn.Linear(24, 24, device=device), make(device, 1)).requires_grad_(False)
    rows = {"input": {0: torch.export.Dim("rows")}}
    for strict in False, True:
        with torch.autocast(device.type, torch.bfloat16, enabled=strict):
            program = torch.export.export(model, (x,), dynamic_shapes=rows, strict=strict)
        torch.export.save(program, tmp_path / f"{strict}.pt2")
    with torch.autocast(device.type, torch.bfloat16):
        rounded = model(x[1:])
    torch.save((x[1:], model(x[1:]), rounded), tmp_path / "results.pt")
    code = """
        import sys, torch, opkit.torch
        x, exact, rounded = torch.load(f"{sys.argv[1]}/results.pt")
        for strict in False, True:
            with torch.inference_mode(strict):
                run = torch.export.load(f"{sys.argv[1]}/{strict}.pt2").module()
                print(torch.equal(run(x), exact))
                with torch.autocast(x.device.type, torch.bfloat16):
                    print(torch.equal(run(x), rounded))"""
    assert run_python(code, tmp_path).split() == ["True"] * 4


def test_a_compiled_layer_under_autocast(pair, x):
    layer, results = pair[0], []
    for run in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = run(x)
        results.append([y, *torch.autograd.grad(y.sum(), [*layer.parameters()])])
    assert_close(*results)


def test_a_dispatch_mode_sees_a_backward_pass_alone(pair, x):
    product = torch.ops.opkit.block_sparse_product
    loss = pair[0](x.requires_grad_()).sum()
    expected = torch.autograd.grad(loss, [x, pair[0].values], retain_graph=True)
    with FlopCounterMode(display=False, custom_mapping={product: lambda *a, **k: 1}) as counter:
        assert_close(torch.autograd.grad(loss, [x, pair[0].values]), expected)
    assert counter.get_total_flops() == 2


def test_cuda_the_steady_state_never_waits(cuda):
    layer, x = make("cuda", 1), torch.randn(6, 24, device="cuda", requires_grad=True)
    runs = layer, torch.compile(layer, fullgraph=True)
    try:
        for mode in "default", "error":
            torch.cuda.set_sync_debug_mode(mode)
            ys = [checkpoint(run, x, use_reentrant=False) for run in runs]
            grads = [torch.autograd.grad(y.sum(), [x, layer.values]) for y in ys]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(*grads)


def test_cuda_reduce_overhead_follows_load_state_dict(cuda):
    torch.compiler.reset()
    layer, x = make("cuda", 0), torch.randn(6, 24, device="cuda")
    run = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for seed in 1, 2, 3, 1:
        layer.load_state_dict((source := make("cuda", seed)).state_dict())
        expected = source(x), *torch.autograd.grad(source(x).square().sum(), source.values)
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            y = run(x)
            assert_close(
                (y.clone(), *torch.autograd.grad(y.square().sum(), layer.values)), expected
            )


def test_cuda_a_first_call_can_be_captured_unless_its_layout_is_unread(cuda):
    a, b, x = make("cuda", 1), make("cuda", 2), torch.randn(6, 24, device="cuda")
    by_buffers(a, b, None)
    with torch.no_grad():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = a(x)
            with pytest.raises(opkit.OpkitError, match="before the capture"):
                b(x)
        graph.replay()
        assert torch.equal(y, b(x))
