"""Fields: their values reach the batch from every source, and follow the image's geometry."""

import io
import json
import random
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import vitscale
from tests.support.shards import training_set
from vitscale.config import load_config
from vitscale.data.pipeline.batches import BatchShard, EvalBatches, TrainBatches
from vitscale.data.pipeline.fields import check_augmentation

SAMPLES = 6


class Mask(vitscale.Field):
    def decode(self, raw):
        return Image.open(io.BytesIO(raw))

    def transform(self, value, geometry):
        return np.array(geometry.warp(value, fill=9))


class Point(vitscale.Field):
    def transform(self, value, geometry):
        return geometry.to_view(geometry.upright(value))


FIELDS = {
    "mask": Mask("seg.png"),
    "point": Point("json.marks.point"),
    "number": vitscale.Field("json.number"),
}


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def files_of(number, orientation=1, kind="png"):
    """Return one sample's files. Red counts an image's stored columns, and green its rows."""
    rng = random.Random(number)
    width, height = rng.randrange(100, 250), rng.randrange(100, 250)
    ys, xs = np.mgrid[:height, :width]
    image = Image.fromarray(np.dstack([xs, ys, 255 * (xs > ys)]).astype(np.uint8))
    image.getexif()[0x0112] = orientation
    mask = ImageOps.exif_transpose(image).getchannel("B").point(lambda value: value // 255)
    point = [width // 2 + rng.randint(-9, 9) + 0.5, height // 2 + rng.randint(-9, 9) + 0.5]
    return {
        f"{number}.{kind}": encoded(image, kind, exif=image.getexif(), quality=100, subsampling=0),
        f"{number}.seg.png": encoded(mask, "png", exif=b""),
        f"{number}.json": json.dumps({"number": number, "marks": {"point": point}}).encode(),
    }


def write(path, samples):
    """Write the samples' files into a tar, or else into a folder."""
    files = {name: content for sample in samples for name, content in sample.items()}
    if path.suffix != ".tar":
        path.mkdir()
        for name, content in files.items():
            (path / name).write_bytes(content)
        return str(path)
    with tarfile.open(path, "w") as tar:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return str(path)


def configured(train, flags=None):
    usual = {"data.train": train, "model.image_size": "64x96", "train.batch_size": SAMPLES}
    return load_config([], usual | (flags or {}))


def assert_fields_match_the_pixels(batch, samples, tolerance):
    """The pixels say where in the stored image they came from, whatever was done to them."""
    seen = 0
    for row, sample in enumerate(batch.rows.samples):
        pixels, mask = batch.pixels[row].numpy(), batch.fields["mask"][row].numpy()
        assert batch.fields["number"][row] == sample
        inside = mask != 9
        assert ((pixels[..., 2] > 127) == mask)[inside].mean() > 0.95
        x, y = batch.fields["point"][row].floor().long().tolist()
        if 2 <= x < pixels.shape[1] - 2 and 2 <= y < pixels.shape[0] - 2:
            stored = json.loads(samples[sample][f"{sample}.json"])["marks"]["point"]
            assert pixels[y, x, :2] + 0.5 == pytest.approx(stored, abs=tolerance)
            seen += 1
    return seen


@pytest.mark.parametrize("seed", range(16))
def test_masks_and_points_follow_any_geometry(seed, tmp_path):
    rng = random.Random(seed)
    kind = rng.choice(["png", "jpeg"])
    samples = [files_of(number, rng.randint(1, 8), kind) for number in range(SAMPLES)]
    crops = [{"augment.crop_scale": "0.5,1"}, {"augment.crop_padding": 8}]
    crops += [{"augment.crop_scale": None}, {"augment.crop_scale": None, "data.resize": "squash"}]
    flags = crops[seed % 4] | {
        "train.seed": seed,
        "model.image_size": rng.choice(["96", "64x96"]),
        "augment.vertical_flip": 0.5,
        "augment.quarter_turns": True,
        "augment.rotation": rng.choice([0, 40]),
        "data.decode_side": rng.choice([None, 50]),
    }
    config = configured(write(tmp_path / rng.choice(["all.tar", "all"]), samples), flags)
    dataset, shard = training_set(config, FIELDS), BatchShard(0, 1, SAMPLES, 1)
    for batches in TrainBatches, EvalBatches:
        assert assert_fields_match_the_pixels(batches(dataset, config, shard)[0], samples, 3) >= 3


def test_fields_change_no_pixel_and_geometry_maps_both_ways(tmp_path):
    samples = list(map(files_of, range(SAMPLES)))
    plain = [{name: b for name, b in s.items() if "seg" not in name} for s in samples]
    flags, shard = {"augment.rotation": 30, "augment.color_jitter": 0.3}, BatchShard(0, 1, 6, 1)
    config = configured(write(tmp_path / "a.tar", samples), flags)
    batch = TrainBatches(training_set(config, FIELDS), config, shard)[0]
    config = configured(write(tmp_path / "b.tar", plain), flags)
    assert TrainBatches(training_set(config), config, shard)[0].pixels.equal(batch.pixels)
    points = np.random.default_rng(0).uniform(0, 100, (3, 5, 2))
    for geometry in batch.rows.geometries:
        assert geometry.to_source(geometry.to_view(points)) == pytest.approx(points)
        # Each pixel that a mask of the view would fill shows no point of the image.
        filled = np.array(geometry.warp(Image.new("L", geometry.source_size[::-1]), fill=1))
        centres = np.dstack(np.mgrid[:64, :96][::-1]) + 0.5
        assert (geometry.shows(geometry.to_source(centres)) != filled).mean() > 0.995


@pytest.mark.parametrize("name", ["all.tar", "all"])
def test_an_undecodable_image_never_lends_its_fields_to_another(name, tmp_path):
    samples = list(map(files_of, range(SAMPLES)))
    samples[0]["0.png"] = b"no image"
    config = configured(write(tmp_path / name, samples), {"augment.crop_scale": None})
    dataset = training_set(config, FIELDS)
    batch = TrainBatches(dataset, config, BatchShard(0, 1, SAMPLES, 1))[0]
    assert 0 not in batch.rows.samples
    assert assert_fields_match_the_pixels(batch, samples, 3) == SAMPLES
    # In evaluation, such a row and a rank without samples get valid fields that don't count.
    first, last = (EvalBatches(dataset, config, BatchShard(r, 4, 2, 1))[0] for r in (0, 3))
    assert (first.fields["number"].tolist(), first.rows.bad[0].row) == ([1, 1], 0)
    assert (last.fields["number"].tolist(), len(last.rows.samples)) == ([1], 0)


def test_the_parts_of_a_mixture_give_their_own_fields(tmp_path):
    samples = list(map(files_of, range(SAMPLES)))
    parts = [write(tmp_path / "a.tar", samples[:2]), write(tmp_path / "b", samples[2:])]
    config = configured(parts, {"data.weights": "1,1", "augment.crop_scale": None})
    batch = TrainBatches(training_set(config, FIELDS), config, BatchShard(0, 1, SAMPLES, 1))[0]
    assert assert_fields_match_the_pixels(batch, samples, 3) == SAMPLES


@pytest.mark.parametrize("name", ["all.tar", "all"])
@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("3.seg.png", None, r"3.png in .* has no \.seg\.png beside it"),
        ("3.seg.png", b"cut", r"3.png in .* has a seg\.png that can't be used"),
        ("3.seg.png", encoded(Image.new("L", (5, 5)), "png"), r"its size is \(5, 5\)"),
        ("3.json", b'{"number": 3}', "its JSON has no marks.point"),
    ],
    ids=["missing", "damaged", "size", "key"],
)
def test_a_faulty_field_names_its_sample(name, file, content, message, tmp_path):
    samples = list(map(files_of, range(SAMPLES)))
    samples[3] = {n: b for n, b in (samples[3] | {file: content}).items() if b}
    config = configured(write(tmp_path / name, samples))
    with pytest.raises(vitscale.UserError, match=message):
        TrainBatches(training_set(config, FIELDS), config, BatchShard(0, 1, SAMPLES, 1))[0]


