"""The models that users stored with a release still load."""

from pathlib import Path

import pytest
import torch
from released import models
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from opkit.torch import BlockSparseLinear

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/pretrained"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def test_a_layer_in_8_bits(release):
    fresh = BlockSparseLinear(32, 16, dtype=torch.bfloat16, block=16)
    fresh.to_float8()
    fresh.load_state_dict(torch.load(release / "float8_state_dict.pt", weights_only=True))
    for layer in fresh, torch.load(release / "float8_layer.pt", weights_only=False):
        assert torch.equal(layer(models.X), models.float8_layer()(models.X))


def test_an_exported_program_with_attention_and_experts(release):
    expected = models.Block()(models.X)
    assert expected.any()
    assert torch.equal(torch.export.load(release / "block.pt2").module()(models.X), expected)


def test_pruning_resumes(release):
    state = torch.load(release / "pruning.pt", weights_only=True)
    (layer, resumed), (expected, unbroken) = models.pruner(), models.pruner()
    layer.load_state_dict(state["layer"])
    resumed.load_state_dict(state["pruner"])
    unbroken.step()
    for _ in range(3):
        assert resumed.step() == unbroken.step()
        assert layer.layout == expected.layout
    assert resumed.density == 0.5


def test_a_pretrained_model(release):
    expected = models.pretrained()
    loaded = AutoModelForCausalLM.from_pretrained(release / "pretrained")
    assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert_close(loaded(models.IDS).logits, expected(models.IDS).logits)
