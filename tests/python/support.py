"""What several test files share. The oracle is always plain PyTorch on the CPU."""

import multiprocessing
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor

import torch

import plait

# A fork cannot use CUDA if one of the imports before it has asked for a GPU.
_processes = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload(["plait", "torch._dynamo", "transformers.models.llama.modeling_llama"])


def _run(devices, function, arguments):
    if devices is not None:
        plait.use_spmd(devices)
    torch.manual_seed(0)
    return function(*arguments)


def in_new_process(devices, function, *arguments):
    """A process has one device count for life. With None, the runtime is not started."""
    with ProcessPoolExecutor(1, mp_context=_processes) as pool:
        return pool.submit(_run, devices, function, arguments).result()


def run_script(source, **options):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=300, **options
    )


def put(tensor, mesh=None, spec=None):
    """A leaf on the device with the same values."""
    moved = tensor.detach().to(plait.device())
    if mesh is not None:
        plait.mark_sharding(moved, mesh, spec)
    return moved.requires_grad_(tensor.requires_grad)


def assert_same(actual, expected, **tolerances):
    assert actual.device.type == "plait"
    torch.testing.assert_close(actual.cpu(), expected, **tolerances)


def relative_error(actual, expected):
    return float((actual.detach().cpu() - expected.detach()).norm() / expected.detach().norm())


def shard_shapes(tensor):
    return [list(shard.data.shape) for shard in plait.local_shards(tensor)]


def random_spec(rng, mesh, rank):
    spec = [[] for _ in range(rank)]
    axes = list(mesh.axis_names)
    rng.shuffle(axes)
    for axis in axes:
        if rank and rng.random() < 0.8:
            spec[rng.randrange(rank)].append(axis)
    return tuple(tuple(entry) or None for entry in spec)


def llama(layers=2, **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes | {"vocab_size": 128, "use_cache": False} | changes, num_hidden_layers=layers)
    return LlamaForCausalLM(config)


def activation_bytes(model, microbatches):
    """The peak of a warm step of AdamW, less what stays between steps."""
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        plait.sync(wait=True)
        plait.reset_metrics()
        kept = plait.metrics()["peak_bytes"]
        for ids in microbatches:
            ids = ids.to("plait")
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    plait.sync()
    return plait.metrics()["peak_bytes"] - kept
