"""opkit.torch.grouped_matmul and opkit.torch.experts, against PyTorch in float64."""

import functools
import io

import pytest
import torch
from support import exhaustive
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opkit
from opkit.bench import experts as benchmark
from opkit.bench import harness, report
from opkit.core import planning
from opkit.torch import experts, grouped_matmul

# The sizes of tests/huggingface/test_experts.py, so that the two share their kernels.
TOKENS, TOP_K, EXPERTS, HIDDEN, WIDTH = 12, 2, 4, 32, 16
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def draw(device, *shape, dtype=torch.float16):
    return (torch.randn(shape, device=device) * shape[-1] ** -0.25).to(dtype).requires_grad_()


def operands(device, tokens=TOKENS, dtype=torch.float16, hidden=HIDDEN, width=WIDTH):
    shapes = (tokens, hidden), (EXPERTS, 2 * width, hidden), (EXPERTS, hidden, width)
    chosen = torch.randint(EXPERTS, (tokens, TOP_K), device=device)
    weights = draw(device, tokens, TOP_K, dtype=torch.float32)
    return [*(draw(device, *shape, dtype=dtype) for shape in shapes), chosen, weights]


def by_definition(x, gate_up, down, chosen, weights, activation="silu"):
    known = (chosen >= 0) & (chosen < len(down))
    chosen, weights = chosen * known, weights.where(known, 0)
    gate, up = torch.einsum("tjih,th->tji", gate_up[chosen], x).chunk(2, -1)
    return torch.einsum(
        "tj,tjhi,tji->th", weights, down[chosen], ACTIVATIONS[activation](gate) * up
    )


def grouped_by_definition(a, b, ends):
    rows = torch.arange(a.shape[b.ndim == 2], device=a.device)
    mask = torch.searchsorted(ends, rows, right=True) == torch.arange(len(ends)).to(a)[:, None]
    return torch.einsum("gr,rk,gkn->rn" if b.ndim == 3 else "gr,mr,rn->gmn", mask.to(a), a, b)


def results(function, inputs, precise=False):
    """The output and the gradients."""
    if precise:
        inputs = [x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs]
    out = function(*inputs)
    grad = torch.arange(out.numel(), device=out.device).reshape(out.shape) % 5 - 2
    return out, *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], grad.to(out))


def compare(function, definition, inputs):
    found = results(function, inputs)
    for ours, exact in zip(found, results(definition, inputs, precise=True), strict=True):
        assert ours.shape == exact.shape
        assert (ours - exact).norm() <= 2 * torch.finfo(found[0].dtype).eps * exact.norm()
    return found


ROUTINGS = {
    "random": lambda chosen: chosen,
    "an empty expert": lambda chosen: chosen | 1,
    "all on one, and so twice": lambda chosen: chosen * 0 + 2,
    "ids of -1 and E": lambda chosen: chosen * 2 - 1 - (chosen == 3).long(),
    "all skipped": lambda chosen: chosen + 2**32,
}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_any_routing(device, routing):
    inputs = operands(device)
    chosen = inputs[3] = ROUTINGS[routing](inputs[3])
    inputs[4].data[(chosen < 0) | (chosen >= EXPERTS)] = torch.nan
    out, _, of_gate_up, of_down, _ = found = compare(experts, by_definition, inputs)
    unused = [e for e in range(EXPERTS) if e not in chosen]
    assert not of_gate_up[unused].any()
    assert not of_down[unused].any()
    assert all(map(torch.equal, found, results(experts, inputs)))
    with torch.no_grad():
        assert torch.equal(experts(*inputs), out)


@pytest.mark.parametrize("tokens", [0, *exhaustive(1, 300)])
def test_any_number_of_tokens(device, tokens):
    compare(experts, by_definition, operands(device, tokens))


@pytest.mark.parametrize("activation", exhaustive("gelu", "gelu_tanh", "relu"))
def test_the_other_activations(device, activation):
    functions = (functools.partial(f, activation=activation) for f in (experts, by_definition))
    compare(*functions, operands(device))


