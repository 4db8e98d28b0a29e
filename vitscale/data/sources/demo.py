"""The demo set: coloured shapes, drawn into real shards."""

import colorsys
import io
import json
import random
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw

from vitscale.data.io.cache import Checksums, is_intact, report_damage, writing_the_cache
from vitscale.data.labels.legends import Legend
from vitscale.data.sources.side_files import Manifest, write_manifest
from vitscale.data.sources.tar import NO_LABEL, Sample, write_shard
from vitscale.store.atomic import cache_folder, staged_folder

CLASSES = ["bars", "cross", "disc", "ring", "square", "triangle"]
_SHARDS = {"train": 6, "val": 1}
_SAMPLES_PER_SHARD = 1000
_SAMPLES_WITH_A_FIELD = 200  # There are fewer, since masks and boxes take longer to score.
_CAPTIONS = "a {} {}", "a drawing of a {} {}", "{} {} on a dark ground"
_SIZE = 32
_CANVAS = 4 * _SIZE  # Shapes are drawn large and then reduced, for smooth edges.


def demo_folders(field: str | None = None) -> tuple[Path, Path]:
    """Return the training and validation folders, with labels or with this kind of `field`.

    Images with captions have labels too, for zero-shot classification. The shards are drawn on
    first use.
    """
    root = cache_folder("demo") / (f"shapes-with-{field}-v1" if field else "shapes-v1")
    record = root.with_suffix(".checksums")
    with writing_the_cache(), FileLock(root.with_suffix(".lock")):
        if not is_intact(record, read_up_to=2**30):
            if record.exists():
                report_damage(root)
            with staged_folder(root) as draft:
                for split, shards in _SHARDS.items():
                    _draw_split(draft / split, shards, field)
                shutil.rmtree(root, ignore_errors=True)
            Checksums.record(record, sorted(root.glob("*/*")))
    return root / "train", root / "val"


def _draw_split(folder: Path, shards: int, field: str | None) -> None:
    folder.mkdir(parents=True)
    rng = random.Random(folder.name)
    has_classes = field in ("masks", "boxes")
    size = _SAMPLES_WITH_A_FIELD if has_classes else _SAMPLES_PER_SHARD
    counts = {f"shard-{number:06d}.tar": size for number in range(shards)}
    draw = _draw_scene if field == "boxes" else partial(_draw, field=field)
    for name, count in counts.items():
        write_shard(folder / name, (draw(f"{i:06d}", rng) for i in range(count)))
    names = ["background", *CLASSES] if field == "masks" else CLASSES
    ids: Any = {field: Legend(ids=tuple(range(len(names))))} if has_classes else {}
    write_manifest(folder, Manifest(classes=names, shards=counts, **ids))


def _draw(key: str, rng: random.Random, field: str | None) -> Sample:
    label = rng.randrange(len(CLASSES))
    image = Image.new("RGB", (_CANVAS, _CANVAS), _colour(rng, brightness=rng.uniform(0, 0.3)))
    ink = _colour(rng, brightness=rng.uniform(0.8, 1))
    x, y = (_CANVAS * rng.uniform(0.42, 0.58) for _ in range(2))
    radius = _CANVAS * rng.uniform(0.26, 0.38)
    _draw_shape(image, label, x, y, radius, ink)
    encoded = _as_jpeg(image.reduce(_CANVAS // _SIZE))
    if field == "captions":
        size = "small" if radius < 0.32 * _CANVAS else "large"
        captions = "\n".join(text.format(size, CLASSES[label]) for text in _CAPTIONS)
        return Sample(key, "jpg", encoded, label, annotations={"captions": captions.encode()})
    if not field:
        return Sample(key, "jpg", encoded, label)
    is_shape = (np.asarray(image) == ink).all(axis=2).reshape(_SIZE, -1, _SIZE, _CANVAS // _SIZE)
    classes = (is_shape.mean(axis=(1, 3)) >= 0.5) * np.uint8(label + 1)
    Image.fromarray(classes).save(mask := io.BytesIO(), "PNG")
    return Sample(key, "jpg", encoded, NO_LABEL, annotations={"masks": mask.getvalue()})


def _draw_scene(key: str, rng: random.Random) -> Sample:
    """Draw up to four shapes with their boxes, each in a quarter of the image."""
    image = Image.new("RGB", (_CANVAS, _CANVAS), _colour(rng, brightness=rng.uniform(0, 0.3)))
    boxes, labels, half = [], [], _CANVAS / 2
    for quarter in rng.sample(range(4), rng.randint(1, 4)):
        label, radius = rng.randrange(len(CLASSES)), half * rng.uniform(0.26, 0.45)
        x, y = (half * side + rng.uniform(radius, half - radius) for side in divmod(quarter, 2))
        _draw_shape(image, label, x, y, radius, _colour(rng, brightness=rng.uniform(0.8, 1)))
        boxes.append([x - radius, y - radius, x + radius, y + radius])
        labels.append(label)
    record = json.dumps({"boxes": boxes, "labels": labels, "height": _CANVAS, "width": _CANVAS})
    return Sample(key, "jpg", _as_jpeg(image), NO_LABEL, annotations={"boxes": record.encode()})


def _draw_shape(
    image: Image.Image, label: int, x: float, y: float, radius: float, ink: tuple[int, ...]
) -> None:
    pen = ImageDraw.Draw(image)
    left, top, right, bottom, half = x - radius, y - radius, x + radius, y + radius, radius / 4
    match CLASSES[label]:
        case "bars":
            pen.rectangle((left, top, right, top + 2 * half), ink)
            pen.rectangle((left, bottom - 2 * half, right, bottom), ink)
        case "cross":
            pen.rectangle((left, y - half, right, y + half), ink)
            pen.rectangle((x - half, top, x + half, bottom), ink)
        case "disc":
            pen.ellipse((left, top, right, bottom), ink)
        case "ring":
            pen.ellipse((left, top, right, bottom), outline=ink, width=round(1.5 * half))
        case "square":
            pen.rectangle((left, top, right, bottom), ink)
        case "triangle":
            pen.polygon([(x, top), (right, bottom), (left, bottom)], ink)


def _as_jpeg(image: Image.Image) -> bytes:
    image.save(encoded := io.BytesIO(), "JPEG", quality=90)
    return encoded.getvalue()


def _colour(rng: random.Random, brightness: float) -> tuple[int, ...]:
    channels = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0, 0.7), brightness)
    return tuple(round(255 * channel) for channel in channels)
