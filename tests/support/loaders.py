"""A small sparse layer, and the ways in which one layer's state is written into another."""

import copy

import accelerate
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

from opkit.torch import BlockSparseLinear


def make(device, seed, density=0.5):
    return BlockSparseLinear(24, 16, device=device, block=8, density=density, seed=seed)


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
