"""Describes a cluster to the cost model."""

import dataclasses
import math
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait import _C, _arguments


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A kind of cluster. Rates are a device's in a second, and are what large operations reach in practice."""

    name: str
    #: What tensors may take of one device's memory.
    memory_bytes: int
    devices_per_host: int
    #: Of matrix multiplications in float32, and in 16 bits.
    flops: float
    half_flops: float
    #: Bytes read and written.
    memory_bandwidth: float
    #: Bytes received from devices of the same host, and from other hosts.
    link_bandwidth: float
    network_bandwidth: float
    #: What a GPU may offload to its host's memory, and the bytes that it copies each way between the two.
    host_memory_bytes: int = 128 * 2**30
    host_bandwidth: float = 25.6e9
    #: Seconds for any kernel, any collective within a host, and any between hosts.
    kernel_latency: float = 5e-6
    link_latency: float = 2e-5
    network_latency: float = 5e-5
    has_gpus: bool = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, what = getattr(self, field.name), f"Hardware: {field.name}"
            if field.type is int:
                _arguments.integer(value, what, at_least=0 if field.name == "host_memory_bytes" else 1)
            elif field.type is not float:
                _arguments.instance(value, str if field.name == "name" else bool, what)
            elif isinstance(value, bool) or not isinstance(value, int | float):
                raise TypeError(f"{what} must be a number, but got {value!r}.")
            elif not 0 <= value < math.inf or (value == 0 and not field.name.endswith("latency")):
                raise ValueError(f"{what} must be positive and finite, but got {value}.")

    @staticmethod
    def load(source: str | os.PathLike[str]) -> "Hardware":
        """A preset such as `"h100"`, or a TOML file with these fields. In it, `base = "h100"` supplies the rest."""
        if isinstance(source, str) and source.lower() in PRESETS:
            return PRESETS[source.lower()]
        if not (path := Path(source)).is_file():
            raise ValueError(f"{str(path)!r} is neither a file nor one of the presets {', '.join(PRESETS)}.")
        try:
            return _from_settings({"name": path.stem} | tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {str(error).removeprefix('Hardware: ')}") from None


def _from_settings(settings: dict[str, Any]) -> Hardware:
    fields = {field.name: field for field in dataclasses.fields(Hardware)}
    base = settings.pop("base", None)
    if base is not None and str(base) not in PRESETS:
        raise ValueError(f"base is {base!r}, but the presets are {', '.join(PRESETS)}.")
    if unknown := [key for key in settings if key not in fields]:
        raise ValueError(f"{unknown[0]} is not a setting. They are base, {', '.join(fields)}.")
    given = (dataclasses.asdict(PRESETS[str(base)]) if base else {}) | settings
    if missing := [key for key in fields if key not in given and fields[key].default is dataclasses.MISSING]:
        raise ValueError(
            f'it lacks {", ".join(missing)}. Give them, or a preset for the rest, as in base = "h100".'
        )
    for key in ("memory_bytes", "host_memory_bytes"):
        if isinstance(memory := given.get(key), float) and memory.is_integer():
            given[key] = int(memory)  # TOML reads 80e9 as a float
    return Hardware(**given)


def capped(hardware: Hardware, memory_cap: int | None) -> Hardware:
    memory = min(hardware.memory_bytes, memory_cap or hardware.memory_bytes)
    return dataclasses.replace(hardware, memory_bytes=memory)


def cluster_of(hardware: Hardware, devices: int) -> _C.Cluster:
    rates = {key: value for key, value in vars(hardware).items() if key not in ("name", "devices_per_host")}
    return _C.Cluster(devices=devices, devices_per_host=min(hardware.devices_per_host, devices), **rates)


# Round shares of the makers' peaks. They are the same for every card, and are fitted to no run.
_OF_FLOPS, _OF_BANDWIDTH = 0.7, 0.8
# The rest is for the allocator's gaps, kernels' workspaces and the host.
USABLE_MEMORY = 0.9


def _gpu(name: str, gib: int, tflops: tuple[float, float], gigabytes_a_second: tuple[float, ...]) -> Hardware:
    memory, link, network, host = (_OF_BANDWIDTH * rate * 1e9 for rate in gigabytes_a_second)
    return Hardware(
        name=name,
        memory_bytes=int(USABLE_MEMORY * gib * 2**30),
        devices_per_host=8,
        flops=_OF_FLOPS * tflops[0] * 1e12,
        half_flops=_OF_FLOPS * tflops[1] * 1e12,
        memory_bandwidth=memory,
        link_bandwidth=link,
        network_bandwidth=network,
        host_bandwidth=host,
    )


# Dense float32 and bfloat16; then memory, and one direction of the link, a GPU's share of the network and PCIe.
PRESETS = {
    gpu.name: gpu
    for gpu in (
        _gpu("a100", 80, (19.5, 312), (2039, 300, 25, 32)),
        _gpu("a100-40gb", 40, (19.5, 312), (1555, 300, 25, 32)),
        _gpu("h100", 80, (67, 989), (3350, 450, 50, 64)),
        _gpu("h200", 140, (67, 989), (4800, 450, 50, 64)),
        _gpu("b200", 179, (75, 2250), (7700, 900, 50, 64)),
        _gpu("l40s", 45, (91.6, 362), (864, 32, 12.5, 32)),
    )
}

# A server's core, with Gloo over a common network.
CORE = Hardware(
    name="a CPU core",
    memory_bytes=2**32,
    devices_per_host=1,
    flops=8e10,
    half_flops=2e10,
    memory_bandwidth=1.2e10,
    link_bandwidth=6e9,
    network_bandwidth=1e9,
    host_memory_bytes=0,
    kernel_latency=4e-6,
    link_latency=4e-6,
    network_latency=1e-4,
    has_gpus=False,
)
