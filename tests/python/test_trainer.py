import contextlib
import gc
import io
import itertools
import json
import math
import os
import random
import shutil
import signal
import sys
import types
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from job import run_job
from plait.cli import main
from plait.trainer import folder as output_folder
from plait.trainer import loop, model_size
from plait.trainer.config import InputError, MeshSection, TrainSection
from plait.trainer.devices import axis_sizes, microbatch_count
from plait.trainer.step import accumulate, learning_rate, train_step
from support import in_new_process, llama, put

CONFIG = """
[model.config]
model_type = "llama"
hidden_size = 32
intermediate_size = 64
num_hidden_layers = 2
num_attention_heads = 4
vocab_size = 256
tie_word_embeddings = true
[data]
files = ["corpus.jsonl"]
tokenizer = "bytes"
[train]
steps = 20
batch_size = 4
seq_len = 16
lr = 3e-3
[output]
dir = "run"
sample_tokens = 0
"""
LINES = [json.dumps({"text": f"Line {number} says that the café is open."}) for number in range(20)]
# This process has four devices for life, so runs in it take this mesh.
FOUR = "--mesh.dp_shard=4"


def write_project(folder):
    (folder / "corpus.jsonl").write_text("\n".join(LINES))
    (folder / "run.toml").write_text(CONFIG)
    return folder / "run.toml"


@pytest.fixture
def config(tmp_path):
    return write_project(tmp_path)


def command(config, *options):
    with contextlib.chdir(config.parent), contextlib.redirect_stdout(io.StringIO()) as output:
        with contextlib.redirect_stderr(output):
            status = main(["train", str(config), *options])
        return status, output.getvalue()


def train(config, *options):
    status, output = command(config, *options)
    assert status == 0, output
    return output


def metrics(folder, steps=20):
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == list(range(1, steps + 1))
    return records


def losses(folder, steps=20):
    return [record["loss"] for record in metrics(folder, steps)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "tokens" not in path.parts}


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    """The output folder of an unbroken run."""
    config = write_project(tmp_path_factory.mktemp("one_device"))
    in_new_process(None, train, config)
    return config.parent / "run"


@pytest.fixture
def finished(config, one_device):
    return shutil.copytree(one_device, config.parent / "run")


def test_a_run_learns_and_leaves_a_model_a_plot_and_metrics(one_device):
    first, *_, last = metrics(one_device)
    assert first.keys() == {"step", "loss", "lr", "grad_norm", "tokens_per_second", "peak_bytes"}
    assert last["loss"] < 0.8 * first["loss"]
    ids = torch.tensor([list(b"says that the")])
    assert AutoModelForCausalLM.from_pretrained(one_device / "model")(ids, labels=ids).loss < 0.8 * first["loss"]
    assert (one_device / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "options",
    [
        FOUR,
        "--mesh.dp_shard 2 --mesh.tp=2 --train.microbatches=3 --train.activation_checkpointing true",
    ],
)
def test_any_mesh_gives_the_losses_of_one_device(config, one_device, options):
    train(config, *options.split())
    assert losses(config.parent / "run") == pytest.approx(losses(one_device), rel=1e-4)


@pytest.mark.parametrize(
    "axes", [["dp_shard", "tp", "pp"], ["dp_replicate", "dp_shard", "cp", "tp", "pp"]], ids=len
)
def test_pipelines_give_the_losses_of_one_device(config, one_device, axes):
    options = [f"--mesh.{axis}=2" for axis in axes]
    assert "A sample:" in in_new_process(None, train, config, *options, "--output.sample_tokens=2")
    assert losses(config.parent / "run") == pytest.approx(losses(one_device), rel=1e-4)


def interrupted(config, number, step, *options):
    """The process sends itself the signal in the middle of that step."""

    def signalling(*arguments):
        if arguments[-1] == step:
            os.kill(os.getpid(), number)
        return train_step(*arguments)

    loop.train_step = signalling
    try:
        return command(config, *options)
    finally:
        loop.train_step = train_step


def stop_one_of_two_and_resume(config):
    mesh, rank = ["--mesh.dp_replicate=2", "--mesh.dp_shard=2", "--mesh.cp=2"], int(os.environ["RANK"])
    status, output = interrupted(Path(config), signal.SIGTERM, 9 if rank else None, *mesh)
    assert (status, "saved after step 9" in output) == (143, rank == 0), output
    assert ("A sample:" in train(Path(config), *mesh, "--output.sample_tokens=2")) == (rank == 0)


