"""`plait plan`: estimates the trainer's step on each mesh of a cluster, and says which to use."""

import dataclasses
import json
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import track

from plait._hardware.description import PRESETS, Hardware
from plait._hardware.machine import this_machine
from plait.explain import terminal, wording
from plait.trainer.config import Config, InputError, MeshSection, TrainSection
from plait.trainer.planner.forecast import Forecast, Forecaster
from plait.trainer.planner.meshes import Sizes, candidates, least_bytes
from plait.trainer.planner.warm_step import empty_model
from plait.trainer.report import say
from plait.trainer.toml_files import check_limits

_MAX_SHOWN = 15
# When no mesh can even hold the weights, this many are compiled, to say by how much the nearest misses.
_HOPELESS_TRIES = 12


@dataclass(frozen=True)
class Options:
    devices: int | None
    hardware: str | None
    configured: bool
    json: bool
    html: Path | None


def rank(forecaster: Forecaster, meshes: list[Sizes], hardware: Hardware) -> list[Forecast]:
    """The fastest first. It leaves out the meshes on which the weights alone are too large, unless all are."""
    possible = [m for m in meshes if least_bytes(forecaster.state_bytes, m) <= hardware.memory_bytes]
    if not possible:
        possible = sorted(meshes, key=lambda m: (m["dp_replicate"], m["pp"], m["cp"]))[:_HOPELESS_TRIES]
    console = Console(stderr=True)
    shown = track(possible, "Compiling", console=console, transient=True, disable=not console.is_terminal)
    return sorted(map(forecaster.forecast, shown), key=lambda each: (each.step_seconds, each.peak_bytes))


def plan(config: Config, options: Options) -> bool:
    """Gives whether a mesh fits."""
    devices = options.devices or abs(math.prod(config.mesh.model_dump().values()))
    if options.devices is None and config.mesh.dp_shard == -1:
        raise InputError("mesh.dp_shard is -1, so the number of devices is open. Give --devices.")
    if options.html and (options.html.is_dir() or not options.html.parent.is_dir()):
        raise InputError(f"cannot write {options.html}: it must be a file in a folder that exists.")
    hardware = _hardware(options.hardware, devices)
    os.environ["PLAIT_PLATFORM"] = "cpu"  # only masks are computed
    model = empty_model(config)
    forecaster = Forecaster(model, config.train, hardware)
    report = None
    if options.configured:
        sizes = _configured(config.mesh, devices)
        report = forecaster.report(sizes)
        forecasts = [forecaster.of_report(sizes, report)]
    elif meshes := candidates(model, forecaster.layers, config.train, devices, hardware):
        forecasts = rank(forecaster, meshes, hardware)
    else:
        raise InputError(
            f"no mesh of {devices:,} devices gives each a share of {config.train.batch_size:,} rows. Raise "
            "train.batch_size, or use fewer devices."
        )

    fitting = [each for each in forecasts if each.peak_bytes <= hardware.memory_bytes]
    if options.json:
        print(json.dumps([_entry(each, config.train) for each in fitting], indent=2))
    elif report:
        say(f"{report}\n")
    if fitting and not options.json:
        about = f"{type(model).__name__} ({sum(p.numel() for p in model.parameters()):,} parameters)"
        say(f"Estimates for {about} on {wording.counted(devices, 'device')} of {wording.brief(hardware.name)}.")
        say(_table(fitting, len(forecasts), config.train, hardware))
    nearest = min(forecasts, key=lambda each: each.peak_bytes)
    if not fitting:
        print(_shortfall(nearest, config.train, hardware, options.configured), file=sys.stderr)
    if options.html:
        (report or forecaster.report((fitting or [nearest])[0].mesh)).write_html(options.html)
    return bool(fitting)


def _hardware(source: str | None, devices: int) -> Hardware:
    if source is None:
        return this_machine(devices)
    try:
        if source.lower() not in PRESETS and os.path.isfile(source):
            check_limits(Path(source))
        return Hardware.load(source)
    except ValueError as error:
        raise InputError(f"--hardware: {error}") from None


def _configured(section: MeshSection, devices: int) -> Sizes:
    sizes = section.sizes(devices)
    if (count := math.prod(sizes.values())) != devices:
        raise InputError(f"[mesh] has {wording.counted(count, 'device')}, but --devices is {devices:,}.")
    return sizes


def _tokens_a_second(forecast: Forecast, train: TrainSection) -> float:
    return train.batch_size * train.seq_len / forecast.step_seconds / math.prod(forecast.mesh.values())


def _entry(forecast: Forecast, train: TrainSection) -> dict[str, object]:
    return dataclasses.asdict(forecast) | {"tokens_per_second_per_device": _tokens_a_second(forecast, train)}


def _table(fitting: list[Forecast], tried: int, train: TrainSection, hardware: Hardware) -> str:
    rows = [["Mesh", "Microbatches", "Step", "Tokens/s a device", "Peak memory", "Received"]]
    for each in fitting[:_MAX_SHOWN]:
        speed = wording.duration(each.step_seconds), f"{_tokens_a_second(each, train):,.0f}"
        sizes = wording.size(each.peak_bytes), wording.size(each.bytes_received)
        rows.append([wording.mesh(each.mesh), str(each.microbatches), *speed, *sizes])
    lines = [
        f"Meshes that fit in {wording.size(hardware.memory_bytes)} a device: {len(fitting)} of {tried} compiled.",
        "",
    ]
    lines += terminal.table(rows, "<>>>>>")
    if len(fitting) > _MAX_SHOWN:
        lines.append(f"  and {len(fitting) - _MAX_SHOWN} slower ones, which --json lists")
    if any(each.extrapolated for each in fitting):
        lines += [
            "",
            "The figures come from a few layers. --configured compiles all of them, for the mesh in the file.",
        ]
    return "\n".join([*lines, "", "[mesh]", *(f"{axis} = {size}" for axis, size in fitting[0].mesh.items())])


def _shortfall(nearest: Forecast, train: TrainSection, hardware: Hardware, configured: bool) -> str:
    remedies = ["more devices", "a smaller train.batch_size or more train.microbatches"]
    remedies += [] if train.activation_checkpointing else ["train.activation_checkpointing = true"]
    remedies += [] if train.dtype == "bfloat16" else ['train.dtype = "bfloat16"']
    mesh, over = wording.mesh(nearest.mesh), wording.size(nearest.peak_bytes - hardware.memory_bytes)
    start = f"the mesh does not fit: {mesh}" if configured else f"no mesh fits. The nearest ({mesh})"
    return (
        f"plait plan: {start} needs an estimated {wording.size(nearest.peak_bytes)} a device, which is {over} more "
        f"than the {wording.size(hardware.memory_bytes)} that one has. Try {', or '.join(remedies)}."
    )
