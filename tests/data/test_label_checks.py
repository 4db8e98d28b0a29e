"""Labels that are seldom meant are refused, unless a setting states them."""

import re

import pytest

from tests.support.commands import check, remarks
from tests.support.shards import flat_png, write_files, write_tar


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


def test_a_class_for_each_image_must_be_stated(lay_out):
    status, report = check(path := lay_out(f"id{n}/0.png" for n in range(9)))
    assert (status, "about one each" in remarks(report)) == (2, True)
    assert check(path, "--data.task", "single_label")[0] == 0


def test_folders_of_one_name_in_a_tar_are_one_class_only_if_that_is_stated(tmp_path):
    names = (f"{a}/{b}/0.png" for a in ("apple", "pear") for b in ("ripe", "rotten"))
    status, report = check(path := write_tar(tmp_path / "0.tar", [(n, flat_png()) for n in names]))
    assert status == 2
    assert re.search(r"apple/ripe and in \w+/\w+ would be one class", remarks(report))
    assert check(path, "--data.label_field", "folder")[1]["class_counts"] == {
        "ripe": 2,
        "rotten": 2,
    }


def test_nested_folders_are_one_class_as_in_torchvision(tmp_path):
    names = (f"{a}/{b}/0.png" for a in ("apple", "pear") for b in ("ripe", "rotten"))
    status, report = check(write_files(tmp_path, dict.fromkeys(names, flat_png())))
    assert (status, report["class_counts"]) == (0, {"apple": 2, "pear": 2})
    assert re.search(r"apple/ripe and in \w+/\w+ are one class", remarks(report))


def test_a_field_that_holds_no_label_is_not_called_missing(tmp_path):
    members = [("0.png", flat_png()), ("0.json", b'{"boxes": [[1, 2, 3, 4]]}')]
    status, report = check(
        write_tar(tmp_path / "0.tar", members), "--data.label_field", "json.boxes"
    )
    assert (status, "Did you mean" in remarks(report)) == (2, False)
