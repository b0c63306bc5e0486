"""PyTorch as people use it."""

import contextlib
import copy
import functools
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import plait
from support import assert_same, llama, put, relative_error


def both(reference, **sizes):
    return reference, plait.parallelize(copy.deepcopy(reference), plait.make_mesh(**sizes or {"fsdp": 2, "tp": 2}))


def mlp():
    return nn.Sequential(nn.Linear(6, 12), nn.GELU(), nn.LayerNorm(12), nn.Linear(12, 6))


def device_of(model):
    return next(model.parameters()).device


def assert_same_gradients(model, reference, tolerance=1e-5):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        assert theirs.grad is None or relative_error(ours.grad, theirs.grad) < tolerance


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool, torch.complex64]
)
def test_dtypes(mesh, dtype):
    x = torch.randint(3, (5, 6)).to(dtype)
    moved = put(x, mesh, ("x", "y"))
    assert_same((moved * moved + moved).sum(0), (x * x + x).sum(0))
    assert_same(moved.T.flip(0).any(1), x.T.flip(0).any(1))


def test_a_bfloat16_model():
    reference, model = both(mlp().bfloat16())
    x = torch.randn(8, 6).bfloat16()
    for side in (reference, model):
        side(x.to(device_of(side))).square().mean().backward()
    assert_same_gradients(model, reference, 0.03)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("called", "run"), [(torch.float64, torch.float32), (torch.float32, torch.bfloat16)])
def test_the_default_dtype_is_that_of_the_call(called, run):
    def program(x):
        return (
            x / 3,
            torch.sub(x + 2**60, x + 2**60 - 1, out=torch.empty(4, device=x.device)),
            torch.where(x > 1, 0.1, torch.ones(())),
        )

    with default_dtype(called):
        expected, actual = program(torch.arange(4)), program(put(torch.arange(4)))
    with default_dtype(run):
        plait.sync(wait=True)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make", [torch.zeros_like, torch.ones_like, functools.partial(torch.full_like, fill_value=3)]
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tensor_like_another_may_be_on_another_device(make, device):
    made = make(put(torch.rand(2, 3)), device=device)
    torch.testing.assert_close(made, make(torch.rand(2, 3), device=device))


def test_a_gradient_that_is_known_to_be_zero_is_an_ordinary_tensor(mesh):
    x = put(torch.randn(64, 64, requires_grad=True), mesh, ("x", "y"))
    x.sgn().sum().backward()
    assert_same(x.grad, torch.zeros(64, 64))
    assert_same(x.grad.add_(1).exp(), torch.ones(64, 64).exp())


def test_an_upload_that_many_ops_read_does_not_cut_the_step():
    large = put(torch.zeros(2**23))
    firsts = [(large + i)[0] for i in range(20)]
    plait.sync()
    assert (plait.metrics()["executions"], firsts[19].item()) == (1, 19)


def test_autocast_and_grad_scaler():
    reference, model = both(mlp())
    x = torch.randn(8, 6)
    reference(x).square().mean().backward()
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler()
    for factor in (float("inf"), 1):
        optimizer.zero_grad()
        with torch.autocast("plait"):
            output = model(put(x))
        assert output.dtype == torch.bfloat16
        scaler.scale(output.float().square().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 32768  # the first step was skipped
    assert_same_gradients(model, reference, 0.05)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", {"fused": True}),
        ("Adam", {"amsgrad": True, "fused": True}),
        ("SGD", {"momentum": 0.9, "fused": True}),
    ]
    + [(kind, {}) for kind in ("SGD", "Adagrad", "Adadelta", "Adamax", "RMSprop", "NAdam", "RAdam", "Adafactor")]
    + [("AdamW", {"foreach": False})],
    ids=str,
)
def test_optimizers(kind, options):
    reference, model = both(mlp().double())
    x = torch.randn(8, 6).double()
    for side in (reference, model):
        optimizer = getattr(torch.optim, kind)(side.parameters(), lr=0.01, **options)
        for step in range(5):
            if step == 3:
                plait.reset_metrics()
            optimizer.param_groups[0]["lr"] *= 0.9
            side(x.to(device_of(side))).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            plait.sync()
    assert plait.metrics()["compiles"] == 0
    assert plait.metrics()["gathered_ops"] == {}
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_dropout(reentrant):
    model = plait.parallelize(nn.Sequential(mlp(), nn.Dropout(0.5), mlp()), plait.make_mesh(fsdp=4))
    x, gradients = put(torch.randn(8, 6, requires_grad=True)), []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        run(x).square().sum().backward()
        gradients.append(model[0][0].weight.grad.cpu())
    torch.testing.assert_close(*gradients)


