"""Choosing where a set's boxes come from, and in which format, by data.labels and its source."""

from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from vitscale.credentials import redact_address
from vitscale.data.io.images import files_under
from vitscale.data.io.paths import LocalPath
from vitscale.data.labels.box_tables import MAX_BOXES, BoxTable, areas_of
from vitscale.data.labels.legend_tables import read_legend
from vitscale.data.labels.legends import UNKNOWN, Legend
from vitscale.data.labels.voc import read_voc
from vitscale.data.labels.yolo import is_yaml_name, looks_like_yolo, read_description, read_yolo
from vitscale.data.problems import Problem, printable
from vitscale.data.sources.base import DataSource
from vitscale.data.sources.box_frames import on_upright_images
from vitscale.data.sources.box_stores import (
    BoxFolder,
    BoxStore,
    CocoBoxes,
    YoloFolder,
    read_records,
)
from vitscale.data.sources.field_stores import FieldStore
from vitscale.data.sources.finding_masks import local_folder
from vitscale.data.sources.folders import ImageFolders
from vitscale.data.sources.shards import Shards
from vitscale.data.sources.spec import SetSpec
from vitscale.errors import Unreachable, UserError

_FILES_TRIED, _BYTES_TRIED = 200, 1024
_LABELIMG_CLASSES = "classes.txt"  # LabelImg writes it among YOLO's files.


def find_boxes(source: DataSource, spec: SetSpec) -> FieldStore:
    """Return the boxes of the source's samples. What is wrong is listed in their `problems`."""
    origin, table = _read(source, spec)
    if table is None:
        return origin
    problems = list[Problem]()
    if origin.drawn_on != "upright":
        table, problems = on_upright_images(table, source, isinstance(origin, YoloFolder))
    store = BoxStore(source, table, [origin])
    store.problems = problems or _implausible(table, origin)
    store.notes = [*origin.notes, *_remarks(table, origin)]
    return store


def stated_classes(spec: SetSpec) -> Legend:
    """Read data.classes: YOLO's YAML, a list of names, or a table of names and ids."""
    if not (name := spec.data.classes):
        return UNKNOWN
    if is_yaml_name((path := spec.locate(name)).name):
        return read_description(path).legend
    ids, names, *_ = read_legend(path)
    if not names:
        raise UserError(f"{path} has no names of classes. Give a name on each line.")
    return Legend(ids, names)


def box_formats(folder: Path) -> dict[str, list[str]]:
    """Return a folder's XML files if they look like VOC's, and its text files if like YOLO's."""
    try:
        names = files_under(folder)
    except OSError as error:
        raise Unreachable(f"Can't read {error.filename}: {error.strerror}.") from error
    tests = {"xml": lambda start: b"<annotation" in start, "txt": looks_like_yolo}
    files = {suffix: [n for n in names if n.lower().endswith(f".{suffix}")] for suffix in tests}
    return {
        suffix: files[suffix]
        for suffix, fits in tests.items()
        if any(map(fits, _starts_of(folder, files[suffix])))
    } or {suffix: found for suffix, found in files.items() if found and len(found) == len(names)}


def _starts_of(folder: Path, names: list[str]) -> list[bytes]:
    def start(name: str) -> bytes:
        with suppress(OSError):
            if (folder / name).is_file():
                with (folder / name).open("rb") as file:
                    return file.read(_BYTES_TRIED)
        return b""

    return list(islice(filter(None, map(start, names)), _FILES_TRIED))


def _read(source: DataSource, spec: SetSpec) -> tuple[FieldStore, BoxTable | None]:
    """Return what pairs samples with annotations, and the boxes unless that has found problems."""
    give = f"Give a COCO JSON file, or a folder of VOC or YOLO files, as --{spec.labels_setting}."
    if isinstance(source, Shards) and source.own_member:
        if source.own_member not in source.index.summary.fields:
            raise UserError(f"The samples in {source.shards[0]} have no boxes. {give}")
        origin, packed = FieldStore(source, source.own_member), source.packed.get("boxes")
        origin.drawn_on = "upright" if packed else "auto"
        return origin, _named(read_records(origin, packed or UNKNOWN), spec)
    if not spec.annotations:
        if isinstance(source, ImageFolders):
            raise UserError(f"The images in {source.file_of(0)} have no boxes. {give}")
        origin = FieldStore(source, spec.ending or "boxes")
        return origin, _named(read_records(origin), spec)
    if folder := local_folder(spec.annotations):
        return _in_a_folder(source, folder, spec, give)
    if ".json" in spec.annotations.lower():
        coco = CocoBoxes(source, spec.locate(spec.annotations))
        return coco, None if coco.problems else coco.read()
    if is_yaml_name(spec.annotations):
        give += " YOLO's YAML is for --data.classes."
    elif "://" in spec.annotations:
        give += " A folder must be local: `vitscale pack` puts its boxes into the shards."
    raise UserError(f"There is no folder of boxes at {redact_address(spec.annotations)}. {give}")


