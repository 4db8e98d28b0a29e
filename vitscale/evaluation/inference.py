"""Forward passes that train nothing: their precision, and their outputs in the samples' order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.config import Config
from vitscale.config.layout import precision_of
from vitscale.data.pipeline.batches import BatchShard, EvalBatches
from vitscale.data.pipeline.device import lone_device
from vitscale.data.pipeline.loader import Loader
from vitscale.data.sets.dataset import Dataset
from vitscale.runtime.launcher import placement

if TYPE_CHECKING:
    from vitscale.engine.world import World

MICRO_BATCH_SIZE = 64


@contextmanager
def inference(config: Config, device: torch.device) -> Iterator[str]:
    """In the DeepSpeed JSON's precision, which it names. bf16 has too few digits for values."""
    in_bf16 = precision_of(config.ds_config, on_gpu=device.type == "cuda") != "fp32"
    in_bf16 &= config.data.task != "regression"
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
        yield "bf16" if in_bf16 else "fp32"


class Outputs(NamedTuple):
    """Of neighbouring samples."""

    samples: range
    tensors: list[Tensor]  # on the host, a row for each sample
    bad: dict[int, str]  # why a sample can't be decoded


@contextmanager
def launched_world() -> Iterator["World | None"]:
    """A lone process needs none, and so is spared the import of DeepSpeed."""
    if placement().ranks == 1:
        yield None
        return
    from vitscale.engine.world import join_world, leave_world

    yield (world := join_world())
    dist.barrier(world.host_group)
    leave_world()


def device_of(world: "World | None") -> torch.device:
    return world.device if world else lone_device()


def in_order(
    compute: Callable[[Tensor], Sequence[Tensor]],
    samples: Dataset,
    config: Config,
    world: "World | None",
) -> Iterator[Outputs]:
    """All ranks go through it together, and rank 0 gets all. Without a world it works alone."""
    rank, ranks = (world.rank, world.ranks) if world else (0, 1)
    size = config.train.micro_batch_size or MICRO_BATCH_SIZE
    batches = EvalBatches(samples, config, BatchShard(rank, ranks, size, 1), in_turns=True)
    data = config.with_data(workers=0).data if len(batches) == 1 else config.data
    with Loader(batches, range(len(batches)), data, device_of(world)) as loader:
        for batch in loader:
            tensors = [each[: batch.counted].cpu() for each in compute(batch.images)]
            bad = {image.sample: image.reason for image in batch.bad}
            found: list[Any] = [
                Outputs(range(batch.first, batch.first + batch.counted), tensors, bad)
            ]
            if world and ranks > 1:
                own, found = found[0], [None] * (ranks if world.is_first else 0)
                dist.gather_object(own, found or None, group=world.host_group)
            yield from (each for each in found if each.samples)
