"""The command line."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from plait._hardware.description import PRESETS
from plait.checkpoint.files import CheckpointError
from plait.trainer import limits


def _device_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= limits.DEVICES:
        raise argparse.ArgumentTypeError(f"it must be a whole number from 1 to {limits.DEVICES}, but is {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="plait", description="SPMD training for stock PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train a Hugging Face language model",
        usage="plait train CONFIG.toml [--section.key VALUE ...]",
        description="Trains a Hugging Face language model. An option such as --train.steps 50 overrides the file.",
        allow_abbrev=False,
    )
    plan = commands.add_parser(
        "plan",
        help="rank the meshes for a training run, without the cluster",
        usage="plait plan CONFIG.toml --devices N [--hardware NAME] [--configured | --all] [--json] "
        "[--html FILE] [--section.key VALUE ...]",
        description="Compiles the trainer's step for each mesh, and ranks those that fit by estimated time. It "
        "needs no data and no weights. An option such as --train.batch_size 64 overrides the file.",
        allow_abbrev=False,
    )
    for command in (train, plan):
        command.add_argument("config", type=Path, metavar="CONFIG.toml")
    plan.add_argument("--devices", type=_device_count, metavar="N", help="by default, as many as [mesh] has")
    plan.add_argument(
        "--hardware", metavar="NAME", help=f"{', '.join(PRESETS)}, or a TOML file; by default, this machine"
    )
    meshes = plan.add_mutually_exclusive_group()
    meshes.add_argument("--configured", action="store_true", help="only the file's [mesh], with its full report")
    meshes.add_argument("--all", action="store_true", help="compile every mesh, which may take hours")
    plan.add_argument("--json", action="store_true", help="print a list of the meshes that fit, best first")
    plan.add_argument("--html", type=Path, metavar="FILE", help="write the page that explains the best mesh")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, overrides = parser.parse_known_args(arguments)
    command = f"plait {options.command}"
    try:
        from plait.trainer.config import InputError, load_config
        from plait.trainer.loop import train_model
        from plait.trainer.model_size import memory_advice
        from plait.trainer.planner.ranking import Options, plan
        from plait.trainer.report import printable
    except ModuleNotFoundError as error:
        parser.exit(2, f"{command} needs {error.name}. In the checkout, run: pip install '.[train]'\n")
    try:
        config = load_config(options.config, overrides)
        if options.command == "train":
            return 0 if train_model(config) else 128 + signal.SIGTERM
        chosen = Options(
            options.devices, options.hardware, options.configured, options.all, options.json, options.html
        )
        return 0 if plan(config, chosen) else 1
    except (InputError, CheckpointError, OSError) as error:
        print(printable(f"{command}: {error}"), file=sys.stderr)
        return 2
    except torch.OutOfMemoryError as error:
        print(printable(f"{command}: {error}\n{memory_advice(config.train)}"), file=sys.stderr)
        return 1
    except torch.distributed.DistError as error:
        print(printable(f"{command}: {error}"), file=sys.stderr)
        return 1
    except MemoryError:
        print(f"{command}: the host ran out of memory.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
