"""opkit.torch.attention: gradients, exactness, autocast and tracing."""

import io

import numpy as np
import pytest
import torch
from support import exhaustive
from support.attention import Case, exact, full_mask
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import opkit
from opkit.bench import attention as suite
from opkit.bench import harness, plot
from opkit.torch import attention


def leaves(device, *shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def test_gradients_also_flow_through_the_log_sum_exp(device):
    case = Case((2, 4, 2, 70, 100, 24), block=(32, 16), density=0.6, segmented=True, scale=0.3)
    given = *case.inputs[:-1], case.d_out, case.d_lse
    q, k, v, mask, *ids, d_out, d_lse = (torch.from_numpy(x).to(device) for x in given)
    heads, runs = [x.requires_grad_() for x in (q, k, v)], []
    for _ in range(2):
        results = attention(*heads, mask, block=[32, 16], segments=ids, scale=0.3, return_lse=True)
        runs.append([*results, *torch.autograd.grad(results, heads, (d_out, d_lse))])
    case.check([x.detach().cpu().numpy() for x in runs[0]])
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("largest", [4, 1e4])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.bfloat16, 64),
        *(pytest.param(torch.float16, n, marks=pytest.mark.exhaustive) for n in (8, 128)),
    ],
)
def test_errors_are_at_most_twice_pytorchs(device, dtype, size, largest):
    q, k, v, d_out = leaves(device, *[(1, 2, 200, size)] * 4, dtype=dtype)
    with torch.no_grad():
        q *= (largest / 4) ** 0.5
        k *= (largest / 4) ** 0.5

    def results(function, *heads):
        out = function(*heads)
        return out, *torch.autograd.grad(out, heads, d_out.to(out.dtype))

    meets = full_mask(200, 200, causal=True).to(device)
    truth = results(lambda *x: exact(*x, meets)[0], q.double(), k.double(), v.double())
    ours = results(lambda *x: attention(*x, causal=True), q, k, v)
    theirs = results(lambda *x: scaled_dot_product_attention(*x, is_causal=True), q, k, v)
    for name, wanted, got, peer in zip(("out", "dq", "dk", "dv"), truth, ours, theirs, strict=True):
        assert (got - wanted).abs().max() <= 2 * (peer - wanted).abs().max(), name
        assert (got - wanted).norm() <= 2 * (peer - wanted).norm(), name


def test_a_huge_logit_picks_its_value_exactly(device):
    q, k, v = leaves(device, *[(1, 2, 200, 64)] * 3, dtype=torch.float16)
    chosen = (q.double() @ k.double().mT).argmax(-1, keepdim=True)
    assert torch.equal(attention(q, k, v, scale=1e8), v.take_along_dim(chosen, 2))


def test_a_projections_layout_is_kept(device):
    (qkv,) = leaves(device, (2, 40, 3, 2, 64))
    q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
    packed = [x.contiguous() for x in (q, k, v)]
    out, expected = attention(q, k, v, causal=True), attention(*packed, causal=True)
    assert torch.equal(out, expected)
    assert out.transpose(1, 2).is_contiguous()
    assert torch.equal(*(torch.autograd.grad(x.sum(), qkv)[0] for x in (out, expected)))


def test_autocast(device):
    q, k, v = leaves(device, *[(1, 2, 20, 64)] * 3, dtype=torch.float32)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        out = attention(q, k, v)
    assert torch.equal(out, attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))
    out.sum().backward()
    assert v.grad.dtype == torch.float32
    with pytest.raises(opkit.ArgumentTypeError, match="operand q: expected float16 or bfloat16"):
        attention(q, k, v)


