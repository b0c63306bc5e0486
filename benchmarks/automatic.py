"""Sets what `use_spmd(auto=True)` chooses against layouts made by hand, and times its choice for a large model."""

import sys
import time

import torch

import plait
from contenders import LAYOUTS
from isolation import alone
from plait import _C
from plait._hardware.description import PRESETS, cluster_of
from run import race
from workloads import Llama

LLAMA_8B = Llama(4096, 32, 32, 8, 14336, 128256, batch=8, sequence=4096)


def choose_for_8b() -> str:
    """For 32 GPUs of 80 GB that are not there, so the step is only a dry run."""
    plait.use_spmd(1)
    mesh = _C.Mesh.of_sizes([("x", 4), ("y", 2), ("z", 4)], 32)
    cluster = cluster_of(PRESETS["h100"], 32)
    with torch.device("meta"):
        model = LLAMA_8B.model()
    for tensor in model.to_empty(device=plait.device()).parameters():
        tensor.data.copy_(torch.zeros(()))  # on the host, as one number
    optimizer, ids = torch.optim.AdamW(model.parameters()), LLAMA_8B.inputs()["input_ids"].to(plait.device())
    _C.choose_shardings(mesh, cluster)
    _C.begin_dry_run()
    with torch.autocast("plait"):
        model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    start = time.perf_counter()
    plait.sync()
    seconds = time.perf_counter() - start
    program, layer = _C.end_dry_run()[-1], model.model.layers[1]
    specs = [chosen and chosen["spec"] for chosen in program.inputs_of([*layer.mlp.parameters()], [mesh])]
    peak = program.estimate(cluster, [mesh], False, 0)["stages"][0]["peak_bytes"]
    return (
        f"Llama 8B on 4 x 2 x 4: chosen in {seconds:.1f} s. An MLP gets {specs}, with {peak / 1e9:.0f} GB a device."
    )


if __name__ == "__main__":
    print(alone(choose_for_8b), flush=True)
    for workload in sys.argv[1:] or ["small", "gpt2", "vit"]:
        seconds = race(workload, list(LAYOUTS), rounds=3)
        chosen, best = seconds.pop("auto"), min(seconds, key=seconds.__getitem__)
        print(f"{workload}: auto takes {chosen / seconds[best]:.2f}x the time of the best by hand, {best}.")
