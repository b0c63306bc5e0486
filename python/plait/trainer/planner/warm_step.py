"""A dry run of a warm step of the trainer, on devices that are not there."""

import copy
import functools
from typing import Any

import torch

import plait
from plait.explain.dry_run import DryRun
from plait.integrations import hugging_face
from plait.mesh import virtual_mesh
from plait.parallel import placing
from plait.trainer.config import Config, InputError, TrainSection
from plait.trainer.model import build_model, place_model
from plait.trainer.model_size import check_architecture
from plait.trainer.planner.meshes import Sizes
from plait.trainer.step import make_optimizer, train_step
from plait.trainer.tokenizer import ByteTokenizer


class _NoTokenizer(ByteTokenizer):
    base_size = 0


def empty_model(config: Config) -> Any:
    """On `meta`. Of a pretrained model it reads only the configuration."""
    check_architecture(config.model)
    return build_model(config, _NoTokenizer())


@functools.lru_cache(8)
def _ids(rows: int, length: int) -> torch.Tensor:
    """Clones share its one copy on the host."""
    return torch.zeros(rows, length, dtype=torch.int64, device="cpu").to(plait.device())


def dry_run_of_step(template: Any, sizes: Sizes, train: TrainSection, rows: list[int]) -> DryRun:
    """`rows` has the size of each microbatch. The template stays on `meta`."""
    model, mesh = copy.deepcopy(template), virtual_mesh(sizes)
    tokens = plait.ShardingSpec(mesh, (("dp_replicate", "dp_shard"), "cp"))
    ids = [_ids(count, train.seq_len) for count in rows]
    with DryRun(model.modules()) as dry_run, hugging_face.plain_rows():
        placing.to_empty(model)  # a plan needs no initial values, and some initialisers read theirs
        place_model(model, mesh, pretrained=None)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.detach().zero_()
        optimizer = make_optimizer(model)
        plait.prime_optimizer(optimizer)
        dry_run.leave_out_the_past()
        batch = [{key: tokens.apply(part.clone()) for key in ("input_ids", "labels")} for part in ids]
        try:
            results = train_step(model, optimizer, batch, train, step=1)
            dry_run.finish()
        except RuntimeError as error:
            reason = str(error).partition(" Leave that read out")[0].replace("plait.explain", "a plan")
            raise InputError(f"cannot record a step of this model: {reason}") from None
        del results
    return dry_run
