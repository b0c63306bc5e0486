"""Starts plait on this machine's GPUs or, where there are none, on the two of tests/cpp/mock_cuda."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import plait
from plait import _processes
from support import in_new_process

REAL = torch.cuda.is_available()
MOCK_FOLDER = Path(__file__).parents[2] / "build" / "tests" / "cpp"
# The mock cannot stand beside a CUDA build's own kernels.
AVAILABLE = REAL or (not torch.backends.cuda.is_built() and any(MOCK_FOLDER.glob("mock_cuda*")))
# The tests' XDG_CACHE_HOME, so that they share compiled kernels and leave the user's cache alone.
CACHE_FOLDER = MOCK_FOLDER.parents[1].absolute() / "kernel_cache"
NEEDED = pytest.mark.skipif(not AVAILABLE, reason="needs a GPU, or the mock that `make test` builds")


@functools.cache
def mock():
    """The mock's module. It stays in the process for good, so call this only in a new one."""
    sys.path.append(str(MOCK_FOLDER))
    import mock_cuda

    ctypes.CDLL(mock_cuda.__file__, ctypes.RTLD_GLOBAL)  # where plait looks first for the driver and NVRTC
    return mock_cuda


def start(devices, own_gpus=False, cache=CACHE_FOLDER):
    """With `own_gpus`, the mock says that no two devices share one, so that its NCCL is used."""
    os.environ |= {"PLAIT_PLATFORM": "cuda", "LOCAL_RANK": os.environ.get("RANK", "0")}
    os.environ["XDG_CACHE_HOME"] = str(cache)
    if not REAL:
        mock_cuda = mock()
        _processes._gpu_identity = lambda gpu: f"{os.getpid()}:{gpu}" if own_gpus else str(gpu)
        _processes._nccl = lambda store, gpu, *place: mock_cuda.nccl(dist.ProcessGroupGloo(store, *place))
    plait.use_spmd(devices)
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)


def _start_and_call(devices, cache, function, *arguments):
    start(devices, cache=cache)
    return function(*arguments)


def on_gpus(function, *arguments, devices=4, cache=CACHE_FOLDER):
    return in_new_process(None, _start_and_call, devices, cache, function, *arguments)
