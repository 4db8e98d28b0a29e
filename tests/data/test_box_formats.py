"""Boxes in COCO's, VOC's and YOLO's formats, as tools save them and as people get them wrong."""

import json
import os
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.support.boxes import (
    FORMATS,
    HEIGHT,
    NAMES,
    OBJECTS,
    SIZE,
    WIDTH,
    as_coco,
    as_voc,
    as_yolo,
    images_of,
    learned,
    objects_in,
    opened,
    write_boxes,
)
from tests.support.masks import as_val, photo
from tests.support.shards import encode, write_files
from vitscale.data.labels.box_tables import CROWD, DIFFICULT, USUAL
from vitscale.data.sets.box_classes import table_of
from vitscale.data.sources import box_stores
from vitscale.errors import UserError
from vitscale.evaluation.box_scores import scored_areas

BOM = "\ufeff"


@st.composite
def an_object(draw):
    x0, y0 = draw(st.integers(0, WIDTH - 3)), draw(st.integers(0, HEIGHT - 3))
    ends = draw(st.integers(x0 + 3, WIDTH)), draw(st.integers(y0 + 3, HEIGHT))
    return draw(st.sampled_from(NAMES)), x0, y0, *ends


@settings(max_examples=15)
@given(st.lists(st.lists(an_object(), max_size=4, unique=True), min_size=1, max_size=3).filter(any))
def test_the_formats_agree(tmp_path_factory, images):
    objects = {f"photo {number}": boxes for number, boxes in enumerate(images)}
    for format in FORMATS:
        assert learned(write_boxes(tmp_path_factory.mktemp(format), format, objects)) == objects


def coco_with(folder, change):
    change(content := as_coco(OBJECTS))
    return write_boxes(folder, "coco", files={"boxes.json": json.dumps(content)})


# The exports of common tools.


def test_roboflows_coco_has_no_class_for_the_project(tmp_path):
    objects = {f"{stem}_jpg.rf.0f3a": boxes for stem, boxes in OBJECTS.items()}
    content = as_coco(objects, (1, 2, 3))
    content["categories"] = [
        {"id": 0, "name": "animals", "supercategory": "none"},
        *(each | {"supercategory": "animals"} for each in content["categories"]),
    ]
    for each in content["annotations"]:
        each |= {"segmentation": [], "iscrowd": 0, "bbox": list(map(str, each["bbox"]))}
    labels = "train/_annotations.coco.json"
    write_files(tmp_path, images_of(objects, "train") | {labels: BOM + json.dumps(content)})
    flags = {"data.train": str(tmp_path / "train"), "data.labels": str(tmp_path / labels)}
    _, train, _, legend = opened(flags)
    assert (objects_in(train), legend.ids, legend.names) == (objects, (1, 2, 3), NAMES)


def test_coco_with_outlines_windows_paths_and_ids_as_text(tmp_path):
    def change(content):
        for image in content["images"]:
            image |= {"id": f"id-{image['id']}", "file_name": "images\\" + image["file_name"]}
        outlines = [[1, 2, 3.5, 4, 5, 6e1], [7, 8]], {"counts": [1, 2], "size": [3, 4]}, []
        for each, outline in zip(content["annotations"], outlines, strict=True):
            each |= {"image_id": f"id-{each['image_id']}", "segmentation": outline}

    assert learned(coco_with(tmp_path, change)) == OBJECTS


def test_coco_tells_apart_images_that_differ_only_in_their_suffixes(tmp_path):
    flags = coco_with(tmp_path, lambda content: content["images"][1].update(file_name="a.png"))
    (tmp_path / "images/b.jpg").rename(tmp_path / "images/a.png")
    assert table_of(opened(flags)[1]).counts.tolist() == [2, 0, 1]


def test_labelimgs_xml_beside_the_images(tmp_path):
    part = "<part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part><difficult>0</difficult>"
    start = BOM + '<?xml version="1.0" encoding="UTF-8"?>\n'
    files = {name.replace(".jpg", ".JPG"): each for name, each in images_of(OBJECTS, ".").items()}
    for stem, boxes in OBJECTS.items():
        files[f"{stem}.XML"] = (start + as_voc(boxes, (0, 0), part)).replace("\n", "\r\n")
    write_files(tmp_path, files)
    assert learned({"data.train": str(tmp_path), "data.labels": str(tmp_path)}) == OBJECTS


