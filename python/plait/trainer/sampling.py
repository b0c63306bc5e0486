"""The sample of text that ends a run."""

from typing import Any

import torch

import plait
from plait.trainer.config import Config
from plait.trainer.tokenizer import Tokenizer


@torch.no_grad()
def sample(model: Any, tokenizer: Tokenizer, config: Config, as_chat: bool) -> str:
    """Continues the prompt, or answers it. Every call has one shape, padded on the right, so it compiles once."""
    model.eval()
    length = config.train.seq_len
    generator = torch.Generator().manual_seed(config.train.seed)
    chat = tokenizer.chat if as_chat else None
    prompt = chat.prompt(config.output.sample_prompt) if chat else config.output.sample_prompt
    start = [] if chat else tokenizer.start_of_document
    ids = [*start, *tokenizer.encode([prompt])[0]] or [tokenizer.end_of_document]
    stops = [tokenizer.end_of_document, *chat.stop_tokens()] if chat else []
    for _ in range(config.output.sample_tokens):
        recent = ids[-length:]
        window = torch.tensor([recent + [0] * (length - len(recent))], device=plait.device())
        logits = model(input_ids=window, use_cache=False).logits[0, len(recent) - 1].cpu()[: tokenizer.size]
        ids.append(int(torch.multinomial((logits / 0.6).softmax(0), 1, generator=generator)))
        if ids[-1] in stops:
            break
    return tokenizer.decode(ids)
