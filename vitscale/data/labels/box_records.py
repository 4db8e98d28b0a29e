"""One sample's boxes as a record: a shard's KEY.boxes.json, or a dataset's target.

It has torchvision's keys, as in {"boxes": [[x0, y0, x1, y1]], "labels": [3]}.
"""

import json
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from vitscale.data.io.text import composed
from vitscale.data.labels.box_tables import (
    CROWD,
    DIFFICULT,
    MAX_CATEGORY,
    USUAL,
    Annotation,
    BoxTable,
    Object,
    checked_corners,
    stated_area,
)
from vitscale.store.json_files import parse_json

_VERSION = 1
_OPTIONAL = "iscrowd", "difficult", "area"


def write_record(table: BoxTable, image: int) -> bytes:
    rows, (height, width) = table.rows_of(image), table.sizes[image].tolist()
    record = {
        "format_version": _VERSION,
        "image_id": table.image_id(image),
        "height": height,
        "width": width,
        "boxes": rows["corners"].tolist(),
        "labels": [table.legend.ids[number] for number in rows["category"]],
        "iscrowd": (rows["kind"] == CROWD).astype(int).tolist(),
        "difficult": (rows["kind"] == DIFFICULT).astype(int).tolist(),
        "area": [None if np.isnan(area) else area for area in rows["area"].tolist()],
    }
    return json.dumps(record, separators=(",", ":")).encode()


def read_record(raw: Any) -> Annotation:
    """Read JSON, or a dict of lists, arrays or tensors. Raise ValueError or TypeError if faulty."""
    record = parse_json(raw) if isinstance(raw, bytes) else raw
    if not (isinstance(record, Mapping) and {"boxes", "labels"} <= record.keys()):
        raise ValueError("it needs the lists boxes and labels")
    if record.get("format_version", _VERSION) > _VERSION:
        raise ValueError("it is from a newer vitscale")
    layout = getattr(record["boxes"], "format", None)  # torchvision's BoundingBoxes have one.
    if isinstance(layout, Enum) and layout.name != "XYXY":
        raise ValueError(f"its boxes are {layout.name}, and must be XYXY")
    boxes, labels = _plain(record["boxes"]), _plain(record["labels"])
    others = [_plain(record.get(name, [0] * len(boxes))) for name in _OPTIONAL]
    if any(len(column) != len(boxes) for column in (labels, *others)):
        raise ValueError("its lists are of different lengths")
    size = int(record.get("height", 0)), int(record.get("width", 0))
    image_id = _plain(record.get("image_id"))
    image_id = image_id[0] if isinstance(image_id, list) and image_id else image_id
    objects = list(map(_object, boxes, labels, *others))
    return Annotation(objects, size if 0 < min(size) <= max(size) < 2**31 else None, image_id)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _object(box: Any, label: Any, is_crowd: Any, is_difficult: Any, area: Any) -> Object:
    if isinstance(label := _plain(label), str):
        label = composed(label).encode().decode()  # Half a surrogate pair raises here.
    elif not (isinstance(label, int) and 0 <= label < MAX_CATEGORY):
        raise ValueError(f"the label {str(label)[:40]} is neither a name nor a whole number from 0")
    kind = CROWD if is_crowd else DIFFICULT if is_difficult else USUAL
    return Object(checked_corners(*box), label, kind, stated_area(area))