def test_voc_that_counts_from_0_in_decimals(tmp_path):
    xml = as_voc([("cat", -1, -1, 12.5, 20.25)], ("40.0", "32.0"))
    assert learned(write_boxes(tmp_path, "voc", files={"labels/a.xml": xml}))["a"] == [
        ("cat", 0, 0, 12.5, 20.25)
    ]


@pytest.mark.parametrize(
    ("list_name", "is_named"), [("classes.txt", False), ("../obj.names", True)]
)
def test_labelimgs_and_cvats_yolo_beside_the_images(list_name, is_named, tmp_path):
    files = images_of(OBJECTS, ".") | {list_name: "\r\n".join(NAMES) + "\r\n"}
    for stem in "ac":  # The image without objects has no file.
        files[f"{stem}.TXT"] = BOM + (as_yolo(OBJECTS[stem]) + " \n\n").replace("\n", "\r\n")
    folder = write_files(tmp_path / "data", files)
    flags = {"data.train": str(folder), "data.labels": str(folder)}
    assert (
        learned(flags | {"data.classes": str(folder / list_name)} if is_named else flags) == OBJECTS
    )


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_ultralytics_splits_with_equal_names_get_their_own_boxes(layout, tmp_path):
    splits = {"train": OBJECTS, "val": {"a": OBJECTS["c"], "c": OBJECTS["a"]}}
    files, flags = {"data.yaml": "names:\n  0: ant\n  1: bee\n  2: cat\n"}, {}
    for split, objects in splits.items():
        images, labels = (layout.format(kind=kind, split=split) for kind in ("images", "labels"))
        files |= {
            f"{images}/{stem}.jpg": photo(len(split) + ord(stem), SIZE[::-1]) for stem in objects
        }
        files |= {f"{labels}/{stem}.txt": as_yolo(boxes) for stem, boxes in objects.items()}
        files[f"{labels}.cache"] = b"\x93NUMPY"
        flags[f"data.{split}"] = str(tmp_path / images)
    write_files(tmp_path, files)
    flags["data.classes"] = str(tmp_path / "data.yaml")
    top = tmp_path / "labels" if layout.startswith("{kind}") else tmp_path
    _, train, val, _ = opened(flags | {"data.labels": str(top)})
    assert {"train": objects_in(train), "val": objects_in(val)} == splits
    only_train = str(tmp_path / layout.format(kind="labels", split="train"))
    with pytest.raises(UserError, match=r"data.val_labels"):
        opened(flags | {"data.labels": only_train})


def test_yolos_polygons_repeats_and_key_points(tmp_path):
    files = {"labels/c.txt": 2 * "1 0.25 0.25 0.75 0.3 0.5 0.5\n"}
    assert learned(write_boxes(tmp_path / "polygon", "yolo", files=files)) == OBJECTS
    files = {
        f"labels/{stem}.txt": as_yolo(OBJECTS[stem]).replace("\n", " 0.1 0.9\n") for stem in "ac"
    }
    files["data.yaml"] = "kpt_shape: [1, 2]\nnames: [ant, bee, cat]"
    assert learned(write_boxes(tmp_path / "pose", "yolo", files=files)) == OBJECTS


def test_names_in_yaml_stay_text(tmp_path):
    flags = write_boxes(tmp_path, "yolo", files={"data.yaml": BOM + "names: [no, 007, null]\r\n"})
    assert opened(flags)[3].names == ("no", "007", "null")


# What is learned, and what is only scored.


def test_crowds_and_boxes_without_area_are_kept_but_not_learned(tmp_path):
    def change(content):
        first = content["annotations"][0]
        content["annotations"] += [first | {"bbox": box} for box in ([5, 5, 0, 9], [30, 9, 20, 9])]
        first["iscrowd"] = 1

    train = opened(coco_with(tmp_path, change))[1]
    table = table_of(train)
    assert table.rows_of(0)["kind"].tolist() == [CROWD, USUAL, USUAL, USUAL]
    assert table.is_learned[:4].tolist() == [False, True, False, True]
    assert table.inside[3].tolist() == [30, 9, WIDTH, 18]
    assert "Boxes with no area, which aren't learned: 1, as in a.jpg." in train.notes


@pytest.mark.parametrize("area", [0, -1, None, float("inf")])
def test_a_placeholder_for_an_area_hides_no_object_from_the_scores(area, tmp_path):
    flags = coco_with(tmp_path, lambda content: content["annotations"][0].update(area=area))
    assert scored_areas(table_of(opened(flags)[1]).rows)[0] == 10 * 16


