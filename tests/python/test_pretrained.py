import json

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import plait
from plait.checkpoint import pretrained
from support import assert_same

DECODER = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER |= {"num_key_value_heads": 2, "vocab_size": 51}
MODELS = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 51, "bos_token_id": 0, "eos_token_id": 0},
    "mixtral": DECODER | {"num_local_experts": 12, "intermediate_size": 24},
}


def plain(kind="llama", **changes):
    """Every weight is random, so that none can be mistaken for a newly initialised one."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **MODELS[kind] | changes))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def empty(folder, **changes):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, **changes), dtype=torch.float32)
    return plait.parallelize(model.eval(), plait.make_mesh(dp_shard=2, tp=2))


def rewrite(folder, change):
    state = {key: t.clone() for key, t in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(state)
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})


def assert_loads_as_transformers_does(folder):
    expected, model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), empty(folder)
    shardings = [plait.sharding_of(parameter) for parameter in model.parameters()]
    assert plait.load_pretrained(model, folder) is model
    assert model.training
    assert [plait.sharding_of(parameter) for parameter in model.parameters()] == shardings
    assert dict(model.named_parameters()).keys() == dict(expected.named_parameters()).keys()
    for name, parameter in expected.named_parameters():
        assert_same(model.get_parameter(name), parameter, rtol=0, atol=0)
    for name, buffer in expected.named_buffers():
        assert_same(model.get_buffer(name), buffer)


@pytest.mark.parametrize("kind", MODELS)
def test_bfloat16_weights_in_several_files(kind, tmp_path):
    plain(kind).bfloat16().save_pretrained(tmp_path, max_shard_size=2000)
    keys = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert any("experts.11.w1" in key for key in keys) == (kind == "mixtral")
    assert_loads_as_transformers_does(tmp_path)


def test_the_weights_of_a_base_model_have_no_prefix(tmp_path):
    plain("gpt2").transformer.save_pretrained(tmp_path)
    assert_loads_as_transformers_does(tmp_path)


def test_pytorchs_own_format(tmp_path):
    model = plain()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_loads_as_transformers_does(tmp_path)


def test_a_tied_weight_may_be_stored_under_its_other_name(tmp_path):
    plain().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: state.update({"lm_head.weight": state.pop("model.embed_tokens.weight")}))
    assert_loads_as_transformers_does(tmp_path)


def test_a_conversion_that_cannot_be_sliced_is_left_to_transformers(tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Chunk, WeightConverter

    model = plain()
    model.save_pretrained(tmp_path)
    names = [f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up", "both")]
    rewrite(tmp_path, lambda state: state.update({names[2]: torch.cat([state.pop(name) for name in names[:2]])}))
    split = WeightConverter("both_proj.weight", ["gate_proj.weight", "up_proj.weight"], [Chunk(dim=0)])
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda model: [split])
    loaded = plait.load_pretrained(empty(tmp_path), tmp_path)
    for name in names[:2]:
        assert_same(loaded.get_parameter(name), model.get_parameter(name), rtol=0, atol=0)


def test_only_slices_are_read_and_each_once(tmp_path, monkeypatch):
    plain("mixtral").save_pretrained(tmp_path)
    model, reads, open_file = empty(tmp_path), {}, pretrained._open

    def watched(key, weight):
        def read(index):
            part = weight.read(index)
            reads.setdefault(key, []).append(part.numel())
            return part

        return pretrained._Weight(weight.shape, read)

    monkeypatch.setattr(pretrained, "_open", lambda path: {k: watched(k, w) for k, w in open_file(path).items()})
    plait.load_pretrained(model, tmp_path)
    assert reads["model.layers.0.self_attn.q_proj.weight"] == [16 * 16 // 4] * 4
    assert sum(map(sum, reads.values())) == sum(parameter.numel() for parameter in model.parameters())


def spoil_norm(value):
    return lambda state: state.update({"model.norm.weight": value})


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("llama", lambda state: state.pop("model.norm.weight"), "has no weight for model.norm.weight"),
        ("llama", spoil_norm(torch.ones(1)), r"model.norm.weight has shape \[16\] in the model, but \[1\]"),
        ("llama", spoil_norm(torch.ones(16).to(torch.float8_e4m3fn)), "model.norm.weight is quantized"),
        ("llama", lambda state: state.update({"lm_head.weight": torch.ones(51, 16)}), "tie_word_embeddings"),
        (
            "mixtral",
            lambda state: state.pop("model.layers.0.block_sparse_moe.experts.3.w1.weight"),
            "parts of model.layers.0.mlp.experts.gate_up_proj do not fit",
        ),
    ],
    ids=["missing", "misshapen", "quantized", "untied", "expert"],
)
def test_wrong_weights_are_named_and_nothing_changes(kind, change, message, tmp_path):
    plain(kind).save_pretrained(tmp_path)
    rewrite(tmp_path, change)
    model = empty(tmp_path)
    before = model.model.embed_tokens.weight.cpu()
    with pytest.raises(ValueError, match=message):
        plait.load_pretrained(model, tmp_path)
    assert_same(model.model.embed_tokens.weight, before, rtol=0, atol=0)


def test_weights_that_the_model_has_no_place_for_are_reported(tmp_path):
    plain(num_hidden_layers=2).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no place for the stored model.layers.1"):
        plait.load_pretrained(empty(tmp_path, num_hidden_layers=1), tmp_path)


def test_bad_files_and_arguments_are_named(tmp_path):
    plain().save_pretrained(tmp_path)
    model, path = empty(tmp_path), tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        plait.load_pretrained(model, tmp_path)
    path.unlink()
    with pytest.raises(ValueError, match="has no weights"):
        plait.load_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match="still on 'meta'"):
        plait.load_pretrained(plain().to("meta"), tmp_path)
    with pytest.raises(TypeError, match="PreTrainedModel"):
        plait.load_pretrained(torch.nn.Linear(1, 1), tmp_path)
