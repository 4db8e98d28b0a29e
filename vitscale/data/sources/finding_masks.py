"""Choosing where a set's masks come from, by data.labels and by the kind of its source."""

import os
from pathlib import Path

from vitscale.credentials import redact_address
from vitscale.data.sources.base import DataSource
from vitscale.data.sources.coco_masks import CocoMasks
from vitscale.data.sources.field_stores import FieldStore
from vitscale.data.sources.folders import ImageFolders
from vitscale.data.sources.mask_stores import MaskFolder, mask_names
from vitscale.data.sources.shards import Shards
from vitscale.data.sources.spec import SetSpec
from vitscale.errors import UserError


def find_masks(source: DataSource, spec: SetSpec) -> FieldStore:
    """Return the masks of the source's samples. What is missing is listed in their `problems`."""
    if isinstance(source, Shards) and source.own_member:
        return _in_members(source, source.own_member, spec)
    if not isinstance(source, Shards | ImageFolders):
        return FieldStore(source, spec.ending or "mask")
    if not spec.annotations:
        assert isinstance(source, ImageFolders)
        return _beside_images(source, spec)
    if not (folder := local_folder(spec.annotations)):
        return _in_a_file(source, spec.annotations, spec)
    images = source.folders if isinstance(source, ImageFolders) else []
    has_images = any(each.resolve().is_relative_to(folder.resolve()) for each in images)
    names = mask_names(folder, spec.ending, has_images, are_expected=True)
    if spec.data.mask_format == "cityscapes":
        names = [name for name in names if "labeltrainids" not in name.lower()] or names
    if not names:
        which = f" whose names end in {spec.ending}" if spec.ending else ""
        fix = "Say how their names end, as --data.label_field _mask.png." * (
            has_images and not which
        )
        raise UserError(f"No masks{which} are found in {folder}. {fix or 'Check the path.'}")
    return _paired(source, folder, names, spec, images if has_images else [])


def local_folder(address: str) -> Path | None:
    path = os.path.expanduser(address.removeprefix("file://"))  # noqa: PTH111 (it may be a URL)
    return Path(path) if os.path.isdir(path) else None  # noqa: PTH112


def _in_a_file(source: DataSource, address: str, spec: SetSpec) -> FieldStore:
    if ".json" in address.lower():
        return CocoMasks(source, spec.locate(address))
    remote = " Remote masks must be in the shards: `vitscale pack` puts them there."
    raise UserError(
        f"There is no folder of masks at {redact_address(address)}. {_give_masks(spec)}"
        + remote * ("://" in address)
    )


def _give_masks(spec: SetSpec) -> str:
    return f"Give a folder of masks, or a COCO JSON file, as --{spec.labels_setting}."


def _beside_images(source: ImageFolders, spec: SetSpec) -> FieldStore:
    folder, *others = source.folders
    names = [] if others else mask_names(folder, spec.ending, True, are_expected=False)
    if not names:
        raise UserError(f"The images in {folder} have no masks. {_give_masks(spec)}")
    return _paired(source, folder, names, spec, [folder])


def _paired(
    source: DataSource, folder: Path, names: list[str], spec: SetSpec, images: list[Path]
) -> FieldStore:
    """Pair the masks. In the folders `images`, only their names have told them from the images."""
    store = MaskFolder(source, folder, names, spec.ending)
    if images and not (spec.ending or spec.image_list):
        store.problems = store.problems or store.mistaken_images(images)
    return store


def _in_members(source: Shards, member: str, spec: SetSpec) -> FieldStore:
    summary = source.index.summary
    if member not in summary.fields and (len(source) or summary.problems):
        found = ", ".join([*sorted(summary.fields)[:9], *filter(None, [summary.first_stray])])
        raise UserError(
            f"The samples in {source.shards[0]} have no member .{member}, only these: {found}. "
            f"{_give_masks(spec)} If a member is the mask, give its suffix instead, such as "
            "--data.label_field seg.png."
        )
    store = FieldStore(source, member)
    if packed := source.packed.get("masks"):
        store.legend, store.drawn_on = packed, "upright"
    return store
