"""The command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path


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
    except ModuleNotFoundError as error:
        parser.exit(2, f"plait train needs {error.name}. In the checkout, run: pip install '.[train]'\n")
    try:
        train_model(load_config(options.config, overrides))
    except InputError as error:
        print(f"plait train: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