def _in_a_folder(
    source: DataSource, folder: Path, spec: SetSpec, give: str
) -> tuple[FieldStore, BoxTable | None]:
    formats = box_formats(folder)
    if chosen := spec.ending and spec.ending.lower().lstrip("."):
        formats = {suffix: names for suffix, names in formats.items() if suffix == chosen}
    if len(formats) > 1:
        raise UserError(
            f"{folder} has both VOC's XML and YOLO's text. Choose one, as --data.label_field xml "
            "or txt."
        )
    if not formats:
        which = f".{chosen} files with boxes" if chosen else "boxes"
        raise UserError(f"No {which} are found in {folder}. {give}")
    if "xml" in formats:
        if all(b"<annotations>" in start for start in _starts_of(folder, formats["xml"]) or [b""]):
            raise UserError(f"The XML in {folder} is in CVAT's own format, and not VOC's. {give}")
        voc = BoxFolder(source, folder, formats["xml"])
        return voc, None if voc.problems else voc.read(read_voc, "VOC's XML")
    yolo = YoloFolder(source, folder, [n for n in formats["txt"] if n != _LABELIMG_CLASSES])
    if yolo.problems:
        return yolo, None
    name = spec.data.classes or ""
    has_points = is_yaml_name(name) and read_description(spec.locate(name)).has_key_points
    parse = partial(read_yolo, has_key_points=has_points)
    table = yolo.read(parse, "YOLO's text" + " with key points" * has_points)
    has_own_list = not name and _LABELIMG_CLASSES in formats["txt"]
    own = read_legend(LocalPath(folder / _LABELIMG_CLASSES)) if has_own_list else None
    return yolo, _named(table, spec, own)


def _named(table: BoxTable, spec: SetSpec, own: Legend | None = None) -> BoxTable:
    """Name the categories that are only numbers, by the set's `own` list or by data.classes."""
    if table.legend.names or not (stated := own or stated_classes(spec)).names:
        return table
    ids = stated.ids or tuple(range(stated.classes))
    numbers = [ids.index(each) if each in ids else -1 for each in table.legend.ids]
    if -1 in numbers and "unlisted" not in spec.data.ignore_index:
        raise UserError(
            f"The boxes of {redact_address(spec.annotations or spec.paths[0])} have the class "
            f"{table.legend.ids[numbers.index(-1)]}, but the {len(ids):,} names in "
            f"{spec.data.classes or _LABELIMG_CLASSES} are for {min(ids)} to {max(ids)}. Name it "
            "too or, to leave out its objects, set --data.ignore_index unlisted."
        )
    return table.renumbered(numbers, Legend(ids, stated.names))


def _implausible(table: BoxTable, origin: FieldStore) -> list[Problem]:
    """Find what shows a wrong path, or boxes that were meant in another way."""
    source, corners = origin.source, table.rows["corners"]
    place = getattr(origin, "place", None) or "its samples"
    of_set = f"of {source.file_of(0)} in {place}"
    if not len(corners):
        return [Problem(f"The annotations {of_set} have no object at all. Check the path.")]
    if (counts := table.counts).max() > MAX_BOXES:
        name = origin.name(int(counts.argmax()))
        return [Problem(f"The annotation {name} is over the limit of {MAX_BOXES:,} boxes.")]
    if corners.max() <= 2 and np.median(table.sizes) > 2:
        return [Problem(f"The boxes {of_set} look like fractions of the sides. Give pixels.")]
    if 2 * (empty := np.count_nonzero(areas_of(table.inside) == 0)) > len(corners):
        message = (
            f"{empty:,} of the {len(corners):,} boxes {of_set} have no area inside their images. "
            "COCO's are x, y, width and height, and VOC's are corners. Check which these are."
        )
        return [Problem(message)]
    return []


def _remarks(table: BoxTable, origin: FieldStore) -> list[str]:
    remarks, key = [], origin.source.key
    if isinstance(origin, YoloFolder) and (missing := origin.missing):
        example = printable(key(missing[0]))
        remarks.append(f"Images with no file, and so no objects: {len(missing):,}, as {example}.")
    if (rows := np.flatnonzero(areas_of(table.inside) == 0)).size:
        example = printable(key(int(table.owners[rows[0]])))
        remarks.append(f"Boxes with no area, which aren't learned: {len(rows):,}, as in {example}.")
    return remarks