@pytest.mark.parametrize("suffix", [".tar", ""])
def test_the_fingerprint_follows_the_fields(suffix, tmp_path):
    samples = list(map(files_of, range(SAMPLES)))
    edited = [*samples[:5], samples[5] | {"5.json": samples[5]["5.json"].replace(b": 5", b": 7")}]
    first, same, other = (
        training_set(configured(write(tmp_path / f"{name}{suffix}", content)), FIELDS).fingerprint
        for name, content in (("a", samples), ("b", samples), ("c", edited))
    )
    assert first == same != other


@pytest.mark.parametrize(
    ("setting", "value", "refused"),
    [("mixup", 1, {"mask", "number"}), ("rand_augment", "rand-m9", {"mask"}), ("erase", 1, set())],
)
def test_an_augmentation_that_a_field_cannot_follow_is_refused(setting, value, refused):
    augment = load_config([], {f"augment.{setting}": value}).augment
    for name in "mask", "number":
        if name in refused:
            with pytest.raises(vitscale.UserError, match=f"field {name} .*augment.{setting}"):
                check_augmentation({name: FIELDS[name]}, augment)
        else:
            check_augmentation({name: FIELDS[name]}, augment)


def test_the_usual_collate_stacks_numbers_and_dicts():
    stacked = vitscale.Field("x").collate([{"a": np.ones(2)}, {"a": np.zeros(2)}])
    assert stacked["a"].equal(torch.tensor([[1.0, 1], [0, 0]]).double())
