"""Lightning's Trainer in one process, under both its names."""

import importlib

import lightning
import pytest
import torch
from torch import nn

import plait
from support import assert_same

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 2}
DATA = torch.utils.data.DataLoader(torch.randn(16, 8, generator=torch.Generator().manual_seed(0)), batch_size=8)


def module_of(pl):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
            self.outputs = []

        def training_step(self, batch):
            self.outputs.append(self.net(batch))
            return (self.outputs[-1] - batch).square().mean()

        def validation_step(self, batch):
            self.log("error", (self.net(batch) - batch).square().mean())

        test_step = validation_step

        def predict_step(self, batch):
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    return Module


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_every_stage_runs_split_and_the_model_stays_on_its_mesh(package, tmp_path):
    pl = importlib.import_module(package)
    kind = module_of(pl)
    model, reference = plait.parallelize(kind(), plait.make_mesh(fsdp=2, tp=2)), kind()
    shardings = [plait.sharding_of(p) for p in model.parameters()]
    trainer = pl.Trainer(default_root_dir=tmp_path, **QUIET)
    plain = pl.Trainer(accelerator="cpu", enable_checkpointing=False, **QUIET)
    trainer.fit(model, DATA, DATA)
    plain.fit(reference, DATA, DATA)
    assert plait.sharding_of(model.outputs[-1]).tiles[0] == 2
    assert trainer.test(model, DATA, verbose=False)[0] == pytest.approx(
        plain.test(reference, DATA, verbose=False)[0]
    )
    torch.testing.assert_close(trainer.predict(model, DATA), plain.predict(reference, DATA))
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, DATA)
    assert [plait.sharding_of(p) for p in model.parameters()] == shardings
    assert_same(
        model.net[0].weight, kind.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).net[0].weight
    )


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16), ("bf16-true", torch.bfloat16)],
)
def test_a_precision_is_the_devices(precision, dtype):
    model, reference = module_of(lightning)(), module_of(lightning)()
    lightning.Trainer(precision=precision, accelerator="gpu", enable_checkpointing=False, **QUIET).fit(model, DATA)
    lightning.Trainer(accelerator="cpu", enable_checkpointing=False, **QUIET).fit(reference, DATA)
    assert (model.outputs[-1].dtype, max(plait.sharding_of(model.net[0].weight).tiles)) == (dtype, 4)
    assert_same(model.outputs[-1].float(), reference.outputs[-1], atol=2e-2, rtol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lightning.Trainer(strategy="deepspeed_stage_3"), "the strategy deepspeed_stage_3"),
        (lambda: lightning.Trainer(devices=2), "starts no processes"),
        (lambda: lightning.Fabric(), "no strategy for Lightning Fabric"),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_split_model_is_not_moved_to_the_cpu():
    model = plait.parallelize(module_of(lightning)(), plait.make_mesh(fsdp=-1))
    with pytest.raises(RuntimeError, match="Trainer is set to the CPU"):
        lightning.Trainer(accelerator="cpu", **QUIET).fit(model, DATA)
