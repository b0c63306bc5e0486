"""From a dry run's programs to a report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from plait import _C
from plait._hardware.description import Hardware, cluster_of
from plait.explain import wording
from plait.explain.dry_run import DryRun
from plait.explain.estimating import Estimator, StepEstimate
from plait.explain.records import Collective, Event, Finding, MeshLayout, Parameter, Saving, Spec
from plait.explain.report import Report


def make_report(
    title: str,
    dry_run: DryRun,
    hardware: Hardware,
    devices: int,
    meshes: list[_C.Mesh],
    held_bytes: int = 0,
    blames: bool = True,
) -> Report:
    """`held_bytes` is a device's memory as the step begins."""
    estimator = Estimator(hardware, devices, meshes)
    return report_of(title, dry_run, estimator, estimator.step(dry_run.programs, held_bytes), blames)


def report_of(title: str, dry_run: DryRun, estimator: Estimator, step: StepEstimate, blames: bool) -> Report:
    """`step` must have its events. `blames` compiles again for each annotating line."""
    hardware, devices, meshes = estimator.hardware, estimator.devices, estimator.meshes
    cluster, estimates = cluster_of(hardware, devices), [each.figures for each in step.programs]
    # What all stages do is listed for each.
    nodes = [event for each in estimates for event in {event["node"]: event for event in each["events"]}.values()]
    collectives = [_collective(about) for each in estimates for about in each["collectives"]]
    parameters = tuple(_parameters(dry_run, meshes, devices))
    needless = [each for program in dry_run.programs if blames for each in program.needless_annotations(cluster)]
    used = [axis for each in collectives for axis in each.axes] + [a for p in parameters for e in p.spec for a in e]
    return Report(
        title=title,
        refusal=step.refusal,
        findings=(*_needless_annotations(needless), *_gathered_ops(nodes)),
        devices=devices,
        meshes=_layouts(meshes, used),
        peak_bytes=step.peak_bytes,
        bytes_received=step.bytes_received,
        host_bytes=step.host_bytes,
        estimated_seconds=step.seconds,
        hardware=hardware.name,
        collectives=tuple(collectives),
        savings=tuple(_saving(about) for each in estimates for about in each["savings"]),
        parameters=parameters,
        timeline=tuple(_timeline(step)),
        gathered_ops=Counter(node["op"] for node in nodes if node["gathered"] and not node["collective"]),
    )


def _timeline(step: StepEstimate) -> Iterator[Event]:
    """One program after another, each on top of the memory that it does not touch."""
    start = 0.0
    for program in step.programs:
        for event in program.figures["events"]:
            kind = event["collective"]["kind"] if event["collective"] else "none"
            name = event["op"] if kind == "none" else kind
            where = event["module"], event["line"], event["stage"]
            in_use = program.untouched_bytes + event["bytes_in_use"]
            yield Event(
                name, kind != "none", *where, start + event["start"], event["seconds"], in_use, event["bytes_moved"]
            )
        start += program.figures["seconds"]


def _saving(about: dict[str, Any]) -> Saving:
    where = about["op"], about["module"], about["line"]
    return Saving(about["kind"], *where, about["bytes"], about["seconds"], about["tiles"])


def _spec(placement: dict[str, Any]) -> Spec:
    return tuple(map(tuple, placement["spec"]))


def _collective(about: dict[str, Any]) -> Collective:
    what = about["kind"], tuple(about["axes"]), about["bytes"], about["type"]
    specs = _spec(about["source"]), _spec(about["target"])
    return Collective(*what, *specs, about["module"], about["line"], tuple(about["annotations"]))


def _parameters(dry_run: DryRun, meshes: list[_C.Mesh], devices: int) -> Iterator[Parameter]:
    tensors: list[Tensor] = list(dry_run.parameters)
    for tensor, found in zip(tensors, dry_run.shardings_of(tensors, meshes), strict=True):
        if found:
            text = found["sharding"].hlo_iota(devices) or found["sharding"].hlo(devices)
            where = _spec(found), text, found["stage"], found["local_bytes"], found["annotation"]
            yield Parameter(dry_run.parameters[tensor], tuple(tensor.shape), *where)


def _layouts(meshes: list[_C.Mesh], used: list[str]) -> tuple[MeshLayout, ...]:
    """The meshes that gave the axes their names."""
    layouts, unnamed = [], set(used)
    for mesh in meshes:
        names = mesh.names() or [str(axis) for axis in range(len(mesh.shape()))]
        if unnamed.intersection(names):
            layouts.append(MeshLayout(dict(zip(names, mesh.shape(), strict=True)), tuple(mesh.device_ids())))
            unnamed.difference_update(names)
    return tuple(layouts)


def _needless_annotations(found: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    saved: Counter[str] = Counter()
    for each in found:
        saved[each["line"]] += each["bytes_saved"]
    for line, count in saved.most_common():
        message = f"without this annotation a device would receive {wording.size(count)} less, and do no more work."
        yield Finding("needless_annotation", line, count, message)


def _gathered_ops(nodes: Sequence[dict[str, Any]]) -> list[Finding]:
    """The collectives that an op needs come directly before it, and have its line."""
    runs: Counter[tuple[str, str]] = Counter()
    received: Counter[tuple[str, str]] = Counter()
    before: Counter[str] = Counter()
    for node in nodes:
        if node["collective"]:
            before[node["line"]] += node["collective"]["bytes"]
            continue
        if node["gathered"]:
            runs[node["op"], node["line"]] += 1
            received[node["op"], node["line"]] += before[node["line"]]
        before.clear()
    findings = []
    for (op, line), count in received.most_common():
        message = f"{op} has no sharding rule, so every device runs it whole"
        message += f" ({wording.counted(runs[op, line], 'time')}, gathering {wording.size(count)})."
        findings.append(Finding("gathered_op", line, count, message))
    return findings
