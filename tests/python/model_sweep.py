"""Trains a tiny model of each architecture in transformers, split over four devices, and compares it with the CPU.

As a script, it goes through all of them, and writes docs/models.md.
"""

import argparse
import collections
import dataclasses
import faulthandler
import functools
import math
import os
import re
import sys
import tempfile
import textwrap
import time
import traceback
import warnings
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configurations would download a backbone's
    os.environ.setdefault("PLAIT_PLATFORM", "cpu")

import torch
import transformers
from torch.utils._pytree import tree_map
from transformers.models.auto import modeling_auto

import plait
from support import in_new_process
from tiny_models import loss_of, make_batch, tiny_model, without_dropout

TASKS = {
    "seq2seq": ("Sequence-to-sequence", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "speech": ("Speech sequence-to-sequence", modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    "causal": ("Causal", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": ("Masked", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "image": ("Image classification", modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES),
}
MESHES = [{"fsdp": 4}, {"fsdp": 2, "tp": 2}]
STEPS = 2
LEAST_SHARE = 0.97
# An error is a refusal if it says what plait lacks. Any other is a fault.
_REFUSAL = re.compile(r"plait (has no|cannot|does not)")
# A tensor may be off by a share of its own norm. One that is zero but for rounding, such as the gradient of a key's
# bias, may be off by a far smaller share of the norm of all the tensors of its kind.
LOSS_ERROR, OWN_ERROR, SHARED_ERROR = 1e-5, 1e-3, 1e-6
# The share of those bounds that is allowed in float64.
FLOAT64_SHARE = 1e-5


@dataclasses.dataclass
class Result:
    #: "matches", "refused", "not built" or "wrong".
    kind: str
    detail: str = ""
    host_ops: tuple = ()
    gathered_ops: tuple = ()
    #: The CPU misses the bounds against itself, so the model was compared in float64 too.
    is_sensitive: bool = False
    #: The default plan splits nothing over `tp`, so the model was given one.
    needs_plan: bool = False
    #: Fewer than half of the parameters get a gradient.
    is_partly_trained: bool = False


@functools.cache
def architectures():
    """The task of each class that an Auto class can give."""
    tasks = {}
    for task, (_, mapping) in TASKS.items():
        for names in mapping.values():
            for name in [names] if isinstance(names, str) else names:
                tasks.setdefault(name, task)
    return tasks


def _model_types(name):
    mapping = TASKS[architectures()[name]][1]
    return {key for key, names in mapping.items() if name in ([names] if isinstance(names, str) else names)}


def _train(model, batches):
    """By kind and by name, the tensors to compare."""
    parameters = dict(model.named_parameters())
    start = {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters.items()}
    # With the usual eps, a gradient that is zero but for rounding would move its weight by a whole step.
    optimizer = torch.optim.AdamW(parameters.values(), lr=1e-2, eps=1e-2)
    run = {}
    for step, batch in enumerate(batches, start=1):
        batch = tree_map(lambda t: t.to(model.device, model.dtype if t.is_floating_point() else None), batch)
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        run[f"loss {step}"] = {"the batch": loss.detach().cpu()}
        run[f"gradient {step}"] = {name: p.grad.cpu() for name, p in parameters.items() if p.grad is not None}
        optimizer.zero_grad()
    run["change"] = {name: parameter.detach().cpu() - start[name] for name, parameter in parameters.items()}
    run["value"] = {name: buffer.cpu() for name, buffer in model.named_buffers()}
    return run


def _norm(*tensors):
    return math.hypot(*(float(tensor.double().norm()) for tensor in tensors))


def _errors(actual, expected):
    """By kind, the largest error as a multiple of its bound, and the name of the tensor that has it."""
    worst = {}
    for kind, tensors in expected.items():
        share = LOSS_ERROR if kind.startswith("loss") else OWN_ERROR
        floor = 0 if kind.startswith(("loss", "value")) else SHARED_ERROR * _norm(*tensors.values())
        errors = [(math.inf, name) for name in tensors.keys() ^ actual[kind].keys()]
        for name, theirs in tensors.items():
            if not torch.equal(ours := actual[kind].get(name, theirs), theirs):
                error = _norm(ours.double() - theirs.double()) / (share * _norm(theirs) + floor or math.ulp(0))
                errors.append((math.inf if math.isnan(error) else error, name))
        worst[kind] = max(errors, default=(0, ""))
    return worst


def _faults(errors, allowed):
    return [
        f"the {kind} of {name} is off by {error / allowed(kind):.3g} times its bound"
        for kind, (error, name) in errors.items()
        if error > allowed(kind)
    ]


@torch.no_grad()
def _nudged(model):
    for parameter in model.parameters():
        parameter.mul_(1 + 4 * torch.finfo(parameter.dtype).eps * torch.randn_like(parameter))
    return model


def _faults_beyond_rounding(errors, load, split, batches, expected):
    """In a deep net of batch norms, one rounding can take a ReLU across 0 and change every gradient. That excuses
    an error only if rounding does as much on the CPU, and the error vanishes in float64."""
    own = [_errors(_train(_nudged(load()), batches), expected) for _ in range(8)]
    if faults := _faults(errors, lambda kind: max(1, 4 * max(each[kind][0] for each in own))):
        return faults
    exact = _errors(_train(split(load().double()), batches), _train(load().double(), batches))
    return [f"in float64, {fault}" for fault in _faults(exact, lambda kind: FLOAT64_SHARE)]


def _matrices(model):
    """The weights that are large enough for every device to have a part."""
    return {name: p for name, p in model.named_parameters() if p.dim() >= 2 and p.numel() and max(p.shape) >= 16}


def _shard_counts(model):
    return {
        name: len({str(shard.indices) for shard in plait.local_shards(parameter) if shard.data.numel()})
        for name, parameter in _matrices(model).items()
    }


def _plan_by_outputs(model):
    return {name: ("tp", *[None] * (p.dim() - 1)) for name, p in _matrices(model).items() if len(p) >= 4}


def _compare_on(axes, parallelize, load, batches, expected, result):
    """Gives the faults, and notes in `result` what it took."""
    mesh, plan = plait.make_mesh(**axes), None
    model = parallelize(load(), mesh, plan)
    if "tp" in axes and max(_shard_counts(model).values()) < mesh.size():
        plan, result.needs_plan = _plan_by_outputs(model), True
        model = parallelize(load(), mesh, plan)
    errors = _errors(_train(model, batches), expected)
    counts = _shard_counts(model)
    if min(counts.values()) < axes["fsdp"] or max(counts.values()) < mesh.size():
        return [f"{min(counts, key=counts.get)} is in only {min(counts.values())} parts"]
    if not _faults(errors, lambda kind: 1):
        return []
    result.is_sensitive = True
    return _faults_beyond_rounding(errors, load, lambda model: parallelize(model, mesh, plan), batches, expected)


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def check_architecture(name, parallelize=plait.parallelize):
    task = architectures()[name]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):

        def load():
            return without_dropout(getattr(transformers, name).from_pretrained(folder)).train()

        try:
            tiny_model(getattr(transformers, name), task).save_pretrained(folder)
            batches = [make_batch(load(), task) for _ in range(STEPS)]
            expected = _train(load(), batches)
            if not 0 < _norm(*expected[f"gradient {STEPS}"].values()) < math.inf:
                raise ValueError("Its gradients on the CPU are zero or not finite.")
        except Exception as error:
            return Result("not built", _summary(error))

        plait.reset_metrics()
        result = Result("matches", is_partly_trained=2 * len(expected["gradient 1"]) < len(expected["change"]))
        for axes in MESHES:
            try:
                faults = _compare_on(axes, parallelize, load, batches, expected, result)
            except Exception as error:
                if _REFUSAL.search(str(error)):
                    return Result("refused", _summary(error))
                traceback.print_exc()
                faults = [_summary(error)]
            if faults:
                return Result("wrong", f"With {axes}, {'; '.join(faults)}")
    metrics = plait.metrics()
    result.host_ops = tuple(metrics["host_ops"])
    result.gathered_ops = tuple(metrics["gathered_ops"].keys() - metrics["host_ops"].keys())
    return result


def _check_in_time(name, seconds, parallelize):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds, exit=True)
    return check_architecture(name, parallelize)


def check_apart(name, seconds, parallelize=plait.parallelize):
    """In a process of its own, so that a crash or a hang is only this architecture's."""
    try:
        return in_new_process(4, _check_in_time, name, seconds, parallelize)
    except BrokenProcessPool:
        return Result("wrong", f"The process crashed, or took more than {seconds} s.")


def shortfall(results):
    """Why the sweep fails, if it does."""
    if wrong := [name for name, result in results.items() if result.kind == "wrong"]:
        return f"Wrong results: {', '.join(wrong)}"
    counts = collections.Counter(result.kind for result in results.values())
    built = len(results) - counts["not built"]
    if not built or counts["matches"] < LEAST_SHARE * built:
        return f"Only {counts['matches']} of the {built} that were built match."
    return None


def _listing(names):
    return ", ".join(f"`{name}`" for name in sorted(names, key=str.lower))


def _paragraph(text):
    return textwrap.fill(text, 116, break_on_hyphens=False)


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) if len(lines) > 2 else "None."