def test_a_difficult_object_is_marked(tmp_path):
    files = {"labels/a.xml": as_voc(OBJECTS["a"], inside="<difficult>1</difficult>")}
    table = table_of(opened(write_boxes(tmp_path, "voc", files=files))[1])
    assert table.rows["kind"].tolist() == [DIFFICULT, USUAL, USUAL]


# Sizes and EXIF turns.


def turned_photo(tag, size=SIZE):
    """Return a JPEG whose stored pixels have a white box, and that box as stored and as shown."""
    image, exif = Image.new("L", size), Image.Exif()
    image.paste(255, stored := (8, 0, 24, 8))
    exif[0x0112] = tag
    image.info["exif"] = exif.tobytes()
    shown = ImageOps.exif_transpose(image)
    return encode(image, "JPEG", exif=exif), (stored, size), (shown.getbbox(), shown.size)


@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
def test_boxes_end_on_the_upright_image_after_every_turn(drawn_on, tmp_path):
    files, expected = {}, {}
    for tag in range(1, 9):
        files[f"images/{tag}.jpg"], stored, upright = turned_photo(tag)
        box, size = stored if drawn_on == "stored" else upright
        files[f"labels/{tag}.xml"] = as_voc([("cat", *box)], size)
        expected[str(tag)] = [("cat", *upright[0])]
    assert learned(write_boxes(tmp_path, "voc", {}, files)) == expected


def test_a_half_turn_alone_needs_the_flag(tmp_path):
    jpeg, (stored, _), (upright, _) = turned_photo(3)
    flags = write_boxes(tmp_path, "coco", {"a": [("cat", *stored)]}, {"images/a.jpg": jpeg})
    with pytest.raises(UserError, match=r"a.jpg.*data.boxes_drawn_on"):
        opened(flags)
    for choice, box in ("stored", upright), ("upright", stored):
        assert learned(flags | {"data.boxes_drawn_on": choice}) == {"a": [("cat", *box)]}


def test_yolos_fractions_are_of_the_upright_image(tmp_path):
    files = {"images/a.jpg": turned_photo(6)[0], "labels/a.txt": "2 0.25 0.25 0.5 0.5"}
    flags = write_boxes(tmp_path, "yolo", {}, files)
    assert learned(flags) == {"a": [("cat", 0, 0, HEIGHT / 2, WIDTH / 2)]}
    stored = learned(flags | {"data.boxes_drawn_on": "stored"})
    assert stored == {"a": [("cat", HEIGHT / 2, 0, HEIGHT, WIDTH / 2)]}


def test_a_wrong_size_is_refused_until_the_flag_explains_it(tmp_path):
    flags = write_boxes(tmp_path, "voc", files={"labels/c.xml": as_voc(OBJECTS["c"], (80, 64))})
    with pytest.raises(UserError, match=r"c.jpg.* is 40x32, but .* 80x64.*data.wrong_sizes"):
        opened(flags)
    for choice, box in ("rescale", [5, 4, 15, 8]), ("ignore", [10, 8, 30, 16]):
        boxes = opened(flags | {"data.wrong_sizes": choice})[1].store.of(2)
        assert boxes.at_size((HEIGHT, WIDTH)).tolist() == [box]


# Classes.


def test_validation_boxes_are_matched_by_name(tmp_path):
    files = {"boxes.json": json.dumps(as_coco(OBJECTS, (3, 2, 1)))}
    flags = write_boxes(tmp_path / "train", "coco")
    _, _, val, legend = opened(flags | as_val(write_boxes(tmp_path / "val", "coco", files=files)))
    assert (objects_in(val), legend.ids, table_of(val).legend.ids) == (
        OBJECTS,
        (5, 9, 90),
        (3, 2, 1),
    )


def test_a_class_that_training_lacks_is_refused_or_left_out(tmp_path):
    flags = write_boxes(tmp_path / "train", "voc", {"a": OBJECTS["a"]})
    flags |= as_val(write_boxes(tmp_path / "val", "voc"))
    with pytest.raises(UserError, match=r"c.jpg.*'bee'.*data.ignore_index unlisted"):
        opened(flags)
    val = opened(flags | {"data.ignore_index": "unlisted"})[2]
    assert objects_in(val) == OBJECTS | {"c": []}


