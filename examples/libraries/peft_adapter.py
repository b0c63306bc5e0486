"""Trains a LoRA adapter with PEFT, saves it, and merges the saved adapter into the model."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait

plait.use_spmd()

NAME = "distilbert/distilgpt2"
TEXTS = [
    "A plait has three strands.",
    "Each strand takes its turn in the middle.",
    "A rope is twisted, but a plait is woven.",
    "Bread can be plaited too.",
]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
base = AutoModelForCausalLM.from_pretrained(NAME, device_map="auto", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(base.device)
batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model.train()
for step in range(4):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")
model.save_pretrained("adapter")

base = AutoModelForCausalLM.from_pretrained(NAME, device_map="auto")
merged = PeftModel.from_pretrained(base, "adapter").merge_and_unload()
with torch.no_grad():
    print(f"merged: loss {merged(**batch).loss.item():.4f}")
merged.save_pretrained("merged")
