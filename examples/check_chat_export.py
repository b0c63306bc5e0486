"""Checks the run of chat.toml without plait: plain transformers must give the export the same validation loss."""

import json
import math
import sys
import tomllib
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

here = Path(__file__).parent
config = tomllib.loads((here / "chat.toml").read_text())
run = Path(config["output"]["dir"])
tokenizer = AutoTokenizer.from_pretrained(run / "model")
model = AutoModelForCausalLM.from_pretrained(run / "model")
header = tokenizer.encode("<|im_start|>assistant\n")

total, count = 0.0, 0
for line in (here / config["data"]["validation_files"][0]).read_text().splitlines():
    ids = tokenizer.apply_chat_template(json.loads(line)["messages"])["input_ids"][: config["train"]["seq_len"]]
    with torch.no_grad():
        scores = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    is_answering = False  # from after the header, up to and with the token that ends the turn
    for index, token in enumerate(ids):
        if is_answering:
            total, count = total - float(scores[index - 1, token]), count + 1
        is_answering = (is_answering and token != tokenizer.eos_token_id) or ids[: index + 1][
            -len(header) :
        ] == header

records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
before, after = records[0]["initial_validation_loss"], records[-1]["validation_loss"]
print(f"Validation loss: {before:.5f} before, {after:.5f} after, and {total / count:.5f} in plain transformers.")
if not (after < before and math.isclose(after, total / count, rel_tol=1e-4)):
    sys.exit("The loss should have fallen, and the last two should be the same.")
