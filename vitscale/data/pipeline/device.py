"""The last stage: batches are copied to the device, then augmented and normalised there."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vitscale.config import DataConfig
from vitscale.data.pipeline.batches import HostBatch
from vitscale.data.pipeline.effects import Effects, Stages, apply_effects
from vitscale.data.pipeline.mixing import Mixes, apply_mixes
from vitscale.data.sample import Batch

# It is given the plain augmentation and the compiled one, and returns the one to call.
Vet = Callable[[Callable[..., Any], Callable[..., Any]], Callable[..., Any]]


def lone_device() -> torch.device:
    """Return the device for a command that runs without ranks."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def normaliser(config: DataConfig, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function that normalises floats up to 255 in place, and puts channels first.

    It takes (batch, height, width, 3) and returns (batch, 3, height, width).
    """
    mean, std = (255 * torch.tensor(values, device=device) for values in (config.mean, config.std))
    return lambda pixels: pixels.sub_(mean).div_(std).permute(0, 3, 1, 2)


def device_batches(
    batches: Iterator[HostBatch],
    config: DataConfig,
    device: torch.device,
    stages: Sequence[Stages | None] = (),  # There is one for each view.
    compiles: bool = False,
    vet: Vet | None = None,
) -> Iterator[Batch]:
    """Turn host batches into normalised, augmented and mixed batches on the device."""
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
    for views, labels, rows, mixes, fields in _copy(batches, device):
        finished = []
        for (pixels, effects), view_stages in zip_longest(views, stages):
            if compiles and effects and effects.noise is not None:
                torch._dynamo.mark_dynamic(effects.noise, 0)
            run = compiled if view_stages else finish
            finished.append(run(pixels, labels, mixes, effects, view_stages))
        _, partner_labels, mix_weight = finished[0]
        yield Batch(
            views=[images for images, _, _ in finished],
            labels=labels if mixes is None else labels[: len(rows.samples)],
            counted=len(rows.samples),
            fields=fields or {},
            samples=rows.samples,
            geometries=rows.geometries,
            partner_labels=partner_labels,
            mix_weight=mix_weight,
            bad=rows.bad,
        )


def plain_batches(batches: Iterator[HostBatch], device: torch.device) -> Iterator[Batch]:
    """Copy host batches to the device, and leave their pixels as uint8."""
    for views, labels, rows, _, fields in _copy(batches, device):
        pixels, samples = [view.pixels for view in views], rows.samples
        yield Batch(
            pixels, labels, len(samples), fields or {}, samples, rows.geometries, bad=rows.bad
        )


def _copy(batches: Iterator[HostBatch], device: torch.device) -> Iterator[HostBatch]:
    """Copy one batch ahead on a separate stream, so that each copy overlaps the step before."""
    if device.type != "cuda":
        yield from batches
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        copied = tensor.to(device, non_blocking=True)
        copied.record_stream(computing)  # Otherwise the allocator could reuse it too early.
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
