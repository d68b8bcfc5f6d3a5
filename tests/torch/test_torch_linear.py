"""BlockSparseLinear against nn.Linear. Most tests share one shape, and so their kernels."""

import copy
import io
import pickle

import pytest
import torch
from support.states import bits
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn.utils import prune
from torch.testing import assert_close

import opkit
from opkit.torch import BlockSparseLinear

IN, OUT, ROWS = 24, 16, 6
MASK = [[1, 0, 1], [0, 0, 1]]
OTHER_MASK = [[1, 1, 0], [1, 1, 0]]


def make(device="cpu", mask=MASK, **options):
    return BlockSparseLinear(IN, OUT, device=device, block=8, mask=mask, **options)


def results(layer, x, run=None):
    """The output, and the gradients of x and of each parameter."""
    x = x.detach().requires_grad_()
    y = (layer if run is None else run)(x)
    dy = torch.linspace(-1, 1, y.numel(), device=y.device).view_as(y).to(y.dtype)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)]


def check(layer, x, run=None, **tolerance):
    expected = results(layer.to_dense(), x)
    expected[2] = layer.layout.pack(expected[2], drop=True)
    assert_close(results(layer, x, run), expected, **tolerance)
    with torch.inference_mode():
        assert_close((layer if run is None else run)(x), expected[0], **tolerance)


@pytest.mark.parametrize(
    ("bias", "activation"), [(True, None), (False, "silu"), (True, "relu"), (True, "gelu")]
)
def test_outputs_and_gradients(device, bias, activation):
    check(make(device, bias=bias, activation=activation), torch.randn(2, 3, IN, device=device))


def test_any_leading_axes_and_strides(device):
    layer, x = make(device), torch.randn(2 * IN, 2 * IN, device=device)
    for view in x[:ROWS, :IN], x[:IN, :ROWS].T, x[:ROWS, 1 : IN + 1], x[0, :IN].expand(ROWS, IN):
        check(layer, view)
    check(layer, x[:0, :IN].reshape(3, 0, IN))
    assert_close(layer(x[0, :IN]), layer.to_dense()(x[0, :IN]))
    layer(x[:ROWS, :IN].reshape(2, 3, IN)).relu_().sum().backward()  # in place, and strides of 0
    assert layer.values.grad.any()


def test_a_jagged_input(device):
    layer, rows = make(device), torch.randn(ROWS, IN, device=device, requires_grad=True)
    x = torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 2, ROWS], device=device))
    y, expected = layer(x), layer.to_dense()(x)
    assert y.shape == expected.shape
    assert_close(y.unbind(), expected.unbind())
    assert_close(*(torch.autograd.grad(t.values().square().sum(), rows) for t in (y, expected)))


def test_gradients_that_are_zero_tensors_sparse_or_negated(device):
    layer, x = make(device), torch.randn(ROWS, IN, device=device, requires_grad=True)
    inputs, dy = [x, *layer.parameters()], torch.randn(ROWS, OUT, device=device).relu()
    expected = torch.autograd.grad(layer(x), inputs, dy)
    for grad in dy.to_sparse(), torch._neg_view(-dy):
        assert_close(torch.autograd.grad(layer(x), inputs, grad), expected)
    zeros = torch.autograd.grad(layer(x).sgn().sum(), inputs)
    assert_close(zeros, [torch.zeros_like(tensor) for tensor in inputs])


def test_values_that_a_hook_computes(device):
    layer, x = make(device), torch.randn(ROWS, IN, device=device)
    prune.l1_unstructured(layer, "values", 0.5)
    assert_close(layer(x), layer.to_dense()(x))


def test_ragged_blocks_have_zeros_for_padding(device):
    layer = BlockSparseLinear(20, 12, device="meta", block=8).to_empty(device=device)
    layer.reset_parameters()
    assert layer.values.count_nonzero() == 20 * 12
    check(layer, torch.randn(ROWS, 20, device=device))