@pytest.mark.exhaustive
def test_odd_sizes_and_transposed_weights_under_autocast(device):
    inputs = operands(device, dtype=torch.float32, hidden=21, width=13)
    inputs[1:3] = [w.detach().mT.contiguous().mT.requires_grad_() for w in inputs[1:3]]
    inputs[3] = inputs[3].int()
    found = compare(torch.autocast(device.type, torch.bfloat16)(experts), by_definition, inputs)
    assert [x.dtype for x in found] == [torch.bfloat16, *[torch.float32] * 4]
    assert [x.stride() for x in found[2:4]] == [w.stride() for w in inputs[1:3]]


def test_autocast_frozen_weights_and_a_retained_graph(device):
    x, gate_up, down, chosen, weights = operands(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.float16):
        out = experts(x, gate_up.detach(), down.detach(), chosen, weights)
    assert out.dtype == torch.float16
    loss = out.mul_(2).sum()
    first = torch.autograd.grad(loss, [x, weights], retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, [x, weights], retain_graph=True)))
    with pytest.raises(opkit.ArgumentError, match="second derivatives"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_checkpointing_gives_the_same_gradients(device):
    run, inputs = functools.partial(checkpoint, experts, use_reentrant=False), operands(device)
    assert all(map(torch.equal, results(run, inputs), results(experts, inputs)))


@pytest.mark.exhaustive
def test_an_exported_program_is_saved_and_takes_any_token_count(device):
    class Layer(torch.nn.Module):
        def forward(self, x, gate_up, down, chosen, weights):
            return experts(x, gate_up, down, chosen, weights)

    first, second = ([x.detach() for x in operands(device, tokens)] for tokens in (12, 9))
    free = {0: torch.export.Dim("tokens", max=4096)}
    program = torch.export.export(Layer(), (*first,), dynamic_shapes=(free, {}, {}, free, free))
    torch.export.save(program, file := io.BytesIO())
    assert torch.equal(torch.export.load(file).module()(*second), experts(*second))


def test_new_tokens_and_routing_plan_nothing(device, monkeypatch):
    results(experts, operands(device))
    monkeypatch.setattr(planning, "plan", None)
    for tokens in 9, 11, 16:
        compare(experts, by_definition, operands(device, tokens))


@pytest.mark.parametrize("compiler", ["aot_eager", *exhaustive("inductor")])
def test_one_graph_serves_all_token_counts(device, compiler):
    counter = CompileCounterWithBackend(compiler)
    run = torch.compile(experts, fullgraph=True, backend=counter)
    for tokens in 9, 11:
        inputs = operands(device, tokens)
        for i in 0, 3, 4:
            torch._dynamo.mark_dynamic(inputs[i], 0)
        assert all(map(torch.equal, results(run, inputs), results(experts, inputs)))
    assert counter.frame_count == 1


def test_a_captured_graph_replays_with_new_routing(cuda):
    inputs = [x.detach() for x in operands("cuda", 300, hidden=128, width=64)]
    experts(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = experts(*inputs)
    for change in ROUTINGS.values():
        inputs[3].copy_(change(torch.randint_like(inputs[3], EXPERTS)))
        graph.replay()
        assert torch.equal(out, experts(*inputs))


def grouped_operands(device, form):
    rows, ends = TOKENS * TOP_K, torch.tensor([5, 5, 14, 21], dtype=torch.int32, device=device)
    if form == "rows":
        return draw(device, rows, WIDTH), draw(device, EXPERTS, HIDDEN, WIDTH).mT, ends
    return draw(device, rows, HIDDEN).T, draw(device, rows, WIDTH), ends


@pytest.mark.parametrize("compiled", [False, *exhaustive(True)])
@pytest.mark.parametrize("form", ["rows", "gradient"])
def test_grouped_matmul_has_gradients(device, form, compiled):
    run = torch.compile(grouped_matmul, fullgraph=True, backend="aot_eager", disable=not compiled)
    compare(run, grouped_by_definition, grouped_operands(device, form))


def test_grouped_matmul_has_second_derivatives(device):
    a, b, ends = grouped_operands(device, "rows")

    def penalty_gradient(function, a, b):
        (of_a,) = torch.autograd.grad(function(a, b, ends).square().sum(), a, create_graph=True)
        return torch.autograd.grad(of_a.square().mean(), b)[0]

    exact = penalty_gradient(grouped_by_definition, a.double(), b.double())
    assert_close(penalty_gradient(grouped_matmul, a, b).double(), exact, rtol=0.01, atol=0.02)


@pytest.mark.exhaustive
def test_the_benchmark_checks_its_peer_and_makes_a_table():
    bench = harness.Harness(opkit.get_backend("cpu"), "none")
    shapes = {"tiny": (EXPERTS, TOP_K, HIDDEN, WIDTH)}
    rows = [*benchmark.products_and_layers(bench, shapes, TOKENS, 9, compiled=False)]
    assert rows[-1]["speedup"] == pytest.approx((rows[0]["speedup"] * rows[1]["speedup"]) ** 0.5)
    assert report.table("experts", report.summarize(rows)).row_count == 7
    with pytest.raises(opkit.OpkitError, match="result 0 of opkit is wrong"):
        benchmark._race(bench, "case", lambda sign: [sign * torch.ones(2)], opkit=-1, peer=1)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda x: x[None], r"operand x: expected shape \(T, H\)"),
        (0, lambda x: x.float(), "operand x: expected torch.float16 or torch.bfloat16"),
        (0, lambda x: torch.nested.as_nested_tensor([x], layout=torch.jagged), "got a nested one"),
        (1, lambda x: x[:, 1:], r"operand gate_up: expected shape \(4, 32, 32\)"),
        (1, lambda x: x.bfloat16(), "operand gate_up: expected torch.float16"),
        (2, lambda x: x.mT, r"operand down: expected shape \(4, 32, 16\)"),
        (2, lambda x: x.to("meta"), "operand down: expected a tensor on cpu"),
        (3, lambda x: x.float(), "operand chosen: expected torch.int32 or torch.int64"),
        (3, lambda x: x[1:], r"operand chosen: expected shape \(12, 2\)"),
        (3, lambda x: x.tolist(), "operand chosen: expected a tensor, got list"),
        (4, lambda x: x[:, :1], r"operand weights: expected shape \(12, 2\)"),
    ],
)
def test_errors_name_the_operand(position, change, message):
    inputs = operands("cpu")
    inputs[position] = change(inputs[position])
    with pytest.raises(opkit.OpkitError, match=message):
        experts(*inputs)


def test_other_refusals():
    with pytest.raises(opkit.ArgumentError, match="activation: expected one of silu"):
        experts(*operands("cpu"), activation="tanh")
    a, b, ends = grouped_operands("cpu", "rows")
    with pytest.raises(opkit.ArgumentError, match="func are not supported"):
        torch.func.grad(lambda a: grouped_matmul(a, b, ends).sum())(a)
    with pytest.raises(opkit.ArgumentTypeError, match="operand ends: expected dtype int32"):
        grouped_matmul(a, b, ends.long())
    with pytest.raises(opkit.ArgumentError, match="operand b: expected a tensor on cpu, got meta"):
        grouped_matmul(a, b.to("meta"), ends)


def test_a_sparse_gradient():
    for function, inputs in (
        (experts, operands("cpu")),
        (grouped_matmul, grouped_operands("cpu", "rows")),
    ):
        rows = (
            functional.embedding(torch.tensor([1]), function(*inputs), sparse=x)
            for x in (False, True)
        )
        assert torch.equal(*(torch.autograd.grad(row.sum(), inputs[0])[0] for row in rows))
