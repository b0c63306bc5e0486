"""Keeps a contender's processes alive, so that contenders can take turns."""

import multiprocessing
import os
import socket
import statistics
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from contenders import DEVICES, Entry
from workloads import WORKLOADS

WARM_UP_STEPS = 3


def _serve(entry: Entry, workload: str, rank: int, port: int, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    set_up, processes = entry
    torch.set_num_threads(DEVICES // processes)
    if processes > 1:
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(processes)}
        dist.init_process_group("gloo")
    step = set_up(WORKLOADS[workload])
    pipe.send(None)
    while count := pipe.recv():
        results = []
        for _ in range(count):
            start = time.perf_counter()
            loss = step()
            results.append((time.perf_counter() - start, loss))
        pipe.send(results)
    os._exit(0)  # Gloo's threads can abort an orderly exit


class Contender:
    def __init__(self, entry: Entry, workload: str) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        context = multiprocessing.get_context("spawn")
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self._pipes = []
        self._processes = []
        for rank in range(entry[1]):
            ours, theirs = context.Pipe()
            arguments = (entry, workload, rank, port, theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        for pipe in self._pipes:
            pipe.recv()

    def run(self, steps: int) -> None:
        for pipe in self._pipes:
            pipe.send(steps)
        for by_rank in zip(*[pipe.recv() for pipe in self._pipes], strict=True):
            self.seconds.append(max(seconds for seconds, _ in by_rank))
            self.losses.append(statistics.mean(loss for _, loss in by_rank))

    def median(self) -> float:
        return statistics.median(self.seconds[WARM_UP_STEPS:])

    def resident_bytes(self) -> int:
        """The peak of its processes together."""
        lines = [line for p in self._processes for line in Path(f"/proc/{p.pid}/status").read_text().splitlines()]
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.send(0)
        for process in self._processes:
            process.join()
