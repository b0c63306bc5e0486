"""Trainer, TRL and Accelerate in one process."""

import copy
import types

import datasets
import peft
import pytest
import torch
import transformers
import trl
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn

import loops
import plait
from plait.integrations import importing, patching
from support import assert_same, llama, run_script

pytestmark = pytest.mark.filterwarnings("ignore:plait has compiled")


@pytest.fixture(autouse=True)
def new_accelerate_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def train(folder, model, resume=None, **changes):
    arguments = transformers.TrainingArguments(**loops.settings(folder, max_steps=6, **changes))
    trainer = transformers.Trainer(model, arguments, loops.collate, loops.rows(), loops.rows()[:4])
    trainer.train(resume_from_checkpoint=resume and str(folder / resume))
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def with_lora(dropout=0.0):
    return peft.get_peft_model(loops.new_model(dropout), peft.LoraConfig(task_type="CAUSAL_LM"))


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"gradient_accumulation_steps": 2, "activation_checkpointing": True}, 1e-5),
        ({"bf16": True}, 1e-3),
        ({"fp16": True}, 1e-3),
    ],
    ids=str,
)
def test_the_trainer_splits_a_plain_model_and_gives_the_cpus_losses(tmp_path, changes, tolerance):
    plait.set_global_mesh(plait.make_mesh(fsdp=2, tp=2))
    model, dtypes = loops.new_model(0), set()
    model.lm_head.register_forward_hook(lambda _, args, output: dtypes.add(output.dtype))
    losses = train(tmp_path, model, **changes)
    loops.assert_split(model)
    assert dtypes == {
        torch.bfloat16 if "bf16" in changes else torch.float16 if "fp16" in changes else torch.float32
    }
    expected = train(tmp_path, loops.new_model(0), use_cpu=True, **changes | {"fp16": False})
    assert losses == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("make", [loops.new_model, with_lora])
def test_a_resumed_run_draws_the_same_dropout_and_ends_with_the_best_model(tmp_path, make):
    options = {"load_best_model_at_end": True, "greater_is_better": True}  # so that it is the earlier one
    unbroken = train(tmp_path, model := make(0.5), **options)
    assert train(tmp_path, make(0.5), "checkpoint-3", **options) == unbroken
    loops.assert_split(model)
    if make is with_lora:
        best = peft.PeftModel.from_pretrained(loops.new_model(0), tmp_path / "checkpoint-3")
    else:
        best = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3")
    for name, value in best.state_dict().items():
        assert_same(model.state_dict()[name], value, rtol=0, atol=0)


def test_steps_of_one_shape_with_evaluation_soon_compile_nothing_and_give_no_warning(tmp_path):
    result = run_script(
        """
        import torch, transformers, plait
        plait.use_spmd(2)
        config = transformers.LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32,
                                          num_hidden_layers=1, num_attention_heads=2)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (200, 8))]
        compiles = []
        class Count(transformers.TrainerCallback):
            def on_evaluate(self, *_, **__):
                compiles.append(plait.metrics()["compiles"])
        arguments = transformers.TrainingArguments(".", max_steps=25, eval_strategy="steps", logging_steps=5)
        model = transformers.LlamaForCausalLM(config)
        transformers.Trainer(model, arguments, None, data, data, callbacks=[Count()],
                             compute_metrics=lambda found: {"rows": len(found.predictions)}).train()
        print(compiles[0] < 20, len(set(compiles[1:])))
        """,
        cwd=tmp_path,
    )
    assert result.stdout.endswith("True 1\n") and "plait has compiled" not in result.stderr, result


def test_trl_splits_a_model_that_is_given_by_name_and_its_reference(tmp_path):
    loops.new_model(0).save_pretrained(tmp_path)
    pairs = datasets.Dataset.from_list([{"prompt": "w5 w6", "chosen": " w7 w8", "rejected": " w9"}] * 4)
    arguments = trl.DPOConfig(str(tmp_path), max_steps=1, save_strategy="no")
    for reference in None, loops.new_model(0):
        trainer = trl.DPOTrainer(
            str(tmp_path), reference, arguments, None, pairs, processing_class=loops.tokenizer()
        )
        assert trainer.train().training_loss == pytest.approx(0.693, abs=1e-3)
        loops.assert_split(trainer.model)
        loops.assert_split(trainer.ref_model)


