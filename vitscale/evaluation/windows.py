"""Segmenting a whole image of any size with sliding windows, as mmseg's slide inference does.

The image comes resized to each of eval.scales. The scores of overlapping windows are averaged,
resized to the original image, and turned into probabilities, which are averaged over the scales and
flips. Memory is bounded: a large image is done region by region, and its output strip by strip.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import pairwise, product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import Config
from vitscale.config.model import Size
from vitscale.config.plugins import find
from vitscale.data.pipeline.device import normaliser
from vitscale.model.bilinear import positions_of, sample

# A region has this many scores at each scale, or this many windows a side if that is more.
_SCORES_IN_A_REGION, _WINDOWS_ACROSS_A_REGION = 2**26, 4
_SCORES_IN_A_STRIP = 2**24
# One forward pass takes no more windows, pixels or scores than these.
_MOST_WINDOWS, _MOST_PIXELS, _MOST_SCORES = 256, 2**21, 2**27

Model = Callable[[Tensor], Tensor]  # It maps normalised windows to scores for their pixels.
Region = tuple[range, range]  # These are rows and columns of the original image.


class Strip(NamedTuple):
    """The result for a rectangle of the original image."""

    area: tuple[slice, slice]
    probabilities: Tensor  # (classes, rows, columns)

    @property
    def classes(self) -> Tensor:
        return self.probabilities.max(dim=0).indices


class _Axis(NamedTuple):
    """What a region needs of one axis of a resized image."""

    positions: Tensor  # Each of the region's pixels lies here, counted from the start of `span`.
    span: range  # These pixels of the resized image are interpolated.
    windows: list[range]  # These overlap the span.


class _Pass(NamedTuple):
    """One region at one scale, flipped or not."""

    image: Tensor
    is_flipped: bool
    rows: _Axis
    columns: _Axis


class SlidingWindows:
    def __init__(self, config: Config, device: torch.device) -> None:
        self._window, self._classes = config.model.input_size, config.model.classes
        self._settings = config.eval
        self._normalise = normaliser(config.data, device)
        self._probabilities = find("model.head", str(config.model.head)).probabilities
        pixels = math.prod(self._window)
        most = _MOST_WINDOWS, _MOST_PIXELS // pixels, _MOST_SCORES // (pixels * self._classes)
        self._batch_size = max(1, min(most))

    def strips(self, model: Model, images: Sequence[Tensor], size: Size) -> Iterator[Strip]:
        """Segment an image of `size`, given as uint8 (1, height, width, 3) at each scale."""
        for rows, columns in self._regions(images, size):
            passes = self._passes(images, size, (rows, columns))
            averages = [self._average_windows(model, each) for each in passes]
            height = max(1, _SCORES_IN_A_STRIP // (self._classes * len(columns)))
            for top in range(0, len(rows), height):
                part = slice(top, top + height)
                resized = (
                    _resample(scores, p.rows.positions[part], p.columns.positions)
                    for scores, p in zip(averages, passes, strict=True)
                )
                total = reduce(torch.add, map(self._probabilities, resized))
                yield Strip((_slice(rows[part]), _slice(columns)), total[0] / len(passes))
            del averages  # Otherwise two regions' would be held at once.

    def forward_passes(self, images: Sequence[Tensor], size: Size) -> int:
        """Return how often `strips` calls the model."""
        passes = (p for r in self._regions(images, size) for p in self._passes(images, size, r))
        counts = (len(each.rows.windows) * len(each.columns.windows) for each in passes)
        return sum(math.ceil(count / self._batch_size) for count in counts)

    def _regions(self, images: Sequence[Tensor], size: Size) -> list[Region]:
        def split(axis: int) -> list[range]:
            across = _WINDOWS_ACROSS_A_REGION * self._window[axis] * max(self._settings.scales)
            side = max(across, math.sqrt(_SCORES_IN_A_REGION / self._classes))
            longest, length = max(image.shape[1 + axis] for image in images), size[axis]
            count = min(length, math.ceil(longest / side))
            return [
                range(*ends) for ends in pairwise(n * length // count for n in range(count + 1))
            ]

        return list(product(split(0), split(1)))

    def _passes(self, images: Sequence[Tensor], size: Size, region: Region) -> list[_Pass]:
        def axis(number: int, image: Tensor, is_flipped: bool) -> _Axis:
            length, window, wanted = image.shape[1 + number], self._window[number], region[number]
            pixels = torch.arange(wanted.start, wanted.stop, dtype=torch.float64)
            positions = positions_of(pixels, length, size[number])
            span = range(int(positions[0]), min(length, int(positions[-1]) + 2))
            windows = _windows_along(length, window, max(1, round(self._settings.stride * window)))
            if is_flipped:
                windows = [range(length - each.stop, length - each.start) for each in windows]
            overlapping = [each for each in windows if _overlap(each, span)]
            return _Axis((positions - span.start).float(), span, overlapping)

        return [
            _Pass(image, flip, axis(0, image, False), axis(1, image, flip))
            for image, flip in product(images, (False, True)[: 1 + self._settings.flip])
        ]

    def _average_windows(self, model: Model, part: _Pass) -> Tensor:
        """Return the mean scores (1, classes, rows, columns) of the spans of a pass."""
        image, is_flipped, rows, columns = part
        size = len(rows.span), len(columns.span)
        total = torch.zeros(1, self._classes, *size, device=image.device)
        counts = torch.zeros(size, device=image.device)
        windows = list(product(rows.windows, columns.windows))
        for start in range(0, len(windows), self._batch_size):
            batch = windows[start : start + self._batch_size]
            pixels = torch.cat([image[:, _slice(ys), _slice(xs)] for ys, xs in batch])
            all_scores = self._score(model, pixels, is_flipped)
            for (ys, xs), scores in zip(batch, all_scores, strict=True):
                y, x = _overlap(ys, rows.span), _overlap(xs, columns.span)
                area = _slice(y, rows.span.start), _slice(x, columns.span.start)
                total[0, :, *area] += scores[:, _slice(y, ys.start), _slice(x, xs.start)]
                counts[area] += 1
        return total.div_(counts)

    def _score(self, model: Model, pixels: Tensor, is_flipped: bool) -> Tensor:
        """Run the model on windows. Those of a small image are padded with the mean colour."""
        _, height, width, _ = pixels.shape
        images = self._normalise((pixels.flip(2) if is_flipped else pixels).float())
        padding = 0, self._window[1] - width, 0, self._window[0] - height
        scores = model(F.pad(images, padding))[:, :, :height, :width]
        return scores.flip(3) if is_flipped else scores


def _windows_along(length: int, window: int, stride: int) -> list[range]:
    """Return the windows of an axis. The last one is moved back, so that it ends at the edge."""
    last = max(0, length - window)
    return [range(start, min(length, start + window)) for start in (*range(0, last, stride), last)]


def _resample(scores: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Interpolate scores (1, classes, rows, columns) at these positions."""
    first, last = int(rows[0]), int(rows[-1]) + 1
    wide = sample(scores[:, :, first : last + 1], 3, columns.to(scores.device))
    return sample(wide, 2, (rows - first).to(scores.device))


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _slice(pixels: range, origin: int = 0) -> slice:
    return slice(pixels.start - origin, pixels.stop - origin)
