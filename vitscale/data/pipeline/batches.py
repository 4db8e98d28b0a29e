"""Micro-batches by number, as uint8 on the host. This is the loader workers' job."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitscale.config import Config
from vitscale.config.model import Size
from vitscale.config.phases import phase_at, phases_of
from vitscale.data.io.images import MAX_PIXELS, Picture, Undecodable, decode, size_and_orientation
from vitscale.data.pipeline.effects import Effects, Stages, split_draws
from vitscale.data.pipeline.fields import FieldRows
from vitscale.data.pipeline.mixing import Mixes, PairMix, choose_mix
from vitscale.data.pipeline.photometric import apply_draws
from vitscale.data.pipeline.transforms import centre_crop, evaluation_view, zoomed_size
from vitscale.data.pipeline.views import Augmentation, Crop, Order, ViewsOf, crops_of, single_view
from vitscale.data.sample import BadImage, Geometry
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.sampling import order_of
from vitscale.data.sources.base import Pending
from vitscale.errors import UserError
from vitscale.rng import keyed_seed

_REPLACEMENTS_TRIED = 32
_MOST_RESIZED_PIXELS = 4 * MAX_PIXELS


@dataclass(frozen=True)
class BatchShard:
    """The part of each global batch that one rank takes."""

    rank: int
    ranks: int
    micro_batch_size: int
    accumulation: int

    def first_position(self, micro_step: int) -> int:
        """Return where one of this rank's micro-batches starts in the global batch."""
        return (self.rank * self.accumulation + micro_step) * self.micro_batch_size


class HostView(NamedTuple):
    pixels: Tensor  # They are uint8 (rows, height, width, 3).
    effects: Effects | None = None  # The device is to apply these.


@dataclass(frozen=True)
class Rows:
    """The facts that stay on the host. It isn't a tuple, so nothing searches it for tensors."""

    samples: Sequence[int]  # These count. Later rows are mixing partners or padding.
    geometries: Sequence[Geometry | None] = ()
    bad: Sequence[BadImage] = ()  # Training replaces these rows. Evaluation leaves them black.


class HostBatch(NamedTuple):
    views: tuple[HostView, ...]
    labels: Tensor  # They are (rows,) or (rows, outputs).
    rows: Rows
    mixes: Mixes | None = None
    fields: dict[str, Any] | None = None

    @property
    def pixels(self) -> Tensor:
        """The first view's pixels."""
        return self.views[0].pixels

    def with_pixels(self, pixels: Tensor) -> "HostBatch":
        return self._replace(views=(self.views[0]._replace(pixels=pixels), *self.views[1:]))


class HostBatches(ABC):
    stages: Sequence[Stages | None] = ()  # Each view's effects have these stages on the device.
    stays_uint8 = False  # If true, the device gets the pixels as they are.
    most_workers: int | None = None

    def __init__(self, samples: Dataset, batch_shard: BatchShard) -> None:
        self.samples = samples
        self.batch_shard = batch_shard

    def __getitem__(self, number: int) -> HostBatch:
        return self.begin(number)()

    @abstractmethod
    def begin(self, number: int) -> Callable[[], HostBatch]:
        """Start fetching a micro-batch. Return a function that waits for it and builds it."""


