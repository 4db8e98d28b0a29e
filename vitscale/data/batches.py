"""Micro-batches by number, as uint8 on the host. This is the loader workers' job."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.data.augment import Augmentation
from vitscale.data.images import center_crop
from vitscale.data.mixing import Mixes, PairMix, choose_mix
from vitscale.data.order import Order, keyed_seed
from vitscale.data.samples import Samples


@dataclass(frozen=True)
class Share:
    """The part of each global batch that one rank takes."""

    rank: int
    ranks: int
    micro_batch_size: int
    accumulation: int

    def first_position(self, micro_step: int) -> int:
        """Where one of this rank's micro-batches starts in the global batch."""
        return (self.rank * self.accumulation + micro_step) * self.micro_batch_size


class HostBatch(NamedTuple):
    pixels: Tensor  # (rows, size, size, 3) uint8
    labels: Tensor  # (rows,)
    counted: int  # the leading rows that count; the rest are mixing partners or padding
    mixes: Mixes | None = None


class HostBatches(Protocol):
    def __getitem__(self, number: int) -> HostBatch: ...


class TrainBatches:
    """One rank's micro-batches. Number n is micro-step n % accumulation of its step."""

    def __init__(self, samples: Samples, config: Config, share: Share) -> None:
        self.samples = samples
        self.share = share
        self.order = Order(len(samples), config.train.batch_size, config.train.seed)
        self.augment = Augmentation(config.augment, config.data, config.model.image_size)
        self.mixing = bool(config.augment.mixup or config.augment.cutmix)

    def __getitem__(self, number: int) -> HostBatch:
        step, micro_step = divmod(number, self.share.accumulation)
        epoch, batch_start = self.order.locate(step)
        first = self.share.first_position(micro_step)
        own = list(range(first, first + self.share.micro_batch_size))
        outside, mixes = self._pair_up(step, own) if self.mixing else ([], None)

        positions = batch_start + np.array(own + outside)
        samples = self.order.samples_at(epoch, positions)
        pixels = [
            self.augment(
                partial(self.samples.image, sample),
                keyed_seed("augment", self.order.seed, epoch, position),
            )
            for sample, position in zip(samples, positions, strict=True)
        ]
        return _host_batch(pixels, self.samples.labels(samples), len(own), mixes)

    def _pair_up(self, step: int, own: list[int]) -> tuple[list[int], Mixes]:
        """Positions 2i and 2i + 1 mix. Also gives the partners that lie outside `own`."""
        # The last sample of an odd batch has no partner.
        partners = [p ^ 1 if p ^ 1 < self.order.batch_size else p for p in own]
        outside = [p for p in partners if not own[0] <= p <= own[-1]]
        row = {position: row for row, position in enumerate(own + outside)}
        chosen = [
            self._mix(step, p // 2) if p != partner else PairMix()
            for p, partner in zip(own, partners, strict=True)
        ]
        return outside, Mixes(
            partner=torch.tensor([row[p] for p in partners]),
            blend=torch.tensor([mix.blend for mix in chosen]),
            box=torch.tensor([mix.box for mix in chosen]),
        )

    def _mix(self, step: int, pair: int) -> PairMix:
        seed = keyed_seed("mix", self.order.seed, step, pair)
        return choose_mix(self.augment.config, self.augment.size, seed)


class EvalBatches:
    """One rank's slice of a set. All ranks have as many batches, as ZeRO-3 needs."""

    def __init__(self, samples: Samples, config: Config, share: Share) -> None:
        self.samples = samples
        self.data = config.data
        self.size = config.model.image_size
        self.batch_size = share.micro_batch_size
        per_rank = -(-len(samples) // share.ranks)
        self.own = range(len(samples))[share.rank * per_rank : (share.rank + 1) * per_rank]
        self.count = -(-per_rank // self.batch_size)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> HostBatch:
        own = self.own[number * self.batch_size : (number + 1) * self.batch_size]
        samples = np.array(own or [0])  # a rank that has run out computes one that doesn't count
        crop = (self.size, self.data.center_crop, self.data.interpolation)
        pixels = [center_crop(self.samples.image(sample), *crop) for sample in samples]
        return _host_batch(pixels, self.samples.labels(samples), len(own))


def _host_batch(
    pixels: list[np.ndarray], labels: np.ndarray, counted: int, mixes: Mixes | None = None
) -> HostBatch:
    return HostBatch(torch.from_numpy(np.stack(pixels)), torch.from_numpy(labels), counted, mixes)