def test_several_processes_train_as_one_and_agree_on_where_to_stop(config, one_device):
    run_job(stop_one_of_two_and_resume, 2, 0, config)
    run = config.parent / "run"
    assert losses(run) == pytest.approx(losses(one_device), rel=1e-4)
    assert sorted(os.listdir(run / "checkpoints")) == ["20", "9"]
    ours, theirs = (AutoModelForCausalLM.from_pretrained(folder / "model") for folder in (run, one_device))
    ids = torch.tensor([list(b"says that the")])
    assert ours(ids, labels=ids).loss.item() == pytest.approx(theirs(ids, labels=ids).loss.item(), rel=1e-4)


def train_on_two_processes(config, axis):
    assert ("has done its 20 steps" in train(Path(config), f"--mesh.{axis}=2")) == (os.environ["RANK"] == "0")


@pytest.mark.parametrize("axis", ["dp_shard", "pp"])
def test_several_processes_export_a_finished_run_again(config, finished, axis):
    weights = finished / "model" / "model.safetensors"
    before = weights.read_bytes()
    weights.unlink()
    run_job(train_on_two_processes, 2, 0, config, axis)
    assert weights.read_bytes() == before


def test_a_killed_run_resumes_on_another_mesh_with_its_dropout_and_its_data(config):
    options = ["--model.config.attention_dropout=0.3", "--train.warmup_steps=7", "--train.steps=14"]
    train(config, *options, FOUR, "--output.dir=unbroken")
    options.append("--output.save_every=5")
    with pytest.raises(BrokenProcessPool):
        in_new_process(None, interrupted, config, signal.SIGKILL, 8, *options, "--mesh.tp=2")
    run = config.parent / "run"
    assert len(losses(run, 6)) == 6  # step 7 would have been read once step 8 was launched
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    assert "Resuming after step 5" in train(config, *options, FOUR)
    assert losses(run, 14) == pytest.approx(losses(config.parent / "unbroken", 14), rel=1e-4)
    assert sorted(os.listdir(run / "checkpoints")) == ["10", "14"]


def test_sigterm_saves_and_the_run_goes_on_from_there(config, one_device):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options, run = [FOUR, "--output.tensorboard=true"], config.parent / "run"
    status, output = interrupted(config, signal.SIGTERM, 3, *options)
    assert (status, os.listdir(run / "checkpoints")) == (143, ["3"]), output
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    output = train(config, *options, "--output.sample_tokens=2")
    assert ("step 20/20" in output, "tokens/s" in output, "A sample:" in output) == (True, True, True)
    assert "\x1b" not in output
    assert losses(run) == pytest.approx(losses(one_device), rel=1e-4)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == pytest.approx(dict(enumerate(losses(run), start=1)))


def test_a_finished_run_is_exported_again_or_taken_further(config, finished):
    before = losses(finished)
    backup = (finished / "model").rename(finished / "model.old")
    assert "has done its 20 steps" in train(config, FOUR)
    assert (backup / "model.safetensors").exists()
    assert (finished / "model" / "model.safetensors").exists()
    train(config, FOUR, "--train.steps=21", "--train.lr=0.5", "--train.final_lr_fraction=1")
    assert losses(finished, 21)[:20] == before
    assert metrics(finished, 21)[-1]["lr"] == 0.5


def test_a_linked_model_folder_is_written_through_and_keeps_the_users_files(config):
    run, disk = config.parent / "run", config.parent / "disk"
    run.mkdir()
    (run / "model").symlink_to("../disk")
    train(config, FOUR, "--train.steps=2", "--output.save_every=1")
    assert not (run / "earlier-1").exists()
    first = {path.name: data for path, data in contents(disk).items()}
    (disk / "README.md").write_text("Mine.")
    train(config, FOUR, "--train.steps=1", "--output.resume=false")
    assert {path.name: data for path, data in contents(run / "earlier-1" / "model").items()} == first
    assert ((run / "model").is_symlink(), (disk / "README.md").read_text()) == (True, "Mine.")
    assert (disk / "model.safetensors").read_bytes() != first["model.safetensors"]


