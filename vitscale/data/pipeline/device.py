"""The last of a sample's way: copied ahead of the step, then augmented and normalised there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vitscale.config import DataConfig
from vitscale.data.pipeline.batches import BadImage, HostBatch
from vitscale.data.pipeline.effects import Effects, Stages, apply_effects
from vitscale.data.pipeline.mixing import Mixes, apply_mixes

# It is given the plain augmentation and the compiled one, and returns the one to call.
Vet = Callable[[Callable[..., Any], Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Batch:
    images: Tensor  # (batch, 3, height, width) normalised float32
    labels: Tensor  # (batch,), or for several classes or values float32 (batch, outputs)
    counted: int  # the leading samples that count; in evaluation the rest are padding
    partner_labels: Tensor | None = None  # like `labels`, when samples are mixed
    mix_weight: Tensor | None = None  # (batch,) the weight of `labels` in the mix
    bad: Sequence[BadImage] = ()
    first: int = 0  # in evaluation, the number of its first sample
    other_views: Sequence[Tensor] = ()  # like `images`, if the objective has several views
    coupled: Any = None  # in training, from the objective's `couple`

    @property
    def views(self) -> list[Tensor]:
        return [self.images, *self.other_views]


def lone_device() -> torch.device:
    """For a command that has no ranks."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def normaliser(config: DataConfig, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Floats up to 255 (batch, height, width, 3) -> (batch, 3, height, width), in place"""
    mean, std = (255 * torch.tensor(values, device=device) for values in (config.mean, config.std))
    return lambda pixels: pixels.sub_(mean).div_(std).permute(0, 3, 1, 2)


def device_batches(
    batches: Iterator[HostBatch],
    config: DataConfig,
    device: torch.device,
    stages: Sequence[Stages | None] = (),  # for each view
    compiles: bool = False,
    vet: Vet | None = None,
) -> Iterator[Batch]:
    normalise = normaliser(config, device)

    def finish(
        pixels: Tensor,
        labels: Tensor,
        mixes: Mixes | None,
        effects: Effects | None,
        stages: Stages | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if effects and stages:
            pixels = apply_effects(pixels, effects, stages)
        if mixes is None:
            return normalise(pixels.float()), None, None
        images, mix_weight = apply_mixes(pixels, mixes)
        return normalise(images), labels[mixes.partner], mix_weight

    compiled: Callable[..., Any] = finish
    if any(stages) and compiles:
        compiled = torch.compile(finish, dynamic=False)
        compiled = vet(finish, compiled) if vet else compiled
    for pixels, labels, counted, mixes, bad, first, effects, others in _copy(batches, device):
        finished = []
        for (view, its_effects), its_stages in zip_longest([(pixels, effects), *others], stages):
            if compiles and its_effects and its_effects.noise is not None:
                torch._dynamo.mark_dynamic(its_effects.noise, 0)
            run = compiled if its_stages else finish
            finished.append(run(view, labels, mixes, its_effects, its_stages))
        (images, partner_labels, mix_weight), *rest = finished
        labels, other_views = labels if mixes is None else labels[:counted], [r[0] for r in rest]
        yield Batch(images, labels, counted, partner_labels, mix_weight, bad, first, other_views)


def _copy(batches: Iterator[HostBatch], device: torch.device) -> Iterator[HostBatch]:
    """One batch ahead and on a stream of its own, so that a copy overlaps the step before it."""
    if device.type != "cuda":
        yield from batches
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        copied = tensor.to(device, non_blocking=True)
        copied.record_stream(computing)  # or the allocator could reuse it while it is read
        return copied

    def send(batch: HostBatch) -> tuple[HostBatch, torch.cuda.Event]:
        with torch.cuda.stream(copying):
            return tree_map_only(Tensor, copy, batch), copying.record_event()

    sending = map(send, batches)
    upcoming = next(sending, None)
    while upcoming:
        (batch, arrived), upcoming = upcoming, next(sending, None)
        computing.wait_event(arrived)
        yield batch
