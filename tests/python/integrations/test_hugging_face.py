"""What plait changes in transformers and its neighbours."""

import pytest
import torch
import transformers

import plait
from plait.integrations import hugging_face
from support import llama, run_script


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_model_from_the_hub_changes_its_mode_and_trains(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.randint(1000, (2, 8))
    before = model(ids, labels=ids).loss.item()
    plait.parallelize(model, plait.make_mesh(fsdp=2, tp=2))
    ids = ids.to("plait")
    assert model.train().eval()(ids, labels=ids).loss.item() == pytest.approx(before, rel=1e-4)
    model.train()(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    assert model.eval()(ids, labels=ids).loss.item() < before - 0.1


@pytest.mark.parametrize("order", ["{start}; {load}", "{load}; {start}"])
def test_a_loaded_model_changes_its_mode_whichever_library_comes_first(tmp_path, order):
    llama(1).save_pretrained(tmp_path)
    start = "import plait; plait.use_spmd(1)"
    load = "import transformers; model = transformers.AutoModelForCausalLM.from_pretrained('.')"
    result = run_script(
        f"""
        {order.format(start=start, load=load)}
        import torch
        ids = torch.arange(8, device="plait")[None]
        model.to("plait").train().eval().train()(ids, labels=ids).loss.backward()
        print(model.use_kernels, bool(model.lm_head.weight.grad.any()))
        """,
        cwd=tmp_path,
    )
    assert (result.stdout, "kernel" in result.stderr.lower()) == ("True True\n", False), result.stderr


def test_hub_kernels_still_refuse_other_devices():
    import kernels

    with pytest.raises(ValueError, match="Unsupported device type 'abacus'"):
        kernels.kernelize(torch.nn.ReLU(), mode=kernels.Mode.TRAINING, device="abacus")


def test_the_trainer_takes_several_gpus_for_one_device(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    model, rows = plait.parallelize(llama(1), plait.make_mesh(fsdp=4)), []
    model.register_forward_pre_hook(lambda _, args, inputs: rows.append(len(inputs["labels"])), with_kwargs=True)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(128, (16, 8))]
    arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=4, max_steps=2, report_to=[])
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    assert (arguments.n_gpu, rows, trainer.model_wrapped) == (1, [4, 4], model)
    assert transformers.TrainingArguments(tmp_path, use_cpu=True).n_gpu == 0


def test_plain_rows_are_not_read_and_give_the_same_loss():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32, pad_token_id=0, use_cache=False)
    model, ids = transformers.GPT2LMHeadModel(config).eval().to("plait"), torch.randint(32, (2, 8)).to("plait")
    ids = ids + 0  # the host could test ids of its own without the devices
    plait.sync()
    plait.reset_metrics()
    with hugging_face.plain_rows():
        loss = model(ids, labels=ids).loss
    assert plait.metrics()["executions"] == 0
    checked = model(ids, labels=ids).loss
    assert plait.metrics()["executions"] > 0
    assert loss.item() == checked.item()
