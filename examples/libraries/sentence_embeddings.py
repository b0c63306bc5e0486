"""Fine-tunes an embedding model with sentence-transformers' trainer."""

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import plait
from reviews import REVIEWS

plait.use_spmd()

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
trainer = SentenceTransformerTrainer(
    model,
    SentenceTransformerTrainingArguments(
        "runs/sentence_embeddings", num_train_epochs=2, save_strategy="no", logging_steps=1
    ),
    train_dataset=Dataset.from_list([{"anchor": row["verdict"], "positive": row["text"]} for row in REVIEWS]),
    loss=MultipleNegativesRankingLoss(model),
)
trainer.train()
print(model.similarity(*model.encode(["It was dull.", "The film was dull."])))
trainer.save_model()
