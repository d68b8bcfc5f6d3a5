"""What a call of attention refuses, plans and compiles."""

import numpy as np
import pytest
from support import exhaustive, in_parallel
from support.attention import Case

import opkit
from opkit import ArgumentError, ArgumentTypeError, BlockSparseAttention, Target, TensorSpec
from opkit.backends.runtime import plan
from opkit.call import routing
from opkit.cli import main


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


GOOD = {"q": zeros(2, 4, 70, 16), "k": zeros(2, 2, 130, 16), "v": zeros(2, 2, 130, 16)}
IDS = zeros(2, 70, dtype=int), zeros(2, 130, dtype=int)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": zeros(4, 70, 16)}, ArgumentError, r"operand q: expected \(batch, heads"),
        ({"q": zeros(2, 4, 70, 16, dtype="f4")}, ArgumentTypeError, "operand q: .*or bfloat16"),
        ({"q": zeros(2, 4, 70, 12)}, ArgumentError, "operand q: .*multiple of 8"),
        ({"q": zeros(2, 4, 70, 264)}, ArgumentError, "operand q: .*up to 256"),
        ({"q": [1]}, ArgumentTypeError, "operand q"),
        ({"k": zeros(2, 2, 130, 16, dtype="f4")}, ArgumentTypeError, "operand k: .*q's dtype"),
        ({"k": zeros(2, 3, 130, 16)}, ArgumentError, "operand k: .*divides q's 4, got 3"),
        ({"k": zeros(2, 0, 130, 16)}, ArgumentError, "operand k: .*divides q's 4, got 0"),
        ({"k": zeros(1, 2, 130, 16)}, ArgumentError, "operand k: .*batch and head size"),
        ({"v": zeros(2, 2, 131, 16)}, ArgumentError, "operand v: expected shape"),
        ({"v": zeros(2, 2, 130, 16, dtype="f4")}, ArgumentTypeError, "operand v: expected dtype"),
        ({"mask": zeros(2, 4, 2, 3, dtype="u1")}, ArgumentTypeError, "operand mask: .*bool"),
        ({"mask": zeros(2, 4, 2, 2, dtype=bool)}, ArgumentError, "operand mask: .*130 keys"),
        ({"mask": zeros(2, 2, 2, 3, dtype=bool)}, ArgumentError, r"mask: .*\(2 or 1, 4 or 1, 2, 3"),
        ({"mask": zeros(2, 3, dtype=bool)}, ArgumentError, "operand mask"),
        ({"mask": opkit.BlockLayout.from_mask([[1]], 64)}, ArgumentError, "operand mask"),
        (
            {"mask": opkit.BlockLayout.from_mask([[1]], 64), "block": 32},
            ArgumentError,
            "mask's own",
        ),
        ({"segments": IDS[0]}, ArgumentError, r"operand segments: .*\(2, 130\) for the keys"),
        ({"segments": (IDS[0], zeros(2, 130))}, ArgumentTypeError, "segments: .*integers"),
        ({"segments": (*IDS, IDS[0])}, ArgumentError, "segments: expected one, or a pair"),
        ({"block": 48}, ArgumentError, "block: expected 16, 32, 64 or 128"),
        ({"block": [64, 8]}, ArgumentError, "block: expected 16, 32, 64 or 128"),
        ({"block": 64.0}, ArgumentTypeError, "block must be an integer"),
        ({"window": 0}, ArgumentError, "window must be at least 1"),
        ({"window": (8, 0)}, ArgumentTypeError, "window must be an integer"),
        ({"window": [8, 0]}, ArgumentTypeError, "window must be an integer"),
        ({"causal": "yes"}, ArgumentTypeError, "causal must be True or False"),
        ({"causal": [True]}, ArgumentTypeError, "causal must be True or False"),
        ({"return_lse": np.ones(2)}, ArgumentTypeError, "return_lse must be True or False"),
        ({"out": (GOOD["q"],) * 2}, ArgumentTypeError, "^BlockSparseAttention: expected 1 output"),
        ({"scale": "1"}, ArgumentTypeError, "operand scale: expected a real number"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        opkit.attention(**GOOD | changes, backend="cpu")


def test_a_length_beyond_the_kernels_is_refused():
    long = TensorSpec((1, 1, 2**28, 8), "float16")
    with pytest.raises(ArgumentError, match=r"operand q: expected a length below 2\*\*28"):
        BlockSparseAttention(long, long)


@pytest.mark.parametrize("gpu_target", ["cuda:sm_75", "hip:gfx1100"], indirect=True)
def test_a_card_without_its_instructions_is_told_so(gpu_target):
    with pytest.raises(opkit.UnavailableError, match="no matrix instruction"):
        BlockSparseAttention(GOOD["q"], GOOD["k"]).compile(gpu_target)


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(given) or function(*given))
    return calls


def test_new_lengths_masks_and_scales_share_one_binary_and_few_plans(backend, monkeypatch):
    builds, plans = (
        counted(monkeypatch, plan, "compile_launches"),
        counted(monkeypatch, routing, "_plan"),
    )

    def run(queries, keys, **options):
        shape = 1, 4, 2, queries, keys, 24
        case = Case(shape, block=(32, 16), density=0.6, segmented=True, scale=20 / keys, **options)
        q, k, v, mask, *ids = map(backend.to_device, case.inputs[:-1])
        options = case.options | {"segments": ids, "scale": case.scale}
        case.check([opkit.attention(q, k, v, mask, **options).numpy()])

    for queries, keys in (70, 100), (1, 400), (17, 9):
        run(queries, keys, causal=True, window=keys - 1)
    built = {(source, *(launch.kernel for launch in launches)) for _, source, launches in builds}
    assert len(built) == 1
    plans.clear()
    for queries, keys in (71, 99), (75, 110), (1, 401), (1, 450):
        run(queries, keys, causal=True, window=keys - 1)
    assert not plans


def long_problem(size=128, block=64, masked=True, ids=None, **options):
    q, (rows, columns) = TensorSpec((2, 16, 2**17, size), "bfloat16"), np.broadcast_to(block, 2)
    mask = TensorSpec((2, 16, 2**17 // rows, 2**17 // columns), bool) if masked else None
    segments = ids and TensorSpec((2, 2**17), ids)
    return BlockSparseAttention(q, q, mask, block=block, segments=segments, **options)


def test_the_workspace_is_linear_in_the_length():
    for backward in False, True:
        op, target = long_problem(ids="int32", backward=backward), Target.parse("cuda:sm_90a")
        assert op.workspace_bytes(target, op.heuristics(target)) <= 9 * 2 * 16 * 2**17


@pytest.mark.parametrize(
    "options",
    [
        {"block": 128},
        *exhaustive(
            {"block": (64, 32)},
            {"masked": False, "ids": "int64"},
            {"size": 64, "masked": False, "ids": "int32"},
            {"size": 64, "block": 128, "ids": "int32"},
            {"size": 256, "block": 32},
        ),
    ],
    ids=str,
)
def test_heuristic_configs_do_not_spill(gpu_target, options):
    ops = [long_problem(**options, backward=backward) for backward in (False, True)]
    for built in in_parallel(lambda op: op.compile(gpu_target), ops):
        assert not {name: used for name, used in built.kernels.items() if used.spill_bytes}


def test_a_captured_graph_replays_with_a_new_mask(cuda):
    import torch

    case = Case((1, 2, 1, 300, 300, 64), density=0.5, segmented=True)
    q, k, v, mask, *ids = (torch.from_numpy(x).cuda() for x in case.inputs)
    opkit.attention(q, k, v, mask, segments=ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = opkit.attention(q, k, v, mask, segments=ids)
    for _ in range(2):
        case.mask = ~case.mask
        mask.logical_not_()
        graph.replay()
        case.check([out.cpu().numpy()])


@pytest.mark.parametrize("backward", [False, True])
def test_131072_tokens(cuda, rng, backward):
    op = long_problem(causal=True, window=4096, backward=backward)
    (inputs,) = op.samples(rng)
    assert op.verify(op(*inputs, backend=cuda), *inputs)


def test_the_command_line_takes_shapes(capsys):
    flags = "--set q=[1,4,70,24] --set k=[1,2,100,24] --set mask=[1,4,3,7] --set block=[32,16]"
    main(f"compile BlockSparseAttention {flags} --dtype bfloat16 --target cpu".split())
    assert "bfloat16" in capsys.readouterr().out
    assert main(["compile", "BlockSparseAttention", "--target", "cpu"]) == 1
    assert "needs --set q=" in capsys.readouterr().err
