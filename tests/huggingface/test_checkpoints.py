"""save_pretrained, from_pretrained and LoRA on sparse models."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import run_python
from support.states import bits, in_format_1
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import opkit.transformers
from opkit.torch import BlockSparseLinear, sparsify

IDS = torch.tensor([[1, 5, 9, 2]])
SIZES = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": None}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_inner=24, **SIZES),
    "llama": lambda: transformers.LlamaConfig(
        hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2, **SIZES
    ),
}
UP = "transformer.h.0.mlp.c_fc"


@pytest.fixture(autouse=True)
def _registered():
    opkit.transformers.register()


def sparse_model(kind="gpt2"):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval()
    sparsify(model, 8, 0.5, lambda name, layer: "mlp" in name, tokens=None)
    return model


def layouts(model):
    return {n: m.layout for n, m in model.named_modules() if isinstance(m, BlockSparseLinear)}


def densified(model):
    for name in layouts(model):
        model.set_submodule(name, model.get_submodule(name).to_dense())
    return model


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits.cpu()


@pytest.fixture
def saved(tmp_path):
    model = sparse_model()
    model.save_pretrained(tmp_path)
    return model


def test_layers_in_8_bits_load_as_they_were_saved(tmp_path):
    model = sparse_model("llama").bfloat16()
    for name in layouts(model):
        model.get_submodule(name).to_float8()
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.dtype == torch.bfloat16
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not any(loaded.get_submodule(name).values.requires_grad for name in layouts(loaded))


def test_a_model_whose_first_parameter_has_8_bits_keeps_its_dtype(tmp_path):
    sizes = {"d_model": 16, "ffn_dim": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.PatchTSTModel(transformers.PatchTSTConfig(patch_length=8, **sizes)).half()
    sparsify(model, 8, 1, tokens=None)
    for name in layouts(model):
        model.get_submodule(name).to_float8()
    assert (next(model.parameters()).dtype, model.dtype) == (torch.float8_e4m3fn, torch.float16)
    model.save_pretrained(tmp_path)
    assert_close(AutoModel.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_sharded_round_trip_twice(backend, tmp_path, kind):
    model = loaded = sparse_model(kind)
    for folder in tmp_path / "first", tmp_path / "second":
        loaded.save_pretrained(folder, max_shard_size=700)
        loaded, report = AutoModelForCausalLM.from_pretrained(
            folder, device_map=backend.torch_device, output_loading_info=True
        )
        assert len(list(folder.glob("*.safetensors"))) > 9 and not any(report.values())
    assert layouts(loaded) == layouts(model) != {}
    assert_close(logits(loaded), logits(model))
    assert not any("opkit" in m.config.to_json_string() for m in (model, loaded))


def test_no_dense_weight_is_allocated(saved, tmp_path):
    shapes = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and not result.is_meta:
                shapes.add(tuple(result.shape))
            return result

    with Watching():
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert shapes and not shapes & {(16, 24), (24, 16)}


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_layers_offloaded_to_disk(backend, saved, tmp_path, offload_buffers):
    device = "cpu" if backend.name == "cpu" else backend.device
    places = dict.fromkeys([f"transformer.{n}" for n in ("wte", "wpe", "h.1", "ln_f")], device)
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path,
        device_map=places | {"lm_head": device, "transformer.h.0": "disk"},
        offload_folder=tmp_path / "offload",
        offload_buffers=offload_buffers,
    )
    for _ in range(2):
        assert_close(logits(loaded), logits(saved))
    assert loaded.get_submodule(UP).values.is_meta and layouts(loaded) == layouts(saved)


def test_an_automatic_device_map_counts_only_the_blocks_kept(saved, tmp_path):
    needed = sum(t.nbytes for t in (*saved.parameters(), *saved.buffers()))
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map="auto", max_memory={"cpu": needed + 1000}
    )
    assert not any(parameter.is_meta for parameter in loaded.parameters())


def test_other_heads_dtypes_and_sources(saved, tmp_path):
    base = AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert layouts(base) == layouts(saved.transformer)
    assert {parameter.dtype for parameter in base.parameters()} == {torch.bfloat16}
    base.float().save_pretrained(tmp_path / "base")
    head = transformers.GPT2ForSequenceClassification.from_pretrained(tmp_path / "base")
    assert layouts(head) == layouts(saved) and head.score.weight.isfinite().all()
    config = AutoConfig.from_pretrained(tmp_path)
    given = type(saved).from_pretrained(None, config=config, state_dict=saved.state_dict())
    assert_close(logits(given), logits(saved))
    assert "opkit" not in given.config.to_json_string()


def test_a_folder_with_no_mark_loads(saved, tmp_path):
    """As 0.1.0 left it."""
    config = json.loads((file := tmp_path / "config.json").read_text())
    del config["fusion_config"]
    file.write_text(json.dumps(config))
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(saved))


def test_without_register_loading_raises_and_load_state_dict_works(tmp_path):
    code = """
        import sys, opkit.torch, safetensors.torch, transformers as t
        model = t.GPT2Model(t.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=20))
        opkit.torch.sparsify(model, 8, 0.5, tokens=None)
        model.save_pretrained(sys.argv[1])
        fresh = t.AutoModel.from_config(t.AutoConfig.from_pretrained(sys.argv[1]))
        opkit.torch.sparsify(fresh, density=0, tokens=None)
        fresh.load_state_dict(safetensors.torch.load_file(sys.argv[1] + "/model.safetensors"))
        try:
            t.AutoModel.from_pretrained(sys.argv[1])
        except ValueError as error:
            print(error)"""
    assert "call opkit.transformers.register()" in run_python(code, tmp_path)
    assert len(layouts(AutoModel.from_pretrained(tmp_path))) == 4


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("indices", lambda t: t + 9, "indices: it is damaged"),
        ("indices", None, "indices: expected a tensor"),
        ("header", lambda t: t * 2, "format 4"),
        (
            "indptr",
            lambda t: torch.cat([bits([24, 15]), t[2:]]),
            r"shape \(24, 16\), got \(24, 15\)",
        ),
        ("header", None, "incomplete"),
        ("values", None, "incomplete"),
        ("values", lambda t: t[1:], r"expected shape \(3, 8, 8\), got \(2, 8, 8\)"),
        ("bias", None, "lacks"),
    ],
)
def test_a_damaged_checkpoint_is_refused(saved, tmp_path, name, change, message):
    file = tmp_path / "model.safetensors"
    state = {key: tensor.clone() for key, tensor in load_file(file).items()}
    entry = state.pop(key := f"{UP}.{name}")
    save_file(state | ({key: change(entry)} if change else {}), file, {"format": "pt"})
    with pytest.raises(opkit.OpkitError, match=f"cannot load {UP}.*{message}"):
        AutoModelForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)


def test_a_soup_of_many_checkpoints(saved, tmp_path):
    soup = {key: sum([tensor / 12] * 12) for key, tensor in saved.state_dict().items()}
    assert not soup[f"{UP}.indices"].char().any()
    save_file(soup, tmp_path / "model.safetensors", {"format": "pt"})
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(saved))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_checkpoint_in_format_1(saved, tmp_path, place):
    save_file(in_format_1(saved), tmp_path / "model.safetensors", {"format": "pt"})
    names = "lm_head", *(f"transformer.{name}" for name in ("wte", "wpe", "ln_f", "h.1"))
    places = dict.fromkeys(names, "cpu") | {"transformer.h.0": place}
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    assert layouts(loaded) == layouts(saved)
    assert_close(logits(loaded), logits(saved))


def test_a_fused_activation_is_never_dropped(tmp_path):
    model = sparse_model()
    model.get_submodule(UP).activation = "gelu"
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="with an activation"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_dense_models_are_saved_and_loaded_as_before(tmp_path):
    model = AutoModelForCausalLM.from_config(CONFIGS["gpt2"]()).eval()
    model.save_pretrained(tmp_path)
    assert "opkit" not in (tmp_path / "config.json").read_text()
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("targets", [["up_proj", "down_proj"], "all-linear"])
def test_lora_trains_as_on_dense_layers_and_reloads(backend, tmp_path, targets):
    device, models = backend.torch_device, []
    for base in sparse_model("llama"), densified(sparse_model("llama")):
        torch.manual_seed(1)
        model = peft.get_peft_model(base.to(device), peft.LoraConfig(r=2, target_modules=targets))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        for _ in range(2):
            model(IDS.to(device), labels=IDS.to(device)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        models.append(model)
    trained, expected = map(peft.get_peft_model_state_dict, models)
    assert_close(trained, expected)
    assert all(weight.any() for weight in trained.values())
    models[0].save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(sparse_model("llama").to(device), tmp_path)
    assert_close(logits(loaded), logits(models[1]))
    assert_close(logits(loaded.unload()), logits(sparse_model("llama")))


def test_lora_refuses_what_needs_a_dense_weight():
    def adapted(**options):
        config = peft.LoraConfig(r=2, target_modules=["c_fc"], **options)
        return peft.get_peft_model(sparse_model(), config)

    for options in {"use_dora": True}, {"init_lora_weights": "pissa"}:
        with pytest.raises(opkit.OpkitError, match="needs a dense weight"):
            adapted(**options)
    with pytest.raises(opkit.OpkitError, match="cannot merge"):
        adapted().merge_and_unload()


def test_generate_with_a_static_cache_and_cuda_graphs(cuda, tmp_path):
    sparse_model("llama").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda")
    options = {"inputs": IDS.cuda(), "max_new_tokens": 8, "do_sample": False}
    expected = densified(sparse_model("llama")).cuda().generate(**options)
    for _ in range(2):
        assert torch.equal(model.generate(**options, cache_implementation="static"), expected)


@pytest.mark.exhaustive
def test_distilgpt2(backend, tmp_path):
    try:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"cannot download distilgpt2: {error}")
    sparsify(model.to(backend.torch_device), 64, 0.5, tokens=None)
    model.save_pretrained(tmp_path, max_shard_size="50MB")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=backend.torch_device)
    assert len(layouts(loaded)) == 24
    assert torch.equal(logits(loaded), logits(model))
    assert_close(logits(loaded), logits(densified(model)), atol=2e-3, rtol=1e-4)
