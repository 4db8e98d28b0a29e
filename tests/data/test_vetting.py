"""The check of a set's images before use: ordinary data passes, and unfit data is refused."""

import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import vitscale
from tests.support.commands import call, check, refusal, remarks, succeed
from tests.support.models import save_small_model
from tests.support.ranks import run_ranks
from tests.support.runs import tiny_config, train
from tests.support.shards import (
    encode,
    open_labelled,
    open_samples,
    write_files,
    write_noise,
    write_tar,
)
from vitscale import UserError
from vitscale.data.io.images import decode
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.pack import pack
from vitscale.data.sets.vetting import vet

BROKEN = b"\0\0\0\x18ftypheic"


def photos(count, seed):
    """Return small JPEGs of many sizes, in ten classes."""
    rng = np.random.default_rng(seed)
    pixels = (
        rng.integers(256, size=(*rng.integers(8, 24, 2), 3), dtype=np.uint8) for _ in range(count)
    )
    return {f"c{n % 10}/{seed}-{n}.jpg": encode(image, "JPEG") for n, image in enumerate(pixels)}


TRAIN, VAL = photos(3000, 0), photos(1000, 1)


def spoiled(files, fraction, seed, contents):
    names = np.random.default_rng(seed).choice(list(files), int(fraction * len(files)), False)
    return files | dict(zip(names, contents, strict=False))


def problems_of(folder, train, val):
    shards = (write_tar(folder / f"{n}.tar", files.items()) for n, files in enumerate([train, val]))
    train, val, _ = open_labelled(*shards)
    return " ".join(map(str, vet(train, {"val": val})))


@pytest.mark.parametrize("seed", range(3))
def test_a_few_duplicates_and_broken_files_pass(seed, tmp_path):
    val = spoiled(VAL, 0.04, seed, TRAIN.values())  # CIFAR-10 has 3.3% of near duplicates.
    sets = (spoiled(files, 0.008, seed + 9, [BROKEN] * 99) for files in (TRAIN, val))
    assert problems_of(tmp_path, *sets) == ""


@pytest.mark.parametrize(
    ("files", "val", "message"),
    [
        ({}, spoiled(VAL, 0.3, 0, TRAIN.values()), "both trained and validated on"),
        ({}, spoiled(VAL, 0.1, 0, [BROKEN] * 999), "data.max_undecodable allows 10 of all 1,000"),
        (spoiled(TRAIN, 0.1, 0, [BROKEN] * 999), VAL, "allows 30 of all 3,000"),
        ({f"rare/{n}.jpg": BROKEN for n in range(8)}, VAL, "'rare' would never be seen"),
    ],
    ids=["leakage", "broken validation", "broken training", "a broken class"],
)
def test_many_are_refused(files, val, message, tmp_path):
    assert message in problems_of(tmp_path, TRAIN | files, val)


def test_it_reads_no_more_of_a_larger_set(tmp_path, monkeypatch):
    request, counts = Dataset.request, []

    def counted(self, samples):
        counts[-1] += len(samples)
        return request(self, samples)

    monkeypatch.setattr(Dataset, "request", counted)
    for copies in 2, 8:
        counts.append(0)
        larger = {
            f"{name[:-4]}-{n}.jpg": image for n in range(copies) for name, image in TRAIN.items()
        }
        assert problems_of(tmp_path / str(copies), larger, VAL) == ""
    assert max(counts) <= 3 * 256 + 1024 + 10


def test_copies_are_found_between_shards_and_a_folder_and_may_be_stated(tmp_path):
    write_noise(tmp_path / "all", [f"{'ab'[n % 2]}/{n}.png" for n in range(24)])
    pack(tmp_path / "all", tmp_path / "shards", 9, workers=1)
    shutil.copytree(tmp_path / "all", tmp_path / "val", ignore=shutil.ignore_patterns("1*"))
    flags = {"data.val": str(tmp_path / "val"), "train.duration": 3}
    with pytest.raises(UserError, match=r"both trained and validated on.*--eval\.seen val"):
        train(2, tiny_config(tmp_path / "shards", tmp_path / "run", flags))
    assert not (tmp_path / "run").exists()
    train(1, tiny_config(tmp_path / "shards", tmp_path / "run", flags | {"eval.seen": "val"}))


def test_no_score_hides_many_undecodable_images(tmp_path):
    model, folder, file = tmp_path / "model", tmp_path / "photos", tmp_path / "features"
    save_small_model(model, None, num_classes=2)
    write_noise(folder, [f"{'ab'[n % 2]}/{n}.png" for n in range(8)])
    write_files(folder, {f"{'ab'[n % 2]}/{n}.heic": BROKEN for n in range(8)})
    allowing = "--data.max_undecodable", 0.5
    for words in (
        ("evaluate", "--init", model, "--data.val", folder),
        ("embed", model, folder, "--output", file),
        ("knn", file, file, "--k", 1),
        ("probe", file, file),
    ):
        refused, allowed = run_ranks(1, lambda w=words: (call(*w), call(*w, *allowing)))[0]
        assert (refused.status, "raise --data.max_undecodable" in refused.err) == (2, True)
        assert (allowed.status, "decoded" in allowed.out + allowed.err) == (0, True)


def test_features_of_two_models_are_never_compared(tmp_path):
    write_noise(tmp_path / "photos", ["a/0.png", "b/1.png"])
    for name, depth in ("one", 1), ("two", 2):
        model = save_small_model(tmp_path / f"model-{name}", depth=depth)
        vitscale.embed(model, tmp_path / "photos", tmp_path / name)
    for name in "knn", "probe":
        assert "of different models" in refusal(name, tmp_path / "one", tmp_path / "two")


def test_ten_bits_in_sixteen_are_refused_and_the_advice_mends_them(tmp_path):
    shades = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    path = write_files(tmp_path / "set", dict.fromkeys(["ash/0.png", "elm/0.png"], encode(shades)))
    save_small_model(model := tmp_path / "model")
    for words in (
        ("pack", path, tmp_path / "shards"),
        ("predict", model, path),
        ("embed", model, path, "--output", tmp_path / "features"),
    ):
        assert "--data.white_level 1023, or for pack, --white_level 1023" in refusal(*words)
    assert re.search("white_level 1023", remarks(check(path)[1]))
    assert check(path, "--data.white_level", 1023)[1]["problems"] == []

    expected = np.rint(shades * (255 / 1023))
    found = decode(open_samples(path, white_level=1023).read(0))
    assert np.array_equal(np.asarray(found)[..., 0], expected)
    succeed("pack", path, tmp_path / "shards", "--workers", 1, "--white_level", 1023)
    packed = Image.open(io.BytesIO(open_samples(tmp_path / "shards").read(0)))
    assert np.array_equal(packed, expected)


def test_float_images_have_one_scale(tmp_path):
    light = np.full((16, 16), 0.8, np.float32)
    overshooting = np.where(np.eye(16), 1.01, light).astype(np.float32)
    assert decode(encode(overshooting, "TIFF")).getpixel((0, 1)) == (204,) * 3
    files = {"a/0.tif": encode(light, "TIFF"), "b/0.tif": encode(250 * light, "TIFF")}
    assert "on two scales" in remarks(check(write_files(tmp_path, files))[1])