OWN_FILES = [
    "model/README.md",
    "model/onnx/config.json",
    "checkpoints/notes.txt",
    "checkpoints/best/manifest.json",
    "checkpoints/7/notes.txt",
    "tensorboard/notes.txt",
    "tokens/notes.txt",
    "metrics.new",
]


@pytest.mark.parametrize("has_manifest", [False, True])
def test_the_users_files_stay_where_they_are(config, finished, has_manifest):
    if not has_manifest:
        (finished / "model" / ".plait-files").unlink()
    for path in [finished / name for name in [*OWN_FILES, "checkpoints/20/notes.txt"]]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("Mine.")
    restart = ["--train.steps=1", "--output.resume=false"]
    for options in (
        ([], ["--train.steps=21", "--output.keep_checkpoints=1"], restart) if has_manifest else [restart]
    ):
        train(config, FOUR, *options)
        assert [(finished / name).read_text() for name in OWN_FILES] == ["Mine."] * len(OWN_FILES)
    assert [path.read_text() for path in finished.glob("**/checkpoints/20/notes.txt")] == ["Mine."]
    assert AutoModelForCausalLM.from_pretrained(finished / "earlier-1" / "model").config.hidden_size == 32


def test_every_folder_of_a_run_may_be_a_link_to_one_that_is_not_there_yet(config):
    run, disk = config.parent / "run", config.parent / "disk"
    run.symlink_to("elsewhere/run")
    options = [FOUR, "--output.tensorboard=true", "--output.save_every=1"]
    train(config, *options, "--train.steps=1")
    names = ["checkpoints", "model", "tensorboard", "tokens", "metrics.jsonl"]
    shutil.rmtree(run.resolve())
    run.resolve().mkdir()
    for name in names:
        (run / name).symlink_to(f"../../disk/{name}")
    train(config, *options, "--train.steps=2")
    assert "Resuming after step 2" in train(config, *options, "--train.steps=3")
    before = losses(run, 3)
    train(config, *options, "--train.steps=1", "--output.resume=false")
    assert [name for name in names if not (run / name).is_symlink()] == []
    assert sorted(os.listdir(disk / "checkpoints")) == ["1", "earlier-1"]
    assert "Resuming after step 3" in train(config, *options, "--train.steps=4", "--output.dir=run/earlier-1")
    assert (losses(run / "earlier-1", 4)[:3], len(losses(disk, 1))) == (before, 1)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (
            "--model.config.num_hidden_layers=1",
            "another model: the model's num_hidden_layers is 2 there, and 1 here",
        ),
        ("--model.config.num_attention_heads=2", "another model"),
        ("--model.config.model_type=mistral", "another model: model_type is 'llama' there"),
        ("--model.freeze=*.norm.*", "other settings: what model.freeze matches"),
        ("--train.seed=1", "other settings: train.seed is 0 there"),
        ("--data.files=['corpus.jsonl', 'corpus.jsonl']", "a run on other data"),
        ("--train.steps=19", "is at step 20, but train.steps is 19"),
    ],
    ids=lambda value: value[:30],
)
def test_another_runs_checkpoint_is_refused_and_nothing_is_lost(config, finished, option, message):
    before = contents(finished)
    status, output = command(config, FOUR, option)
    assert (status, message in output) == (2, True), output
    assert contents(finished) == before


def test_a_damaged_checkpoint_is_named_and_nothing_is_lost(config, finished):
    next(finished.glob("checkpoints/20/*/device-0.safetensors")).write_bytes(b"")
    before = contents(finished)
    status, output = command(config, FOUR, "--train.steps=21")
    assert (status, "device-0.safetensors is damaged" in output) == (2, True), output
    assert contents(finished) == before


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_a_run_that_starts_again_keeps_the_earlier_results(config, finished, has_checkpoints):
    if not has_checkpoints:
        shutil.rmtree(finished / "checkpoints")
    before = {finished / "earlier-1" / p.relative_to(finished): data for p, data in contents(finished).items()}
    del before[finished / "earlier-1" / ".lock"]
    train(config, FOUR, "--train.steps=1", f"--output.resume={str(not has_checkpoints).lower()}")
    assert contents(finished / "earlier-1") == before
    assert os.listdir(finished / "checkpoints") == ["1"]


