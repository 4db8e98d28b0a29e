import io
import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from timm.data import create_transform
from torchvision.transforms import ColorJitter, Pad, RandomResizedCrop

from tests.support.shards import encode
from vitscale.config import AugmentConfig, DataConfig
from vitscale.data.io.images import Undecodable, decode, decode_boxes
from vitscale.data.pipeline.photometric import apply_draws
from vitscale.data.pipeline.transforms import (
    evaluation_view,
    random_box,
    random_box_by_height,
    resize,
)
from vitscale.data.pipeline.views import Augmentation, Order, crops_of


def noise(width, height):
    rng = np.random.default_rng(0)
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), dtype=np.uint8))


def stored(image):
    return encode(image, "PNG")


def jpeg(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {"subsampling": "4:4:4"}),
        ("RGB", {"subsampling": "4:2:2"}),
        ("RGB", {"subsampling": "4:2:0"}),
        ("RGB", {"progressive": True}),
        ("RGB", {"restart_marker_blocks": 2}),
        ("RGB", {"exif": turned(6)}),
        ("RGB", {"exif": turned(3)}),
        ("RGB", {"comment": jpeg(noise(50, 70), quality=5)}),  # like a thumbnail, of the same size
        ("L", {}),
        ("CMYK", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else str(*value or "-"),
)
def test_decoding_a_box_gives_the_pixels_of_cropping_the_whole_picture(mode, options):
    encoded = jpeg(noise(50, 70).convert(mode), **options)
    whole = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))).convert("RGB")
    for bottom in range(1, whole.height + 1):
        boxes = [(0, 0, 5, 1), (3, bottom // 2, whole.width, bottom)]
        parts = decode_boxes(encoded, lambda *_, boxes=boxes: boxes)
        for box, part in zip(boxes, parts, strict=True):
            np.testing.assert_array_equal(part, whole.crop(box))


def test_the_rows_below_a_box_are_not_decoded():
    encoded = jpeg(noise(64, 400))
    (part,) = decode_boxes(encoded, lambda *_: [(0, 0, 64, 100)])
    assert part.base.size <= 4 * 64 * 104


@pytest.mark.parametrize(("least", "scale"), [(None, 1), (41, 1), (40, 2), (11, 4), (1, 8)])
def test_a_jpeg_is_decoded_at_the_least_scale_that_keeps_its_short_side(least, scale, photograph):
    encoded = jpeg(Image.open(photograph).resize((120, 80)), quality=98, exif=turned(6))
    (whole,) = decode_boxes(encoded, lambda *size: [(0, 0, *size)], least)
    np.testing.assert_array_equal(whole, decode(encoded, least))
    assert np.abs(whole - np.array(decode(encoded).reduce(scale), float)).mean() < 3


@given(st.sampled_from([{}, {"crop_padding": 2}, {"crop_scale": None}]), st.integers(0, 2**60))
def test_a_view_is_the_same_whichever_others_share_its_decode(fields, seed):
    augment = Augmentation(AugmentConfig(**fields, erase=0.5), DataConfig(), (16, 16))
    encoded, seeds = jpeg(noise(40, 60)), [seed, seed + 1, seed + 2]
    with mock.patch.object(Image, "open", wraps=Image.open) as opened:
        crops = crops_of(encoded, [Order(augment, seed) for seed in seeds])
        together = [apply_draws(crop.pixels, crop.draws) for crop in crops]
    assert opened.call_count == 1
    np.testing.assert_array_equal(together, [augment(encoded, seed) for seed in seeds])


def test_a_truncated_jpeg_fails_whatever_the_box():
    encoded = jpeg(noise(64, 400))
    with pytest.raises(Undecodable, match="truncated"):
        decode_boxes(encoded[: len(encoded) // 2], lambda *_: [(0, 0, 64, 100)])


def test_a_flip_mirrors_left_and_right():
    augment = Augmentation(
        AugmentConfig(crop_scale=None, flip=1), DataConfig(center_crop=1), (16, 16)
    )
    np.testing.assert_array_equal(augment(stored(noise(16, 16)), 0), ImageOps.mirror(noise(16, 16)))


@given(st.integers(9, 90), st.integers(9, 90), st.sampled_from([0.875, 0.9, 1.0]))
def test_the_centre_crop_is_timms(width, height, share):
    theirs = create_transform(24, crop_pct=share, interpolation="bicubic", normalize=False)
    expected = theirs(noise(width, height)).permute(1, 2, 0).numpy()
    data = DataConfig(center_crop=share, interpolation="bicubic")
    assert (evaluation_view(noise(width, height), (24, 24), data)[0] == expected).all()


@pytest.mark.parametrize("box", [(3, 5, 90, 60), (10, 10, 17, 22)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_the_resize_is_pillows_to_within_rounding(interpolation, box):
    expected = noise(99, 70).crop(box).resize((24, 24), Image.Resampling[interpolation.upper()])
    actual = resize(np.array(noise(99, 70).crop(box)), (24, 24), interpolation)
    assert np.abs(actual.astype(int) - np.asarray(expected)).max() <= 2


def test_random_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    rng, ranges, image = random.Random(0), ((0.08, 1.0), (0.75, 4 / 3)), noise(500, 375)
    boxes = np.array([random_box(500, 375, *ranges, rng) for _ in range(3000)])
    ours = np.stack([boxes[:, 1], boxes[:, 0], *(boxes[:, [3, 2]] - boxes[:, [1, 0]]).T], axis=1)
    theirs = np.array([RandomResizedCrop.get_params(image, *ranges) for _ in range(3000)])
    quartiles = [np.percentile(boxes, [25, 50, 75], axis=0) for boxes in (ours, theirs)]
    np.testing.assert_allclose(*quartiles, atol=10)


def test_crops_by_height_have_tensorflows_mean_area():
    rng = random.Random(0)
    boxes = np.array(
        [random_box_by_height(500, 375, (0.05, 1), (0.75, 1.33), rng) for _ in range(9000)]
    )
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) / (500 * 375)
    assert areas.mean() == pytest.approx(0.34, abs=0.01)
    assert areas.min() > 0.048
    assert boxes.max(axis=0)[2:].tolist() == [500, 375]


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 2**64))
def test_any_shape_of_image_gives_a_square(width, height, seed):
    config = AugmentConfig(rand_augment="rand-m9", erase=1, crop_by=("area", "height")[seed % 2])
    pixels = Augmentation(config, DataConfig(), (16, 16))(stored(noise(width, height)), seed)
    assert (pixels.shape, pixels.dtype) == ((16, 16, 3), np.uint8)


@pytest.mark.parametrize(
    ("fields", "share"),
    [
        ({}, 0),
        ({"flip": 0.5}, 0.5),
        ({"erase": 0.25}, 0.25),
        ({"rand_augment": "rand-m9-n1"}, 0.45),
    ],
    ids=str,
)
def test_each_augmentation_changes_its_share_of_images(fields, share):
    config = AugmentConfig(**{"crop_scale": None, "flip": 0} | fields)
    augment, image = Augmentation(config, DataConfig(center_crop=1), (16, 16)), noise(16, 16)
    changed = [(augment(stored(image), seed) != np.asarray(image)).any() for seed in range(600)]
    assert np.mean(changed) == pytest.approx(share, abs=0.07)


def plainly(size=(16, 16), **fields):
    config = AugmentConfig(**{"crop_scale": None, "flip": 0} | fields)
    return Augmentation(config, DataConfig(center_crop=1), size)


def test_3_augment_is_grey_solarised_or_blurred_at_even_odds():
    image, augment = noise(16, 16), plainly(three_augment=True)
    known = {"grey": ImageOps.grayscale(image).convert("RGB"), "solar": ImageOps.solarize(image)}
    kinds = []
    for pixels in (augment(stored(image), seed) for seed in range(300)):
        kinds.append(next((k for k, v in known.items() if (pixels == v).all()), "blur"))
        assert kinds[-1] != "blur" or pixels.std() <= np.std(image)
    assert [kinds.count(k) for k in ("grey", "solar", "blur")] == pytest.approx([100] * 3, abs=25)


def test_colour_jitter_is_distributed_as_torchvisions():
    image, augment = Image.new("RGB", (16, 16), (150, 100, 50)), plainly(color_jitter=0.3)
    torch.manual_seed(0)
    theirs = np.array([ColorJitter(0.3, 0.3, 0.3)(image).getpixel((0, 0)) for _ in range(500)])
    ours = np.array([augment(stored(image), seed)[0, 0] for seed in range(500)])
    np.testing.assert_allclose(ours.mean(0), theirs.mean(0), atol=4)
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.15)


def test_the_padded_crop_takes_every_window_of_the_mirrored_image():
    image, augment = noise(17, 16), plainly(crop_padding=1)
    padded = np.asarray(Pad(1, padding_mode="reflect")(image))
    windows = {padded[y : y + 16, x : x + 16].tobytes() for y in range(3) for x in range(4)}
    assert {augment(stored(image), seed).tobytes() for seed in range(100)} == windows


@given(st.sampled_from([{}, {"crop_padding": 2}, {"crop_scale": (0.1, 1)}]), st.integers(1, 99))
def test_an_input_that_is_not_square(fields, width):
    assert plainly((8, 24), erase=1, **fields)(stored(noise(width, 30)), width).shape == (8, 24, 3)


@pytest.mark.parametrize(
    ("fields", "size", "turns"),
    [
        ({"vertical_flip": 0.5}, (16, 16), ["FLIP_TOP_BOTTOM"]),
        ({"quarter_turns": True}, (16, 16), ["ROTATE_90", "ROTATE_180", "ROTATE_270"]),
        ({"quarter_turns": True}, (16, 24), ["ROTATE_180"]),
    ],
    ids=str,
)
def test_flips_and_turns_are_pillows_and_equally_likely(fields, size, turns):
    config, image = AugmentConfig(crop_scale=None, flip=0, **fields), noise(*size[::-1])
    augment = Augmentation(config, DataConfig(center_crop=1), size)
    counts = Counter(augment(stored(image), seed).tobytes() for seed in range(400))
    expected = [image, *(image.transpose(Image.Transpose[turn]) for turn in turns)]
    assert set(counts) == {pixels.tobytes() for pixels in expected}
    assert min(counts.values()) > 0.75 * 400 / len(expected)


def test_rotation_stays_within_its_angle_and_fills_with_the_mean():
    pixels = np.zeros((65, 65, 3), np.uint8)
    pixels[31:34, 55:58] = 255
    config = AugmentConfig(crop_scale=None, flip=0, rotation=30)
    augment = Augmentation(config, DataConfig(center_crop=1), (65, 65))
    turned = [augment(encode(pixels), seed)[..., 0] for seed in range(100)]
    angles = [np.degrees(np.arctan2(*np.argwhere(pixels > 200).mean(0) - 32)) for pixels in turned]
    assert -32 < min(angles) < -25 < 25 < max(angles) < 32
    assert turned[np.argmax(angles)][0, 0] == 128
