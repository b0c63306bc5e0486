"""The phase and microbatch that the recorder gives each op."""

import itertools
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import plait

WAYS = ["eager", "sharded", "foreach", "checkpoint", "reentrant", "compiled"]


def recorded_scopes(dump):
    """The runs of equal scopes in the last graph that PLAIT_DUMP printed, such as "forward0 backward0"."""
    lines = dump.rpartition("# recorded\n")[2].partition("\nreturn")[0].splitlines()
    flags = (line.rpartition(")")[2] for line in lines if not line.endswith("= input"))
    found = (
        re.search(r"( backward| update)?( microbatch=(\d+))?( origin=\d+)?( line=.*)?$", each) for each in flags
    )
    return " ".join(
        scope for scope, _ in itertools.groupby((m[1] or "forward").strip() + (m[3] or "0") for m in found)
    )


@pytest.mark.parametrize("how", WAYS)
def test_a_step_has_its_microbatches_and_then_the_update(how, monkeypatch, capfd):
    width = 3 + WAYS.index(how)  # a step that is compiled already would not be printed
    model = nn.Sequential(nn.Linear(width, 13), nn.Tanh(), nn.Linear(13, 1)).to("plait")
    if how == "sharded":
        plait.parallelize(model, plait.make_mesh(fsdp=4))
    forward = torch.compile(model) if how == "compiled" else model
    optimizer = torch.optim.AdamW(model.parameters(), foreach=how == "foreach")
    monkeypatch.setenv("PLAIT_DUMP", "1")
    for step in range(4):
        if step == 2:
            plait.reset_metrics()
        for x in torch.randn(2, 4, width):
            x = x.to("plait")
            if how in ("checkpoint", "reentrant"):
                y = checkpoint(model[1:], model[0](x), use_reentrant=how == "reentrant")
            else:
                y = forward(x)
            y.square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        plait.sync(wait=True)
    assert recorded_scopes(capfd.readouterr().err) == "forward0 backward0 forward1 backward1 update1"
    assert plait.metrics()["compiles"] == 0


def test_the_same_ops_in_another_phase_are_another_program():
    def negate(*_):
        results.append(-x)

    x, results = torch.ones(3, 17).to("plait"), []
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(negate)
    compiles = []
    for record in negate, negate, negate, leaf.backward:  # the first also uploads x
        plait.reset_metrics()
        record()
        plait.sync()
        compiles.append(plait.metrics()["compiles"])
    assert compiles[2:] == [0, 1]
