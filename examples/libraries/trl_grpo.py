"""Rewards a model for short words, with TRL's GRPOTrainer."""

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import plait
from reviews import REVIEWS

plait.use_spmd()


def brevity(completions: list[str], **columns: object) -> list[float]:
    return [-float(len(completion)) for completion in completions]


trainer = GRPOTrainer(
    "distilbert/distilgpt2",
    brevity,
    GRPOConfig("runs/trl_grpo", max_steps=2, max_completion_length=6, save_strategy="no", logging_steps=1),
    train_dataset=Dataset.from_list([{"prompt": row["thing"]} for row in REVIEWS]),
)
trainer.train()
trainer.save_model()
