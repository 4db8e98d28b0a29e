"""Reading the boxes of a COCO file."""

from typing import Any

from vitscale.data.io.paths import StoragePath
from vitscale.data.labels.box_tables import (
    CROWD,
    MAX_CATEGORY,
    USUAL,
    Annotation,
    BoxTable,
    Object,
    checked_corners,
    stated_area,
)
from vitscale.data.labels.class_lists import told_apart
from vitscale.data.labels.coco import read_coco, uncollected
from vitscale.data.labels.legends import Legend
from vitscale.data.problems import printable
from vitscale.errors import UserError


def read_coco_boxes(path: StoragePath) -> tuple[BoxTable, list[str]]:
    """Return the boxes of all the images that the file lists, and those images' names."""
    with uncollected():
        coco, images = read_coco(path, with_outlines=False), []
        for image in coco.images:
            try:
                images.append(Annotation(list(map(_object, image.objects)), image.size, image.id))
            except (ValueError, TypeError, OverflowError) as error:
                raise UserError(
                    f"Can't read the boxes of {printable(image.file_name)} in {path}: "
                    f"{str(error)[:200]}. Each object needs a bbox of x, y, width and height."
                ) from error
        categories = coco.without_headings()
        if odd := [each.id for each in categories if not 0 <= each.id < MAX_CATEGORY]:
            raise UserError(f"{path} has a category with the id {odd[0]}. Number them from 0 or 1.")
        names = told_apart(each.name for each in categories)
        legend = Legend(tuple(each.id for each in categories), tuple(names))
        return BoxTable.of(images, legend), [image.file_name for image in coco.images]


def _object(written: dict[str, Any]) -> Object:
    if not isinstance(box := written.get("bbox"), list):
        raise ValueError("an object has no bbox")
    x, y, width, height = checked_corners(*box)
    kind = CROWD if int(written.get("iscrowd") or 0) else USUAL
    corners = x, y, x + width, y + height
    return Object(corners, written["category_id"], kind, stated_area(written.get("area")))
