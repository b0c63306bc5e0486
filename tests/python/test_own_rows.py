"""Processes that each train on rows of their own, in shapes of their own. The oracle is one CPU that takes the mean
of the processes' losses."""

import copy
import random
import types
import warnings

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn

import plait
from job import Job, run_job
from plait import _C
from plait.parallel import own_rows
from support import llama, relative_error


def separate():
    dist.init_process_group("gloo")
    _C.separate_processes()
    return plait.process_index()


def batches(rng):
    """For each process. Some have padding and some have none, so they record other ops too."""
    found = []
    for _ in range(plait.process_count()):
        ids = torch.randint(1, 128, (rng.randint(1, 4), rng.randint(3, 20)))
        mask = torch.ones_like(ids)
        mask[0, len(ids[0]) - rng.randint(0, 1) :] = 0
        found.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return found


def on_device(batch):
    return {key: t.to("plait") for key, t in batch.items()}


def train(reference, axes, optimizer=torch.optim.SGD, autocast=False, prepare=lambda model: model, steps=2):
    plait.set_global_mesh(plait.make_mesh(**axes))
    model, rng = copy.deepcopy(reference), random.Random(str(axes))
    own_rows.share_the_work(model)
    run, start = prepare(model), copy.deepcopy(reference)
    optimizers = [
        optimizer([p for p in each.parameters() if p.requires_grad], lr=0.05) for each in (model, reference)
    ]
    for _ in range(steps):
        for _microbatch in range(2):
            everyones = batches(rng)
            with torch.autocast("cpu", enabled=autocast), torch.autocast("plait", enabled=autocast):
                losses = [reference(**batch).loss for batch in everyones]
                loss = run(**on_device(everyones[plait.process_index()])).loss
            torch.stack(losses).mean().backward()
            loss.backward()
        for each, owner in zip(optimizers, (model, reference), strict=True):
            nn.utils.clip_grad_norm_(owner.parameters(), 1.0)
            each.step()
            each.zero_grad()
        assert loss.item() == pytest.approx(losses[plait.process_index()].item(), rel=1e-2 if autocast else 1e-4)
    flat = [
        torch.cat([p.detach().cpu().flatten() for p in each.parameters()]) for each in (model, reference, start)
    ]
    assert relative_error(flat[0] - flat[2], flat[1] - flat[2]) < (3e-2 if autocast else 1e-3), axes
    return model


def gpt2():
    sizes = {"vocab_size": 128, "n_embd": 30, "n_layer": 2, "n_head": 2}
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False, **no_dropout))


def mixtral():
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=128, num_hidden_layers=2, **sizes))


def every_kind_of_mesh():
    separate()
    for axes in {"fsdp": 4}, {"dp": 4}, {"dp": 2, "fsdp": 2}, {"fsdp": 2, "dp": 2}, {"fsdp": 2, "tp": 2}:
        train(llama(), axes)
    train(llama(), {"fsdp": 2, "cp": 2})
    train(llama(tie_word_embeddings=True), {"fsdp": 2, "pp": 2})
    train(mixtral(), {"fsdp": 2, "ep": 2})
    with pytest.warns(
        UserWarning, match="axis 'tp' .* spans processes, so between them it only splits the weights"
    ):
        train(llama(), {"tp": 4})
    with pytest.raises(ValueError, match=r"axis 'pp' .* spans processes"):
        train(llama(), {"pp": 2, "fsdp": 2})


def test_every_kind_of_mesh():
    run_job(every_kind_of_mesh, 2, 2)


class Strided(nn.Module):
    """Its linear layers take another path through PyTorch for one row than for several."""

    def __init__(self):
        super().__init__()
        self.table, self.layers = nn.Embedding(128, 8), nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
        self.layers[1].requires_grad_(False)

    def forward(self, input_ids, **_):
        x = self.table(input_ids[: 1 + len(input_ids[0]) % 2])
        for layer in self.layers:
            x = layer(x.transpose(0, 1)).tanh()
        return types.SimpleNamespace(loss=x.float().square().mean())


def every_kind_of_step():
    def checkpointed(model):
        model.activation_checkpointing_enable()
        return model

    separate()
    axes = {"fsdp": plait.global_runtime_device_count()}
    train(gpt2(), axes)
    train(Strided(), axes)
    train(Strided(), axes, autocast=True)
    train(llama(), axes, autocast=True, prepare=checkpointed)
    train(llama(), axes, torch.optim.Adafactor)
    train(llama(1), axes, prepare=torch.compile, steps=1)
    frozen = llama()
    frozen.model.layers[0].requires_grad_(False)
    train(frozen, axes)


def test_every_kind_of_step_in_three_processes():
    run_job(every_kind_of_step, 3, 1)


