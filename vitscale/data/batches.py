"""Micro-batches by number, as uint8 on the host. This is the loader workers' job."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.config.phases import phase_at, phases_of
from vitscale.data.augment import Augmentation, View
from vitscale.data.decoding import Undecodable, decode
from vitscale.data.effects import Effects, Stages, split_draws
from vitscale.data.images import evaluation_pixels
from vitscale.data.mixing import Mixes, PairMix, choose_mix
from vitscale.data.order import Order, keyed_seed
from vitscale.data.photometric import apply_draws
from vitscale.data.reading import Pending
from vitscale.data.samples import Samples
from vitscale.errors import UserError

_REPLACEMENTS_TRIED = 32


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


class BadImage(NamedTuple):
    """A sample that could not be decoded."""

    row: int  # in its micro-batch
    sample: int
    reason: str


class HostBatch(NamedTuple):
    pixels: Tensor  # (rows, height, width, 3) uint8
    labels: Tensor  # (rows,)
    counted: int  # the leading rows that count; the rest are mixing partners or padding
    mixes: Mixes | None = None
    bad: tuple[BadImage, ...] = ()  # in training another sample has its row; in evaluation, black
    first: int = 0  # in evaluation, the number of its first sample
    effects: Effects | None = None  # what the device is to do to the pixels


class HostBatches(ABC):
    stages: Stages | None = None  # of the effects, if there are any

    def __init__(self, samples: Samples, share: Share) -> None:
        self.samples = samples
        self.share = share

    def __getitem__(self, number: int) -> HostBatch:
        return self.begin(number)()

    @abstractmethod
    def begin(self, number: int) -> Callable[[], HostBatch]:
        """Ask for a micro-batch's bytes. What it returns waits for them and makes the batch."""


