"""Kinds of work: small models in training mode, with their own dropout, and how each is trained.

Nothing here imports plait, so a peer's process never loads it.
"""

import dataclasses
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import nn

import architectures
from architectures import Transformer

Inputs = dict[str, torch.Tensor]
VOCABULARY = 2000


@dataclass(frozen=True)
class Kind:
    """A model whose call gives a `loss`, and a batch for it. Both are on the CPU."""

    model: Callable[[], Any]
    inputs: Callable[[], Inputs]
    #: plait's mesh. Its devices share two cores.
    axes: dict[str, int] = field(default_factory=lambda: {"fsdp": 2})
    microbatches: int = 1
    autocast: bool = False
    #: For the layers' matrices. The rest have AdamW.
    muon: bool = False
    #: plait draws other random numbers than PyTorch, so their losses then agree only roughly.
    has_dropout: bool = False


def of(workload: Transformer, **options: Any) -> Kind:
    return Kind(workload.model, workload.inputs, **options)


def changed(workload: Transformer, class_name: str | None = None, **settings: Any) -> Transformer:
    return Transformer(
        class_name or workload.class_name, workload.settings | settings, workload.batch, workload.sequence
    )


def llama(batch: int = 8, sequence: int = 256, layers: int = 4, width: int = 256) -> Transformer:
    workload = architectures.llama(width, layers, VOCABULARY, batch, sequence)
    return changed(workload, intermediate_size=43 * width // 16, num_key_value_heads=2, tie_word_embeddings=False)


def mixtral(batch: int, sequence: int) -> Transformer:
    return changed(llama(batch, sequence), "MixtralForCausalLM", intermediate_size=256, num_local_experts=4)


def mamba(batch: int, sequence: int) -> Transformer:
    settings = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 4, "use_cache": False}
    return Transformer("MambaForCausalLM", settings, batch, sequence)


def t5(batch: int, sequence: int) -> Transformer:
    settings = {"vocab_size": VOCABULARY, "d_model": 256, "d_ff": 1024, "d_kv": 64, "num_heads": 4, "num_layers": 2}
    settings |= {"decoder_start_token_id": 0, "use_cache": False}
    return Transformer("T5ForConditionalGeneration", settings, batch, sequence)


def convolutional(name: str, widths: list[int], batch: int, side: int, **settings: Any) -> Kind:
    def model() -> Any:
        model_class = getattr(transformers, f"{name}ForImageClassification")
        sizes = {"hidden_sizes": widths, "depths": [2] * len(widths), "num_labels": 10}
        return model_class(model_class.config_class(**sizes, **settings)).train()

    def inputs() -> Inputs:
        generator = torch.Generator().manual_seed(1)
        images = torch.randn(batch, 3, side, side, generator=generator)
        return {"pixel_values": images, "labels": torch.randint(10, (batch,), generator=generator)}

    return Kind(model, inputs)


def padded_rows() -> Inputs:
    ids = llama().inputs()["input_ids"]
    rows, length = ids.shape
    mask = torch.arange(length) < torch.linspace(length // 4, length, rows)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def packed_documents() -> Inputs:
    """transformers finds the documents' ends from the positions."""
    ids = llama(2, 1024).inputs()["input_ids"]
    lengths = [100, 300, 24, 200, 400], [512, 62, 150, 300]
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def with_lora() -> Any:
    import peft

    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(llama().model(), config)


class Lstm(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> Any:
        logits = self.head(self.lstm(self.embedding(input_ids[:, :-1]))[0])
        return types.SimpleNamespace(
            loss=nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())
        )


LLAMA = of(llama())
KINDS = {
    "llama": LLAMA,
    "padded": dataclasses.replace(LLAMA, inputs=padded_rows),
    "bert": of(architectures.bert(256, 4, VOCABULARY, 8, 256), has_dropout=True),
    "gpt2": of(architectures.gpt2(256, 4, VOCABULARY, 8, 256), has_dropout=True),
    "t5": of(t5(8, 256), has_dropout=True),
    "vit": of(architectures.vit(256, 4, 10, 16, 144)),
    "lora": dataclasses.replace(LLAMA, model=with_lora),
    "one-device": dataclasses.replace(LLAMA, axes={"fsdp": 1}),
    "four-devices": dataclasses.replace(LLAMA, axes={"fsdp": 4}),
    "bfloat16": dataclasses.replace(LLAMA, autocast=True),
    "muon": dataclasses.replace(LLAMA, muon=True),
    "packed": dataclasses.replace(LLAMA, inputs=packed_documents),
    "sliding-window": of(changed(llama(2, 1024), "MistralForCausalLM", sliding_window=128)),
    "long-row": of(changed(llama(2, 4096, layers=2), max_position_embeddings=4096)),
    "vocabulary": of(changed(llama(4, 512, layers=2, width=128), vocab_size=100_000)),
    "experts": of(mixtral(8, 256)),
    "pipeline": of(llama(16), axes={"pp": 2}, microbatches=4),
    "mamba": of(mamba(8, 64)),
    "lstm": Kind(Lstm, llama(32, 65).inputs),
    "convnext": convolutional("ConvNext", [32, 64, 128, 256], 32, 128),
}

#: At sizes where the activations are most of the memory.
LARGE_BATCHES = {
    "llama": of(llama(8, 512)),
    "gpt2": of(architectures.gpt2(256, 4, VOCABULARY, 8, 512), has_dropout=True),
    "bert": of(architectures.bert(256, 4, VOCABULARY, 8, 512), has_dropout=True),
    "mixtral": of(mixtral(8, 512)),
    "resnet": convolutional("ResNet", [64, 128, 256, 512], 64, 128, embedding_size=32),
    "mamba": of(mamba(8, 128)),
}

#: Narrow, so that a step is quick beside its compilation.
DEPTHS = {f"{layers}-layers": of(llama(8, 256, layers, width=64)) for layers in (8, 80)}
