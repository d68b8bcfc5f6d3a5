"""The models that users store since 0.2.0: in 8 bits, being pruned, with attention and experts."""

import torch
import transformers

import opkit.transformers
from opkit.torch import BlockSparseLinear, Pruner, attention, experts, grouped_matmul, sparsify

IDS = torch.tensor([[1, 5, 9, 2]])


def pattern(*shape):
    """Values that depend on no random number generator."""
    return (torch.arange(torch.Size(shape).numel()).view(shape) * 7 % 11 - 5) / 16


def filled(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(pattern(*parameter.shape))
    return model


def float8_layer():
    layer = filled(BlockSparseLinear(32, 16, mask=[[0, 1]], block=16)).bfloat16()
    layer.to_float8()
    return layer


class Block(torch.nn.Module):
    """It calls each operator that an exported program may name."""

    def __init__(self):
        super().__init__()
        self.layer = float8_layer()
        self.gate_up = torch.nn.Buffer(pattern(2, 16, 16).bfloat16())
        self.down = torch.nn.Buffer(pattern(2, 16, 8).bfloat16())

    def forward(self, x):
        heads = self.layer(x)[None, None]
        x = attention(heads, heads, heads, causal=True, window=3, scale=0.5)[0, 0]
        weights, chosen = x[:, :2].topk(1)
        x = experts(x, self.gate_up, self.down, chosen, weights, activation="gelu")
        return grouped_matmul(x, self.down, torch.tensor([2, 5], dtype=torch.int32))


X = pattern(5, 32).bfloat16()


def pruner():
    layer = filled(BlockSparseLinear(32, 32, block=8, density=1.0))
    return layer, Pruner(layer, torch.optim.SGD(layer.parameters()), 0.5, start=0, end=4, every=1)


def pretrained():
    opkit.transformers.register()
    sizes = {"vocab_size": 12, "n_positions": 4, "n_embd": 16, "n_inner": 24}
    config = transformers.GPT2Config(n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, **sizes)
    model = filled(transformers.GPT2LMHeadModel(config).eval())
    sparsify(model, 8, 0.5, lambda name, _: "mlp" in name, tokens=None)
    return model


def write(folder, export):
    torch.save(float8_layer().state_dict(), folder / "float8_state_dict.pt")
    torch.save(float8_layer(), folder / "float8_layer.pt")
    torch.export.save(export(Block(), X), folder / "block.pt2")
    layer, begun = pruner()
    begun.step()
    torch.save({"layer": layer.state_dict(), "pruner": begun.state_dict()}, folder / "pruning.pt")
    pretrained().save_pretrained(folder / "pretrained")
