"""Boxes in `check` and `pack`, and in shards, mixtures and dataset objects."""

import json
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

from tests.support.boxes import (
    FORMATS,
    NAMES,
    OBJECTS,
    SIZE,
    as_coco,
    as_voc,
    images_of,
    learned,
    objects_in,
    opened,
    write_boxes,
)
from tests.support.commands import check, refusal, remarks, succeed
from tests.support.masks import photo
from tests.support.runs import as_arguments
from tests.support.servers import Server, web
from tests.support.shards import write_files, write_tar
from vitscale.cli.parser import Parser
from vitscale.config import DataConfig, load_config
from vitscale.data.labels.box_records import read_record
from vitscale.data.labels.box_tables import CROWD, USUAL
from vitscale.data.labels.boxes import Boxes
from vitscale.data.labels.overlays import palette
from vitscale.data.sets.box_classes import table_of
from vitscale.data.sets.opening import open_data
from vitscale.errors import UserError


def pack(flags, dest, *more):
    labels = {name: value for name, value in flags.items() if name != "data.train"}
    return succeed("pack", flags["data.train"], dest, *as_arguments(labels), *more)


def members_of(folder, ending):
    """Return the content of the members with this ending, by their images' stems."""
    with tarfile.open(folder / "shard-000000.tar") as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    keys = (name.removesuffix(".filepath") for name in files if name.endswith(".filepath"))
    return {files[f"{key}.filepath"].decode()[:-4]: files[f"{key}.{ending}"] for key in keys}


@pytest.mark.parametrize("format", FORMATS)
def test_check_counts_each_classs_boxes(format, tmp_path):
    objects = OBJECTS | {"d": [("cat", 30, 20, 50, 30), ("cat", 1, 1, 9, 9), ("ant", 5, 5, 5, 9)]}
    status, report = check(*as_arguments(write_boxes(tmp_path, format, objects)))
    assert (status, report["classes"], report["labels_from"]) == (0, 3, "boxes")
    assert report["class_counts"] == {"ant": 2, "bee": 1, "cat": 3}
    assert report["boxes"] == {
        **{"count": 6, "most_in_an_image": 3, "empty_images": 1, "crowds": 0, "difficult": 0},
        **{"without_area": 1, "past_the_edge": 1},
        "class_ids": dict(zip(NAMES, (5, 9, 90) if format == "coco" else range(3), strict=True)),
    }


def test_check_takes_splits_from_lists_and_draws_the_boxes(tmp_path):
    flags = write_boxes(tmp_path, "voc", files={"train.txt": "a\r\n\r\n", "val.txt": "a2\nb\n"})
    write_files(
        tmp_path, {"images/a2.jpg": photo(9, SIZE[::-1]), "labels/a2.xml": as_voc(OBJECTS["a"][:1])}
    )
    flags |= {"data.train_list": tmp_path / "train.txt", "data.val_list": tmp_path / "val.txt"}
    flags |= {"data.val": flags["data.train"], "contact_sheet": tmp_path / "sheet.png"}
    status, report = check(*as_arguments(flags))
    assert status == 0
    assert (report["class_counts"], report["val"]["class_counts"]) == (
        {"ant": 1, "cat": 1},
        {"cat": 1},
    )
    # The first cell starts at (6, 6), and shows the image at four times its size, 16 rows lower.
    cell = np.array(Image.open(tmp_path / "sheet.png"))[22:150, 6:166]
    ys, xs = np.nonzero((cell == palette(2)[1]).all(axis=2))
    assert ("cat", xs.min() / 4, ys.min() / 4, xs.max() / 4, ys.max() / 4) == OBJECTS["a"][0]


def test_check_fails_for_a_missing_annotation(tmp_path):
    flags = write_boxes(tmp_path, "voc")
    (tmp_path / "labels/c.xml").unlink()
    status, report = check(*as_arguments(flags))
    assert (status, report["problems"][0]["key"]) == (2, "c.jpg")


