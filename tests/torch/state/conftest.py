"""Two layers with different layouts, and an input for them."""

import pytest
import torch
from support.loaders import make


@pytest.fixture
def x(device):
    return torch.randn(6, 24, device=device)


@pytest.fixture
def pair(device):
    a, b = make(device, 1), make(device, 2)
    assert a.layout != b.layout
    return a, b