def test_two_runs_cannot_share_a_folder(config):
    with output_folder.claim(config.parent / "run"):
        status, output = command(config, FOUR)
    assert (status, "another run is using" in output) == (2, True), output


@pytest.mark.parametrize(("save_every", "message"), [(0, "at step 22 the"), (1, "norm of the new weights")])
def test_numbers_that_are_not_finite_stop_the_run_without_saving(config, finished, save_every, message):
    before = contents(finished / "checkpoints") | contents(finished / "model")
    status, output = command(
        config, FOUR, "--train.steps=30", "--train.lr=1e30", f"--output.save_every={save_every}"
    )
    assert (status, message in output, "lower train.lr" in output) == (2, True, True), output
    assert contents(finished / "checkpoints") | contents(finished / "model") == before
    assert all(map(math.isfinite, losses(finished, 21)))


@pytest.mark.parametrize(("lr", "error"), [(1e30, None), (1e-3, IndexError)])
def test_a_step_that_fails_does_not_hide_the_step_before_it(config, monkeypatch, lr, error):
    def failing(*arguments):
        if arguments[-1] == 3:
            raise IndexError("a router chose no expert")
        return train_step(*arguments)

    monkeypatch.setattr(loop, "train_step", failing)
    with pytest.raises(error) if error else contextlib.nullcontext():
        status, output = command(config, FOUR, f"--train.lr={lr}")
        assert (status, "at step 2 the" in output) == (2, True), output
    assert all(map(math.isfinite, losses(config.parent / "run", 2 if error else 1)))
    assert not list(config.parent.glob("run/checkpoints/*"))


def check_that_python_stays_a_step_ahead(config, *options):
    """A read waits for its own program only. Any other read would launch one, so the programs are counted too."""
    events, results, executions = [], {}, []
    item, sync, counts = torch.Tensor.item, plait._C.sync, plait._C.metrics

    def recording(*arguments):
        events.append(f"record {arguments[-1]}")
        results[arguments[-1]] = train_step(*arguments)
        return results[arguments[-1]]

    def reading(tensor):
        events.extend(f"read {step}" for step, (loss, _) in results.items() if loss is tensor)
        return item(tensor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "train_step", recording)
        patch.setattr(torch.Tensor, "item", reading)
        patch.setattr(plait._C, "sync", lambda wait: events.append("wait" if wait else "launch") or sync(wait))
        patch.setattr(plait._C, "metrics", lambda: events.append("wait") or counts())
        for steps in (2, 4):
            plait.reset_metrics()
            train(Path(config), f"--train.steps={steps}", f"--output.dir={steps}", *options)
            executions.append(plait.metrics()["executions"])
    warm = [event for event, _ in itertools.groupby(events[events.index("record 3") : events.index("read 4")])]
    assert warm == ["record 3", "launch", "read 2", "launch", "record 4", "launch", "read 3"]
    assert executions[1] - executions[0] == 2


def test_python_records_a_step_while_the_devices_run_the_one_before(config):
    gpt2 = with_model(config, model_type="gpt2", n_layer=1, n_embd=32, n_head=2, pad_token_id=0)
    check_that_python_stays_a_step_ahead(gpt2, FOUR)


def test_several_processes_also_record_ahead_of_their_devices(config):
    run_job(check_that_python_stays_a_step_ahead, 2, 1, config, "--mesh.pp=2")


def test_bfloat16_computes_in_it_and_keeps_float32_weights(config, one_device):
    train(config, FOUR, "--train.dtype=bfloat16")
    run = config.parent / "run"
    assert losses(run) == pytest.approx(losses(one_device), rel=torch.finfo(torch.bfloat16).eps)
    assert losses(run) != pytest.approx(losses(one_device), rel=1e-6)
    weight = AutoModelForCausalLM.from_pretrained(run / "model").lm_head.weight
    assert weight.dtype == torch.float32
    assert not torch.equal(weight, weight.bfloat16().float())


def test_activation_checkpointing_saves_memory(config):
    options, peaks = [FOUR, "--train.steps=1", "--train.seq_len=256", "--model.config.num_hidden_layers=6"], []
    for switch in ("false", "true"):
        gc.collect()
        plait.reset_metrics()
        held = plait.metrics()["peak_bytes"]
        train(config, *options, f"--output.dir={switch}", f"--train.activation_checkpointing={switch}")
        peaks.append(metrics(config.parent / switch, 1)[0]["peak_bytes"] - held)
    assert peaks[1] < 0.7 * peaks[0]


