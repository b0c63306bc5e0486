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


WORKLOADS = {
    "tiny": Llama(64, 8, 4, 2, 192, 512, 4, 32),
    "small": Llama(256, 4, 8, 4, 768, 2048, 8, 128),
    "medium": Llama(768, 6, 12, 4, 2048, 8192, 4, 256),
}

BY_COLUMN = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
BY_ROW = ("self_attn.o_proj", "mlp.down_proj")