def test_accumulation_hooks_and_second_derivatives():
    reference, model = both(mlp().double())
    batches = torch.randn(3, 4, 6).double()
    for side in (reference, model):
        side[0].register_forward_hook(lambda module, args, output: output * 2)
        side[3].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        for x in batches.to(device_of(side)):
            output = side(x.requires_grad_()).square().sum()
            (slope,) = torch.autograd.grad(output, x, create_graph=True)
            (output + slope.square().sum()).backward()
            plait.sync()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode):
    reference, model = both(mlp())
    x = torch.randn(4, 6)
    with mode():
        output = model(put(x)).mul_(2)
        assert_same(output, reference(x) * 2)
    assert not output.requires_grad
    model(put(x)).sum().backward()
    assert model[0].weight.grad is not None


def test_saving_and_loading():
    reference, model = both(mlp())
    x, file = torch.randn(4, 6), io.BytesIO()
    torch.save(model.state_dict(), file)
    for location in ("cpu", None):
        file.seek(0)
        _, other = both(mlp())
        other.load_state_dict(torch.load(file, map_location=location))
        assert plait.sharding_of(other[0].weight) == plait.sharding_of(model[0].weight)
        assert_same(other(put(x)), reference(x))
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(copied(put(x)), reference(x))
    torch.testing.assert_close(model.cpu()(x), reference(x))


def test_safetensors(tmp_path, mesh):
    from safetensors.torch import load_file, save_file

    x = torch.randn(4, 3)
    save_file({"x": put(x, mesh, ("x", None))}, tmp_path / "x")
    assert torch.equal(load_file(tmp_path / "x")["x"], x)


def test_an_upload_is_a_snapshot():
    source, scale = torch.ones(3), torch.tensor(2.0)
    result = source.to("plait") * scale
    source.zero_()
    scale.zero_()
    assert result.tolist() == [2, 2, 2]


def test_data_dependent_shapes(mesh):
    x = torch.randn(6, 4, requires_grad=True)
    moved = put(x, mesh, ("x", "y"))
    for side in (x, moved):
        masked = side.clone()
        masked[side < -1] = 0
        (masked[side > 0].square().sum() + masked.sum()).backward()
    assert_same(moved.grad, x.grad)
    assert_same(moved.round().unique(), x.round().unique())
    assert_same(moved[[0, 2], 1:], x[[0, 2], 1:])


def test_views_of_another_dtype(mesh):
    x = torch.randn(4, 3, 2)
    moved = put(x, mesh, ("x", None, None))
    for side in (x, moved):
        torch.view_as_complex(side).conj().mul_(1j)
        side.view(torch.int32)[1].bitwise_and_(0x7FFFFFFF)
    assert_same(moved, x)
    assert plait.metrics()["gathered_ops"] == {}


def test_out_arguments_and_resizing(mesh):
    x = torch.randn(4, 3)
    out = torch.empty(0, device="plait")
    assert torch.add(put(x, mesh, ("x", None)), 1, out=out) is out
    assert_same(out.resize_(5, 3)[:4], x + 1)


def test_a_small_copy_does_not_keep_its_source_alive():
    before = plait.metrics()["peak_bytes"]
    small = torch.empty(2, device="plait").copy_(torch.rand(1 << 20, device="plait")[:2])
    plait.sync()
    plait.reset_metrics()
    assert plait.metrics()["peak_bytes"] - before <= small.nbytes


def test_custom_ops_and_functions(mesh):
    @torch.library.custom_op("plait_test::cube", mutates_args=(), device_types="cpu")
    def cube(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() ** 3)

    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: cube(x))
        backward = staticmethod(lambda context, gradient: -gradient)

    x = put(torch.arange(4.0, requires_grad=True), mesh, ("x",))
    result = Reverse.apply(x)
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist()) == ([0, 1, 8, 27], [-1] * 4)
    assert plait.metrics()["gathered_ops"] == {"plait_test::cube": 1}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_on_packed_sequences(kind):
    reference, model = both(kind(3, 4, 2, batch_first=True, bidirectional=True), fsdp=4)
    x = torch.randn(3, 5, 3)
    for side in (reference, model):
        packed = nn.utils.rnn.pack_padded_sequence(x.to(device_of(side)), [2, 5, 3], True, enforce_sorted=False)
        nn.utils.rnn.pad_packed_sequence(side(packed)[0])[0].square().sum().backward()
    assert_same_gradients(model, reference)


def test_transformer_encoder_in_eval_mode():
    reference, model = both(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval())
    x, padding = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])
    with torch.no_grad():
        assert_same(model(put(x), src_key_padding_mask=put(padding)), reference(x, src_key_padding_mask=padding))


def test_attention_under_vmap_and_a_chosen_kernel():
    q = torch.randn(2, 3, 2, 4, 8)
    expected = F.scaled_dot_product_attention(q, q, q)
    assert_same(torch.vmap(F.scaled_dot_product_attention)(*[put(q)] * 3), expected)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        result = F.scaled_dot_product_attention(*[put(q[0]).requires_grad_()] * 3)
    assert "Flash" not in result.grad_fn.name()