class TrainBatches(HostBatches):
    """One rank's micro-batches. Number n is micro-step n % accumulation of its step."""

    def __init__(
        self,
        samples: Dataset,
        config: Config,
        batch_shard: BatchShard,
        on_device: bool = False,
        views_of: ViewsOf = single_view,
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
        inside = list(range(first, first + self.batch_shard.micro_batch_size))
        outside, mixes = self._pair_up(step, inside) if self.mixing else ([], None)

        positions = batch_start + np.array(inside + outside)
        samples = self.order.samples_at(epoch, positions)
        seeds = [keyed_seed("augment", self.order.seed, epoch, p) for p in positions.tolist()]
        pending = self.samples.request(samples.tolist())
        fields = FieldRows(self.samples, samples.tolist())
        return partial(self._make, self._views_at(step), seeds, samples, pending, fields, mixes)

    def _views_at(self, step: int) -> list[Augmentation]:
        return self._augmentations[phase_at(self._phases, step).steps]

    def _make(
        self,
        views: list[Augmentation],
        seeds: list[int],
        samples: np.ndarray,
        pending: list[Pending],
        fields: FieldRows,
        mixes: Mixes | None,
    ) -> HostBatch:
        rows_of = defaultdict(list)  # A repeated sample is decoded once.
        for row, sample in enumerate(samples.tolist()):
            rows_of[sample].append(row)
        crops: dict[int, list[Crop]] = {}
        counted, bad = self.batch_shard.micro_batch_size, []
        for sample, rows in rows_of.items():
            try:
                made = self._crops(pending[rows[0]](), views, {r: seeds[r] for r in rows}, fields)
                crops.update(zip(rows, made, strict=True))
            except Undecodable as reason:
                bad += [BadImage(row, sample, str(reason)) for row in rows]
        for image in bad:
            row = image.row
            samples[row], crops[row] = self._replace(views, image, seeds[row], fields)

        by_view = list(zip(*(crops[row] for row in range(len(seeds))), strict=True))
        geometries = (
            [crop.geometry for crop in by_view[0][:counted]] if self.samples.spec.fields else []
        )
        # A mixing partner from outside is reported by the micro-batch that it belongs to.
        counted_bad = sorted(image for image in bad if image.row < counted)
        return HostBatch(
            views=tuple(map(_finish, views, self.stages, by_view)),
            labels=torch.from_numpy(self.samples.targets(samples)),
            rows=Rows(samples[:counted].tolist(), geometries, counted_bad),
            mixes=mixes,
            fields=fields.collate(geometries, seeds),
        )

    def _crops(
        self, image: Picture, views: list[Augmentation], seeds: dict[int, int], fields: FieldRows
    ) -> list[list[Crop]]:
        """Return a crop of each view for each of these rows, given their seeds."""
        header = _header(image) if self.samples.spec.fields else {}

        def accepts(row: int, geometry: Geometry) -> bool:
            return fields.accept(row, geometry._replace(**header))

        orders = []
        for row, seed in seeds.items():
            fields.require(row)
            orders.append(Order(views[0], seed, partial(accepts, row) if header else None))
            orders += [Order(v, keyed_seed("view", seed, n)) for n, v in enumerate(views[1:], 1)]
        crops = crops_of(image, orders)
        if header:
            crops = [
                c._replace(geometry=c.geometry and c.geometry._replace(**header)) for c in crops
            ]
        return [crops[start : start + len(views)] for start in range(0, len(crops), len(views))]

    def _replace(
        self, views: list[Augmentation], bad: BadImage, seed: int, fields: FieldRows
    ) -> tuple[int, list[Crop]]:
        """Draw a replacement for a bad image by its position's seed, so that all layouts agree."""
        for attempt in range(_REPLACEMENTS_TRIED):
            sample = keyed_seed("replacement", seed, attempt) % len(self.samples)
            fields.replace(bad.row, sample)
            with suppress(Undecodable):
                image = self.samples.read(sample)
                return sample, self._crops(image, views, {bad.row: seed}, fields)[0]
        raise UserError(
            f"{self.samples.undecodable(bad.sample, bad.reason)} Nor can {_REPLACEMENTS_TRIED} "
            "others that were drawn to replace it. `vitscale check --decode` lists them all."
        )

    def _pair_up(self, step: int, inside: list[int]) -> tuple[list[int], Mixes]:
        """Pair positions 2i and 2i + 1. Return the partners not among `inside`, and the mixes."""
        # The last sample of an odd batch has no partner.
        partners = [p ^ 1 if p ^ 1 < self.order.batch_size else p for p in inside]
        outside = [p for p in partners if not inside[0] <= p <= inside[-1]]
        row = {position: row for row, position in enumerate(inside + outside)}
        of_pair = {pair: self._mix(step, pair) for pair in {p // 2 for p in inside}}
        chosen = [
            of_pair[p // 2] if p != partner else PairMix()
            for p, partner in zip(inside, partners, strict=True)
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
        views_of: ViewsOf = single_view,
        in_turns: bool = False,
    ) -> None:
        """Each view is the centre crop at its size.

        A rank has one slice of the set, unless the ranks take batches `in_turns`.
        """
        super().__init__(samples, batch_shard)
        self.data = config.data
        self._needs_geometry = bool(samples.spec.fields or config.model.head)
        self.sizes = [view.size for view in views_of(config)]
        self.batch_size = size = batch_shard.micro_batch_size
        rank, ranks, whole = batch_shard.rank, batch_shard.ranks, range(len(samples))
        per_rank = -(-len(samples) // ranks)
        self.part = whole[rank * size :] if in_turns else whole[rank * per_rank :][:per_rank]
        self.stride = size * ranks if in_turns else size
        self.count = -(-per_rank // size)

    def __len__(self) -> int:
        return self.count

    def begin(self, number: int) -> Callable[[], HostBatch]:
        samples = self.part[number * self.stride :][: self.batch_size]
        pending = self.samples.request(samples)
        return partial(self._make, samples, pending, FieldRows(self.samples, samples))

    def _make(self, samples: range, pending: list[Pending], fields: FieldRows) -> HostBatch:
        # A rank that has run out of samples computes one row that doesn't count.
        count, bad = len(samples) or 1, []
        pixels = {size: np.zeros((count, *size, 3), np.uint8) for size in self.sizes}
        geometries: list[Geometry | None] = [None] * count
        for row, (sample, read) in enumerate(zip(samples, pending, strict=True)):
            try:
                fields.require(row)
                views, geometries[row] = self._views(read())
            except Undecodable as reason:
                bad.append(BadImage(row, sample, str(reason)))
                continue
            for size, view in views.items():
                pixels[size][row] = view
        if not self._needs_geometry:
            geometries = []
        for row in (row for row, geometry in enumerate(geometries) if geometry is None):
            stand_in, geometries[row] = self._stand_in
            fields.replace(row, stand_in)
        return HostBatch(
            views=tuple(HostView(torch.from_numpy(pixels[size])) for size in self.sizes),
            labels=torch.from_numpy(self.samples.targets(np.array(samples or [0]))),
            rows=Rows(samples, geometries, bad),
            fields=fields.collate(geometries),
        )

    def _views(self, image: Picture) -> tuple[dict[Size, np.ndarray], Geometry]:
        """Return the pixels at each size, and the first view's geometry."""
        header = _header(image) if self._needs_geometry else {}
        picture = decode(image)
        made = {size: evaluation_view(picture, size, self.data) for size in set(self.sizes)}
        geometry = made[self.sizes[0]][1]._replace(**header)
        return {size: pixels for size, (pixels, _) in made.items()}, geometry

    @cached_property
    def _stand_in(self) -> tuple[int, Geometry]:
        """A sample whose fields fill the rows that have no image, so that all rows are valid."""
        for sample in range(len(self.samples)):
            with suppress(Undecodable):
                FieldRows(self.samples, [sample]).require(0)
                return sample, self._views(self.samples.read(sample))[1]
        return 0, centre_crop(*self.sizes[0][::-1], self.sizes[0], self.data)  # None decodes.


class WholeImages(EvalBatches):
    """One uncropped image a batch, resized to each of eval.scales. Its fields keep their size."""

    stays_uint8 = True  # A large image is normalised a window at a time.
    most_workers = 2  # Each holds several images in shared memory, and they may be huge.

    def __init__(
        self, samples: Dataset, config: Config, rank: int, ranks: int, in_turns: bool = False
    ) -> None:
        super().__init__(samples, config, BatchShard(rank, ranks, 1, 1), in_turns=in_turns)
        self._scales = config.eval.scales

    def _make(self, samples: range, pending: list[Pending], fields: FieldRows) -> HostBatch:
        views, bad = [np.zeros((1, 1, 3), np.uint8)], []
        geometries: list[Geometry] = []  # A batch without an image has no fields either.
        try:
            for read in pending:
                header, picture = _header(image := read()), decode(image)
                size, views = header["source_size"], self._resized(picture, samples[0])
                whole = Geometry(size, size, (0, 0, *picture.size), size, (0, 0), size)
                geometries = [whole._replace(**header)]
        except Undecodable as reason:
            bad.append(BadImage(0, samples[0], str(reason)))
        return HostBatch(
            views=tuple(HostView(torch.from_numpy(view[None])) for view in views),
            labels=torch.from_numpy(self.samples.targets(np.array(samples or [0]))),
            rows=Rows(samples, geometries, bad),
            fields=fields.collate(geometries) if geometries else None,
        )

    def _resized(self, picture: Image.Image, sample: int) -> list[np.ndarray]:
        sizes = [zoomed_size(*picture.size, self.sizes[0], self.data, s) for s in self._scales]
        if any(height * width > _MOST_RESIZED_PIXELS for height, width in sizes):
            raise UserError(
                f"{self.samples.key(sample)} would be resized to over {_MOST_RESIZED_PIXELS:,} "
                "pixels. Lower data.short_side or eval.scales."
            )
        how = Image.Resampling[self.data.interpolation.upper()]
        return [
            np.array(picture if s == picture.size[::-1] else picture.resize(s[::-1], how))
            for s in sizes
        ]


def _header(image: Picture) -> dict[str, Any]:
    """Return the parts of a geometry that only the image's header knows."""
    size, orientation = size_and_orientation(image)
    return {"source_size": size, "orientation": orientation}


def _finish(view: Augmentation, stages: Stages | None, crops: Sequence[Crop]) -> HostView:
    """Stack the crops, with the photometric augmentation that isn't left to the device."""
    here, effects = [crop.draws for crop in crops], None
    if stages:
        here, there = map(list, zip(*map(split_draws, here), strict=True))
        effects = Effects.of(there, view.size, erases=bool(view.config.erase))
    pixels = [apply_draws(crop.pixels, draws) for crop, draws in zip(crops, here, strict=True)]
    return HostView(torch.from_numpy(np.stack(pixels)), effects)