def test_a_memory_cap_changes_no_loss_and_may_change_on_resuming(config):
    options = ["--train.steps=3", "--train.seq_len=256", "--train.batch_size=16", "--train.final_lr_fraction=1"]
    options += ["--model.config.attention_dropout=0.1"]
    in_new_process(None, train, config, *options, "--output.dir=free")
    free = metrics(config.parent / "free", 3)
    cap = free[-1]["peak_bytes"] // 2
    in_new_process(None, train, config, *options, "--train.steps=2", f"--train.memory_cap={cap // 1024}KiB")
    in_new_process(None, train, config, *options, f"--train.memory_cap={cap - 1}")
    assert losses(config.parent / "run", 3) == pytest.approx([each["loss"] for each in free], rel=1e-5)
    assert max(each["peak_bytes"] for each in metrics(config.parent / "run", 3)) <= cap


def test_a_step_that_cannot_fit_is_refused_with_the_settings_that_would_help(config):
    status, output = in_new_process(None, command, config, "--train.memory_cap=2e4")
    assert (status, "Traceback" in output) == (1, False)
    assert "a higher train.memory_cap" in output


def test_the_state_of_an_8b_model_may_live_on_the_host_of_one_card(monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = llama(32, vocab_size=128256, **sizes)
    settings = TrainSection(batch_size=8, seq_len=131072, dtype="bfloat16")
    monkeypatch.setattr(plait, "global_runtime_device_count", lambda: 1)
    monkeypatch.setattr(model_size, "memory_of_a_device", lambda: 72 * 2**30)
    monkeypatch.setattr(model_size, "host_memory_of_a_device", lambda: 128 * 2**30)
    model_size.check_memory(model, settings, 1)
    monkeypatch.setattr(model_size, "host_memory_of_a_device", lambda: 16 * 2**30)
    with pytest.raises(InputError, match=r"have 77\.3 GB in all, and their hosts 17\.2 GB"):
        model_size.check_memory(model, settings, 1)


def test_training_needs_data(config):
    config.write_text(CONFIG[: CONFIG.index("[data]")])
    assert command(config) == (2, "plait train: data.files is missing.\n")


def test_distilgpt2_is_fine_tuned_and_its_export_has_the_same_loss_in_transformers(tmp_path):
    name, text = "distilbert/distilgpt2", " ".join(topics["specialnames"].split())
    (tmp_path / "train.txt").write_text(text[500:20_000])
    (tmp_path / "held_out.txt").write_text(text[:500])
    (tmp_path / "run.toml").write_text(f"""
        model = {{ name = "{name}", freeze = ["lm_head.*", "*.h.[0-3].*"] }}
        data = {{ files = ["train.txt"], validation_files = ["held_out.txt"] }}
        mesh = {{ dp_shard = 2, tp = 2 }}
        train = {{ steps = 4, batch_size = 4, seq_len = 32, lr = 1e-4 }}
        output = {{ dir = "run", sample_tokens = 0 }}
    """)
    train(tmp_path / "run.toml")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    rows = [row[None] for row in torch.tensor(tokenizer.encode(text[:500] + tokenizer.eos_token)).split(32)]
    original, tuned = (AutoModelForCausalLM.from_pretrained(path) for path in (name, tmp_path / "run" / "model"))

    @torch.no_grad()
    def loss_of(model):
        total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
        return total / sum(row.numel() - 1 for row in rows)

    first, *_, last = metrics(tmp_path / "run", 4)
    assert last["validation_loss"] < first["initial_validation_loss"] - 0.02
    assert first["initial_validation_loss"] == pytest.approx(loss_of(original), rel=1e-4)
    assert last["validation_loss"] == pytest.approx(loss_of(tuned), rel=1e-4)
    changed = {key for key, weight in tuned.named_parameters() if not weight.equal(original.get_parameter(key))}
    frozen = ("transformer.wte.", *(f"transformer.h.{layer}." for layer in range(4)))
    assert changed == {key for key, _ in original.named_parameters() if not key.startswith(frozen)}
    shutil.rmtree(tmp_path / "run")


def with_model(config, **settings):
    model = "".join(f"model.config.{key} = {json.dumps(value)}\n" for key, value in settings.items())
    config.write_text(model + "model.config.vocab_size = 256\n" + CONFIG[CONFIG.index("[data]") :])
    return config


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "bert", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
        {"model_type": "bart", "d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_no_model_is_shown_the_token_that_it_is_to_predict(config, settings):
    noise = "".join(random.Random(0).choices("abcdefghijklmnop", k=20_000))
    (config.parent / "corpus.jsonl").write_text(json.dumps({"text": noise}))
    train(with_model(config, **settings), FOUR, "--train.steps=40", "--train.lr=0.02")
    assert min(losses(config.parent / "run", 40)) == pytest.approx(math.log(16), rel=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "xlm", "emb_dim": 32, "n_layers": 1}, "attends to later tokens"),
        (
            {"model_type": "mistral", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4},
            "the model fails on a row of 8 tokens",
        ),
        ({"model_type": "xlnet", "d_model": 32, "n_layer": 1, "d_inner": 32}, "attends to later tokens"),
        ({"model_type": "mpt", "d_model": 32, "n_layers": 1, "max_seq_len": 12}, "fails on a row of 16 tokens"),
    ],
    ids=["not causal", "more key heads than heads", "made past meta", "too long"],
)
def test_a_model_that_cannot_be_trained_is_refused_before_anything_is_moved(config, finished, settings, message):
    before = contents(finished)
    status, output = command(with_model(config, **settings), FOUR, "--output.resume=false")
    assert (status, message in output) == (2, True), output
    assert contents(finished) == before


