"""One small training run in each library's loop. They run on plait if it has started, and otherwise on the CPU,
where several processes use DDP. The rows are of uneven length, and the last batch is short."""

import itertools
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

import plait
from support import llama

ROWS, BATCH, VOCABULARY = 19, 3, 128


def on_plait():
    return hasattr(torch, "plait")


def rows():
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(3, 12, (ROWS,), generator=generator)
    return [{"input_ids": torch.randint(2, VOCABULARY, (n,), generator=generator).tolist()} for n in lengths]


def collate(features):
    assert len(features) <= BATCH
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in features], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def new_model(dropout, seed=None):
    """Each process starts from other weights, and must take those of rank 0."""
    torch.manual_seed(seed or int(os.environ.get("RANK", 0)))
    return llama(2, attention_dropout=dropout, pad_token_id=0, eos_token_id=1, bos_token_id=1)


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w2")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0", eos_token="w1")


def assert_split(model):
    if on_plait():
        tiles = {torch.Size(plait.sharding_of(p).tiles).numel() for p in model.parameters() if p.dim() == 2}
        assert min(tiles) >= 2 and max(tiles) == plait.global_runtime_device_count(), tiles


def settings(folder, **changes):
    shared = {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": BATCH, "num_train_epochs": 2}
    shared |= {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "logging_steps": 1,
        "learning_rate": 1e-3,
    }
    return {"output_dir": str(folder), "use_cpu": not on_plait(), "disable_tqdm": True, **shared, **changes}


def history(trainer, folder, resume):
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3") if resume else None)
    assert_split(trainer.model)
    timed = ("runtime", "per_second", "preparation_time", "train_loss", "total_flos")
    return [{k: v for k, v in line.items() if not k.endswith(timed)} for line in trainer.state.log_history]


def trainer(folder, dropout, resume):
    import transformers

    def metrics(found):
        counted = found.label_ids != -100
        return {"rows": len(found.label_ids), "tokens": counted.sum(), "logit": found.predictions[counted].mean()}

    arguments = settings(folder, gradient_accumulation_steps=2, load_best_model_at_end=True, num_train_epochs=3)
    made = transformers.Trainer(
        new_model(dropout),
        transformers.TrainingArguments(**arguments),
        collate,
        rows(),
        rows(),
        compute_metrics=metrics,
    )
    lines = history(made, folder, resume)
    return [*lines, {"rank": made.args.process_index, "world": made.args.world_size}]


def sft(folder, dropout, resume):
    import datasets
    import trl

    data = datasets.Dataset.from_list(rows())
    arguments = trl.SFTConfig(**settings(folder, bf16=False, ddp_backend="gloo"))
    made = trl.SFTTrainer(new_model(dropout), arguments, None, data, data, processing_class=tokenizer())
    return history(made, folder, resume)


def dpo(folder, dropout, resume):
    import datasets
    import trl

    texts = [" ".join(f"w{n}" for n in row["input_ids"]) for row in rows()]
    pairs = [{"prompt": "w2", "chosen": f" {a}", "rejected": f" {b}"} for a, b in itertools.pairwise(texts)]
    arguments = trl.DPOConfig(**settings(folder, bf16=False, eval_strategy="no", num_train_epochs=1))
    reference = new_model(0, seed=7)  # DDP would leave each process its own
    made = trl.DPOTrainer(
        new_model(0), reference, arguments, None, datasets.Dataset.from_list(pairs), processing_class=tokenizer()
    )
    return history(made, folder, resume=False)


def accelerate(folder, dropout, resume):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, model = Accelerator(cpu=not on_plait()), new_model(dropout)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(rows(), BATCH, collate_fn=collate)
    model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
    if resume:
        accelerator.load_state(folder / "0")
    lines = []
    for epoch in range(resume, 2):
        for batch in loader:
            loss = model(**batch).loss
            if accelerator.is_main_process and epoch == 0:
                lines.append({"alone, before": loss.item()})
            accelerator.backward(loss)
            if accelerator.is_main_process:
                lines.append({"alone": loss.item()})
            norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            counts = accelerator.gather_for_metrics(batch["attention_mask"].sum(1))
            total = accelerator.reduce(loss.detach(), "sum")
            lines.append({"loss": loss.item(), "norm": norm.item(), "total": total.item(), "rows": counts.tolist()})
        accelerator.save_state(folder / str(epoch))
        accelerator.wait_for_everyone()
    assert_split(model)
    return lines


def lightning(folder, dropout, resume):
    import lightning

    lines = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.norm = new_model(dropout), torch.nn.BatchNorm1d(VOCABULARY)
            self.register_buffer("scale", torch.ones(()))

        def loss(self, batch):
            output = self.net(**batch)
            return output.loss + self.norm(output.logits.flatten(0, 1)).pow(3).mean().abs()

        def training_step(self, batch):
            self.scale.lerp_(batch["attention_mask"].float().mean(), 0.5)
            loss = self.loss(batch) * self.scale.clone()
            self.log("loss", loss, prog_bar=True)
            return loss

        def on_train_batch_end(self, output, batch, index):
            lines.append({"step": self.global_step, "loss": output["loss"].item(), "rows": len(batch["labels"])})

        def validation_step(self, batch):
            self.log("held_out", self.loss(batch), sync_dist=True, batch_size=len(batch["labels"]))
            self.log("tokens", batch["attention_mask"].sum().float(), sync_dist=True, reduce_fx="sum")

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                lines.append({key: self.trainer.callback_metrics[key].item() for key in ("held_out", "tokens")})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    options = {} if on_plait() else {"accelerator": "cpu", "devices": int(os.environ.get("WORLD_SIZE", 1))}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    made = lightning.Trainer(max_epochs=2, logger=False, callbacks=saver, gradient_clip_val=1.0, **options)
    loader, model = torch.utils.data.DataLoader(rows(), BATCH, collate_fn=collate), Module()
    made.fit(model, loader, loader, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    assert_split(model)
    return [*lines, {"rank": made.global_rank, "world": made.world_size}]


def generation(folder, dropout, resume):
    """The processes' rows end after different numbers of tokens."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=not on_plait())
    model = accelerator.unwrap_model(accelerator.prepare(new_model(0))).eval()
    prompt = torch.tensor([rows()[accelerator.process_index]["input_ids"]], device=accelerator.device)
    tokens = model.generate(prompt, max_new_tokens=2 + 3 * accelerator.process_index, use_cache=True)
    return [{"tokens": tokens[0].tolist()}]


RESUMING = [trainer, sft, accelerate, lightning]
LOOPS = [*RESUMING, dpo, generation]


def run_loops(folder, *phases):
    """Each phase is "plain", "dropout" or "resumed", and writes what each loop has logged."""
    if "resumed" in phases:
        dist.init_process_group("gloo")  # a script may make the group before its library does
    for phase in phases:
        for loop in LOOPS if phase == "plain" else RESUMING:
            home = Path(folder, "plain" if phase == "plain" else "dropout", loop.__name__)
            lines = loop(home, dropout=0.0 if phase == "plain" else 0.3, resume=phase == "resumed")
            Path(folder, f"{phase}-{loop.__name__}-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(lines))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
