"""Trains a model of Llama-3-8B's shape in full on one GPU, with nothing set about memory.

Its float32 weights, gradients and moments alone are 120 GiB. A step is 16 rows of 4,096 tokens under bfloat16
autocast, with clipping and AdamW.
"""

import argparse
import dataclasses
import math
import os
import resource
import sys
import time
from pathlib import Path

import torch

import plait
from architectures import Transformer, backpropagate, llama, update
from gpu_contenders import LEARNING_RATE

GIB = 2**30
CARD_BYTES, HOST_BYTES = 70 * GIB, 100 * GIB
STEPS = 3


def llama_3(width: int, layers: int, vocabulary: int, batch: int, sequence: int) -> Transformer:
    """With Llama-3-8B's proportions."""
    workload = llama(width, layers, vocabulary, batch, sequence)
    heads = max(width // 128, 4)
    settings = {"num_attention_heads": heads, "num_key_value_heads": heads // 4, "tie_word_embeddings": False}
    settings |= {"intermediate_size": 7 * width // 2, "max_position_embeddings": sequence}
    return dataclasses.replace(workload, settings=workload.settings | settings)


LLAMA_3_8B = llama_3(4096, 32, 128_256, 16, 4096)
TOY = llama_3(64, 2, 256, 2, 32)


def host_bytes() -> int:
    """In a container, its limit."""
    files = map(Path, ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"])
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def reason_to_skip() -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    if (card := torch.cuda.get_device_properties(0).total_memory) < CARD_BYTES:
        return f"the card has {card / GIB:.0f} GiB, and it needs {CARD_BYTES // GIB}"
    if (host := host_bytes()) < HOST_BYTES:
        return f"the host has {host / GIB:.0f} GiB, and it needs {HOST_BYTES // GIB}"
    return None


def start_one_device() -> str:
    """Gives the card's name."""
    if not torch.cuda.is_available():
        sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))
        __import__("gpus").start(1)
        return "The mock GPU"
    os.environ["PLAIT_PLATFORM"] = "cuda"
    plait.use_spmd(1)
    return torch.cuda.get_device_name(0)


def train(workload: Transformer) -> list[float]:
    """Gives the losses."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = workload.model()
    plait.parallelize(model, plait.make_mesh(fsdp=1))
    plait.sync(wait=True)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    inputs, tokens, losses = workload.inputs(), workload.batch * workload.sequence, []
    print(f"{model.num_parameters():,} parameters, on {workload.batch} x {workload.sequence:,} tokens", flush=True)
    for step in range(1, STEPS + 1):
        start = time.perf_counter()
        loss = backpropagate(model, {name: tensor.to(plait.device()) for name, tensor in inputs.items()})
        update(model, optimizer)
        plait.sync(wait=True)
        seconds = time.perf_counter() - start
        losses.append(loss.item())
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        card = plait.metrics()["peak_bytes"]
        print(
            f"Step {step}: loss {losses[-1]:.4f}; {seconds:.1f} s, or {tokens / seconds:,.0f} tokens a second; "
            f"peaks of {card / GIB:.1f} GiB on the card and {resident / GIB:.1f} GiB on the host",
            flush=True,
        )
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny size; with no GPU, on the mock")
    options = parser.parse_args()
    if not options.toy and (reason := reason_to_skip()):
        print(f"Skipped the 8B model on one card: {reason}.")
        return
    print(f"{start_one_device()}, PyTorch {torch.__version__}", flush=True)
    losses = train(TOY if options.toy else LLAMA_3_8B)
    if not all(map(math.isfinite, losses)) or losses[-1] >= losses[0]:
        raise SystemExit("FAILED: on one batch, the loss must fall.")


if __name__ == "__main__":
    main()
