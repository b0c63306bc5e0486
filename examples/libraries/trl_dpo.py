"""Teaches a model to prefer kind reviews, with TRL's DPOTrainer. The reference model is split too."""

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import plait
from reviews import REVIEWS

plait.use_spmd()

pairs = [
    {"prompt": kind["thing"], "chosen": f" {kind['verdict']}", "rejected": f" {harsh['verdict']}"}
    for harsh, kind in zip(REVIEWS[0::2], REVIEWS[1::2], strict=True)
]
trainer = DPOTrainer(
    "distilbert/distilgpt2",
    args=DPOConfig("runs/trl_dpo", save_strategy="no", logging_steps=1),
    train_dataset=Dataset.from_list(pairs),
)
trainer.train()
trainer.save_model()
