"""Generates text with `generate` and with a pipeline, and saves the pipeline."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import plait

plait.use_spmd()

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(NAME, device_map="auto", dtype=torch.float32)

prompts = tokenizer(["The capital of France is", "Water boils at"], padding=True, return_tensors="pt")
for beams in 1, 2:
    tokens = model.generate(**prompts.to(model.device), max_new_tokens=4, num_beams=beams)
    print(f"{beams} beams:", tokenizer.batch_decode(tokens, skip_special_tokens=True))

chat = pipeline("text-generation", model=model, tokenizer=tokenizer)
(answer,) = chat([{"role": "user", "content": "Name a colour."}], max_new_tokens=6, do_sample=False)
print("pipeline:", answer["generated_text"][-1]["content"])
chat.save_pretrained("generator")
