"""What users store. At a release, `python stored.py VERSION` writes it into a new folder here."""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import opkit
from opkit import TensorSpec
from opkit.cli import main

LAYOUT = opkit.BlockLayout.from_mask([[1, 0, 1], [0, 0, 1]], 8, (15, 24))
X = torch.arange(72.0).view(3, 24) % 5 - 2


def layer():
    made = opkit.torch.BlockSparseLinear(24, 15, mask=LAYOUT, activation="relu")
    dense = LAYOUT.unpack(np.arange(192, dtype="f4").reshape(3, 8, 8) % 7 - 3)
    with torch.no_grad():
        made.values.copy_(torch.from_numpy(LAYOUT.pack(dense)))
        made.bias.copy_(torch.arange(15.0))
    return made


def export(module, x):
    made = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    for node in made.graph.nodes:
        node.meta.pop("stack_trace", None)  # which has this machine's paths
    return made


def operators():
    """Each with an expression, and then also specialised to an operand that is transposed."""
    x, bias = TensorSpec((6, 4), "float32"), [TensorSpec(24, "float32")]
    fused = {"epilogue": lambda acc, b: opkit.relu(acc + b) * 2, "epilogue_operands": bias}
    plain = {
        "Float32SimtMatmul": opkit.Float32SimtMatmul(6, 24, 4, alpha=2, **fused),
        "XdlopsGemm": opkit.XdlopsGemm(6, 24, 4, dtype="bfloat16", out_dtype="float32", **fused),
        "BlockSparseDot": opkit.BlockSparseDot(6, LAYOUT, **fused),
        "BroadcastElementwise": opkit.BroadcastElementwise(lambda a, s: a * s + 1, x, 2.0),
        "Reduce": opkit.Reduce("sum", x, axis=0, map=np.square),
    }
    special = {}
    for name, op in plain.items():
        first, *others = op.specs.values()
        turned = TensorSpec(first.shape, first.dtype, (1, first.shape[0]))
        special[f"{name}, specialised"] = op.specialize(turned, *others)
    return plain | special


def later_operators():
    """Those that came with 0.2.0."""
    heads, blocks = TensorSpec((1, 2, 40, 8), "float16"), opkit.BlockLayout.from_mask(np.eye(2), 32)
    forward = opkit.BlockSparseAttention(heads, heads, blocks, causal=True, window=9)
    grouped = opkit.GroupedGemm(24, 8, 16, 3, epilogue=opkit.relu)
    eight_bits = opkit.XdlopsGemm(6, 24, 4, dtype="float8_e4m3fn")
    return [forward, forward.clone(backward=True), grouped, eight_bits]


def values():
    """All else that can be pickled, and is equal to its copy."""
    pointer, config = opkit.Pointer("x", 16), opkit.Config(tile=(8, 16), inner={"a": None})
    tensor_map = opkit.TensorMap("x", 2, (8, 8), (16,), (8, 8))
    return {
        "layout": LAYOUT,
        "config": config,
        "spec": TensorSpec((2, 3), "bfloat16", (1, 2), 4),
        "operand": opkit.Operand("x", 3, "int8", layout="rows", read=True),
        "scalar": operators()["BroadcastElementwise"].inputs[1],
        "launch": opkit.Launch("k", 2, 32, [opkit.Struct(pointer, np.int32(1)), tensor_map]),
        "target": opkit.Target.parse("cuda:sm_90a"),
        "verdict": opkit.Verdict("why"),
        "compiled": opkit.Compiled(b"code", {"k": opkit.KernelResources(8)}),
        "choice": opkit.MatmulChoice(opkit.XdlopsGemm(1, 2, 3), config, "why"),
        "report": opkit.torch.SparsifyReport([opkit.torch.LayerReport("a", (1, 2), None, 0.5)]),
        "functions": (opkit.gelu, opkit.matmul, opkit.elementwise, opkit.Gemm, opkit.Operator),
    }


def others():
    """What can be pickled, but has no equality or is not the same each time."""
    return {
        "elementwise": opkit.elementwise(lambda a, b: opkit.relu(a) + b),
        "broadcast": opkit.primitives.Broadcast({"x": TensorSpec((2, 3), "float32")}),
        "error": opkit.CompileError("what", "log"),
        "memory": opkit.get_backend("cpu").memory_stats(),
        "tuning": opkit.Reduce("sum", TensorSpec(8, "float32")).tune("cpu", "partial"),
    }


def write(folder):
    import interface
    import models

    folder.mkdir(exist_ok=True)
    LAYOUT.save(folder / "mask.layout")
    torch.save(layer().state_dict(), folder / "state_dict.pt")
    torch.save(layer(), folder / "layer.pt")
    torch.export.save(export(layer(), X), folder / "program.pt2")
    models.write(folder, export)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["OPKIT_CACHE_DIR"] = cache
        for make in operators, later_operators, values, others:
            (folder / f"{make.__name__}.pickle").write_bytes(pickle.dumps(make()))
        for binary in sorted(Path(cache, "binaries").iterdir())[1:]:  # one is enough
            binary.unlink()
        main(["cache", "export", str(folder / "cache.zip")])
    rows = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in interface.python_names().items())
    (folder / "names.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
    (folder / "flags.txt").write_text("\n".join(interface.flags()) + "\n")


if __name__ == "__main__":
    write(Path(__file__).with_name(sys.argv[1]))
