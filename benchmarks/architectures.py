"""Unmodified transformers models with their default dropout, at any size, and a training step for them."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers

PATCH = 16


@dataclass(frozen=True)
class Transformer:
    class_name: str
    settings: dict[str, Any]
    batch: int
    #: The tokens of a row, or the patches of an image.
    sequence: int

    def model(self) -> Any:
        """On PyTorch's default device."""
        model_class = getattr(transformers, self.class_name)
        model = model_class(model_class.config_class(**self.settings)).train()
        # The loss that GPT-2 falls back on, with a warning that would break torch.compile's graph.
        model.loss_type = model.loss_type or "ForCausalLM"
        return model

    def inputs(self) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(1)
        if side := self.settings.get("image_size"):
            images = torch.randn(self.batch, 3, side, side, generator=generator)
            labels = torch.randint(self.settings["num_labels"], (self.batch,), generator=generator)
            return {"pixel_values": images, "labels": labels}
        ids = torch.randint(self.settings["vocab_size"], (self.batch, self.sequence), generator=generator)
        return {"input_ids": ids, "labels": ids}

    def flops(self) -> int:
        """Of a dense model's matmuls: forward once and backward twice, with half of causal attention's."""
        with torch.device("meta"):
            model = self.model()
        width, layers = model.config.hidden_size, model.config.num_hidden_layers
        weights = sum(
            p.numel() for name, p in model.named_parameters() if p.dim() == 2 and re.search(r"\.\d", name)
        )
        if "image_size" in self.settings:
            tokens, ends = self.sequence + 1, width * 2 * PATCH**2  # the images need no gradient
        else:
            tokens, ends = self.sequence, width * self.settings["vocab_size"]
        attention = layers * width * tokens * (1 if model.can_generate() else 2)
        return int(6 * self.batch * tokens * (weights + ends + attention))


def _sizes(width: int, layers: int, ffn: int) -> dict[str, Any]:
    heads = max(width // 64, 4)
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": ffn,
    }


def llama(width: int, layers: int, vocabulary: int, batch: int, sequence: int) -> Transformer:
    """With Llama-3.2-1B's proportions."""
    settings = _sizes(width, layers, 4 * width) | {"vocab_size": vocabulary, "use_cache": False}
    settings |= {"num_key_value_heads": settings["num_attention_heads"] // 4, "tie_word_embeddings": True}
    return Transformer("LlamaForCausalLM", settings, batch, sequence)


def mixtral(width: int, layers: int, vocabulary: int, batch: int, sequence: int) -> Transformer:
    settings = llama(width, layers, vocabulary, batch, sequence).settings
    settings |= {"intermediate_size": 7 * width // 2, "tie_word_embeddings": False}
    return Transformer("MixtralForCausalLM", settings, batch, sequence)


def gpt2(width: int, layers: int, vocabulary: int, batch: int, sequence: int) -> Transformer:
    settings = {"n_embd": width, "n_layer": layers, "n_head": max(width // 64, 4), "n_positions": sequence}
    settings |= {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    return Transformer("GPT2LMHeadModel", settings, batch, sequence)


def bert(width: int, layers: int, vocabulary: int, batch: int, sequence: int) -> Transformer:
    settings = _sizes(width, layers, 4 * width) | {"vocab_size": vocabulary, "max_position_embeddings": sequence}
    return Transformer("BertForMaskedLM", settings, batch, sequence)


def vit(width: int, layers: int, classes: int, batch: int, patches: int) -> Transformer:
    settings = _sizes(width, layers, 4 * width) | {"num_labels": classes}
    settings |= {"patch_size": PATCH, "image_size": PATCH * math.isqrt(patches)}
    # The first step would set this, and torch.compile would then compile again.
    settings["problem_type"] = "single_label_classification"
    return Transformer("ViTForImageClassification", settings, batch, patches)


def backpropagate(model: Any, inputs: dict[str, torch.Tensor], autocast: bool = True) -> torch.Tensor:
    """Gives the loss."""
    with torch.autocast(inputs["labels"].device.type, torch.bfloat16, enabled=autocast):
        loss: torch.Tensor = model(**inputs).loss
    loss.backward()
    return loss.detach()


def update(model: Any, optimizer: torch.optim.Optimizer) -> None:
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