def test_a_name_in_another_case_is_a_typo_unless_it_is_listed(tmp_path):
    objects = OBJECTS | {"d": OBJECTS["a"], "e": [("Cat", 1, 1, 9, 9)]}
    flags = write_boxes(tmp_path, "voc", objects, {"names.txt": "ant\nbee\ncat\nCat\n"})
    with pytest.raises(UserError, match=r"e.jpg.*'Cat', but others have 'cat'.*data.classes"):
        opened(flags)
    assert learned(flags | {"data.classes": str(tmp_path / "names.txt")}) == objects


def test_a_list_chooses_and_orders_cocos_classes_and_keeps_their_ids(tmp_path):
    flags = write_boxes(tmp_path, "coco", files={"names.txt": "__background__\ncat\nant\n"})
    flags |= {"data.classes": str(tmp_path / "names.txt"), "data.ignore_index": "unlisted"}
    _, train, _, legend = opened(flags)
    assert (legend.names, legend.ids) == (("cat", "ant"), (90, 5))
    assert objects_in(train) == OBJECTS | {"c": []}


# The cache.


def test_a_coco_file_is_parsed_once(tmp_path):
    flags = write_boxes(tmp_path, "coco")
    with patch.object(box_stores, "read_coco_boxes", wraps=box_stores.read_coco_boxes) as read:
        assert learned(flags) == learned(flags) == OBJECTS
    assert read.call_count == 1


@pytest.mark.parametrize("format", FORMATS)
def test_an_edit_is_seen_by_the_cache_and_by_a_resumed_run(format, tmp_path):
    flags, edited = write_boxes(tmp_path, format), OBJECTS | {"c": [("bee", 11, 8, 30, 16)]}
    before = opened(flags)[1].fingerprint
    write_boxes(tmp_path, format)
    assert opened(flags)[1].fingerprint == before
    write_boxes(tmp_path, format, edited)
    assert learned(flags) == edited
    assert opened(flags)[1].fingerprint != before


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(tmp_path):
    flags, path = write_boxes(tmp_path, "voc"), tmp_path / "labels/c.xml"
    before = path.stat()
    assert learned(flags) == OBJECTS
    path.write_text(path.read_text().replace("bee", "cat"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert learned(flags)["c"] == [("cat", 10, 8, 30, 16)]


def test_a_damaged_cache_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("VITSCALE_CACHE", str(tmp_path / "cache"))
    flags = write_boxes(tmp_path, "coco")
    learned(flags)
    cached = [
        *(tmp_path / "cache").rglob("boxes-*.npz"),
        *(tmp_path / "cache").rglob("sizes-*.npy"),
    ]
    assert len(cached) == 2
    for path in cached:
        path.write_bytes(path.read_bytes()[:-9] + 9 * b"x")
    assert learned(flags) == OBJECTS


# Mistakes.


@pytest.mark.parametrize("format", FORMATS)
def test_another_sets_annotations_are_not_a_set_with_no_objects(format, tmp_path):
    flags = write_boxes(tmp_path / "one", format)
    other = write_boxes(tmp_path / "other", format, {"x": OBJECTS["a"], "a": OBJECTS["c"]})
    with pytest.raises(UserError, match=r"b\.jpg.* has no (annotation|\.txt) in .*other"):
        opened(flags | {"data.labels": other["data.labels"]})


@pytest.mark.parametrize("format", FORMATS)
def test_a_set_with_no_object_is_refused(format, tmp_path):
    with pytest.raises(UserError, match="no object at all"):
        opened(write_boxes(tmp_path, format, {"a": [], "b": []}))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "have no boxes.*--data.labels"),
        ("lables", "no folder of boxes.*--data.labels"),
        ("images", "No boxes are found.*--data.labels"),
        ("data.yaml", "YAML is for --data.classes"),
        ("missing.json", "missing.json"),
    ],
)
def test_a_wrong_path_is_refused(labels, message, tmp_path):
    flags = write_boxes(tmp_path, "yolo") | {"data.labels": labels and str(tmp_path / labels)}
    with pytest.raises(UserError, match=message):
        opened(flags)


def test_a_folder_with_two_formats_needs_a_choice(tmp_path):
    write_boxes(tmp_path, "voc")
    flags = write_boxes(tmp_path, "yolo")
    with pytest.raises(UserError, match=r"--data.label_field xml or txt"):
        opened(flags)
    assert all(learned(flags | {"data.label_field": each}) == OBJECTS for each in ("xml", "txt"))


