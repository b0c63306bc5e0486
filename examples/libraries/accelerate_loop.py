"""Fine-tunes a language model in a loop that is written for Accelerate."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import plait
from reviews import REVIEWS

plait.use_spmd()

NAME = "distilbert/distilgpt2"
set_seed(0)
accelerator = Accelerator()
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(NAME).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
rows = tokenizer([row["text"] for row in REVIEWS])["input_ids"]
loader = torch.utils.data.DataLoader(
    rows, batch_size=6, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False)
)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch in loader:
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"loss {accelerator.reduce(loss.detach(), 'mean').item():.4f}")

accelerator.unwrap_model(model).save_pretrained("runs/accelerate_loop", is_main_process=accelerator.is_main_process)
accelerator.end_training()
