"""Weights come from files to a split model, and go back to files that need no plait."""

import copy
import json
import pickle
import re
from pathlib import Path

import pytest
import safetensors
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import plait
from job import run_job
from support import assert_same, llama, run_script

IDS = torch.randint(128, (4, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    llama(1, tie_word_embeddings=True, pad_token_id=0).save_pretrained(folder)
    return folder


def shardings(model):
    return {name: plait.sharding_of(parameter) for name, parameter in model.named_parameters()}


def assert_split_copy(model, reference):
    """It has the reference's values, and the shardings that `parallelize` would give that."""
    expected = plait.parallelize(copy.deepcopy(reference), plait.get_global_mesh() or plait.make_mesh(fsdp=-1))
    assert shardings(model) == shardings(expected)
    assert all(t.device.type == "plait" for t in model.buffers())
    for name, value in reference.state_dict().items():
        assert_same(model.state_dict()[name], value, rtol=0, atol=0)


def losses(model, labels=IDS):
    optimizer, found = torch.optim.SGD(model.train().parameters(), lr=0.1), []
    for _ in range(2):
        loss = model(input_ids=IDS.to(model.device), labels=labels.to(model.device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return torch.tensor(found)


@pytest.mark.parametrize(
    "device_map", ["auto", "balanced", "plait", 0, {"": "plait:0"}, {"model": 0, "lm_head": 1}]
)
def test_a_device_map_splits_the_model(saved, device_map):
    model = AutoModelForCausalLM.from_pretrained(saved, device_map=device_map)
    assert_split_copy(model, AutoModelForCausalLM.from_pretrained(saved))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not hasattr(model, "hf_device_map") and not model.training


def test_transformers_may_be_imported_after_the_runtime_has_started(saved):
    result = run_script(f"""
        import sys, plait
        plait.use_spmd(2)
        print([name for name in ("transformers", "peft", "accelerate") if name in sys.modules])
        from transformers import AutoModel
        model = AutoModel.from_pretrained("{saved}", device_map="auto", attn_implementation="flash_attention_2")
        print(model.config._attn_implementation, max(plait.sharding_of(model.embed_tokens.weight).tiles))
    """)
    assert result.stdout == "[]\nsdpa 2\n", result.stderr


def test_a_default_device_splits_the_model(saved):
    with plait.device():
        model = AutoModelForCausalLM.from_pretrained(saved)
    assert_split_copy(model, AutoModelForCausalLM.from_pretrained(saved))


@pytest.mark.parametrize("device_map", [None, "cpu", {"": "cpu"}])
def test_other_device_maps_are_left_alone(saved, device_map):
    assert AutoModelForCausalLM.from_pretrained(saved, device_map=device_map).device.type == "cpu"


@pytest.mark.parametrize("axes", [{"fsdp": 2, "tp": 2}, {"pp": 2, "dp": 2}, {"dp": 4}], ids=str)
@pytest.mark.parametrize("device_map", ["auto", None])
def test_a_loaded_model_trains_on_any_mesh(tmp_path, axes, device_map):
    llama(2, tie_word_embeddings=True).save_pretrained(tmp_path)
    plait.set_global_mesh(mesh := plait.make_mesh(**axes))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)
    if device_map is None:
        plait.parallelize(model, mesh)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_split_copy(model, reference)
    torch.testing.assert_close(losses(model), losses(reference))


def test_a_new_head_has_the_values_that_the_cpu_gives_it(saved):
    def load(**options):
        torch.manual_seed(3)
        return AutoModelForSequenceClassification.from_pretrained(saved, num_labels=5, **options), torch.rand(1)

    (model, next_number), (reference, expected_number) = load(device_map="auto"), load()
    assert_split_copy(model, reference)
    assert next_number == expected_number
    torch.testing.assert_close(losses(model, IDS[:, 0] % 5), losses(reference, IDS[:, 0] % 5))


def test_an_initialiser_that_draws_for_loaded_weights_leaves_the_head_as_on_the_cpu(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
    config = transformers.Qwen3_5TextConfig(**sizes, num_hidden_layers=1, vocab_size=128)
    transformers.Qwen3_5TextModel(config).save_pretrained(tmp_path)
    heads = []
    for device_map in "auto", None:
        torch.manual_seed(3)
        heads.append(
            transformers.Qwen3_5ForCausalLM.from_pretrained(tmp_path, device_map=device_map).lm_head.weight
        )
    assert_same(*heads)


def test_weights_are_cast_merged_and_resized_as_on_the_cpu(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=1, vocab_size=128)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path, max_shard_size="20KB")

    def load(**options):
        torch.manual_seed(3)
        options |= {"dtype": torch.bfloat16, "vocab_size": 130, "ignore_mismatched_sizes": True}
        return AutoModelForCausalLM.from_pretrained(tmp_path, **options)

    assert_split_copy(load(device_map="auto"), load())


def test_an_old_file_with_both_tied_weights_loads(saved, tmp_path):
    reference = AutoModelForCausalLM.from_pretrained(saved)
    reference.config.save_pretrained(tmp_path)
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    assert_split_copy(AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto"), reference)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, "'lm_head': 'cpu'.*offloads nothing"),
        ({"device_map": {"model": "disk", "lm_head": "plait"}}, "offloads nothing"),
        ({"device_map": "auto", "max_memory": {0: "1GB"}}, "leave out max_memory"),
        ({"device_map": "auto", "tp_plan": "auto"}, "leave out tp_plan.*set_global_mesh"),
        ({"device_map": "auto", "quantization_config": {"quant_method": "bitsandbytes"}}, "no quantized weights"),
        ({"quantization_config": transformers.FineGrainedFP8Config()}, r"no quantized weights \(fp8\)"),
        ({"attn_implementation": "kernels-community/sage-attention"}, 'Use attn_implementation="sdpa"'),
    ],
)
def test_what_cannot_be_honoured_is_refused(saved, options, message):
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(saved, **options)


def test_a_quantized_checkpoint_is_refused(saved, tmp_path):
    config = json.loads((saved / "config.json").read_text()) | {"quantization_config": {"quant_method": "gptq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"no quantized weights \(gptq\)"):
        AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")


@pytest.mark.parametrize(
    "name", ["flash_attention_2", "flash_attention_3", "kernels-community/flash-attn2", "flex_attention"]
)
def test_attention_by_name_becomes_sdpa(saved, name):
    model = AutoModelForCausalLM.from_pretrained(saved, device_map="auto", attn_implementation=name)
    assert model.config._attn_implementation == "sdpa"
    model.set_attn_implementation(name)
    assert model.config._attn_implementation == "sdpa"


def test_attention_with_capped_scores_becomes_eager():
    with torch.device("meta"):
        config = transformers.Gemma2Config(num_hidden_layers=1)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="flash_attention_2")
    assert model.config._attn_implementation == "eager"


def test_packed_sequences_stay_apart_as_with_flash_attention(saved):
    options = {"device_map": "auto", "attn_implementation": "flash_attention_2", "use_cache": True}
    model = AutoModelForCausalLM.from_pretrained(saved, **options)
    positions = torch.arange(8).repeat(1, 4)
    packed = model(input_ids=IDS.view(1, -1).to("plait"), position_ids=positions.to("plait")).logits
    assert_same(packed.view(4, 8, -1), AutoModelForCausalLM.from_pretrained(saved)(IDS).logits)


def small():
    return nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.Linear(12, 8))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("source", ["memory", "file", "device", "torch.load"])
def test_load_state_dict_keeps_a_model_split(tmp_path, source, assign):
    plait.set_global_mesh(mesh := plait.make_mesh(fsdp=2, tp=2))
    model, reference = plait.parallelize(small(), mesh), small()
    save_model(reference, tmp_path / "weights")
    torch.save(reference.state_dict(), tmp_path / "weights.pt")
    state = {
        "memory": reference.state_dict,
        "file": lambda: load_file(tmp_path / "weights"),
        "device": lambda: load_file(tmp_path / "weights", device="plait"),
        "torch.load": lambda: torch.load(tmp_path / "weights.pt", map_location="plait"),
    }[source]()
    model.load_state_dict(state, assign=assign)
    assert {t.device.type for t in state.values()} == {"cpu" if source in ("memory", "file") else "plait"}
    assert_split_copy(model, reference)
    x = torch.randn(8, 8)
    assert_same(model(x.to("plait")), reference(x))


def test_a_weight_of_another_shape_is_pytorchs_error(tmp_path):
    model = plait.parallelize(nn.Linear(8, 8), plait.make_mesh(fsdp=-1))
    save_model(nn.Linear(8, 4), tmp_path / "weights")
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        load_model(model, tmp_path / "weights")


def test_safetensors_reads_onto_the_device(tmp_path):
    reference, path = small(), tmp_path / "weights"
    save_file(plait.parallelize(copy.deepcopy(reference), plait.make_mesh(fsdp=-1)).state_dict(), path, {"a": "b"})
    model = plait.parallelize(small(), plait.make_mesh(fsdp=-1))
    load_model(model, path, device="plait")
    assert_split_copy(model, reference)
    for opener in safe_open, safetensors.safe_open:
        with opener(path, framework="pt", device=plait.device()) as file:
            assert file.metadata() == {"a": "b"} and file.get_slice("0.weight").get_shape() == [12, 8]
            assert_same(file.get_tensor("0.bias"), reference[0].bias.data)
            assert_same(file.get_slice("0.weight")[2:5], reference[0].weight.data[2:5])


def test_parallelize_takes_changes_to_mapped_weights_and_no_later_ones(saved):
    model = AutoModelForCausalLM.from_pretrained(saved)
    on_host = model.lm_head.weight.data.mul_(2)
    expected = on_host.clone()
    plait.parallelize(model, plait.make_mesh(fsdp=-1))
    on_host.zero_()
    assert_same(model.lm_head.weight, expected)


def test_pickle_keeps_a_tensor_on_the_device():
    assert_same(pickle.loads(pickle.dumps(torch.ones(3).to("plait"))), torch.ones(3))


def resident_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def load_and_save_in_a_job(small_folder, large_folder):
    rank = plait.process_index()
    torch.manual_seed(rank)
    model = AutoModelForSequenceClassification.from_pretrained(small_folder, device_map="auto")
    torch.manual_seed(0)
    reference = AutoModelForSequenceClassification.from_pretrained(small_folder)
    assert_split_copy(model, reference)

    optimizer = torch.optim.AdamW(model.parameters())
    model(input_ids=IDS.to("plait"), labels=IDS[:, 0].to("plait") % 2).loss.backward()
    optimizer.step()
    plait.sync()
    if rank == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{large_folder}/saved.pt")

    import peft

    def adapted(seed, device_map):
        torch.manual_seed(seed)
        base = AutoModelForCausalLM.from_pretrained(small_folder, device_map=device_map)
        return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))

    model, reference = adapted(rank, "auto"), adapted(0, None)
    assert_split_copy(model, reference)
    tokens = model.generate(input_ids=IDS.to("plait"), max_new_tokens=2)
    assert_same(tokens, reference.generate(input_ids=IDS, max_new_tokens=2))

    # The file has 16 bits, so even the CPU would need a copy of the whole model.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mib("VmRSS")
    large = AutoModelForCausalLM.from_pretrained(large_folder, device_map="auto", dtype=torch.float32)
    plait.sync(wait=True)
    assert resident_mib("VmHWM") - before < 0.75 * large.get_memory_footprint() / 2**20

    before = resident_mib("RssAnon")
    mapped = plait.parallelize(AutoModelForCausalLM.from_pretrained(large_folder), plait.make_mesh(fsdp=-1))
    assert resident_mib("RssAnon") - before < 0.75 * mapped.get_memory_footprint() / 2**20


def test_processes_load_only_their_shards_and_one_saves_alone(saved, tmp_path):
    with torch.device("meta"):
        large = llama(16, hidden_size=512, intermediate_size=2048).bfloat16()
    large.to_empty(device="cpu").save_pretrained(tmp_path)
    run_job(load_and_save_in_a_job, 2, 1, saved, tmp_path)

    result = run_script(f"import sys, torch; torch.load('{tmp_path}/saved.pt'); print('plait' in sys.modules)")
    assert result.stdout == "False\n", result.stderr
    torch.manual_seed(0)
    reference = AutoModelForSequenceClassification.from_pretrained(saved)
    optimizer = torch.optim.AdamW(reference.parameters())
    reference(input_ids=IDS, labels=IDS[:, 0] % 2).loss.backward()
    optimizer.step()
    state = torch.load(tmp_path / "saved.pt")["optimizer"]["state"]
    torch.testing.assert_close(state, optimizer.state_dict()["state"])
