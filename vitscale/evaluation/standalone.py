"""The loader and the precision of forward passes that train nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vitscale.config import Config
from vitscale.config.layout import precision_of
from vitscale.data.batches import EvalBatches, Share
from vitscale.data.loader import Loader
from vitscale.data.samples import Samples
from vitscale.engine.world import World

_MICRO_BATCH_SIZE = 64


def evaluation_loader(
    samples: Samples, config: Config, world: World, share: Share | None = None
) -> Loader:
    """Over this rank's slice of `samples`."""
    size = config.train.micro_batch_size or _MICRO_BATCH_SIZE
    batches = EvalBatches(samples, config, share or Share(world.rank, world.ranks, size, 1))
    return Loader(batches, range(len(batches)), config.data, world.device)


@contextmanager
def inference(config: Config, world: World) -> Iterator[str]:
    """In the precision of the DeepSpeed JSON, which it names."""
    in_bf16 = precision_of(config.ds_config, on_gpu=world.device.type == "cuda") != "fp32"
    with torch.no_grad(), torch.autocast(world.device.type, torch.bfloat16, enabled=in_bf16):
        yield "bf16" if in_bf16 else "fp32"