def test_trls_head_gives_what_trls_own_gives_and_gathers_no_tokens(mesh):
    from trl.kernels import ChunkedLogProbFunction

    def run(device):
        hidden, weight, bias = (t.detach().to(device).requires_grad_() for t in tensors)
        rows = plait.mark_sharding(hidden * 1, mesh, (("x", "y"), None)) if device == "plait" else hidden
        outputs = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
        found = ChunkedLogProbFunction.apply(
            rows, weight, bias, targets.to(device), 0.7, 8, 5.0, 0.5, outputs, None, None, 18
        )
        (found[0].mean() + found[1].mean()).backward()
        return [*found[:5], weight.grad, bias.grad]

    tensors, targets = [torch.randn(8200, 4), torch.randn(20, 4), torch.randn(20)], torch.randint(18, (8200,))
    for actual, expected in zip(run("plait"), run("cpu"), strict=True):
        assert_same(actual.detach(), expected.detach())
    assert plait.metrics()["bytes_received"] < 8200


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: transformers.TrainingArguments(deepspeed={"zero": 3}), "with DeepSpeed.*set_global_mesh"),
        (lambda: transformers.TrainingArguments(fsdp=True), "with PyTorch's FSDP"),
        (lambda: transformers.TrainingArguments(optim="paged_adamw_8bit"), "paged_adamw_8bit.*adamw_torch_fused"),
        (lambda: transformers.TrainingArguments(use_liger_kernel=True), "Remove use_liger_kernel"),
        (lambda: Accelerator(deepspeed_plugin=object()), "with DeepSpeed"),
        (lambda: Accelerator(mixed_precision="fp8"), 'Use mixed_precision="bf16"'),
        (lambda: Accelerator().prepare(_foreign_optimizer()), "bitsandbytes.optim.Adam8bit has kernels of its own"),
        (lambda: nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to("plait")), "Use plait.parallelize"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_at_the_start(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def _foreign_optimizer():
    return type("Adam8bit", (torch.optim.Adam,), {"__module__": "bitsandbytes.optim"})(nn.Linear(1, 1).parameters())


def test_a_split_model_is_not_moved_to_the_cpu():
    model = plait.parallelize(llama(1), plait.make_mesh(fsdp=-1))
    with pytest.raises(RuntimeError, match="Accelerator is set to the CPU"):
        Accelerator(cpu=True).prepare(model)
    with pytest.raises(RuntimeError, match="TrainingArguments is set to the CPU"):
        transformers.Trainer(model, transformers.TrainingArguments(use_cpu=True))
    loops.assert_split(model)


def test_starting_plait_too_late_is_an_error():
    result = run_script("""
        import accelerate, plait, torch
        accelerator = accelerate.Accelerator()
        plait.use_spmd(2)
        accelerator.prepare(torch.nn.Linear(2, 2))
    """)
    assert "Call plait.use_spmd() before making the Accelerator" in result.stderr


class Wrapper(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.head = net, nn.Linear(8, 8)


def test_a_part_that_is_called_directly_splits_its_batch():
    model = Wrapper(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    reference, x = copy.deepcopy(model), torch.randn(16, 8)
    plait.parallelize(model, plait.make_mesh(fsdp=4))
    for part in lambda m: m.net, lambda m: m.net[1], lambda m: m.head:
        y = part(model)(x.to("plait"))
        assert_same(y, part(reference)(x))
        assert plait.sharding_of(y).tiles == (4, 1)


def test_what_is_built_round_a_split_model_is_split_too():
    model = Wrapper(plait.parallelize(llama(1), plait.make_mesh(fsdp=2, tp=2)))
    before = plait.sharding_of(model.net.lm_head.weight)
    Accelerator().prepare(model)
    assert plait.sharding_of(model.net.lm_head.weight) == before
    assert max(plait.sharding_of(model.head.weight).tiles) == 2


def test_a_version_that_does_not_fit_is_named(monkeypatch):
    library = types.ModuleType("abacus")
    library.__version__, library.add = "0.3", lambda left, right: left + right
    monkeypatch.setitem(patching.sys.modules, "abacus", library)
    patching.patch(library, "add", "carry")(lambda original, *args: 0)
    assert library.add(1, 2) == 3
    with pytest.raises(RuntimeError, match=r"does not fit abacus 0.3, which has no abacus.add\(carry\)"):
        patching.check_fit("abacus")
    with pytest.raises(RuntimeError, match=r"does not fit abacus 0.3.*Bead"):
        importing.when_imported("abacus", lambda module: module.Bead)
