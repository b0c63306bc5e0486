"""Fine-tunes a chat model, given by its name, with TRL's SFTTrainer."""

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import plait
from reviews import REVIEWS

plait.use_spmd()

chats = [
    {"messages": [{"role": "user", "content": row["thing"]}, {"role": "assistant", "content": row["text"]}]}
    for row in REVIEWS
]
trainer = SFTTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    SFTConfig("runs/trl_sft", num_train_epochs=1, save_strategy="no", logging_steps=1),
    train_dataset=Dataset.from_list(chats),
)
trainer.train()
trainer.save_model()