class TrainBatches(HostBatches):
    """One rank's micro-batches. Number n is micro-step n % accumulation of its step."""

    def __init__(
        self, samples: Samples, config: Config, share: Share, on_device: bool = False
    ) -> None:
        """With `on_device`, photometric augmentation is left to the device."""
        super().__init__(samples, share)
        train, augment = config.train, config.augment
        self.order = Order(
            len(samples),
            train.batch_size,
            train.seed,
            config.data.run_length,
            augment.repeats,
        )
        self.mixing = bool(augment.mixup or augment.cutmix)
        self.stages = Stages.of(config) if on_device and augment.is_photometric else None
        self._phases = phases_of(config, self.order.steps_per_epoch)
        sizes = {phase.config.model.input_size for phase in self._phases}
        self._augmentations = {size: Augmentation(augment, config.data, size) for size in sizes}

    def begin(self, number: int) -> Callable[[], HostBatch]:
        step, micro_step = divmod(number, self.share.accumulation)
        epoch, batch_start = self.order.locate(step)
        first = self.share.first_position(micro_step)
        own = list(range(first, first + self.share.micro_batch_size))
        outside, mixes = self._pair_up(step, own) if self.mixing else ([], None)

        positions = batch_start + np.array(own + outside)
        samples = self.order.samples_at(epoch, positions)
        seeds = [keyed_seed("augment", self.order.seed, epoch, p) for p in positions.tolist()]
        pending = self.samples.reader.request(samples.tolist())
        return partial(self._make, self._augmentation(step), seeds, samples, pending, mixes)

    def _augmentation(self, step: int) -> Augmentation:
        return self._augmentations[phase_at(self._phases, step).config.model.input_size]

    def _make(
        self,
        augment: Augmentation,
        seeds: list[int],
        samples: np.ndarray,
        pending: list[Pending],
        mixes: Mixes | None,
    ) -> HostBatch:
        rows_of = defaultdict(list)  # a repeated sample is decoded once
        for row, sample in enumerate(samples.tolist()):
            rows_of[sample].append(row)
        views: dict[int, View] = {}
        counted, bad = self.share.micro_batch_size, []
        for sample, rows in rows_of.items():
            try:
                made = augment.views(pending[rows[0]](), [seeds[row] for row in rows])
                views.update(zip(rows, made, strict=True))
            except Undecodable as reason:
                bad += [BadImage(row, sample, str(reason)) for row in rows]
        for image in bad:
            samples[image.row], views[image.row] = self._replace(augment, image, seeds[image.row])

        pixels, effects = self._finish(augment, [views[row] for row in range(len(seeds))])
        # A partner from outside is counted where it belongs.
        own_bad = sorted(image for image in bad if image.row < counted)
        batch = _host_batch(pixels, self.samples.labels(samples), counted, mixes, own_bad)
        return batch._replace(effects=effects)

    def _finish(
        self, augment: Augmentation, views: list[View]
    ) -> tuple[list[np.ndarray], Effects | None]:
        if self.stages is None:
            return [apply_draws(*view) for view in views], None
        here, there = zip(*(split_draws(view.draws) for view in views), strict=True)
        pixels = [apply_draws(view.pixels, draws) for view, draws in zip(views, here, strict=True)]
        return pixels, Effects.of(there, augment.size, erases=bool(augment.config.erase))

    def _replace(self, augment: Augmentation, bad: BadImage, seed: int) -> tuple[int, View]:
        """A sample drawn by the position's seed, and so the same in every layout."""
        for attempt in range(_REPLACEMENTS_TRIED):
            sample = keyed_seed("replacement", seed, attempt) % len(self.samples)
            with suppress(Undecodable):
                return sample, augment.views(self.samples.read(sample), [seed])[0]
        raise UserError(
            f"{self.samples.undecodable(bad.sample, bad.reason)} Nor can {_REPLACEMENTS_TRIED} "
            "others that were drawn to replace it. `vitscale check --decode` lists them all."
        )

    def _pair_up(self, step: int, own: list[int]) -> tuple[list[int], Mixes]:
        """Positions 2i and 2i + 1 mix. Also gives the partners that lie outside `own`."""
        # The last sample of an odd batch has no partner.
        partners = [p ^ 1 if p ^ 1 < self.order.batch_size else p for p in own]
        outside = [p for p in partners if not own[0] <= p <= own[-1]]
        row = {position: row for row, position in enumerate(own + outside)}
        of_pair = {pair: self._mix(step, pair) for pair in {p // 2 for p in own}}
        chosen = [
            of_pair[p // 2] if p != partner else PairMix()
            for p, partner in zip(own, partners, strict=True)
        ]
        return outside, Mixes(
            partner=torch.tensor([row[p] for p in partners]),
            blend=torch.tensor([mix.blend for mix in chosen]),
            box=torch.tensor([mix.box for mix in chosen]),
        )

    def _mix(self, step: int, pair: int) -> PairMix:
        seed, augment = keyed_seed("mix", self.order.seed, step, pair), self._augmentation(step)
        return choose_mix(augment.config, augment.size, seed)


class EvalBatches(HostBatches):
    """One rank's slice of a set. All ranks have as many batches, as ZeRO-3 needs."""

    def __init__(self, samples: Samples, config: Config, share: Share) -> None:
        super().__init__(samples, share)
        self.data = config.data
        self.size = config.model.input_size
        self.batch_size = share.micro_batch_size
        per_rank = -(-len(samples) // share.ranks)
        self.own = range(len(samples))[share.rank * per_rank : (share.rank + 1) * per_rank]
        self.count = -(-per_rank // self.batch_size)

    def __len__(self) -> int:
        return self.count

    def begin(self, number: int) -> Callable[[], HostBatch]:
        own = self.own[number * self.batch_size : (number + 1) * self.batch_size]
        return partial(self._make, own, self.samples.reader.request(own))

    def _make(self, own: range, pending: list[Pending]) -> HostBatch:
        black = np.zeros((*self.size, 3), np.uint8)
        if not own:  # a rank that has run out computes a row that doesn't count
            return _host_batch([black], np.zeros(1, np.int64), 0, None, [])
        pixels, bad = [], []
        for row, (sample, encoded) in enumerate(zip(own, pending, strict=True)):
            try:
                pixels.append(evaluation_pixels(decode(encoded()), self.size, self.data))
            except Undecodable as reason:
                pixels.append(black)
                bad.append(BadImage(row, sample, str(reason)))
        labels = self.samples.labels(np.array(own))
        return _host_batch(pixels, labels, len(own), None, bad)._replace(first=own.start)


def _host_batch(
    pixels: list[np.ndarray],
    labels: np.ndarray,
    counted: int,
    mixes: Mixes | None,
    bad: list[BadImage],
) -> HostBatch:
    images = torch.from_numpy(np.stack(pixels))
    return HostBatch(images, torch.from_numpy(labels), counted, mixes, tuple(bad))