def page(results):
    tasks = architectures()

    def named(is_chosen):
        return [name for name, result in results.items() if is_chosen(result)]

    def types(names):
        return _listing({each for name in names for each in _model_types(name)}) or "none"

    def errors(kind):
        names = sorted(named(lambda result: result.kind == kind))
        rows = [(f"`{name}`", results[name].detail.split(". ")[0][:160].replace("|", "/")) for name in names]
        return _table(["Class", "Error"], rows)

    def ops(field):
        users = collections.defaultdict(list)
        for name, result in results.items():
            if used := {op.removeprefix("aten::") for op in getattr(result, field)}:
                users[_listing(used)].append(name)
        return _table(["Ops", "Models"], [(used, types(names)) for used, names in sorted(users.items())])

    matching = named(lambda result: result.kind == "matches")
    built = named(lambda result: result.kind != "not built")
    counts = collections.Counter((tasks[name], result.kind) for name, result in results.items())
    kinds = ["matches", "refused", "wrong", "not built"]
    rows = [(title, *(counts[task, kind] for kind in kinds)) for task, (title, _) in TASKS.items()]
    by_task = "\n\n".join(
        _paragraph(f"**{title}:** {types(name for name in matching if tasks[name] == task)}.")
        for task, (title, _) in TASKS.items()
    )
    summary = _paragraph(
        f"`make models` writes this page. Of the {len(results)} classes that transformers "
        f"{transformers.__version__} has for the tasks below, {len(built)} can be built tiny. Of those, "
        f"{len(matching)} ({len(matching) / len(built):.1%}) train on plait as they do on the CPU. A class with "
        "two tasks counts once."
    )
    own, shared, loss, exact = (
        f"1e{math.log10(x):.0f}" for x in (OWN_ERROR, SHARED_ERROR, LOSS_ERROR, FLOAT64_SHARE)
    )

    def those(flag):
        return _paragraph(f"They are {types(named(lambda result: getattr(result, flag)))}.")

    return f"""# Models

{summary}

{_table(["Task", "Match", "Refused", "Wrong", "Not built"], rows)}

## Method

Each model has its default configuration, with tiny sizes and no dropout. It is saved, loaded by `from_pretrained`,
and split by `parallelize` over four CPU devices: with `fsdp=4`, and with `fsdp=2, tp=2`. It then takes two steps of
AdamW in float32, in training mode, on six rows. Text is padded and has an attention mask. Most models that also
take an image or a sound are given one.

| Compared with plain PyTorch | Bound |
| --- | --- |
| Both losses | {loss} of the loss |
| Each parameter's gradients and change | {own} of the norm, plus {shared} of the norm over all parameters |
| Each buffer | {own} of the norm |

The sweep also checks that every matrix is split over `fsdp`, and some over `tp` too.

In some models, a few roundings of the weights make the CPU itself miss these bounds. There, plait may be off by
four times as much as the CPU is, and in float64 must be within {exact} of the bounds.
{those("is_sensitive")}

In some, `parallelize` finds no pair of projections to split over `tp`, so the sweep passes a `plan` that splits
each weight's first dimension.
{those("needs_plan")}

In some, fewer than half of the parameters get a gradient, since an encoder is frozen or has no input.
{those("is_partly_trained")}

To check a few, name their classes or model types: `python tests/python/model_sweep.py llama BertForMaskedLM`.

## Refused

{errors("refused")}

## Not built

These fail on the plain CPU, in the environment that `make build` sets up.

{errors("not built")}

## Ops on the host

Each ends the graph and copies its operands to the host. `metrics()["host_ops"]` counts them.

{ops("host_ops")}

## Ops on gathered operands

Besides those, these run on whole tensors on every device. `metrics()["gathered_ops"]` counts them.

{ops("gathered_ops")}

## Matching

{by_task}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="classes or model types to run, without writing the page")
    parser.add_argument("--timeout", type=int, default=300, help="seconds for one architecture")
    options = parser.parse_args()
    known = {name: {name, *_model_types(name)} for name in architectures()}
    if unknown := set(options.names).difference(*known.values()):
        parser.error(f"transformers has no {_listing(unknown)} for these tasks")
    results = {}
    for name in (name for name in known if not options.names or known[name] & set(options.names)):
        start = time.monotonic()
        result = results[name] = check_apart(name, options.timeout)
        detail = result.detail[:900] or " ".join(sorted({*result.host_ops, *result.gathered_ops}))
        print(f"{name} ({time.monotonic() - start:.1f} s): {result.kind}", detail, flush=True)
    print(collections.Counter(result.kind for result in results.values()))
    if reason := shortfall(results):
        sys.exit(reason)
    if not options.names:
        (Path(__file__).parents[2] / "docs" / "models.md").write_text(page(results))


if __name__ == "__main__":
    main()