def test_what_only_a_constructor_sets_gets_its_value(config):
    train(config, FOUR, "--model.config.model_type=apertus", "--train.steps=1", "--train.lr=0")
    exported = AutoModelForCausalLM.from_pretrained(config.parent / "run" / "model")
    ours, theirs = (model.model.layers[1].mlp.act_fn for model in (exported, type(exported)(exported.config)))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), check_dtype=False)


def test_a_mixture_trains_with_its_experts_split(config):
    options = ["--model.config.model_type=mixtral", "--model.config.num_key_value_heads=2", "--train.steps=3"]
    train(config, *options, FOUR, "--output.dir=whole")
    train(config, *options, "--mesh.ep=2", "--mesh.dp_shard=2")
    assert losses(config.parent / "run", 3) == pytest.approx(losses(config.parent / "whole", 3), rel=1e-4)


def test_a_token_that_the_model_lacks_is_refused_only_if_the_data_has_it(config):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.add_tokens(["<image>"])
    tokenizer.save_pretrained(config.parent / "tokenizer")
    options = FOUR, "--data.tokenizer=tokenizer", "--model.config.vocab_size=50257", "--train.steps=1"
    train(config, *options)
    (config.parent / "corpus.jsonl").write_text(json.dumps({"text": "<image> " * 20}))
    status, output = command(config, *options, "--output.resume=false")
    assert (status, "the data has token 50257" in output) == (2, True), output


OWN_MODEL = """
import torch, transformers

class OwnConfig(transformers.PreTrainedConfig):
    model_type, vocab_size = "custom", 256

class Own(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(256, 256)
        self.post_init()

    def forward(self, input_ids, labels, **options):
        logits = self.table(input_ids)
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)
"""


def test_a_models_own_code_runs_only_if_asked_for(config):
    folder, mark = config.parent / "custom", config.parent / "it ran"
    folder.mkdir()
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()" + OWN_MODEL)
    torch.save({"table.weight": torch.zeros(256, 256)}, folder / "pytorch_model.bin")
    config.write_text('model.name = "custom"\n' + CONFIG[CONFIG.index("[data]") :])
    status, output = command(config)
    assert (status, "trust_remote_code" in output, mark.exists()) == (2, True, False), output
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(config.parent / "modules"))
        patch.setattr(sys, "path", list(sys.path))
        train(config, FOUR, "--model.trust_remote_code=true", "--train.steps=2")
    assert losses(config.parent / "run", 2)[0] == pytest.approx(math.log(256))