@pytest.mark.parametrize("format", FORMATS)
def test_packed_boxes_need_no_flags_and_can_be_packed_again(format, tmp_path):
    flags = write_boxes(tmp_path, format)
    assert "3 images with boxes of 3 classes" in pack(flags, tmp_path / "shards")
    succeed("pack", tmp_path / "shards", tmp_path / "again")
    for name in "shards", "again":
        _, train, _, legend = opened({"data.train": str(tmp_path / name)})
        assert sorted(objects_in(train).values()) == sorted(OBJECTS.values())
        assert legend == opened(flags)[3]
    assert check(tmp_path / "shards")[1]["class_counts"] == dict.fromkeys(NAMES, 1)


def test_reduced_images_keep_their_boxes_in_the_originals_pixels(tmp_path):
    content = as_coco(OBJECTS)
    content["annotations"][0] |= {"iscrowd": 1, "area": 77.5}
    flags = write_boxes(tmp_path, "coco", files={"boxes.json": json.dumps(content)})
    pack(flags, tmp_path / "shards", "--short_side", 16)
    assert json.loads(members_of(tmp_path / "shards", "boxes.json")["a"]) == {
        **{"format_version": 1, "image_id": 7, "height": 32, "width": 40},
        **{"boxes": [[2, 4, 12, 20], [0, 0, 40, 32]], "labels": [90, 5]},
        **{"iscrowd": [1, 0], "difficult": [0, 0], "area": [77.5, None]},
    }
    train = opened({"data.train": str(tmp_path / "shards")})[1]
    boxes = train.store.of(int(table_of(train).counts.argmax()))
    assert boxes.at_size((16, 20)).tolist() == [[1, 2, 6, 10], [0, 0, 20, 16]]
    assert boxes.kinds.tolist() == [CROWD, USUAL]


def test_pack_holds_out_a_validation_set(tmp_path):
    objects = {str(n): [(NAMES[n % 3], n, 1, n + 9, 9)] for n in range(10)}
    pack(write_boxes(tmp_path, "yolo", objects), tmp_path / "shards", "--val_fraction", 0.3)
    _, train, val, _ = opened({f"data.{n}": str(tmp_path / "shards" / n) for n in ("train", "val")})
    assert (len(train), len(val)) == (7, 3)
    assert sorted([*objects_in(train).values(), *objects_in(val).values()]) == sorted(
        objects.values()
    )


def test_a_coco_file_with_outlines_gives_masks_and_boxes(tmp_path):
    content = as_coco(OBJECTS)
    for each in content["annotations"]:
        x, y, w, h = each["bbox"]
        each["segmentation"] = [[x, y, x + w, y, x + w, y + h]]
    flags = write_boxes(tmp_path, "coco", files={"boxes.json": json.dumps(content)})
    assert "masks of 4 classes and boxes of 3 classes" in pack(flags, tmp_path / "shards")
    status, report = check(tmp_path / "shards")
    assert (status, len(report["masks"]["classes"]), report["boxes"]["count"]) == (0, 4, 3)
    assert opened({"data.train": str(tmp_path / "shards")})[3].names == NAMES

    content["annotations"][0]["segmentation"] = []
    write_files(tmp_path, {"boxes.json": json.dumps(content)})
    status, report = check(*as_arguments(flags))
    assert (status, "--only boxes" in remarks(report)) == (2, True)
    words = "pack", flags["data.train"], tmp_path / "other", "--data.labels", flags["data.labels"]
    assert "--only boxes" in refusal(*words)
    assert "with boxes of 3 classes" in succeed(*words, "--only", "boxes")


def test_shards_and_their_coco_file_may_be_remote(tmp_path):
    pack(write_boxes(tmp_path, "coco"), tmp_path / "packed")
    write_tar(
        tmp_path / "plain.tar", [(n[2:], each) for n, each in images_of(OBJECTS, ".").items()]
    )
    with Server(web(tmp_path)) as server:
        packed = learned({"data.train": f"{server.url}/packed/shard-000000.tar"})
        flags = {"data.train": f"{server.url}/plain.tar", "data.labels": f"{server.url}/boxes.json"}
        plain = learned(flags)
    assert sorted(packed.values()) == sorted(plain.values()) == sorted(OBJECTS.values())


