"""The models that are timed. Every contender builds them from the same seed."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Llama:
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int
    batch: int
    sequence: int

    def model(self) -> Any:
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        config = LlamaConfig(
            hidden_size=self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            intermediate_size=self.ffn,
            vocab_size=self.vocabulary,
            use_cache=False,
        )
        return LlamaForCausalLM(config)

    def inputs(self) -> dict[str, torch.Tensor]:
        ids = torch.randint(
            self.vocabulary, (self.batch, self.sequence), generator=torch.Generator().manual_seed(1)
        )
        return {"input_ids": ids, "labels": ids}

    def flops(self) -> int:
        """Of the step's matrix products: forward once and backward twice, with half of causal attention's."""
        kv = self.hidden // self.heads * self.kv_heads
        layer = self.hidden * (2 * self.hidden + 2 * kv + 3 * self.ffn + self.sequence)
        return 6 * self.batch * self.sequence * (self.layers * layer + self.hidden * self.vocabulary)


class Gpt2:
    """Six layers of width 384, without dropout, on 4 x 256 tokens."""

    def model(self) -> Any:
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        sizes = {"n_embd": 384, "n_layer": 6, "n_head": 6, "vocab_size": 8192, "bos_token_id": 0, "eos_token_id": 0}
        return GPT2LMHeadModel(
            GPT2Config(**sizes, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False)
        )

    def inputs(self) -> dict[str, torch.Tensor]:
        return LLAMAS["medium"].inputs()


class ResNet:
    """ResNet-18 on 32 images of 64 x 64."""

    def model(self) -> Any:
        from transformers import ResNetConfig, ResNetForImageClassification

        torch.manual_seed(0)
        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 100}
        return ResNetForImageClassification(ResNetConfig(**sizes, layer_type="basic"))

    def inputs(self) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(1)
        images = torch.randn(32, 3, 64, 64, generator=generator)
        return {"pixel_values": images, "labels": torch.randint(100, (32,), generator=generator)}


class Vit:
    """Six layers of width 384, on 16 of the same images, in patches of 8 x 8."""

    def model(self) -> Any:
        from transformers import ViTConfig, ViTForImageClassification

        torch.manual_seed(0)
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6, "intermediate_size": 1536}
        return ViTForImageClassification(ViTConfig(**sizes, image_size=64, patch_size=8, num_labels=100))

    def inputs(self) -> dict[str, torch.Tensor]:
        return {name: tensor[:16] for name, tensor in ResNet().inputs().items()}


Workload = Llama | Gpt2 | ResNet | Vit

LLAMAS = {
    "tiny": Llama(64, 8, 4, 2, 192, 512, 4, 32),
    "small": Llama(256, 4, 8, 4, 768, 2048, 8, 128),
    "medium": Llama(768, 6, 12, 4, 2048, 8192, 4, 256),
}

WORKLOADS: dict[str, Workload] = {**LLAMAS, "gpt2": Gpt2(), "resnet": ResNet(), "vit": Vit()}

BY_COLUMN = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
BY_ROW = ("self_attn.o_proj", "mlp.down_proj")