def test_cvats_own_xml_is_named_as_another_format(tmp_path):
    xml = '<annotations><image name="a.jpg"><box label="cat"/></image></annotations>'
    write_files(tmp_path, images_of(OBJECTS) | {"labels/annotations.xml": xml})
    for labels in "labels", "labels/annotations.xml":
        with pytest.raises(UserError, match="Give a COCO JSON file, or a folder of VOC or YOLO"):
            opened({"data.train": str(tmp_path / "images"), "data.labels": str(tmp_path / labels)})


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{10 * f"&e{n};"}">' for n in range(12))
BOMB = f'<!DOCTYPE a [<!ENTITY e0 "ha">{ENTITIES}]><annotation>&e12;</annotation>'
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{9 * f'*a{n}, '}x]\n" for n in range(20))
FAULTY_FILES = {
    "cut XML": ("voc", "labels/c.xml", as_voc(OBJECTS["c"])[:-9], "c.xml.*not well-formed"),
    "empty XML": ("voc", "labels/c.xml", "", "c.xml.*not well-formed"),
    "entities": ("voc", "labels/c.xml", BOMB, "c.xml.*DOCTYPE"),
    "entities in UTF-16": ("voc", "labels/c.xml", BOMB.encode("utf-16"), "c.xml.*DOCTYPE"),
    "no name": ("voc", "labels/c.xml", as_voc([("", 1, 1, 5, 5)]), "c.xml.*no <name>"),
    "NaN": ("voc", "labels/c.xml", as_voc([("cat", 1, 1, np.nan, 5)]), "c.xml.*nan"),
    "pixels": ("yolo", "labels/c.txt", "0 20 16 9 9", "c.txt.*line 1, 20 is no fraction"),
    "a score": ("yolo", "labels/c.txt", "\n0 .5 .5 .1 .1 .9", "c.txt.*line 2, there are 6"),
    "a name": ("yolo", "labels/c.txt", "cat .5 .5 .1 .1", "c.txt.*line 1.*'cat'"),
    "decimal commas": ("yolo", "labels/c.txt", "0 0,5 0,5 0,1 0,1", "c.txt.*line 1.*'0,5'"),
    "from 1": ("yolo", "labels/c.txt", "3 .5 .5 .1 .1", "class 3, but the 3 names .* 0 to 2"),
    "no names": ("yolo", "data.yaml", "nc: 3", "data.yaml.*no list of names"),
    "wrong nc": ("yolo", "data.yaml", "nc: 4\nnames: [a, b, c]", "nc gives another"),
    "aliases": ("yolo", "data.yaml", ALIASES + "names: *a20", "data.yaml.*and a name"),
    "results": ("coco", "boxes.json", "[]", "it is a list, as predictions are"),
    "cut JSON": ("coco", "boxes.json", json.dumps(as_coco(OBJECTS))[:-9], "as COCO's JSON"),
    "a huge side": ("coco", "boxes.json", json.dumps(as_coco(OBJECTS, size=(1e30, 9))), "side"),
    "nesting": ("coco", "boxes.json", 10**5 * "[", "as COCO's JSON"),
}


@pytest.mark.parametrize("case", FAULTY_FILES)
def test_a_faulty_file_is_named_with_its_fault(case, tmp_path):
    format, name, content, message = FAULTY_FILES[case]
    with pytest.raises(UserError, match=message):
        opened(write_boxes(tmp_path, format, files={name: content}))


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("coco", "boxes.json"),
        ("voc", "labels/c.xml"),
        ("yolo", "labels/c.txt"),
        ("yolo", "data.yaml"),
    ],
)
def test_a_huge_file_is_refused_unread(format, name, tmp_path):
    flags = write_boxes(tmp_path, format)
    os.truncate(tmp_path / name, 2**36)
    with pytest.raises(UserError, match=f"{name}.*limit"):
        opened(flags)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"bbox": None}, "a.jpg.*has no bbox"),
        ({"bbox": [1, 2, 3]}, "a.jpg.*3 numbers"),
        ({"bbox": [0.1, 0.2, 0.5, 0.5]}, "look like fractions"),
        ({"bbox": [50, 50, 5, 5]}, "no area inside their images"),
        ({"category_id": 1}, "category_id 1, which is not listed"),
        ({"iscrowd": 1}, "no object to learn"),
    ],
)
def test_coco_objects_that_were_meant_otherwise_are_refused(entry, message, tmp_path):
    flags = coco_with(tmp_path, lambda content: [e.update(entry) for e in content["annotations"]])
    with pytest.raises(UserError, match=message):
        opened(flags)
