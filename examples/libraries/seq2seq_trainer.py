"""Fine-tunes T5 with Seq2SeqTrainer, and evaluates it with generate."""

from datasets import Dataset
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

import plait
from reviews import REVIEWS

plait.use_spmd()

NAME = "google-t5/t5-small"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME)
data = Dataset.from_list(REVIEWS)
data = data.map(
    lambda row: tokenizer(f"summarize: {row['text']}", text_target=row["verdict"]), remove_columns=data.column_names
)

trainer = Seq2SeqTrainer(
    model,
    Seq2SeqTrainingArguments(
        "runs/seq2seq_trainer", num_train_epochs=1, save_strategy="no", logging_steps=1, predict_with_generate=True
    ),
    DataCollatorForSeq2Seq(tokenizer, model),
    train_dataset=data,
    processing_class=tokenizer,
)
trainer.train()
tokens = trainer.predict(data.select(range(4)), max_new_tokens=6).predictions
summaries = tokenizer.batch_decode(tokens.clip(min=0), skip_special_tokens=True)
print(summaries)
trainer.save_model()
