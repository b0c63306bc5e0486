"""PEFT's adapters on a split model."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import plait
from support import assert_same, llama

IDS = torch.randint(128, (4, 8), generator=torch.Generator().manual_seed(0))


def lora(**changes):
    options = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**options | changes)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    llama(1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for folder in folders:
        peft.get_peft_model(load(base), lora()).save_pretrained(folder)
    return folders


def load(folder, device_map=None):
    return AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)


def logits(model):
    return model(input_ids=IDS.to(model.device)).logits


def assert_split(model):
    for name, parameter in model.named_parameters():
        sharding = plait.sharding_of(parameter)
        assert sharding is not None and max(sharding.tiles) > 1, name


def assert_batch_is_split(model):
    ids = IDS.to("plait")
    model(input_ids=ids)
    assert plait.sharding_of(ids).tiles[0] > 1


CONFIGS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True, init_lora_weights=True),
    "with a head": lambda: lora(target_modules=["embed_tokens", "v_proj"], modules_to_save=["lm_head"]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "prompts": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    "prefixes": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
}


@pytest.mark.parametrize("is_split_first", [True, False])
@pytest.mark.parametrize("method", CONFIGS)
def test_an_adapter_trains_split_and_loads_on_the_cpu(base, tmp_path, method, is_split_first):
    plait.set_global_mesh(mesh := plait.make_mesh(fsdp=2, tp=2))
    models = []
    for device_map in None, "auto" if is_split_first else None:
        torch.manual_seed(1)
        models.append(peft.get_peft_model(load(base, device_map), CONFIGS[method]()))
    reference, model = models
    if not is_split_first:
        plait.parallelize(model, mesh)
    assert_split(model)
    for each in models:
        optimizer, ids = torch.optim.SGD(each.parameters(), lr=0.1), IDS.to(each.device)
        each(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    assert_same(logits(model), logits(reference))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(load(base), tmp_path)), logits(reference))
    again = peft.PeftModel.from_pretrained(load(base, "auto"), tmp_path)
    assert_split(again)
    assert_same(logits(again), logits(reference))


def with_transformers(base, adapter):
    model = load(base, "auto")
    model.load_adapter(str(adapter))
    return model


LOADERS = {
    "low_cpu_mem_usage": lambda base, adapter: peft.PeftModel.from_pretrained(
        load(base, "auto"), adapter, low_cpu_mem_usage=True
    ),
    "AutoPeftModel": lambda _, adapter: peft.AutoPeftModelForCausalLM.from_pretrained(adapter, device_map="auto"),
    "AutoModel": lambda _, adapter: load(adapter, "auto"),
    "transformers' load_adapter": with_transformers,
}


@pytest.mark.parametrize("loader", LOADERS)
def test_every_way_to_load_an_adapter_splits_it(base, adapters, loader):
    model = LOADERS[loader](base, adapters[0])
    assert any("lora_A" in name for name, _ in model.named_parameters())
    assert_split(model)
    assert_same(logits(model), logits(peft.PeftModel.from_pretrained(load(base), adapters[0])))


@pytest.mark.parametrize("is_split_first", [True, False])
def test_adapters_are_switched_disabled_combined_and_merged(base, adapters, tmp_path, is_split_first):
    reference = peft.PeftModel.from_pretrained(load(base), adapters[0])
    if is_split_first:
        model = peft.PeftModel.from_pretrained(load(base, "auto"), adapters[0])
    else:
        model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(fsdp=-1))
    for change in (
        lambda each: each.load_adapter(adapters[1], "second"),
        lambda each: each.set_adapter("second"),
        lambda each: each.merge_adapter(),
        lambda each: each.unmerge_adapter(),
        lambda each: each.add_weighted_adapter(["default", "second"], [0.5, 2], "both", combination_type="cat"),
        lambda each: each.set_adapter("both"),
        lambda each: each.delete_adapter("second"),
    ):
        change(model)
        change(reference)
        assert_split(model)
        assert_same(logits(model), logits(reference))
    with model.disable_adapter():
        assert_same(logits(model), logits(load(base)))

    merged = model.merge_and_unload(safe_merge=True)
    assert_split(merged)
    assert_batch_is_split(merged)
    merged.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(load(tmp_path)), logits(reference))
