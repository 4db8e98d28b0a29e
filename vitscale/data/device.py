"""The last of a sample's way: copied ahead of the step, then mixed and normalised there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitscale.config import DataConfig
from vitscale.data.batches import BadImage, HostBatch
from vitscale.data.mixing import Mixes, apply_mixes


@dataclass(frozen=True)
class Batch:
    images: Tensor  # (batch, 3, height, width) normalised float32
    labels: Tensor  # (batch,)
    counted: int  # the leading samples that count; in evaluation the rest are padding
    partner_labels: Tensor | None = None  # (batch,) when samples are mixed
    own_share: Tensor | None = None  # (batch,) the weight of `labels` in the mix
    bad: Sequence[BadImage] = ()
    first: int = 0  # in evaluation, the number of its first sample


def lone_device() -> torch.device:
    """For a command that has no ranks."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def normaliser(config: DataConfig, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Floats up to 255 (batch, height, width, 3) -> (batch, 3, height, width), in place"""
    mean, std = (255 * torch.tensor(values, device=device) for values in (config.mean, config.std))
    return lambda pixels: pixels.sub_(mean).div_(std).permute(0, 3, 1, 2)


def device_batches(
    batches: Iterator[HostBatch], config: DataConfig, device: torch.device
) -> Iterator[Batch]:
    normalise = normaliser(config, device)
    for pixels, labels, counted, mixes, bad, first in _copy(batches, device):
        if mixes is None:
            images, partner_labels, own_share = pixels.float(), None, None
        else:
            images, own_share = apply_mixes(pixels, mixes)
            labels, partner_labels = labels[:counted], labels[mixes.partner]
        yield Batch(normalise(images), labels, counted, partner_labels, own_share, bad, first)


def _copy(batches: Iterator[HostBatch], device: torch.device) -> Iterator[HostBatch]:
    """One batch ahead and on a stream of its own, so that a copy overlaps the step before it."""
    if device.type != "cuda":
        yield from batches
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def send(batch: HostBatch) -> tuple[HostBatch, torch.cuda.Event]:
        pixels, labels, mixes = batch.pixels, batch.labels, batch.mixes
        with torch.cuda.stream(copying):
            copies = [t.to(device, non_blocking=True) for t in (pixels, labels, *(mixes or ()))]
        for copy in copies:
            copy.record_stream(computing)  # or the allocator could reuse it while it is read
        sent = batch._replace(
            pixels=copies[0], labels=copies[1], mixes=mixes and Mixes(*copies[2:])
        )
        return sent, copying.record_event()

    sending = map(send, batches)
    upcoming = next(sending, None)
    while upcoming:
        (batch, arrived), upcoming = upcoming, next(sending, None)
        computing.wait_event(arrived)
        yield batch