def test_microbatches_are_weighted_by_their_tokens():
    def model(input_ids, labels, use_cache):
        loss = torch.nn.functional.nll_loss(-(input_ids[:, 1:] * scale).reshape(-1, 1), labels[:, 1:].reshape(-1))
        return types.SimpleNamespace(loss=loss)

    def microbatch(loss, labels):
        rows = plait.get_1d_mesh(), (0, None)
        return {"input_ids": put(torch.full((2, 3), loss), *rows), "labels": put(torch.tensor(labels), *rows)}

    scale = put(torch.ones((), requires_grad=True))
    one, three = microbatch(8.0, [[0, 0, -100], [0, -100, -100]]), microbatch(4.0, [[0, 0, 0], [0, 0, -100]])
    assert (accumulate(model, [one, three]).item(), scale.grad.item()) == (5, 5)


def test_the_rate_warms_up_and_then_follows_a_cosine():
    section = TrainSection(steps=6, warmup_steps=2, lr=2, final_lr_fraction=0.5)
    assert [learning_rate(section, step) for step in (1, 2, 3, 5, 7)] == pytest.approx([1, 2, 2, 1.5, 1])


@pytest.mark.parametrize(("devices", "processes", "tp", "rest"), [(8, 1, 2, 4), (2, 3, 2, 3), (1, 1, 4, 1)])
def test_dp_shard_can_take_the_devices_that_are_left(monkeypatch, devices, processes, tp, rest):
    monkeypatch.setenv("PLAIT_DEVICES", str(devices))
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    sizes = axis_sizes(MeshSection(dp_shard=-1, tp=tp))
    assert list(sizes.items()) == [
        ("pp", 1),
        ("dp_replicate", 1),
        ("dp_shard", rest),
        ("cp", 1),
        ("ep", 1),
        ("tp", tp),
    ]


def test_a_mesh_that_does_not_fit_the_devices_is_refused(monkeypatch):
    monkeypatch.setenv("PLAIT_DEVICES", "3")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="4, does not divide 6 devices"):
        axis_sizes(MeshSection(dp_shard=-1, tp=4))
    with pytest.raises(InputError, match="3 devices cannot be shared equally by 2 processes"):
        axis_sizes(MeshSection(tp=3))


@pytest.mark.parametrize(
    ("rows", "stages", "data_parallel", "count"),
    [(8, 1, 1, 1), (64, 2, 2, 8), (12, 2, 1, 6), (4, 2, 4, 2), (1, 2, 1, 1)],
)
def test_a_pipeline_gets_equal_microbatches_by_default(rows, stages, data_parallel, count):
    assert microbatch_count(TrainSection(batch_size=rows), stages, data_parallel) == count
    assert microbatch_count(TrainSection(batch_size=rows, microbatches=1), stages, data_parallel) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--train.stpes", "3"], "Did you mean train.steps?"),
        (["--train.steps", "many"], "train.steps: Input should be a valid integer, but is 'many'"),
        (["--train.steps"], "An override reads like"),
        (["--train.dtype", "bf16"], "train.dtype: Input should be 'float32' or 'bfloat16'"),
        (["--train.validate_every", "5"], "need data.validation_files"),
        (["--train.memory_cap", "20 gigs"], "train.memory_cap: could not interpret byte unit"),
        (["--train.memory_cap", "inf"], "train.memory_cap: could not parse"),
        (["--mesh.tp", "0"], "mesh.tp: Input should be greater than 0"),
        (["--mesh.dp_shard", "-2"], "or -1 for the devices that are left"),
        (["--model.name", "gpt2"], "either name"),
        (["--model.freeze", "*.embed.*"], "matches no parameter. The nearest name is 'model.embed_tokens.weight'"),
        (["--model.freeze", "*"], "nothing to train"),
        (["--model.config.hiden_size", "8"], "Did you mean hidden_size?"),
        (["--model.config.vocab_size", "100"], "the tokenizer has 256 tokens"),
        (["--data.files", "missing.txt"], "missing.txt: No such file"),
        (["--data.validation_files", "run.toml"], "must end in .txt, .jsonl or .parquet"),
        (["--output.dir", "run.toml/run", FOUR], "cannot write to output.dir"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_settings_are_named_before_any_work(config, options, message):
    status, output = command(config, *options)
    assert (status, message in output) == (2, True), output
    assert not (config.parent / "run").exists()
