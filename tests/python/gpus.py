"""Starts plait on this machine's GPUs or, where there are none, on the two of tests/cpp/mock_cuda."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import plait
from plait import _processes

REAL = torch.cuda.is_available()
MOCK_FOLDER = Path(__file__).parents[2] / "build" / "tests" / "cpp"
# The mock cannot stand beside a CUDA build's own kernels.
AVAILABLE = REAL or (not torch.backends.cuda.is_built() and any(MOCK_FOLDER.glob("mock_cuda*")))


def start(devices, own_gpus=False):
    """With `own_gpus`, the mock says that no two devices share one, so that its NCCL is used."""
    os.environ |= {"PLAIT_PLATFORM": "cuda", "LOCAL_RANK": os.environ.get("RANK", "0")}
    if not REAL:
        sys.path.append(str(MOCK_FOLDER))
        import mock_cuda

        _processes._gpu_identity = lambda gpu: f"{os.getpid()}:{gpu}" if own_gpus else str(gpu)
        _processes._nccl = lambda store, gpu, *place: mock_cuda.nccl(dist.ProcessGroupGloo(store, *place))
    plait.use_spmd(devices)
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