def test_a_mixture_joins_its_sets_classes_by_name(tmp_path):
    pack(write_boxes(tmp_path / "1", "coco", {"a": OBJECTS["a"]}), tmp_path / "one")
    pack(
        write_boxes(tmp_path / "2", "voc", {"c": [("dog", 1, 2, 8, 9), *OBJECTS["c"]]}),
        tmp_path / "two",
    )
    flags = {"data.train": [str(tmp_path / "one"), str(tmp_path / "two")], "data.weights": [1, 1]}
    _, train, _, legend = opened(flags)
    assert legend.names == (*NAMES, "dog")
    assert [train.store.of(n).classes.tolist() for n in range(2)] == [[2, 0], [3, 1]]


def with_records(folder, *records):
    members = [(f"{n}.jpg", photo(n, SIZE[::-1])) for n in range(len(records))]
    members += [(f"{n}.boxes.json", json.dumps(each).encode()) for n, each in enumerate(records)]
    return {"data.train": str(write_tar(folder / "own.tar", sorted(members)))}


def test_a_tar_of_your_own_may_hold_records(tmp_path):
    flags = with_records(
        tmp_path, {"boxes": [[1, 2, 8, 9]], "labels": ["cat"]}, {"boxes": [], "labels": []}
    )
    assert list(learned(flags).values()) == [[("cat", 1, 2, 8, 9)], []]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": []}, "different lengths"),
        ({"labels": [-1]}, "neither a name nor a whole number"),
        ({"boxes": [[1, 2, 3]]}, "3 numbers"),
        ({"format_version": 2}, "newer vitscale"),
    ],
)
def test_a_faulty_record_is_refused(change, message, tmp_path):
    with pytest.raises(UserError, match=f"own.tar.*{message}"):
        opened(with_records(tmp_path, {"boxes": [[1, 2, 8, 9]], "labels": [0]} | change))


def test_torchvisions_boxes_must_be_corners():
    def target(format):
        boxes = tv_tensors.BoundingBoxes([[1, 2, 8, 9]], format=format, canvas_size=(32, 40))
        return {"boxes": boxes, "labels": torch.tensor([4]), "image_id": torch.tensor([11])}

    (only,), _, image_id = read_record(target("XYXY"))
    assert (only.corners, only.category, image_id) == ((1, 2, 8, 9), 4, 11)
    with pytest.raises(ValueError, match="XYWH"):
        read_record(target("XYWH"))


def test_shards_without_boxes_are_refused(train_shards):
    with pytest.raises(UserError, match=r"have no boxes.*--data.labels"):
        open_data(DataConfig(train=str(train_shards)), {"boxes": Boxes()})


def test_null_takes_back_an_earlier_path():
    words = "--data.val a --data.val null --data.train null --data.train b --data.train c"
    _, flags = Parser().parse_with_run(words.split())
    data = load_config(flags.pop("recipe"), flags).data
    assert (data.train, data.val) == (("b", "c"), ())


def test_of_several_paths_the_wrong_one_is_named(tmp_path):
    flags = write_boxes(tmp_path, "coco")
    pack(flags, tmp_path / "shards")
    for other, cause in ("typo", "typo: No such file"), ("shards", "one set can't have both"):
        with pytest.raises(UserError, match=cause):
            open_data(DataConfig(train=(flags["data.train"], str(tmp_path / other))))


@pytest.mark.parametrize("format", FORMATS)
def test_a_classifier_that_is_given_boxes_names_a_detection_recipe(tmp_path, format):
    flags = write_boxes(tmp_path, format)
    pack(flags, tmp_path / "shards")
    for data in flags, {"data.train": tmp_path / "shards"}:
        assert "--recipe detect/small" in refusal("pretrain", *as_arguments(data))


def test_pack_says_where_yolos_yaml_belongs(tmp_path):
    flags = write_boxes(tmp_path, "yolo")
    yaml = write_files(tmp_path, {"set.yaml": "names: [ant]"}) / "set.yaml"
    assert "is for --data.classes" in refusal(
        "pack", flags["data.train"], tmp_path / "shards", "--data.labels", yaml
    )
