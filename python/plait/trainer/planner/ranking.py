"""`plait plan`: estimates the trainer's step on each mesh of a cluster, and says which to use."""

import dataclasses
import json
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from plait._hardware.description import PRESETS, Hardware
from plait._hardware.machine import this_machine
from plait.explain import terminal, wording
from plait.trainer.config import Config, InputError, MeshSection, TrainSection
from plait.trainer.model_size import memory_advice
from plait.trainer.planner.forecast import Forecast, Forecaster
from plait.trainer.planner.meshes import Sizes, candidates
from plait.trainer.planner.search import Ranking, rank
from plait.trainer.planner.warm_step import empty_model
from plait.trainer.report import printable, say
from plait.trainer.toml_files import check_limits

_MAX_SHOWN = 15


@dataclass(frozen=True)
class Options:
    devices: int | None
    hardware: str | None
    configured: bool
    all: bool
    json: bool
    html: Path | None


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
    hardware, report = forecaster.hardware, None
    if options.configured:
        sizes = _configured(config.mesh, devices)
        report = forecaster.report(sizes) if options.html or not options.json else None
        ranking = Ranking([forecaster.of_report(sizes, report) if report else forecaster.forecast(sizes)])
    elif meshes := candidates(model, forecaster.layers, config.train, devices, hardware):
        ranking = rank(forecaster, meshes, options.all)
    else:
        raise InputError(
            f"no mesh of {devices:,} devices gives each a share of {config.train.batch_size:,} rows. Raise "
            "train.batch_size, or use fewer devices."
        )

    fitting = [each for each in ranking.forecasts if each.refusal is None]
    if options.json:
        print(json.dumps([_entry(each, config.train) for each in fitting], indent=2))
    elif report:
        say(f"{dataclasses.replace(report, refusal=None)}\n")  # a refusal goes to stderr, below
    if fitting and not options.json:
        about = f"{type(model).__name__} ({sum(p.numel() for p in model.parameters()):,} parameters)"
        say(f"Estimates for {about} on {wording.counted(devices, 'device')} of {wording.brief(hardware.name)}.")
        say(_table(fitting, ranking, config.train, hardware))
    if ranking.undecided:
        left_out = f"{ranking.undecided:,} of the meshes that were not compiled could " + (
            "be faster" if fitting else "fit"
        )
        print(f"plait plan: {left_out}. --all compiles every mesh, and --configured the file's.", file=sys.stderr)
    nearest = min(ranking.forecasts, key=lambda each: each.peak_bytes)
    if not fitting:
        print(printable(_shortfall(nearest, config.train, hardware, options.configured)), file=sys.stderr)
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
    figures = {key: value for key, value in dataclasses.asdict(forecast).items() if key != "refusal"}
    # No figure is extrapolated, but the key is part of the documented format.
    return figures | {"extrapolated": False, "tokens_per_second_per_device": _tokens_a_second(forecast, train)}


def _table(fitting: list[Forecast], ranking: Ranking, train: TrainSection, hardware: Hardware) -> str:
    shown, tried = fitting[:_MAX_SHOWN], len(ranking.forecasts)
    host = ["Host memory"] if any(each.host_bytes for each in shown) else []
    rows = [["Mesh", "Microbatches", "Step", "Tokens/s a device", "Peak memory", *host, "Received"]]
    for each in shown:
        speed = wording.duration(each.step_seconds), f"{_tokens_a_second(each, train):,.0f}"
        sizes = [each.peak_bytes, *([each.host_bytes] if host else []), each.bytes_received]
        rows.append([wording.mesh(each.mesh), str(each.microbatches), *speed, *map(wording.size, sizes)])
    lines = [
        f"Meshes that fit in {wording.size(hardware.memory_bytes)} a device: {len(fitting)} of {tried} compiled.",
        "",
    ]
    lines += terminal.table(rows, "<".ljust(len(rows[0]), ">"))
    if len(fitting) > _MAX_SHOWN:
        lines.append(f"  and {len(fitting) - _MAX_SHOWN} slower ones, which --json lists")
    if ranking.unpromising:
        lines += [
            "",
            f"A few layers show no gain in {ranking.unpromising:,} other meshes. --all compiles those too.",
        ]
    return "\n".join([*lines, "", "[mesh]", *(f"{axis} = {size}" for axis, size in fitting[0].mesh.items())])


def _shortfall(nearest: Forecast, train: TrainSection, hardware: Hardware, configured: bool) -> str:
    mesh, over = wording.mesh(nearest.mesh), nearest.peak_bytes - hardware.memory_bytes
    start = f"the mesh does not fit: {mesh}" if configured else f"no mesh fits. The nearest ({mesh})"
    needs = f"needs an estimated {wording.size(nearest.peak_bytes)} a device"
    if over > 0:
        needs += (
            f", which is {wording.size(over)} more than the {wording.size(hardware.memory_bytes)} that one may use"
        )
    if nearest.host_bytes:
        needs += f", and {wording.size(nearest.host_bytes)} of its host"
    return f"plait plan: {start} {needs}.\n{nearest.refusal}\n{memory_advice(train)}"
