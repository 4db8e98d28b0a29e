"""Micro-batches by number, as uint8 on the host. This is the loader workers' job."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.config.phases import phase_at, phases_of
from vitscale.data.io.images import Picture, Undecodable, decode
from vitscale.data.pipeline.effects import Effects, Stages, split_draws
from vitscale.data.pipeline.mixing import Mixes, PairMix, choose_mix
from vitscale.data.pipeline.photometric import apply_draws
from vitscale.data.pipeline.transforms import evaluation_pixels
from vitscale.data.pipeline.views import Augmentation, Crop, crops_of, views_of
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.sampling import order_of
from vitscale.data.sources.base import Pending
from vitscale.errors import UserError
from vitscale.rng import keyed_seed

_REPLACEMENTS_TRIED = 32


@dataclass(frozen=True)
class BatchShard:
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
    labels: Tensor  # (rows,), or (rows, outputs)
    counted: int  # the leading rows that count; the rest are mixing partners or padding
    mixes: Mixes | None = None
    bad: tuple[BadImage, ...] = ()  # in training another sample has its row; in evaluation, black
    first: int = 0  # in evaluation, the number of its first sample
    effects: Effects | None = None  # what the device is to do to the pixels
    other_views: tuple[tuple[Tensor, Effects | None], ...] = ()  # the pixels and effects of each


class HostBatches(ABC):
    stages: Sequence[Stages | None] = ()  # of each view's effects

    def __init__(self, samples: Dataset, batch_shard: BatchShard) -> None:
        self.samples = samples
        self.batch_shard = batch_shard

    def __getitem__(self, number: int) -> HostBatch:
        return self.begin(number)()

    @abstractmethod
    def begin(self, number: int) -> Callable[[], HostBatch]:
        """Ask for a micro-batch's bytes. What it returns waits for them and makes the batch."""


class TrainBatches(HostBatches):
    """One rank's micro-batches. Number n is micro-step n % accumulation of its step."""

    def __init__(
        self, samples: Dataset, config: Config, batch_shard: BatchShard, on_device: bool = False
    ) -> None:
        """With `on_device`, photometric augmentation is left to the device."""
        super().__init__(samples, batch_shard)
        self.order, augment = order_of(samples, config), config.augment
        self.mixing = bool(augment.mixup or augment.cutmix)
        self._phases = phases_of(config, self.order.steps_per_epoch)
        self._augmentations = {
            phase.steps: [
                Augmentation(v.augment, config.data, v.size) for v in views_of(phase.config)
            ]
            for phase in self._phases
        }
        self.stages = [
            Stages.of(view.config, view.data) if on_device and view.config.is_photometric else None
            for view in self._views_at(0)
        ]

    def begin(self, number: int) -> Callable[[], HostBatch]:
        step, micro_step = divmod(number, self.batch_shard.accumulation)
        epoch, batch_start = self.order.locate(step)
        first = self.batch_shard.first_position(micro_step)
        own = list(range(first, first + self.batch_shard.micro_batch_size))
        outside, mixes = self._pair_up(step, own) if self.mixing else ([], None)

        positions = batch_start + np.array(own + outside)
        samples = self.order.samples_at(epoch, positions)
        seeds = [keyed_seed("augment", self.order.seed, epoch, p) for p in positions.tolist()]
        pending = self.samples.request(samples.tolist())
        return partial(self._make, self._views_at(step), seeds, samples, pending, mixes)

    def _views_at(self, step: int) -> list[Augmentation]:
        return self._augmentations[phase_at(self._phases, step).steps]

    def _make(
        self,
        views: list[Augmentation],
        seeds: list[int],
        samples: np.ndarray,
        pending: list[Pending],
        mixes: Mixes | None,
    ) -> HostBatch:
        rows_of = defaultdict(list)  # a repeated sample is decoded once
        for row, sample in enumerate(samples.tolist()):
            rows_of[sample].append(row)
        crops: dict[int, list[Crop]] = {}
        counted, bad = self.batch_shard.micro_batch_size, []
        for sample, rows in rows_of.items():
            try:
                made = _crops(pending[rows[0]](), views, [seeds[row] for row in rows])
                crops.update(zip(rows, made, strict=True))
            except Undecodable as reason:
                bad += [BadImage(row, sample, str(reason)) for row in rows]
        for image in bad:
            samples[image.row], crops[image.row] = self._replace(views, image, seeds[image.row])

        by_view = zip(*(crops[row] for row in range(len(seeds))), strict=True)
        (pixels, effects), *others = map(_finish, views, self.stages, by_view)
        # A partner from outside is counted where it belongs.
        own_bad = tuple(sorted(image for image in bad if image.row < counted))
        labels = torch.from_numpy(self.samples.targets(samples))
        return HostBatch(pixels, labels, counted, mixes, own_bad, 0, effects, tuple(others))

    def _replace(
        self, views: list[Augmentation], bad: BadImage, seed: int
    ) -> tuple[int, list[Crop]]:
        """A sample drawn by the position's seed, and so the same in every layout."""
        for attempt in range(_REPLACEMENTS_TRIED):
            sample = keyed_seed("replacement", seed, attempt) % len(self.samples)
            with suppress(Undecodable):
                return sample, _crops(self.samples.read(sample), views, [seed])[0]
        raise UserError(
            f"{self.samples.undecodable(bad.sample, bad.reason)} Nor can {_REPLACEMENTS_TRIED} "
            "others that were drawn to replace it. `vitscale check --decode` lists them all."
        )

    def _pair_up(self, step: int, own: list[int]) -> tuple[list[int], Mixes]:
        """Positions 2i and 2i + 1 mix. Also gives the partners that are outside `own`."""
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
        seed, augment = keyed_seed("mix", self.order.seed, step, pair), self._views_at(step)[0]
        return choose_mix(augment.config, augment.size, seed)


