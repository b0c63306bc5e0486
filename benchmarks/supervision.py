"""An object in a process of its own, whose crash or hang is an exception for its caller."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class ProcessFailure(Exception):
    """Its first line is a summary."""


def _serve(make: Callable[[], object], pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    try:
        served = make()
        while True:
            pipe.send((getattr(served, pipe.recv())(), None))
    except EOFError:
        pass
    except Exception as error:
        frames = "".join(traceback.format_tb(error.__traceback__)[-8:])
        pipe.send((None, f"{type(error).__name__}: {str(error)[:1500]}\n{frames}"))
    sys.stdout.flush()
    os._exit(1)  # an orderly exit would wait for the GPU


class Supervised:
    def __init__(self, make: Callable[[], object], start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self._pipe, theirs = context.Pipe()
        # Not a daemon, as those may not start Inductor's workers.
        self._process = context.Process(target=_serve, args=(make, theirs))
        self._process.start()
        theirs.close()

    def call(self, method: str, seconds: float) -> Any:
        """After a failure, the process is gone."""
        try:
            if not self._pipe.poll():  # or else making the object has failed
                self._pipe.send(method)
            if self._pipe.poll(seconds):
                result, error = self._pipe.recv()
            else:
                os.kill(self._process.pid, signal.SIGUSR1)  # prints its threads' stacks
                self._process.join(0.5)
                error = f"{method} took more than {seconds:g} s"
        except (EOFError, OSError):
            self._process.join(5)
            error = f"the process ended in {method}, with status {self._process.exitcode}"
        if error is not None:
            self.close()
            raise ProcessFailure(error.strip())
        return result

    def close(self) -> None:
        """Waits until the process has given its memory back."""
        self._process.kill()
        self._process.join(30)
