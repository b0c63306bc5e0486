"""Runs a function in several processes on this machine, with the variables that torchrun would set.

As a script, it is one of those processes: job.py MODULE FUNCTION DEVICES [ARGUMENT ...]
"""

import importlib
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


class Job:
    def __init__(self, function, processes, devices, *arguments, as_torchrun=False, **variables):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"WORLD_SIZE": str(processes), "OMP_NUM_THREADS": "1"}
        command = [
            sys.executable,
            __file__,
            function.__module__,
            function.__name__,
            str(devices),
            *map(str, arguments),
        ]
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "text": True,
            "cwd": Path(__file__).parent,
        }
        if as_torchrun:  # on one host
            variables |= {"LOCAL_WORLD_SIZE": str(processes), "TORCHELASTIC_RUN_ID": "test"}
        ranks = ["RANK", "LOCAL_RANK"] if as_torchrun else ["RANK"]
        self.processes = [
            subprocess.Popen(command, env=os.environ | variables | dict.fromkeys(ranks, str(rank)), **options)
            for rank in range(processes)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.communicate()

    def wait_until_ready(self):
        for process in self.processes:
            lines = []
            while "ready\n" not in lines:
                lines.append(process.stdout.readline())
                assert lines[-1], "".join(lines)

    def finish(self, ranks=None, seconds=200):
        """The exit status and the output of each rank, which must all end by themselves in that time."""
        deadline = time.monotonic() + seconds
        chosen = [self.processes[rank] for rank in ranks or range(len(self.processes))]
        with ThreadPoolExecutor(len(chosen)) as pool:  # a rank whose pipe is full would hold up the others
            outputs = list(pool.map(lambda each: each.communicate(timeout=deadline - time.monotonic())[0], chosen))
        return [(process.returncode, output) for process, output in zip(chosen, outputs, strict=True)]


def run_job(function, processes, devices, *arguments):
    with Job(function, processes, devices, *arguments) as job:
        results = job.finish()
    assert all(status == 0 for status, _ in results), "\n".join(output for _, output in results)


if __name__ == "__main__":
    import signal

    import torch

    import plait

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for its background jobs
    if int(sys.argv[3]):
        plait.use_spmd(int(sys.argv[3]))
    torch.manual_seed(0)
    sys.path.append(str(Path(__file__).parent / "integrations"))
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*sys.argv[4:])
