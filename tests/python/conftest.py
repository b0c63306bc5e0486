import os

import pytest
import torch

import plait

# Only test_gpu.py uses GPUs unasked.
os.environ.setdefault("PLAIT_PLATFORM", "cpu")


@pytest.fixture(autouse=True)
def four_devices():
    """Tests that need another count use `support.in_new_process`."""
    plait.use_spmd(4)
    plait.set_global_mesh(None)
    plait.sync(wait=True)
    plait.reset_metrics()
    torch.manual_seed(0)


@pytest.fixture
def mesh():
    return plait.make_mesh(x=2, y=2)