@pytest.mark.parametrize("compiler", ["aot_eager", *exhaustive("inductor")])
def test_one_graph_serves_new_lengths_and_masks(device, compiler):
    def function(q, k, v, mask, ids):
        out, lse = attention(
            q, k, v, mask, block=(32, 16), window=50, segments=ids, return_lse=True
        )
        return out * 2 + lse[..., None].clamp(min=-9)

    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for length in 70, 90, 133:
        heads = leaves(device, (2, 4, length, 24), *[(2, 2, length, 24)] * 2, dtype=torch.float16)
        mask = torch.rand(2, 4, -(-length // 32), -(-length // 16), device=device) < 0.6
        ids = (torch.arange(2 * length, device=device) // 40).view(2, -1).int()
        got, expected = (f(*heads, mask, ids) for f in (compiled, function))
        assert_close(got, expected)
        assert_close(*(torch.autograd.grad(x.sum(), heads) for x in (got, expected)))
    assert counter.frame_count == 1


def test_a_layout_serves_eagerly_and_compiled(device):
    heads = leaves(device, (1, 2, 70, 64), *[(1, 1, 100, 64)] * 2, dtype=torch.float16)
    compiled = torch.compile(lambda x: attention(*heads, x), fullgraph=True, backend="aot_eager")
    for pattern in np.eye(3, 4, dtype=bool), np.eye(3, 4, 1, dtype=bool):
        layout, mask = (
            opkit.BlockLayout.from_mask(pattern, 32),
            torch.tensor(pattern, device=device),
        )
        expected = attention(*heads, mask[None, None], block=32)
        with torch.inference_mode():
            assert torch.equal(attention(*heads, layout), expected)
        assert torch.equal(attention(*heads, layout), expected)
        assert torch.equal(compiled(layout), expected)


def test_an_exported_program_keeps_its_options(device):
    class Windowed(torch.nn.Module):
        def forward(self, x):
            return attention(x, x, x, causal=True, window=3)

    x = torch.randn(1, 2, 20, 64, device=device).bfloat16()
    torch.export.save(torch.export.export(Windowed(), (x,)), saved := io.BytesIO())
    assert torch.equal(torch.export.load(saved).module()(x), Windowed()(x))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": np.ones((1, 1, 2, 8), "f2")}, "operand v: expected a tensor"),
        ({"segments": [[0, 0]] * 2}, "operand segments: expected a tensor"),
        ({"scale": torch.tensor(1.0)}, "operand scale: expected a number"),
        ({"scale": "1"}, "operand scale: expected a number, got a str"),
        (
            {
                "q": torch.ones(1, 2, 3, 8).half().transpose(1, 2),
                "v": torch.ones(1, 1, 5, 8).half(),
            },
            r"operand v: expected shape \(1, 1, 2, 8\), got \(1, 1, 5, 8\)",
        ),
        ({"k": torch.ones(1, 2, 8).half()}, "operand k: expected .batch"),
    ],
)
def test_a_wrong_argument_is_named(changes, message):
    with pytest.raises(opkit.OpkitError, match=message):
        attention(**dict.fromkeys("qkv", torch.ones(1, 1, 2, 8).half()) | changes)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_the_benchmarks_agree_with_their_peers(tmp_path):
    """FlexAttention has no backward pass on the host."""
    bench, shape = harness.Harness(opkit.get_backend("cpu"), "none"), (1, 1, 256, 16)
    rows = [*suite.masks(bench, [shape], 40, [False])]
    assert [row["peer"][:4] for row in rows[:8]] == ["Flex"] * 6 + ["cuDN", "opki"]
    heads = suite._heads(bench, *shape)
    *_, causal = suite._cases(heads[0], 40)
    assert suite._race(bench, heads, causal, backward=True)["case"].endswith("causal, backward")
    with pytest.raises(opkit.OpkitError, match="opkit and cuDNN differ"):
        suite._race(bench, heads, causal._replace(ours=attention))
    suites = {"attention": {"rows": [*suite.densities(bench, (1, 2, 512, 16))]}}
    plot.save({"device": "cpu", "suites": suites}, tmp_path / "a.svg")
    assert "dense cuDNN" in (tmp_path / "a.svg").read_text()
