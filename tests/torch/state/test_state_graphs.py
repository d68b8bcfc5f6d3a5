"""The layout and its tables in repeated, compiled, exported and captured calls."""

import copy
import gc
import weakref

import pytest
import torch
from support import run_python
from support.loaders import (
    ROUTES,
    by_buffers,
    by_loading,
    by_pointer,
    make,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opkit
from opkit.torch import BlockSparseLinear, inductor, product_plans, readings, state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def reads(monkeypatch):
    """It grows each time that a layout is read, which on a GPU waits for the device."""
    found, read = [], state.layout_in
    monkeypatch.setattr(state, "layout_in", lambda entries: found.append(1) or read(entries))
    return found


def test_a_compiled_layer_follows_every_route(pair, x, tmp_path):
    run = torch.compile(layer := make(x.device, 2), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for turn, write in enumerate(ROUTES):
            run(x)
            write(pair[turn % 2], layer, tmp_path)
            assert torch.equal(run(x), pair[turn % 2](x)), write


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
