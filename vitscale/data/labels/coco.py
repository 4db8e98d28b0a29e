"""Reading a file of annotations in COCO's JSON format: its categories, images and objects."""

import gc
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from vitscale.config.model import Size
from vitscale.data.io.paths import StoragePath
from vitscale.data.io.text import composed
from vitscale.errors import UserError

_LONGEST_NAME = 1024
_OUTLINE = re.compile(rb'"segmentation"\s*:\s*(?:\{\s*"|[\[\s]+[-\d])')
_BOX = re.compile(rb'"bbox"\s*:\s*\[\s*[-\d"]')
_POLYGONS = re.compile(rb'"segmentation"\s*:\s*\[[^"}]*\]')


class Category(NamedTuple):
    id: int
    name: str
    parent: str  # COCO calls this the supercategory.


class AnnotatedImage(NamedTuple):
    file_name: str
    size: Size | None  # It is (height, width), if the file gives it.
    objects: list[dict[str, Any]]  # Each is as it is written, and has a known category_id.
    id: int | str


class Coco(NamedTuple):
    categories: list[Category]  # They are sorted by id.
    images: list[AnnotatedImage]

    def without_headings(self) -> list[Category]:
        """Return the categories. Roboflow lists the project itself as category 0, above them."""
        parents = {category.parent for category in self.categories if category.id}
        is_used = any(each["category_id"] == 0 for image in self.images for each in image.objects)
        return [c for c in self.categories if c.id or is_used or c.name not in parents]


def annotation_kinds(path: StoragePath) -> list[str]:
    """Return "masks" if this is a COCO file with polygons or RLE, and "boxes" if it has those.

    COCO keeps "captions" in a file of their own.
    """
    content = path.content() if path.name.lower().endswith(".json") else b""
    if b'"annotations"' not in content:
        return []
    if b'"category_id"' not in content:
        return ["captions"] * (b'"caption"' in content)
    has_boxes = bool(_BOX.search(content))
    has_masks = bool(_OUTLINE.search(content)) if has_boxes else b'"segmentation"' in content
    return ["masks"] * has_masks + ["boxes"] * has_boxes


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector, which would walk millions of new objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_coco(path: StoragePath, with_outlines: bool = True) -> Coco:
    """Read the file, and give each image its objects. Raise if its ids contradict each other."""
    content = path.content()
    if not with_outlines:  # Polygons are most of a file, and slow to parse.
        content = _POLYGONS.sub(b'"segmentation":0', content)
    with _reading(path, "JSON", "It needs the lists images, annotations and categories."):
        # These files can be huge, so they skip parse_json's walk through every value.
        return _joined(json.loads(content))


@contextmanager
def _reading(path: StoragePath, kind: str, fix: str) -> Iterator[None]:
    """Turn what a file of the wrong form raises into one message."""
    try:
        yield
    except (
        KeyError,
        ValueError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"Can't read {path} as COCO's {kind}: {cause}. {fix}") from error


def _joined(content: Any) -> Coco:
    if not isinstance(content, dict):
        raise ValueError("it is a list, as predictions are")
    categories = {each.id: each for each in map(_category, content["categories"])}
    images = {str(image["id"]): _image(image) for image in content["images"]}
    for name, by_id in ("categories", categories), ("images", images):
        if len(by_id) < len(content[name]):
            raise ValueError(f"two of its {name} have the same id")
    for each in content.get("annotations", ()):  # A test split has none.
        if "segments_info" in each:
            raise ValueError("it is panoptic, and only instances and stuff are read")
        each["category_id"] = int(each["category_id"])
        if (category := each["category_id"]) not in categories:
            raise ValueError(f"an annotation has the category_id {category}, which is not listed")
        if (image := str(each["image_id"])) not in images:
            raise ValueError(f"an annotation has the image_id {image}, which is not listed")
        images[image].objects.append(each)
    return Coco(sorted(categories.values()), list(images.values()))


def _category(entry: dict[str, Any]) -> Category:
    name = composed(str(entry["name"])).encode().decode()  # Half a surrogate pair raises here.
    return Category(int(entry["id"]), name, str(entry.get("supercategory") or ""))


def _image(entry: dict[str, Any]) -> AnnotatedImage:
    name = entry.get("file_name") or entry.get("coco_url") or entry["file_name"]  # LVIS has URLs.
    if len(os.fsencode(name)) > _LONGEST_NAME:
        raise ValueError(f"an image's name is over the limit of {_LONGEST_NAME:,} bytes")
    height, width = (int(entry.get(side) or 0) for side in ("height", "width"))
    if max(height, width) >= 2**31:
        raise ValueError(f"an image has a side of {max(height, width):.3g} pixels")
    size = (height, width) if min(height, width) > 0 else None
    return AnnotatedImage(name.replace("\\", "/"), size, [], entry["id"])


def read_coco_captions(path: StoragePath) -> dict[str, list[Any]]:
    """Return each image's captions by its file's name, in the order of the file."""
    with _reading(path, "captions", "Give a file like captions_val2017.json."):
        with uncollected():
            content = json.loads(path.content())
        images = {str(image["id"]): _image(image) for image in content["images"]}
        for each in content["annotations"]:
            if (image := str(each["image_id"])) not in images:
                raise ValueError(f"a caption has the image_id {image}, which is not listed")
            if not isinstance(each["caption"], str | None):
                raise ValueError(f"a caption of the image {image} is no text")
            images[image].objects.append(each)
        return {each.file_name: [o["caption"] for o in each.objects] for each in images.values()}
