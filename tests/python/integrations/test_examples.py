"""Each script of examples/libraries, against itself without the lines that name plait."""

import contextlib
import importlib.util
import io
import os
import re
import shutil
import sys
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import plait
from support import in_new_process

EXAMPLES = Path(__file__).parents[3] / "examples/libraries"
SCRIPTS = sorted(path.stem for path in EXAMPLES.glob("*.py") if "plait.use_spmd()" in path.read_text())
# TRL's default is bfloat16, in which GPT-2's logits are 0.5 apart. test_loops.py has its trainers in float32.
IN_BFLOAT16 = {"trl_sft", "trl_dpo", "trl_grpo"}


class Observer(contextlib.ExitStack):
    """Turns dropout off, and notes each loss and each step's gradient norm. Given `samples`, it replays them."""

    def __init__(self, samples):
        super().__init__()
        self.losses, self.norms, self.samples = [], [], []
        functional = torch.nn.functional
        backward, attention, draw = (
            torch.Tensor.backward,
            functional.scaled_dot_product_attention,
            torch.multinomial,
        )

        def noting_backward(loss, *args, **kwargs):
            self.losses.append(loss.detach().clone())
            return backward(loss, *args, **kwargs)

        def sample(weights, *args, **kwargs):
            self.samples.append(samples[len(self.samples)] if samples else draw(weights, *args, **kwargs).tolist())
            return torch.tensor(self.samples[-1]).to(weights.device)

        def note_norm(optimizer, args, kwargs):
            gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            if gradients:
                self.norms.append(torch.stack([g.square().sum() for g in gradients]).sum().sqrt())

        for owner, name, replacement in [
            (torch.Tensor, "backward", noting_backward),
            (torch, "multinomial", sample),
            (functional, "dropout", lambda x, *_, **__: x),
            (functional, "scaled_dot_product_attention", lambda *a, dropout_p=0, **k: attention(*a, **k)),
        ]:
            self.enter_context(mock.patch.object(owner, name, replacement))
        self.enter_context(register_optimizer_step_pre_hook(note_norm))


def run_example(name, folder, arguments, ours=None):
    """Given what the run on plait found, it runs without plait."""
    os.makedirs(folder)
    os.chdir(folder)
    os.environ |= {"PLAIT_DEVICES": "2", "PLAIT_PLATFORM": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    sys.argv, sys.path = [name, *arguments], [str(EXAMPLES), *sys.path]
    source = (EXAMPLES / f"{name}.py").read_text()
    if ours:
        source, count = re.subn(r"^(import plait|plait\.use_spmd\(\))$", "", source, flags=re.MULTILINE)
        assert count == 2
        importlib.import_module("transformers.training_args").is_torch_bf16_gpu_available = lambda: True
    names = {"__name__": "__main__"}
    with Observer(ours and ours["samples"]) as seen, contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(source, str(EXAMPLES / f"{name}.py"), "exec"), names)
    found = {"losses": [t.item() for t in seen.losses], "norms": [t.item() for t in seen.norms]}
    found |= {"samples": seen.samples, "text": names.get("summaries", "" if seen.losses else printed.getvalue())}
    history = getattr(getattr(names.get("trainer"), "state", None), "log_history", [])
    found["norms"] += [line["grad_norm"] for line in history if "grad_norm" in line]  # from before the clipping
    if ours:
        assert_same_files(Path(folder).with_name("plait"), Path(folder), ours["weights"])
        return found
    models = [names.get(key) for key in ("model", "merged", "average")]
    models += [getattr(names.get("trainer"), key, None) for key in ("model", "ref_model")]
    models = [model for model in dict.fromkeys(models) if model is not None]
    assert {max(plait.sharding_of(p).tiles) for model in models for p in model.parameters()} == {2}
    return found | {"weights": {checksum(t) for model in models for t in model.state_dict().values()}}


def checksum(t):
    return zlib.crc32(t.cpu().contiguous().numpy())


def assert_same_files(ours, theirs, checksums):
    """This runs where plait has not started. The files are the library's own, and hold the final weights."""
    import safetensors.torch

    def weights(path):
        is_lightnings = path.suffix == ".ckpt"
        return torch.load(path)["state_dict"] if is_lightnings else safetensors.torch.load_file(path)

    saved = [path.relative_to(theirs) for path in theirs.rglob("*") if path.suffix in (".safetensors", ".ckpt")]
    assert saved and not hasattr(torch, "plait")
    for path in saved:
        found, wanted = weights(ours / path), weights(theirs / path)
        assert {key: t.shape for key, t in found.items()} == {key: t.shape for key, t in wanted.items()}
        assert [key for key, t in found.items() if checksum(t) not in checksums] == []
    for path in ours.rglob("training_args.bin"):
        torch.load(path, weights_only=False)


def save_a_tiny_pipeline(folder):
    import diffusers

    blocks = {
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
        "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    }
    unet = diffusers.UNet2DModel(16, block_out_channels=[32, 32], layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_example_gives_plain_pytorchs_numbers(name, tmp_path):
    if name == "timm_classifier" and not importlib.util.find_spec("timm"):
        pytest.skip("timm needs a torchvision that fits this PyTorch")
    arguments = [save_a_tiny_pipeline(tmp_path / "tiny")] if name == "diffusion" else []
    ours = in_new_process(None, run_example, name, tmp_path / "plait", arguments)
    theirs = in_new_process(None, run_example, name, tmp_path / "plain", arguments, ours)
    shutil.rmtree(tmp_path)  # a gigabyte of weights
    print(ours["losses"], theirs["losses"], ours["norms"], theirs["norms"])
    assert len(theirs["losses"]) >= 2 or theirs["text"]
    assert ours["text"] == theirs["text"]
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=2e-2 if name in IN_BFLOAT16 else 1e-4, abs=1e-6)
    assert ours["norms"] == pytest.approx(theirs["norms"], rel=3e-2 if name in IN_BFLOAT16 else 1e-3)
