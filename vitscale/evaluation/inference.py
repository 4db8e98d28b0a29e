"""Forward passes that train nothing: their precision, and their outputs in the samples' order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.config import Config
from vitscale.config.layout import precision_of
from vitscale.data.pipeline.batches import BatchShard, EvalBatches, WholeImages
from vitscale.data.pipeline.device import lone_device
from vitscale.data.pipeline.loader import Loader
from vitscale.data.pipeline.views import ViewsOf, single_view
from vitscale.data.sample import Batch
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.vetting import undecodable_allowed
from vitscale.errors import UserError
from vitscale.evaluation.predicted_boxes import gives_boxes
from vitscale.runtime.launcher import placement

if TYPE_CHECKING:
    from vitscale.engine.world import World

_MICRO_BATCH_SIZE = 64
_DETECTORS_MICRO_BATCH_SIZE = 8  # ViTDet takes about half a GB for each image, in fp32.


@contextmanager
def inference(config: Config, device: torch.device) -> Iterator[str]:
    """Run without gradients in the JSON's precision, and yield its name. Regression needs fp32."""
    in_bf16 = precision_of(config.ds_config, on_gpu=device.type == "cuda") != "fp32"
    in_bf16 &= config.data.task != "regression"
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
        yield "bf16" if in_bf16 else "fp32"


def open_loaders(
    inputs: Mapping[Dataset, ViewsOf | None],
    config: Config,
    world: "World",
    stack: ExitStack,
    micro_batch_size: int | None = None,
) -> dict[Dataset, Loader]:
    """Start a loader over this rank's slice of each set. They end with `stack`."""
    size = micro_batch_size or _micro_batch_size(config)
    loaders = {}
    for samples, views_of in inputs.items():
        batches = _batches(samples, config, BatchShard(world.rank, world.ranks, size, 1), views_of)
        loader = Loader(batches, range(len(batches)), config.data, world.device)
        loaders[samples] = stack.enter_context(loader)
    return loaders


def _micro_batch_size(config: Config) -> int:
    usual = _DETECTORS_MICRO_BATCH_SIZE if gives_boxes(config.model) else _MICRO_BATCH_SIZE
    return config.train.micro_batch_size or usual


def _batches(
    samples: Dataset,
    config: Config,
    shard: BatchShard,
    views_of: ViewsOf | None,
    in_turns: bool = False,
) -> EvalBatches:
    """Return batches of these views' centre crops or, with no views, of one whole image each."""
    if views_of is None:
        return WholeImages(samples, config, shard.rank, shard.ranks, in_turns)
    return EvalBatches(samples, config, shard, views_of, in_turns)


def limit_undecodable(lost: int, total: int, fraction: float | None, where: str) -> None:
    """Raise if all of a set's images are undecodable, or more than data.max_undecodable allows."""
    if lost > (allowed := min(total - 1, undecodable_allowed(total, fraction))):
        raise UserError(
            f"{lost:,} of the {total:,} images of {where} can't be decoded, and "
            f"data.max_undecodable allows {allowed:,}. Convert or remove them, or raise "
            "--data.max_undecodable."
        )


class Outputs(NamedTuple):
    """The results for a run of consecutive samples."""

    samples: Sequence[int]
    columns: list[Any]  # Each is a list or a tensor on the host, with a row for each sample.
    bad: dict[int, str]  # It has the reason for each sample that can't be decoded.


@contextmanager
def launched_world() -> Iterator["World | None"]:
    """Join the launcher's ranks. A lone process gets None, and avoids importing DeepSpeed."""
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
    compute: Callable[[Batch], Sequence[Any]],
    samples: Dataset,
    config: Config,
    world: "World | None",
    views_of: ViewsOf | None = single_view,
) -> Iterator[Outputs]:
    """Yield `compute`'s outputs in the samples' order. All ranks call it, and rank 0 gets all."""
    rank, ranks = (world.rank, world.ranks) if world else (0, 1)
    size = _micro_batch_size(config)
    batches = _batches(samples, config, BatchShard(rank, ranks, size, 1), views_of, in_turns=True)
    data = config.with_data(workers=0).data if len(batches) == 1 else config.data
    with Loader(batches, range(len(batches)), data, device_of(world)) as loader:
        for batch in loader:
            columns = (column[: batch.counted] for column in compute(batch))
            tensors = [each.cpu() if isinstance(each, Tensor) else each for each in columns]
            bad = {image.sample: image.reason for image in batch.bad}
            gathered: list[Any] = [Outputs(batch.samples, tensors, bad)]
            if world and ranks > 1:
                local, gathered = gathered[0], [None] * (ranks if world.is_first else 0)
                dist.gather_object(local, gathered or None, group=world.host_group)
            yield from (each for each in gathered if each.samples)
