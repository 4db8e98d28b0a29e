"""Sets of boxes in each format, and what a run would learn from them."""

import json
from xml.sax.saxutils import escape

from tests.support.masks import photo
from tests.support.shards import write_files
from vitscale.config import load_config
from vitscale.data.labels.boxes import Boxes
from vitscale.data.sets.box_classes import match_box_sets, table_of
from vitscale.data.sets.opening import open_data

FORMATS = "coco", "voc", "yolo"
SIZE = WIDTH, HEIGHT = 40, 32
NAMES = "ant", "bee", "cat"
# Each image's stem has its objects, as (name, x0, y0, x1, y1).
OBJECTS = {
    "a": [("cat", 2, 4, 12, 20), ("ant", 0, 0, 40, 32)],
    "b": [],
    "c": [("bee", 10, 8, 30, 16)],
}


def images_of(objects, folder="images"):
    return {f"{folder}/{stem}.jpg": photo(n, SIZE[::-1]) for n, stem in enumerate(objects)}


def as_coco(objects, ids=(5, 9, 90), size=SIZE):
    """Return the JSON's content. The annotations' ids start at 0, as some tools write them."""
    by_name, images, entries = dict(zip(NAMES, ids, strict=True)), [], []
    for number, (stem, boxes) in enumerate(objects.items(), 7):
        images.append(
            {"id": number, "file_name": f"{stem}.jpg", "width": size[0], "height": size[1]}
        )
        for name, x0, y0, x1, y1 in boxes:
            entry = {"id": len(entries), "image_id": number, "category_id": by_name[name]}
            entries.append(entry | {"bbox": [x0, y0, x1 - x0, y1 - y0]})
    categories = [{"id": each, "name": name} for name, each in by_name.items()]
    return {"images": images, "annotations": entries, "categories": categories}


def as_voc(boxes, size=SIZE, inside=""):
    """Return one image's XML, with `inside` added to its first object."""
    objects = "".join(
        f"<object><name>{escape(name)}</name>{inside * (not n)}<bndbox><xmin>{x0 + 1}</xmin>"
        f"<ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        for n, (name, x0, y0, x1, y1) in enumerate(boxes)
    )
    stated = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>\n<filename>wrong.jpg</filename>{stated}\n{objects}</annotation>\n"


def as_yolo(boxes):
    return "".join(
        f"{NAMES.index(name)} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} "
        f"{(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
        for name, x0, y0, x1, y1 in boxes
    )


def write_boxes(folder, format, objects=OBJECTS, files=None):
    """Write images, their boxes and any other `files`. Return the flags that train on them."""
    flags = {"data.train": str(folder / "images"), "data.labels": str(folder / "labels")}
    if format == "coco":
        labels = {"boxes.json": json.dumps(as_coco(objects))}
        flags["data.labels"] = str(folder / "boxes.json")
    elif format == "voc":
        labels = {f"labels/{stem}.xml": as_voc(boxes) for stem, boxes in objects.items()}
    else:
        labels = {f"labels/{stem}.txt": as_yolo(boxes) for stem, boxes in objects.items()}
        labels["data.yaml"] = f"path: ../elsewhere\nnc: 3\nnames: [{', '.join(NAMES)}]\n"
        flags["data.classes"] = str(folder / "data.yaml")
    write_files(folder, images_of(objects) | labels | (files or {}))
    return flags


def opened(flags):
    """Return the config, the training and validation sets, and their classes."""
    config = load_config([], flags)
    return config, *match_box_sets(*open_data(config.data, {"boxes": Boxes()}), config.model)


def objects_in(samples):
    """Return a set's objects in the form of OBJECTS."""
    table = table_of(samples)
    return {
        samples.key(n).rpartition("/")[2].rpartition(".")[0]: [
            (table.legend.names[row["category"]], *row["corners"].round(6).tolist())
            for row in table.rows_of(n)
        ]
        for n in range(len(samples))
    }


def learned(flags):
    return objects_in(opened(flags)[1])
