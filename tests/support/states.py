"""States of sparse layers, as files hold them."""

import torch

from opkit.torch import BlockSparseLinear


def in_format_1(model):
    """The state_dict that 0.1.0 would give."""
    entries = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for name, layer in model.named_modules():
        if isinstance(layer, BlockSparseLinear):
            layout, prefix = layer.layout, name and f"{name}."
            parts = [1, *layout.shape, layout.block], layout.indptr, layout.indices
            for key, part in zip(("header", "indptr", "indices"), parts, strict=True):
                entries[prefix + key] = torch.tensor(part, dtype=torch.int32)
    return entries


def bits(numbers, width=31):
    rows = torch.tensor([[number >> i & 1 for i in range(width)] for number in numbers])
    return torch.cat([rows, 1 - rows], 1).to(torch.int8)
