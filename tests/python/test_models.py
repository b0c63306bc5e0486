"""Unmodified Hugging Face models against the CPU: loss and gradients, on padded batches."""

import copy
import random

import pytest
import torch
import transformers

import plait
from support import random_spec

BATCH, LENGTH, VOCABULARY = 6, 10, 50
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


def text(labels=True):
    ids = torch.randint(3, VOCABULARY, (BATCH, LENGTH))
    mask = (torch.arange(LENGTH) < torch.tensor([10, 7, 10, 4, 9, 2])[:, None]).long()
    inputs = {"input_ids": ids * mask, "attention_mask": mask}
    return inputs | {"labels": ids.masked_fill(mask == 0, -100)} if labels else inputs


def images():
    return {"pixel_values": torch.randn(BATCH, 3, 16, 16), "labels": torch.randint(5, (BATCH,))}


def speech():
    return {"input_features": torch.randn(BATCH, 8, 20), "labels": text()["labels"]}


DECODER = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "pad_token_id": 0}
SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
SEQ2SEQ = SPECIAL_IDS | {"vocab_size": VOCABULARY, "d_model": 32}
SEQ2SEQ |= {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
T5 = SPECIAL_IDS | {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER, text),
    "gpt2": (
        "GPT2LMHeadModel",
        SPECIAL_IDS | {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4},
        text,
    ),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}, text),
    "bert": ("BertForMaskedLM", SIZES | {"vocab_size": VOCABULARY}, text),
    "t5": ("T5ForConditionalGeneration", T5, text),
    "vit": ("ViTForImageClassification", SIZES | {"image_size": 16, "patch_size": 4, "num_labels": 5}, images),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [1, 1], "num_labels": 5},
        images,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10},
        speech,
    ),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"head_dim": 8, "sliding_window": 4}, text),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ, text),
    "convnext": (
        "ConvNextForImageClassification",
        {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "num_labels": 5},
        images,
    ),
}
ROUTING = {"aten::histc", "aten::bincount", "aten::nonzero"}


def build(class_name, settings):
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**settings)
    for key, value in config.to_dict().items():
        if ("dropout" in key or key.endswith("pdrop")) and isinstance(value, float):
            setattr(config, key, 0.0)
    return model_class(config).train()


def with_fsdp(model, inputs, seed):
    return plait.SpmdFullyShardedDataParallel(model, plait.make_mesh(fsdp=4))


def with_fsdp_and_tp(model, inputs, seed):
    return plait.parallelize(model, plait.make_mesh(fsdp=2, tp=2))


def with_random_specs(model, inputs, seed):
    rng, mesh = random.Random(seed), plait.make_mesh(x=2, y=2)
    for tensor in [*model.to(plait.device()).parameters(), *(inputs.values() if seed % 2 else [])]:
        plait.mark_sharding(tensor, mesh, random_spec(rng, mesh, tensor.dim()))
    return model


def check_model(reference, inputs, shard, seed=0):
    moved = {name: tensor.to(plait.device()) for name, tensor in inputs.items()}
    model = shard(copy.deepcopy(reference), moved, seed)
    losses = [reference(**inputs).loss, model(**moved).loss]
    for loss in losses:
        loss.backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=1e-5)

    expected = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}
    actual = {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
    assert actual.keys() == expected.keys()
    total = torch.nn.utils.get_total_norm(expected.values())
    assert torch.nn.utils.get_total_norm([actual[name] - expected[name] for name in expected]) < 1e-4 * total
    for name, gradient in expected.items():
        if gradient.norm() > 1e-5 * total:  # others, such as a key bias's, are zero but for rounding
            assert (actual[name] - gradient).norm() < 1e-2 * gradient.norm(), name
    for name, buffer in reference.named_buffers():
        torch.testing.assert_close(model.get_buffer(name).cpu(), buffer, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("shard", "seed"), [(with_fsdp, 0), (with_fsdp_and_tp, 0), (with_random_specs, 0), (with_random_specs, 1)]
)
@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_match_the_cpu(name, shard, seed):
    class_name, settings, make_inputs = MODELS[name]
    check_model(build(class_name, settings), make_inputs(), shard, seed)
    if shard is with_fsdp:
        assert set(plait.metrics()["gathered_ops"]) <= (ROUTING if name == "mixtral" else set())