def memory_and_traffic():
    rank = separate()
    model = llama(12, hidden_size=256, intermediate_size=1024)
    whole = sum(p.nbytes for p in model.parameters())
    own_rows.share_the_work(model)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        plait.reset_metrics()
        ids = torch.randint(128, (1, 4 + rank), device="plait")
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        plait.sync()
    metrics = plait.metrics()
    assert (metrics["compiles"], metrics["executions"]) == (0, 1)
    assert metrics["bytes_received"] <= 3 * whole / 2  # two gathers and a scatter, as under FSDP
    assert metrics["peak_bytes"] < 1.5 * whole  # DDP has twice that in weights and gradients alone


def test_a_step_is_one_program_and_never_holds_the_whole_model():
    run_job(memory_and_traffic, 2, 1)


def collectives():
    rank = separate()
    own = torch.tensor([rank + 1.0, 5], device="plait")
    parts = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(parts, own * 2)
    assert torch.stack(parts).tolist() == [[2, 10], [4, 10]]
    dist.all_reduce(own[:1], async_op=True).wait()
    assert own.tolist() == [3, 5]
    dist.broadcast(flags := torch.tensor([rank == 1], device="plait"), src=1)
    assert flags.item()
    with pytest.raises(NotImplementedError, match="c10d::send takes no tensor of the device"):
        dist.send(own, 1 - rank)

    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8))
    own_rows.share_the_work(model)
    torch.manual_seed(rank)
    noise = torch.randn(8, 8, device="plait")
    torch.testing.assert_close(model[1](noise).cpu(), copy.deepcopy(model[1]).cpu()(noise.cpu()))
    assert model[1](torch.ones(1 + rank, 8, device="plait")).cpu().shape == (1 + rank, 8)

    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model[1].weight.cpu()
    ids = (torch.ones(3 + rank, device="plait") * 9 * rank).long()
    with pytest.raises(IndexError, match="out of range"):
        model(ids).sum().backward()
        optimizer.step()
        plait.sync(wait=True)
    assert torch.equal(model[1].weight.cpu(), before)
    optimizer.zero_grad()
    model(ids.clamp(max=7)).sum().backward()
    optimizer.step()
    assert not torch.equal(model[1].weight.cpu(), before)


def test_collectives_take_the_devices_tensors_and_a_failed_step_is_undone_everywhere():
    run_job(collectives, 2, 1)


def saving_alone(folder):
    """What is pending in both is launched by the other's next step, and then by its end."""
    import peft

    rank = separate()
    model, source = mixtral(), transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/source")
    own_rows.share_the_work(model)
    model.load_state_dict(source.state_dict())
    if rank == 0:
        model.save_pretrained(f"{folder}/loaded")
    ids = torch.arange(3 + rank)[None]
    torch.testing.assert_close(model(ids.to("plait")).logits.cpu(), source(ids).logits)
    tuned = peft.get_peft_model(llama(1), peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    prompts = tuned.get_prompt_embedding_to_save("default")
    own_rows.share_the_work(tuned)
    if rank == 0:
        torch.testing.assert_close(tuned.get_prompt_embedding_to_save("default"), prompts)
    checkpoints = plait.CheckpointManager(f"{folder}/checkpoints", save_interval=1)
    checkpoints.save(1, {"model": model.state_dict()})
    model.lm_head.weight.data.zero_()
    checkpoints.restore(1, {"model": model.state_dict()})
    model.lm_head.weight.data.mul_(2)
    if rank == 0:
        model.save_pretrained(f"{folder}/doubled")


def test_one_process_saves_what_all_have_left_pending(tmp_path):
    (source := mixtral()).save_pretrained(tmp_path / "source")
    run_job(saving_alone, 2, 1, tmp_path)
    for name in "loaded", "doubled":
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        torch.testing.assert_close(saved.state_dict(), source.state_dict(), rtol=0, atol=0)
        source.lm_head.weight.data.mul_(2)


def mistakes(folder):
    rank = separate()
    warnings.simplefilter("ignore")
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    own_rows.share_the_work(model)
    safetensors.torch.load_model(model, f"{folder}/weights")  # each reads its own shards, and sees no others
    plait.sync()
    x = torch.ones(2, 8).to("plait")
    with pytest.raises(
        dist.DistError, match=r"(?s)for ever.*rank 0: runs aten::.*rank 1: waits in c10d::barrier at .*py"
    ):
        model(x).sum().item() if rank == 0 else dist.barrier()
    with pytest.raises(dist.DistError, match=r"(?s)what they do with the weights.*1: aten::addmm.*own_rows.py"):
        model[rank](x).sum().item()
    with pytest.raises(dist.DistError, match="the values that they give them"), torch.no_grad():
        model[0].bias.add_(x[0] * rank)
        plait.sync()
    with pytest.raises(ValueError, match="built different models"):
        own_rows.share_the_work(nn.Linear(8, 8 + rank))


def test_processes_that_part_ways_get_an_error_at_once(tmp_path):
    safetensors.torch.save_model(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), tmp_path / "weights")
    with Job(mistakes, 2, 1, tmp_path) as job:
        assert job.finish(seconds=60) == [(0, "")] * 2