class EvalBatches(HostBatches):
    """One rank's part of a set. All ranks have as many batches, as ZeRO-3 needs."""

    def __init__(
        self,
        samples: Dataset,
        config: Config,
        batch_shard: BatchShard,
        all_views: bool = False,
        in_turns: bool = False,
    ) -> None:
        """With `all_views`, the centre crop at the size of each of the objective's views.

        A rank has one slice of the set, unless the ranks take batches `in_turns`.
        """
        super().__init__(samples, batch_shard)
        self.data = config.data
        self.sizes = [v.size for v in views_of(config)] if all_views else [config.model.input_size]
        self.batch_size = size = batch_shard.micro_batch_size
        rank, ranks, whole = batch_shard.rank, batch_shard.ranks, range(len(samples))
        per_rank = -(-len(samples) // ranks)
        self.own = whole[rank * size :] if in_turns else whole[rank * per_rank :][:per_rank]
        self.stride = size * ranks if in_turns else size
        self.count = -(-per_rank // size)

    def __len__(self) -> int:
        return self.count

    def begin(self, number: int) -> Callable[[], HostBatch]:
        own = self.own[number * self.stride :][: self.batch_size]
        return partial(self._make, own, self.samples.request(own))

    def _make(self, own: range, pending: list[Pending]) -> HostBatch:
        # A rank that has run out computes a row that doesn't count.
        pixels = {size: np.zeros((len(own) or 1, *size, 3), np.uint8) for size in self.sizes}
        labels = self.samples.targets(np.array(own or [0]))
        bad = []
        for row, (sample, image) in enumerate(zip(own, pending, strict=True)):
            try:
                picture = decode(image())
            except Undecodable as reason:
                bad.append(BadImage(row, sample, str(reason)))
                continue
            for size, rows in pixels.items():
                rows[row] = evaluation_pixels(picture, size, self.data)
        first, *others = (torch.from_numpy(pixels[size]) for size in self.sizes)
        batch = HostBatch(first, torch.from_numpy(labels), len(own), bad=tuple(bad))
        return batch._replace(
            first=own.start * bool(own), other_views=tuple((o, None) for o in others)
        )


def _crops(image: Picture, views: list[Augmentation], seeds: list[int]) -> list[list[Crop]]:
    """For each seed, one of each view."""
    wanted = [
        (view, keyed_seed("view", seed, number) if number else seed)
        for seed in seeds
        for number, view in enumerate(views)
    ]
    crops = crops_of(image, wanted)
    return [crops[start : start + len(views)] for start in range(0, len(crops), len(views))]


def _finish(
    view: Augmentation, stages: Stages | None, crops: Sequence[Crop]
) -> tuple[Tensor, Effects | None]:
    here, effects = [crop.draws for crop in crops], None
    if stages:
        here, there = map(list, zip(*map(split_draws, here), strict=True))
        effects = Effects.of(there, view.size, erases=bool(view.config.erase))
    pixels = [apply_draws(crop.pixels, draws) for crop, draws in zip(crops, here, strict=True)]
    return torch.from_numpy(np.stack(pixels)), effects
