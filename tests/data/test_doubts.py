"""Labels that can't be meant, and images that decode to almost nothing."""

import io
import re

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import check, remarks, succeed
from tests.support.shards import encode, flat_png, open_samples, write_files, write_tar


@pytest.fixture(params=["folder", "tar"])
def lay_out(request, tmp_path):
    def write(names, image=None):
        files = dict.fromkeys(names, image or flat_png(99))
        if request.param == "tar":
            return write_tar(tmp_path / "set.tar", files.items())
        return write_files(tmp_path / "set", files)

    return write


def test_a_class_with_its_images_one_folder_down(lay_out):
    path = lay_out(f"{c}/images/{c}_{n}.JPEG" for c in ("ash", "elm", "oak") for n in range(3))
    for flags in (), ("--data.label_field", "folder"):
        assert check(path, *flags)[1]["class_counts"] == {"ash": 3, "elm": 3, "oak": 3}


def test_a_single_class_is_refused(lay_out):
    status, report = check(lay_out(["ash/0.png", "ash/1.png"]), "--data.label_field", "folder")
    assert (status, "have one class, 'ash'" in remarks(report)) == (2, True)


def test_a_class_for_each_image_is_doubted(lay_out):
    assert "about one each" in remarks(check(lay_out(f"id{n}/0.png" for n in range(9)))[1])


def test_different_folders_that_become_one_class_are_doubted(lay_out):
    path = lay_out(f"{a}/{b}/0.png" for a in ("apple", "pear") for b in ("ripe", "rotten"))
    assert re.search(r"apple/ripe and in \w+/\w+ are one class", remarks(check(path)[1]))


def test_ten_bits_in_sixteen_are_doubted_and_the_advice_mends_them(lay_out, tmp_path):
    shades = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    path = lay_out(["ash/0.png", "elm/0.png"], encode(shades))
    (advice,) = re.findall(r"`vitscale (pack --white_level 1023)`", remarks(check(path)[1]))
    succeed(*advice.split(), path, tmp_path / "shards", "--workers", 1)
    packed = np.asarray(Image.open(io.BytesIO(open_samples(tmp_path / "shards").read(0))))
    assert np.array_equal(packed, np.rint(shades * (255 / 1023)))
    assert check(tmp_path / "shards")[1]["problems"] == []
