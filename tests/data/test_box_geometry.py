"""Boxes follow their image's crops, flips and turns, and map back to it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.boxed_scenes import as_data, draw_boxed_scenes
from tests.support.boxes import opened, write_boxes
from tests.support.shards import encode
from vitscale.config import AugmentConfig, DataConfig
from vitscale.data.labels.boxes import in_source, in_view
from vitscale.data.pipeline.batches import BatchShard, EvalBatches, TrainBatches
from vitscale.data.pipeline.transforms import evaluation_view
from vitscale.data.pipeline.views import Augmentation, Order, crops_of

JITTER = {"scale_jitter": (0.4, 2.0)}
TURNS = {"vertical_flip": 0.5, "quarter_turns": True}
BLUE = {"mean": (0, 0, 1), "interpolation": "bilinear"}  # The padding gets the mean's colour.
sides = st.integers(48, 120)
canvases = st.sampled_from([(64, 64), (48, 80)])


@st.composite
def painted(draw):
    """A green image with a red box, and the box's corners."""
    width, height = draw(sides), draw(sides)
    x0, y0 = draw(st.integers(0, width - 20)), draw(st.integers(0, height - 20))
    box = x0, y0, draw(st.integers(x0 + 20, width)), draw(st.integers(y0 + 20, height))
    image = Image.new("RGB", (width, height), (0, 255, 0))
    image.paste((255, 0, 0), box)
    return image, np.array([box], float)


def around(is_set):
    ys, xs = np.nonzero(is_set)
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def crop_of(image, augment, resize, size, seed):
    view = Augmentation(AugmentConfig(**augment), DataConfig(resize=resize, **BLUE), size)
    return crops_of(encode(image), [Order(view, seed)])[0]


@settings(max_examples=150)
@given(
    painted(),
    st.sampled_from([JITTER, JITTER | TURNS, TURNS, TURNS | {"crop_scale": None}]),
    st.sampled_from(["pad", "crop", "squash"]),
    canvases,
    st.integers(0, 10**6),
)
def test_a_box_is_where_its_pixels_are(scene, augment, resize, size, seed):
    image, box = scene
    pixels, _, geometry = crop_of(image, augment, resize, size, seed)
    (moved,), is_red = in_view(box, geometry), pixels[..., 0] > 127
    assert pixels.shape == (*size, 3)
    if is_red.any():
        assert moved == pytest.approx(around(is_red), abs=1.01)
    else:
        assert (moved[2:] - moved[:2]).min() < 1.01


@given(painted(), st.integers(0, 10**6))
def test_a_rotated_box_is_the_upright_one_around_its_pixels(scene, seed):
    image, box = scene
    pixels, _, geometry = crop_of(image, JITTER | TURNS | {"rotation": 40}, "pad", (64, 64), seed)
    (moved,), is_red = in_view(box, geometry), pixels[..., 0] > 127
    if is_red.any():
        seen = np.array(around(is_red))
        assert (moved[:2] <= seen[:2] + 1).all()
        assert (moved[2:] >= seen[2:] - 1).all()
    if is_red.sum() > 50 and 0 < moved.min() <= moved.max() < 64:  # No corner is cut off.
        assert moved == pytest.approx(seen, abs=2)


@given(painted(), st.sampled_from([JITTER, {"crop_scale": None}]), canvases, st.integers(0, 10**6))
def test_padding_stays_at_the_bottom_right_through_flips_and_turns(scene, augment, size, seed):
    pixels, _, geometry = crop_of(scene[0], augment | TURNS, "pad", size, seed)
    height, width = geometry.resized[:: -1 if geometry.quarter_turns % 2 else 1]
    is_image = pixels[..., 2] == 0
    assert around(is_image) == [0, 0, width, height]
    assert is_image[:height, :width].all()


@pytest.mark.parametrize("scale", [0.25, 0.5, 1.0])
def test_a_scale_of_one_fits_the_whole_image_into_the_canvas(scale):
    crop = crop_of(
        Image.new("RGB", (200, 100)), {"scale_jitter": (scale, scale)}, "pad", (64, 64), 0
    )
    assert crop.geometry.box == (0, 0, 200, 100)
    assert crop.geometry.resized == (32 * scale, 64 * scale)


@given(painted(), st.sampled_from(["pad", "squash"]), canvases)
def test_evaluation_sees_every_box_and_maps_it_back(scene, resize, size):
    image, box = scene
    pixels, geometry = evaluation_view(
        image, size, DataConfig(resize=resize, center_crop=1, **BLUE)
    )
    moved = in_view(box, geometry)
    assert moved[0] == pytest.approx(around(pixels[..., 0] > 127), abs=1.01)
    assert in_source(moved, geometry) == pytest.approx(box)


PADDED = {"data.resize": "pad", "data.center_crop": 1, "model.image_size": 32}


def test_the_capacity_fits_the_image_with_the_most_objects(tmp_path):
    many = [("ant", n % 30, n // 30, n % 30 + 5, n // 30 + 5) for n in range(330)]
    flags = write_boxes(tmp_path, "coco", {"a": many, "b": [], "c": many[:2]})
    config, train, _, _ = opened(flags | PADDED | {"model.image_size": 80})
    batch = EvalBatches(train, config, BatchShard(0, 1, 3, 1))[0].fields["boxes"]
    assert batch["is_object"].sum(dim=1).tolist() == [330, 0, 2]
    assert batch["boxes"][0].numpy() == pytest.approx(2 * np.array([each[1:] for each in many]))
    assert not batch["boxes"][~batch["is_object"]].any()
    assert [each.dtype for each in batch.values()] == [torch.float32, torch.int64, torch.bool]


@pytest.mark.parametrize("reduced", [{}, {"data.decode_side": 16}])
def test_training_boxes_lie_on_their_objects_in_any_layout(reduced, tmp_path):
    scenes = draw_boxed_scenes(tmp_path, 12, empty=[3], most=1)
    for path in (scenes / "images").iterdir():
        path.write_bytes(encode(Image.open(path), "JPEG", quality=95, subsampling=0))
    flags = as_data(scenes) | PADDED | reduced | {"augment.scale_jitter": (0.8, 1.6)}
    config, train, _, _ = opened(flags | {"train.batch_size": 12})
    whole = TrainBatches(train, config, BatchShard(0, 1, 12, 1))[1]
    parts = [TrainBatches(train, config, BatchShard(r, 2, 3, 2))[n] for r in (0, 1) for n in (2, 3)]
    truth = whole.fields["boxes"]
    for name, values in truth.items():
        assert torch.equal(torch.cat([part.fields["boxes"][name] for part in parts]), values)
    is_large = (truth["boxes"][:, 0, 2:] - truth["boxes"][:, 0, :2]).amin(dim=1) > 4
    assert is_large.sum() >= 6
    for row in is_large.nonzero()[:, 0]:
        x, y = truth["boxes"][row, 0].view(2, 2).mean(dim=0).long()
        assert whole.pixels[row, y, x, truth["classes"][row, 0]] > 200
