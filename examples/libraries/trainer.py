"""Fine-tunes a classifier with transformers' Trainer."""

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

import plait
from reviews import REVIEWS

plait.use_spmd()

NAME = "distilbert/distilbert-base-uncased"
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME)
data = Dataset.from_list(REVIEWS).map(lambda row: tokenizer(row["text"]))

trainer = Trainer(
    model,
    TrainingArguments(
        "runs/trainer", num_train_epochs=2, eval_strategy="epoch", save_strategy="no", logging_steps=1
    ),
    train_dataset=data,
    eval_dataset=data,
    processing_class=tokenizer,
    compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()},
)
trainer.train()
trainer.save_model()