def test_convolution_keeps_channels_last():
    x = put(torch.randn(2, 3, 5, 5)).contiguous(memory_format=torch.channels_last)
    assert nn.Conv2d(3, 4, 3).to("plait")(x).is_contiguous(memory_format=torch.channels_last)


def test_truncated_normal_initialisation_stays_split(mesh):
    before = plait.metrics()["peak_bytes"]
    weight = plait.mark_sharding(nn.Parameter(torch.empty(512, 512, device="plait")), mesh, ("x", "y"))
    assert nn.init.trunc_normal_(weight).abs().max().item() <= 2
    assert plait.metrics()["peak_bytes"] - before < 1.3 * weight.nbytes  # five temporaries of a quarter each
    assert set(plait.metrics()["collectives"]) == {"all_reduce"}


def test_the_accelerator_interface():
    x = torch.ones(1000, device="plait")
    event = torch.Event("plait")
    event.record()
    event.synchronize()
    x.record_stream(torch.accelerator.current_stream())
    assert torch.accelerator.memory_allocated() >= x.nbytes
    torch.accelerator.empty_cache()
    batches = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, pin_memory=True)
    assert [batch.to("plait", non_blocking=True).tolist() for batch in batches] == [[0, 1], [2, 3]]
    assert x.sum().item() == 1000


def test_sparse_tensors_are_refused_clearly():
    with pytest.raises(NotImplementedError, match="plait has no sparse"):
        nn.Embedding(4, 2, sparse=True).to("plait")(put(torch.tensor([1]))).sum().backward()


def test_handing_out_memory_is_refused_clearly():
    with pytest.raises(ValueError, match="plait for Dlpack"):
        torch.from_dlpack(put(torch.ones(2))).cpu()


@pytest.mark.filterwarnings("ignore:plait has compiled")
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_generate(options):
    reference, model = both(llama(1, use_cache=True).eval())
    ids = torch.randint(128, (2, 5))
    options = options | {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    assert_same(model.generate(put(ids), **options), reference.generate(ids, **options))


@pytest.mark.filterwarnings("ignore:plait has compiled")
def test_pretrained_gpt2_generates_the_same_text():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    reference, model = both(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    prompts = ["The history of the city begins", "My favourite thing about summer is"]
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    options = {"max_new_tokens": 16, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    expected = tokenizer.batch_decode(reference.generate(**inputs, **options))
    assert tokenizer.batch_decode(model.generate(**inputs.to("plait"), **options)) == expected
    assert plait.sharding_of(model.transformer.h[0].mlp.c_fc.weight).tiles == (2, 2)


def test_lora():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    reference, model = both(peft.get_peft_model(llama(1), config))
    ids = torch.randint(128, (4, 8))
    for side in (reference, model):
        side(input_ids=ids.to(device_of(side)), labels=ids.to(device_of(side))).loss.backward()
    assert_same_gradients(model, reference, 1e-4)


def test_hugging_face_trainer(tmp_path):
    reference, model = both(llama(1))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(128, (8, 8))]

    def train(side, use_cpu):
        options = {"max_steps": 3, "save_steps": 2, "learning_rate": 1e-3, "use_cpu": use_cpu, "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path / str(use_cpu), **options)
        return transformers.Trainer(side, arguments, train_dataset=data).train().training_loss

    with pytest.raises(RuntimeError, match=r"is set to the CPU, and would move it there"):
        train(model, use_cpu=True)
    assert train(model, use_cpu=False) == pytest.approx(train(reference, use_cpu=True), rel=1e-5)
    assert plait.sharding_of(model.lm_head.weight).tiles == (2, 2)
    saved = type(reference).from_pretrained(tmp_path / "False" / "checkpoint-3")
    assert relative_error(saved.lm_head.weight, reference.lm_head.weight) < 1e-4


def test_an_op_runs_under_the_settings_of_its_call():
    x = put(torch.ones(4))
    result = x.put(put(torch.tensor([0])), x[:1] * 2)  # refused in deterministic mode
    torch.use_deterministic_algorithms(True)
    try:
        assert result.tolist() == [2, 1, 1, 1]
    finally:
        torch.use_deterministic_algorithms(False)


def test_printing_formats_a_tensor_on_the_host(mesh):
    x = put(torch.ones(2, 2), mesh, ("x", None)) * 2
    plait.sync(wait=True)
    plait.reset_metrics()
    assert str(x) == "tensor([[2., 2.],\n        [2., 2.]], device='plait:0')"
    assert plait.metrics()["executions"] == 0
    assert "<per-device, shape [1, 2]>" in str(plait.enable_manual_sharding(x, ("x", None), mesh=mesh))
