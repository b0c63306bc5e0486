"""The command line."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from plait import CheckpointError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="plait", description="SPMD training for stock PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train a Hugging Face language model",
        usage="plait train CONFIG.toml [--section.key VALUE ...]",
        description="Trains a Hugging Face language model. An option such as --train.steps 50 overrides the file.",
        allow_abbrev=False,
    )
    train.add_argument("config", type=Path, metavar="CONFIG.toml")
    options, overrides = parser.parse_known_args(arguments)
    try:
        from plait.trainer.config import InputError, load_config
        from plait.trainer.loop import train_model
        from plait.trainer.report import printable
    except ModuleNotFoundError as error:
        parser.exit(2, f"plait train needs {error.name}. In the checkout, run: pip install '.[train]'\n")
    try:
        finished = train_model(load_config(options.config, overrides))
    except (InputError, CheckpointError, OSError) as error:
        print(printable(f"plait train: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0 if finished else 128 + signal.SIGTERM
