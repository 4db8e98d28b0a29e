"""Sliding windows, against the published procedure written out on whole tensors."""

import math
from unittest.mock import patch

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from vitscale.config import load_config
from vitscale.evaluation import windows

WINDOW, CLASSES = (8, 12), 4
SIZES = st.tuples(st.integers(1, 70), st.integers(1, 70))
RAMP = torch.linspace(-1, 1, CLASSES * 8 * 12).view(12, 8, CLASSES).permute(2, 1, 0).sin()


def model(images):
    """Its scores depend on a pixel's place in the window, and on all of the window."""
    assert images.shape[1:] == (3, *WINDOW)
    return (
        torch.cat([images, 4 * images.mean(dim=(1, 3), keepdim=True).expand(-1, 1, *WINDOW)], 1)
        + RAMP
    )


def slide(image, stride):
    height, width = image.shape[2:]
    image = F.pad(image, (0, max(0, 12 - width), 0, max(0, 8 - height)))
    total = torch.zeros(1, CLASSES, *image.shape[2:])
    counts, starts = torch.zeros_like(total), []
    for size, crop in zip(image.shape[2:], WINDOW, strict=True):
        step = round(stride * crop)
        starts.append(
            [min(n * step, size - crop) for n in range(math.ceil((size - crop) / step) + 1)]
        )
    for y in starts[0]:
        for x in starts[1]:
            total[..., y : y + 8, x : x + 12] += model(image[..., y : y + 8, x : x + 12])
            counts[..., y : y + 8, x : x + 12] += 1
    return (total / counts)[..., :height, :width]


def expected_probabilities(images, size, stride, flip):
    results = []
    for pixels in images:
        image = pixels.permute(0, 3, 1, 2) / 127.5 - 1
        results.append(slide(image, stride))
        if flip:
            results.append(slide(image.flip(3), stride).flip(3))
    resized = [F.interpolate(scores, size, mode="bilinear").softmax(dim=1) for scores in results]
    return torch.cat(resized).mean(dim=0)


def sliding(**flags):
    flags |= {"model.name": "Ti/4", "model.image_size": "8x12", "model.num_classes": CLASSES}
    config = load_config([], flags | {"model.head": "segment_linear"}, demo=False)
    return windows.SlidingWindows(config, torch.device("cpu"))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    SIZES,
    st.lists(SIZES, min_size=1, max_size=2),
    st.sampled_from([0.5, 2 / 3, 1]),
    st.booleans(),
    st.booleans(),
)
def test_any_division_into_regions_and_strips_gives_the_whole_result(
    size, resized, stride, flip, is_divided
):
    torch.manual_seed(0)
    images = [torch.randint(256, (1, *each, 3), dtype=torch.uint8) for each in resized]
    limits = {"_SCORES_IN_A_REGION": 1, "_WINDOWS_ACROSS_A_REGION": 2, "_SCORES_IN_A_STRIP": 500}
    found, calls = torch.zeros(CLASSES, *size), []
    with patch.multiple(windows, _MOST_WINDOWS=3, **limits if is_divided else {}):
        tiler = sliding(**{"eval.stride": stride, "eval.flip": flip})
        for strip in tiler.strips(lambda x: calls.append(len(x)) or model(x), images, size):
            found[:, *strip.area] += strip.probabilities
        assert tiler.forward_passes(images, size) == len(calls)
    expected = expected_probabilities(images, size, stride, flip)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_no_region_or_strip_grows_with_the_image():
    tiler, side = sliding(), 20_000
    image = torch.zeros(1, 1, 1, 3, dtype=torch.uint8).expand(1, side, side, 3)
    for rows, columns in tiler._regions([image], (side, side)):
        assert CLASSES * len(rows) * len(columns) <= 2**26
    small = torch.zeros(1, 8, 12, 3, dtype=torch.uint8)
    assert next(tiler.strips(model, [small], (side, side))).probabilities.numel() <= 2**24
