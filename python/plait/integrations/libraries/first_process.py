"""Makes new weights equal in all processes, as DDP does, though the script may not have set a seed."""

import contextlib
from collections.abc import Iterator

import torch

from plait import _C


@contextlib.contextmanager
def random_state_of_the_first_process() -> Iterator[None]:
    """Within it, every process draws the host's random numbers of process 0. All of them must enter it."""
    own = torch.get_rng_state()
    text = own.numpy().tobytes().hex()
    first = _C.share_text("initialising new weights", text)[0]
    if first == text:
        yield
        return
    torch.set_rng_state(torch.frombuffer(bytearray.fromhex(first), dtype=torch.uint8))
    try:
        yield
    finally:
        torch.set_rng_state(own)
