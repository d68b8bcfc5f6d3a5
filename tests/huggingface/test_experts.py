"""experts_implementation="opkit" against transformers' eager experts."""

import copy

import pytest
import torch
from support import exhaustive
from transformers import AutoConfig, AutoModelForCausalLM

import opkit.transformers
from opkit.bench import harness, models, qwen3

COMMON = {
    "vocab_size": 20,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": None,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "olmoe": {"num_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 1,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "swiglu_limit": 1.5},
}


def build(kind, device="cpu", **options):
    opkit.transformers.register()
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **COMMON, **MODELS[kind], **options)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="opkit")
    for name, parameter in model.named_parameters():
        if "experts" in name or ".gate." in name or "router" in name:
            parameter.data.normal_(std=0.25)
    return model.to(device, torch.float16)


def logits_and_gradients(model, run=None):
    ids = torch.arange(12, device=model.device).reshape(2, 6)
    output = (model if run is None else run)(ids, labels=ids, use_cache=False)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(256 * output.loss, parameters)
    return {"logits": output.logits, **dict(zip(names, gradients, strict=True))}


def check(model, run=None):
    eager = copy.deepcopy(model).float()
    eager.set_experts_implementation("eager")
    ours = logits_and_gradients(model, run)
    for name, exact in logits_and_gradients(eager).items():
        assert (ours[name] - exact).norm() <= 0.01 * exact.norm(), name


@pytest.mark.parametrize(
    "kind", ["mixtral", *exhaustive("gpt_oss", "qwen3_moe", "olmoe", "deepseek_v3")]
)
def test_logits_and_gradients_are_the_eager_ones(backend, kind):
    model = build(kind, backend.torch_device)
    assert model.config._experts_implementation == "opkit"
    check(model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_model_compiles_to_one_graph(backend, kind):
    torch.compiler.reset()
    model = build(kind, backend.torch_device)
    check(model, torch.compile(model, fullgraph=True, backend="aot_eager"))


@pytest.mark.exhaustive
def test_the_benchmark_of_qwen3(monkeypatch):
    monkeypatch.setattr(models, "_SECONDS_PER_CASE", 0)
    bench = harness.Harness(opkit.get_backend("cpu"), "none")
    prefill, generation = qwen3.qwen3(bench, COMMON | MODELS["qwen3_moe"], 16)
    assert prefill["case"] == "Qwen3-30B, prefill of 256"
    assert generation["speedup"] == generation["peer_us"] / generation["opkit_us"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("has_gate", False, "MixtralExperts, which has no gate"),
        ("has_post_expert_norm", True, "has_post_expert_norm"),
        ("is_concatenated", False, "interleaved gate and up"),
        ("_apply_gate", lambda both: both[:, :16], "a gate of its own"),
        ("act_fn", torch.nn.Tanh(), "the activation Tanh"),
    ],
)
def test_a_form_that_it_lacks_is_refused_by_name(name, value, message):
    model = build("mixtral")
    setattr(model.model.layers[0].mlp.experts, name, value)
    with pytest.raises(opkit.ArgumentError, match=message):
        model(torch.tensor([[1, 2]]))


def test_experts_outside_the_interface_are_refused():
    opkit.transformers.register()
    config = AutoConfig.for_model("jetmoe", **COMMON)
    with pytest.raises(opkit.ArgumentError, match="JetMoeForCausalLM, whose experts do not use"):
        AutoModelForCausalLM.from_config(config, experts_implementation="opkit")


@pytest.mark.exhaustive
def test_gpt_oss_is_known_by_its_gate_and_not_by_its_class(monkeypatch):
    model = build("gpt_oss")
    experts = model.model.layers[0].mlp.experts
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Identity())
    experts.down_proj_bias.data = experts.down_proj_bias.data.float()
    check(model)
    monkeypatch.setattr(type(experts).__base__, "_apply_gate", lambda self, x: x[..., ::2])
    with pytest.raises(opkit.ArgumentError, match="a gate of its own"):
        model(torch.tensor([[1, 2]]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("activation", [torch.nn.GELU("tanh"), torch.nn.functional.gelu])
def test_torchs_own_activations(activation):
    model = build("mixtral")
    del model.model.layers[0].mlp.experts.act_fn
    model.model.layers[0].mlp.experts.act_fn = activation
    check(model)