def test_second_derivatives(device):
    layer, x = make(device, activation="relu"), torch.randn(ROWS, IN, device=device)
    mask = layer.layout.unpack(torch.ones_like(layer.values))

    def penalty_gradients(model, weight, mask):
        inputs = [x.clone().requires_grad_(), weight]
        dx, dw = torch.autograd.grad(model(inputs[0]).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(dx.square().sum() + (dw * mask).square().sum(), inputs)

    dense = layer.to_dense()
    dx, dw = penalty_gradients(dense, dense[0].weight, mask)
    expected = dx, layer.layout.pack(dw, drop=True)
    assert_close(penalty_gradients(layer, layer.values, 1), expected, atol=1e-4, rtol=1e-4)


def test_a_frozen_layer_saves_no_input(device):
    layer, saved = make(device).requires_grad_(False), []
    x = torch.randn(ROWS, IN, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x).sum().backward()
    assert [tensor.data_ptr() for tensor in saved] == [layer.values.data_ptr()]
    assert_close(x.grad[0], layer.to_dense().weight.sum(0))


def test_autocast(device):
    layer, x = make(device), torch.randn(ROWS, IN, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert [t.dtype for t in results(layer, x)] == [torch.bfloat16] + 3 * [torch.float32]
        check(layer, x, atol=0.03, rtol=0.02)


def test_cuda_tensor_cores_and_graph_capture(cuda):
    options = {"block": 64, "density": 0.5, "activation": "relu"}
    layer = BlockSparseLinear(256, 384, True, "cuda", torch.bfloat16, **options)
    x = torch.randn(3, 100, 256, device="cuda").bfloat16()
    with torch.no_grad():  # few values, so that sums are exact and relu cuts at the same places
        for tensor in (x, *layer.parameters()):
            tensor.random_(-1, 2)
    check(layer, x, atol=0.1, rtol=0.02)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            y = layer(x)
        x.neg_()
        graph.replay()
        assert torch.equal(y, layer(x))


def test_compile_makes_one_graph_for_all_sizes(device):
    layer = make(device, activation="relu")
    run = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    check(layer, torch.randn(2, 3, IN, device=device), run)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(layer, torch.randn(3, 2, IN, device=device), run)
    layer.load_state_dict(make(device, OTHER_MASK).state_dict())
    with torch.inference_mode():
        assert_close(run(x := torch.randn(2, 3, IN, device=device)), layer(x))


@pytest.mark.exhaustive
def test_a_program_that_was_exported_frozen_has_gradients(device):
    layer, x = make(device, activation="gelu"), torch.randn(ROWS, IN, device=device)
    with torch.no_grad():
        program = torch.export.export(layer, (x,)).module()
    assert_close(results(program, x), results(layer, x))


def test_cuda_inductor(cuda):
    layer = make("cuda", activation="gelu")
    check(layer, torch.randn(ROWS, IN, device="cuda"), torch.compile(layer, fullgraph=True))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracers_see_the_product():
    layer, (x, other) = make().requires_grad_(False), torch.randn(2, ROWS, IN)
    assert_close(torch.jit.trace(layer, x, check_trace=False)(other), layer(other))
    assert make("meta")(x.to("meta")).shape == (ROWS, OUT)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        layer(torch.autograd.forward_ad.make_dual(x, other))


def test_random_layouts_are_even_and_follow_only_their_seed():
    def layout(seed):
        return BlockSparseLinear(80, 40, block=8, density=0.3, seed=seed).layout

    assert layout(0) == layout(0) != layout(1)
    assert layout(0).indptr.tolist() == [0, 3, 6, 9, 12, 15]


def test_from_dense(device):
    linear = nn.Linear(IN, OUT, device=device).eval().requires_grad_(False)
    linear.weight[8:, :16] = 0
    linear.weight[:8, 8:16] *= 1e-3
    random_state = torch.get_rng_state()
    kept = BlockSparseLinear.from_dense(linear, 8)
    assert_close(kept.to_dense().state_dict(), linear.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert kept.layout.blocks == 4
    assert not (kept.training or kept.values.requires_grad or kept.bias.requires_grad)
    assert kept.bias.data_ptr() != linear.bias.data_ptr()
    for options in {"density": 0.5}, {"mask": MASK}, {"mask": make().layout}:
        assert BlockSparseLinear.from_dense(linear, 8, **options).layout == make().layout


@pytest.mark.parametrize("assign", [False, True])
def test_a_fresh_layer_adopts_the_layout_that_it_loads(device, assign):
    saved, file = nn.Sequential(make(device)), io.BytesIO()
    torch.save(saved.state_dict(), file)
    fresh = nn.Sequential(BlockSparseLinear(IN, OUT, device="meta" if assign else device))
    values = fresh[0].values
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=assign)
    assert fresh[0].layout == saved[0].layout
    assert assign or fresh[0].values is values
    assert_close(fresh.state_dict(), saved.state_dict())
    check(fresh[0], torch.randn(ROWS, IN, device=device))


def test_training_goes_on_after_loading_another_layout(device):
    layer, x = make(device), torch.randn(ROWS, IN, device=device)
    old_loss = layer(x).sum()
    old_loss.backward()
    layer.load_state_dict(make(device, OTHER_MASK).state_dict())
    layer(x).sum().backward()
    assert layer.values.grad.shape == (4, 8, 8)


def format_1():
    return {
        "values": torch.arange(8.0).view(2, 2, 2),
        "bias": torch.ones(4),
        "header": torch.tensor([1, 4, 3, 2], dtype=torch.int32),
        "indptr": torch.tensor([0, 1, 2], dtype=torch.int32),
        "indices": torch.tensor([1, 0], dtype=torch.int32),
    }


def format_2():
    return format_1() | {
        "header": torch.tensor([2, 0, 0, 0], dtype=torch.int8),
        "indptr": bits([4, 3, 2, 0, 1, 2]),
        "indices": bits([1, 0], 2),
    }


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("stored", [format_1, format_2])
def test_both_formats_are_read_and_the_second_is_written(stored, assign):
    layer = BlockSparseLinear(3, 4)
    layer.load_state_dict(stored(), assign=assign)
    assert layer.to_dense().weight.tolist() == [[0, 0, 0], [0, 0, 2], [4, 5, 0], [6, 7, 0]]
    assert_close(dict(layer.state_dict()), format_2())


def test_a_filter_by_shape_cannot_drop_an_old_layout_unnoticed():
    layer = BlockSparseLinear(3, 4, block=2, mask=[[1, 0], [0, 1]])
    fitting = {k: v for k, v in format_1().items() if v.shape == layer.state_dict()[k].shape}
    with pytest.raises(opkit.OpkitError, match="indptr: expected a tensor"):
        layer.load_state_dict(fitting, strict=False)


@pytest.mark.parametrize("name", ["header", "indptr", "indices"])
def test_any_flipped_entry_of_a_layout_is_refused(name):
    layer = BlockSparseLinear(3, 4)
    before = copy.deepcopy(layer.state_dict())
    for place in range(format_2()[name].numel()):
        (state := format_2())[name].view(-1)[place] ^= 1
        with pytest.raises(opkit.OpkitError, match="cannot load BlockSparseLinear"):
            layer.load_state_dict(state)
    assert_close(layer.state_dict(), before)


@pytest.mark.parametrize(
    ("name", "entry", "message"),
    [
        ("header", [4, 0], "format 4.*upgrade"),
        ("header", [2, 0, 0, 0], "indptr: expected rows of bits"),
        ("header", [float("nan")], "vector of integers"),
        ("header", [1, 4, 3], "three sizes"),
        ("header", [1.0, 4, 3, 2], "vector of integers"),
        ("header", [1, 4, 4, 2], r"shape \(4, 3\), got \(4, 4\)"),
        ("header", None, "header: expected a tensor"),
        ("indices", [2, 0], "values below 2"),
        ("values", [[1.0]], r"values: expected shape \(2, 2, 2\)"),
        ("values", None, "values: expected a tensor"),
    ],
)
def test_a_bad_state_changes_nothing(name, entry, message):
    layer, state = BlockSparseLinear(3, 4), format_1() | {name: entry and torch.tensor(entry)}
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(opkit.OpkitError, match=f"cannot load BlockSparseLinear: .*{message}"):
        layer.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=False)
    assert_close(layer.state_dict(), before)


def test_copies_and_moves(device):
    layer, x = make(), torch.randn(ROWS, IN)
    expected, state = layer(x).detach(), copy.deepcopy(layer.state_dict())
    twins = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    nn.init.zeros_(layer.values)
    for twin in twins:
        assert_close(twin.double().to(device, torch.float32)(x.to(device)).cpu(), expected)
    assert_close(make("meta").to_empty(device="cpu").indices, state["indices"])
    assert "block=8, density=0.5" in repr(layer)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_bad_arguments():
    layer, linear = make(), nn.Linear(IN, OUT)
    for action, message in [
        (lambda: layer(torch.ones(2, OUT)), r"shape \(\.\.\., 24\), got \(2, 16\)"),
        (lambda: layer(torch.tensor(1.0)), r"got \(\)"),
        (lambda: layer(torch.ones(IN).double()), "dtype torch.float32, like the layer"),
        (lambda: layer(torch.ones(IN, device="meta")), "on cpu, like the layer"),
        (lambda: layer(torch.ones(2, IN).to_sparse()), "dense or a jagged tensor"),
        (lambda: layer(torch.nested.nested_tensor([torch.ones(2, IN)])), "not jagged"),
        (lambda: torch.func.grad(lambda x: layer(x).sum())(torch.ones(IN)), "torch.func"),
        (lambda: layer([1.0] * IN), "expected a tensor"),
        (lambda: make(activation="tanh"), "one of relu, gelu, silu"),
        (lambda: make(density=0.5), "density or mask, got both"),
        (lambda: make(mask=None, density=2), "0 to 1"),
        (lambda: make(mask=[[1]]), r"mask: expected shape \(2, 3\)"),
        (lambda: make(mask=opkit.BlockLayout.from_mask([[1]])), r"layout of shape \(16, 24\)"),
        (lambda: make(dtype=torch.int8), "dtype: expected"),
        (lambda: BlockSparseLinear(0, 1), "in_features must be at least 1"),
        (lambda: BlockSparseLinear.from_dense(layer), "expected an nn.Linear"),
        (lambda: BlockSparseLinear.from_dense(linear.to("meta")), "meta"),
    ]:
        with pytest.raises(opkit.OpkitError, match=message):
            action()


@pytest.mark.exhaustive
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_calls_the_product_directly(device, dynamic):
    torch.compiler.reset()
    model = nn.Sequential(make(device, activation="relu"), nn.Tanh())
    run = torch.compile(lambda x: model(x.transpose(0, 1) * 2), fullgraph=True, dynamic=dynamic)
    x = torch.randn(2, 3, IN, device=device)
    ours, codes = run_and_get_code(results, model, x, run)
    assert_close(ours, results(model, x, lambda x: model(x.transpose(0, 1) * 2)))
    assert [code.count("extern_kernels.opkit_block_sparse_product(") for code in codes] == [1, 2]


@pytest.mark.exhaustive
def test_the_frame_of_a_large_graph_starts_a_chunk(device):
    torch.compiler.reset()
    model = nn.Sequential(*[make(device, bias=False), nn.ZeroPad1d((0, IN - OUT))] * 20)
    x = torch.randn(ROWS, IN, device=device)
    ours, codes = run_and_get_code(results, model, x, torch.compile(model, fullgraph=True))
    assert_close(ours, results(model, x))
    assert [code.count("_pad2047") for code in codes] == [0, 1]  # 20 products, and 40
