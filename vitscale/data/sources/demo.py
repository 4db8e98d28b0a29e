"""The demo set: coloured shapes, drawn into real shards."""

import colorsys
import io
import random
import shutil
from pathlib import Path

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
_SAMPLES_WITH_MASKS = 200  # There are fewer, since segmentation scores one image at a time.
_SIZE = 32
_CANVAS = 4 * _SIZE  # Shapes are drawn large and then reduced, for smooth edges.


def demo_folders(with_masks: bool = False) -> tuple[Path, Path]:
    """Return the training and validation folders. The shards are drawn on first use."""
    root = cache_folder("demo") / ("shapes-with-masks-v1" if with_masks else "shapes-v1")
    record = root.with_suffix(".checksums")
    with writing_the_cache(), FileLock(root.with_suffix(".lock")):
        if not is_intact(record, read_up_to=2**30):
            if record.exists():
                report_damage(root)
            with staged_folder(root) as draft:
                for split, shards in _SHARDS.items():
                    _draw_split(draft / split, shards, with_masks)
                shutil.rmtree(root, ignore_errors=True)
            Checksums.record(record, sorted(root.glob("*/*")))
    return root / "train", root / "val"


def _draw_split(folder: Path, shards: int, with_masks: bool) -> None:
    folder.mkdir(parents=True)
    rng = random.Random(folder.name)
    size = _SAMPLES_WITH_MASKS if with_masks else _SAMPLES_PER_SHARD
    counts = {f"shard-{number:06d}.tar": size for number in range(shards)}
    for name, count in counts.items():
        write_shard(folder / name, (_draw(f"{i:06d}", rng, with_masks) for i in range(count)))
    names = ["background", *CLASSES] if with_masks else CLASSES
    masks = Legend(ids=tuple(range(len(names)))) if with_masks else None
    write_manifest(folder, Manifest(classes=names, shards=counts, masks=masks))


def _draw(key: str, rng: random.Random, with_mask: bool) -> Sample:
    label = rng.randrange(len(CLASSES))
    image = Image.new("RGB", (_CANVAS, _CANVAS), _colour(rng, brightness=rng.uniform(0, 0.3)))
    pen, ink = ImageDraw.Draw(image), _colour(rng, brightness=rng.uniform(0.8, 1))
    x, y = (_CANVAS * rng.uniform(0.42, 0.58) for _ in range(2))
    radius = _CANVAS * rng.uniform(0.26, 0.38)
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

    encoded = io.BytesIO()
    image.reduce(_CANVAS // _SIZE).save(encoded, "JPEG", quality=90)
    if not with_mask:
        return Sample(key, "jpg", encoded.getvalue(), label)
    is_shape = (np.asarray(image) == ink).all(axis=2).reshape(_SIZE, -1, _SIZE, _CANVAS // _SIZE)
    classes = (is_shape.mean(axis=(1, 3)) >= 0.5) * np.uint8(label + 1)
    Image.fromarray(classes).save(mask := io.BytesIO(), "PNG")
    return Sample(key, "jpg", encoded.getvalue(), NO_LABEL, annotations={"masks": mask.getvalue()})


def _colour(rng: random.Random, brightness: float) -> tuple[int, ...]:
    channels = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0, 0.7), brightness)
    return tuple(round(255 * channel) for channel in channels)
