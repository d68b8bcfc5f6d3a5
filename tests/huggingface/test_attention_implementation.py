"""attn_implementation="opkit" against eager attention, on small random models."""

import copy

import pytest
import torch
import transformers
from support import exhaustive
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import opkit.transformers

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
MODELS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma3_text": GROUPED | BOTH_KINDS,
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "llama4_text": GROUPED
    | {"attention_chunk_size": 6, "intermediate_size_mlp": 32, "moe_layers": []},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 4}
    | {"qk_nope_head_dim": 4, "qk_rope_head_dim": 2},
    "bert": {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0},
    "modernbert": {"local_attention": 6, "global_attn_every_n_layers": 2},
}
LENGTH = 23


@pytest.fixture(autouse=True)
def _registered():
    opkit.transformers.register()


def pair(kind, device, **changes):
    """The model with opkit's attention in float16, and with eager attention in float32."""
    config = AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, GROUPED) | changes)
    auto = AutoModel if "bert" in kind or "vision" in kind else AutoModelForCausalLM
    eager = auto.from_config(config, attn_implementation="eager").half().float().to(device)
    ours = auto.from_config(copy.deepcopy(config), attn_implementation="opkit", dtype=torch.float16)
    ours.load_state_dict(eager.state_dict())
    return ours.to(device), eager


def batch(how, device):
    given = {"input_ids": torch.randint(2, 50, (2, LENGTH))}
    at = torch.arange(LENGTH)
    if how == "packed":
        given["position_ids"] = torch.stack([at % 9, at % 14])
    elif how != "plain":
        mask = at < torch.tensor([[LENGTH], [15]])
        given["attention_mask"] = (mask.flip(1) if how == "left" else mask).long()
    return {name: x.to(device) for name, x in given.items()}


def near(got, expected):
    assert_close(got.float(), expected, rtol=0, atol=0.02 * expected.abs().max().item() + 1e-4)


@pytest.mark.parametrize("how", ["plain", "left", "right", "packed"])
@pytest.mark.parametrize("kind", MODELS)
def test_outputs_and_gradients(device, kind, how):
    given, found = batch(how, device), []
    real = given.get("attention_mask", torch.ones_like(given["input_ids"])).bool()
    for model in pair(kind, device):
        out = model(**given, use_cache=False)[0][real]
        out.float().sin().sum().backward()
        found.append((out, model.get_input_embeddings().weight.grad))
    for got, expected in zip(*found, strict=True):
        near(got, expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma3_text", *exhaustive("llama4_text")])
@pytest.mark.parametrize("prompt", [3, 12])
def test_generate(device, kind, cache, prompt):
    if (kind, cache) == ("llama4_text", "static"):
        pytest.importorskip("transformers", "5.27", "5.17 fails on it with any attention")
    ours, eager = (model.eval() for model in pair(kind, device))
    ids = torch.randint(2, 50, (2, prompt), device=device)
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    made = ours.generate(
        ids, attention_mask=mask, cache_implementation=cache, disable_compile=True, **options
    )
    mask = torch.nn.functional.pad(mask, (0, 6), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = eager(made.sequences, attention_mask=mask, position_ids=positions).logits
    near(torch.stack(made.logits, 1), expected[:, prompt - 1 : -1])


def test_a_flattened_batch_is_kept_apart_even_with_a_cache(device):
    ours, eager = pair("llama", device)
    texts = [torch.randint(2, 50, (length,), device=device) for length in (7, 12)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    given = transformers.BatchEncoding(collate([{"input_ids": x.tolist()} for x in texts]))
    expected = torch.cat([eager(x[None]).logits for x in texts], 1)
    near(ours(**given.to(device), use_cache=True).logits, expected)


@pytest.mark.parametrize("images", [1, 2])
def test_a_vision_tower_ignores_the_sequences_of_the_text(device, images):
    tower, eager = pair("clip_vision_model", device, image_size=8, patch_size=2)
    pixels, ends = torch.randn(images, 3, 8, 8, device=device), torch.tensor([0, 5, 23]).to(device)
    near(tower(pixels.half(), cu_seq_lens_q=ends, cu_seq_lens_k=ends)[0], eager(pixels)[0])


def test_queries_and_keys_have_their_own_sequences(device):
    q, ends = torch.zeros(1, 1, 4, 8, device=device).half(), torch.tensor([[0, 1, 4], [0, 3, 4]])
    v = q + torch.arange(4, device=device)[:, None]
    given = dict(zip(("cu_seq_lens_q", "cu_seq_lens_k"), ends.to(device), strict=True))
    out, _ = transformers.AttentionInterface()["opkit"](
        None, q, q, v, None, is_causal=False, **given
    )
    assert out[0, :, 0, 0].tolist() == [1, 3, 3, 3]


@pytest.mark.parametrize("how", ["plain", "left", "packed"])
def test_it_compiles_whole(device, how):
    ours, _ = pair("mistral", device, num_hidden_layers=1)
    given = batch(how, device) | {"use_cache": False}
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert torch.equal(compiled(**given).logits, ours(**given).logits)


@pytest.mark.parametrize("how", ["left", "packed"])
def test_no_tensor_has_two_axes_of_the_length(device, how):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert tuple(getattr(result, "shape", ())).count(LENGTH) < 2, function
            return result

    ours, eager = pair("gemma3_text", device)
    with Watch():
        ours(**batch(how, device), use_cache=False).logits.sum().backward()
        with pytest.raises(AssertionError):
            eager(**batch(how, device))


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("llama", {"attention_dropout": 0.1}, "dropout"),
        ("gemma2", {"attn_logit_softcapping": 5.0}, "a soft cap"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, "sinks"),
        ("bloom", {}, "this model works on one"),
        ("xglm", {"ffn_dim": 32}, "this model works on one"),
    ],
)
def test_what_the_kernel_lacks_is_refused_by_name(device, kind, changes, named):
    with pytest.raises(opkit.ArgumentError, match=named):
        pair(kind, device, **changes)[0](**batch("plain", device))


def test_masks_of_other_kinds_are_refused(device):
    ours, _ = pair("llama", device)
    full = torch.zeros(2, 1, LENGTH, LENGTH, device=device)
    with pytest.raises(opkit.ArgumentError, match="a mask or bias for each score"):
        ours(**batch("plain", device), attention_mask=full)
    with pytest.raises(opkit.ArgumentError, match=r"expected shape \(2, length\), got \(3, 23"):
        ours(**batch("plain", device), attention_mask=full.new_ones(3, LENGTH))
    embeds, create = full[:, 0], transformers.masking_utils.create_causal_mask
    overlays = {"or_mask_function": lambda b, h, i, j: j < 3}, {"block_sequence_ids": full[:, 0, 0]}
    for overlay in overlays:
        with pytest.raises(opkit.ArgumentError, match="not this model's overlay"):
            create(ours.config, embeds, None, None, **overlay)
