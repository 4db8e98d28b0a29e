"""Telling whether data.labels has masks, boxes, both, or captions. `pack` and `check` go by it."""

import os
from collections.abc import Sequence
from pathlib import Path

from vitscale.config import DataConfig
from vitscale.data.labels.boxes import Boxes
from vitscale.data.labels.caption_tables import has_captions
from vitscale.data.labels.coco import annotation_kinds
from vitscale.data.labels.pairing import is_mask_name, masks_among
from vitscale.data.labels.yolo import is_yaml_name
from vitscale.data.sources.finding_boxes import box_formats
from vitscale.data.sources.finding_masks import local_folder
from vitscale.data.sources.mask_stores import mask_names
from vitscale.data.sources.spec import SetSpec
from vitscale.errors import UserError

CHOOSE = "To take one kind of annotation alone, add --only masks or --only boxes."


def named_stores(data: DataConfig, images: Sequence[str]) -> list[str]:
    """Return the stores that data.labels or data.label_field names for these images.

    A COCO file may name both. An empty list means labels, or whatever the shards hold.
    """
    ending = f".{data.label_field}".lower()
    if not data.labels:
        return ["masks"] * is_mask_name(ending) + ["boxes"] * ending.endswith(f".{Boxes.stored_as}")
    if is_yaml_name(data.labels):
        return ["boxes"]  # The reader of boxes refuses it, and says where YOLO's YAML belongs.
    if not (folder := local_folder(data.labels)):
        is_json = ".json" in data.labels.lower()
        path = SetSpec.of(data).locate(data.labels)
        kinds = annotation_kinds(path) if is_json else []
        return kinds or ["captions"] * (not data.task and has_captions(path, data.label_column))
    if ending.endswith((".xml", ".txt")):
        return ["boxes"]
    if data.label_field or not box_formats(folder):
        return ["masks"]
    names = mask_names(folder, None, has_images=False, are_expected=True)
    paths = (Path(os.path.realpath(local_folder(each) or os.sep)) for each in images)
    has_images = any(path.is_relative_to(folder.resolve()) for path in paths)
    if masks_among(names, None, are_expected=True) if has_images else names:
        raise UserError(f"{folder} has files of boxes, and also images that may be masks. {CHOOSE}")
    return ["boxes"]
