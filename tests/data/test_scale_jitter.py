"""Segmentation's crops: their scale, their padding, and the classes that they show."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from vitscale.config import AugmentConfig, DataConfig
from vitscale.data.pipeline.transforms import zoomed_size
from vitscale.data.pipeline.views import Augmentation, Order, crops_of

SIDES = st.integers(24, 200)


def jitter(size, scales=(0.5, 2), data=None, **augment):
    return Augmentation(AugmentConfig(scale_jitter=scales, **augment), data or DataConfig(), size)


@pytest.mark.parametrize(
    ("image", "short_side", "scale", "expected"),
    [  # The first four are what mmseg's keep-ratio resize into 2048x512 gives.
        ((683, 512), None, 1, (512, 683)),
        ((256, 300), None, 1, (600, 512)),
        ((4000, 500), None, 1, (256, 2048)),
        ((1600, 1200), 512, 1.5, (768, 1024)),
        ((2048, 1024), "native", 0.5, (512, 1024)),
    ],
)
def test_the_scale_is_the_published_one(image, short_side, scale, expected):
    assert zoomed_size(*image, (512, 512), DataConfig(short_side=short_side), scale) == expected


@settings(max_examples=60, derandomize=True, deadline=None)
@given(SIDES, SIDES, st.integers(0, 2**32))
def test_a_mask_stays_on_its_pixels_and_padding_is_ignored(width, height, seed):
    cells = np.random.default_rng(seed).integers(3, size=(3, 3), dtype=np.uint8)
    mask = Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST)
    image = Image.fromarray(255 * np.eye(3, dtype=np.uint8)[np.array(mask)])
    view = jitter((64, 64), vertical_flip=0.5, quarter_turns=True)
    ((pixels, _, geometry),) = crops_of(image, [Order(view, seed)])
    warped = np.array(geometry.warp(mask, fill=9))
    assert ((pixels == 128).all(axis=2) == (warped == 9)).all()
    is_pure = pixels.max(axis=2) > 200  # The others lie on a border between two cells.
    assert is_pure.sum() > 0.5 * (warped != 9).sum()
    assert (pixels.argmax(axis=2) == warped)[is_pure].all()


def test_the_zoom_is_uniform_in_its_range_and_keeps_the_aspect():
    view, rng = jitter((100, 100)), random.Random(0)
    zooms = np.array([np.diag(view.draw(600, 400, rng).matrix())[:2] for _ in range(2000)])
    scales = np.abs(zooms) / 0.25
    assert scales[:, 0] == pytest.approx(scales[:, 1], rel=0.02)
    assert np.percentile(scales, [0, 50, 100]) == pytest.approx([0.5, 1.25, 2], abs=0.04)


def test_a_declined_crop_is_moved_at_the_same_scale_up_to_ten_times():
    view, offered = jitter((16, 16), (2, 3)), []
    chosen = view.draw(640, 480, random.Random(0), offered.append)
    assert len({each.box for each in offered}) == 10
    assert len({each.box[2] - each.box[0] for each in offered}) == 1
    assert chosen.box == offered[-1].box
    assert view.draw(640, 480, random.Random(0), lambda g: g == offered[3]).box == offered[3].box
