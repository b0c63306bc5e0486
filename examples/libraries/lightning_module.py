"""Fine-tunes a classifier with Lightning's Trainer."""

from typing import Any

import lightning
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import plait
from reviews import REVIEWS

plait.use_spmd()

NAME = "distilbert/distilbert-base-uncased"


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = AutoModelForSequenceClassification.from_pretrained(NAME).train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        loss = self.net(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        is_right = self.net(**batch).logits.argmax(-1) == batch["labels"]
        self.log("accuracy", is_right.float().mean(), prog_bar=True, sync_dist=True, batch_size=len(is_right))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    tokens = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    return {**tokens, "labels": torch.tensor([row["label"] for row in rows])}


lightning.seed_everything(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
data: Any = REVIEWS
model = Classifier()
trainer = lightning.Trainer(max_epochs=1, default_root_dir="runs/lightning_module")
trainer.fit(
    model,
    torch.utils.data.DataLoader(data, batch_size=6, shuffle=True, collate_fn=collate),
    torch.utils.data.DataLoader(data, batch_size=8, collate_fn=collate),
)
