"""Make the benchmarks' data: noise, ImageNet-like photographs, and Fashion-MNIST.

Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research, arXiv 1708.07747).
"""

import gzip
import io
import json
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import run

FASHION_CLASSES = "t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker"
FASHION_CLASSES += "bag", "ankle-boot"
_PHOTOGRAPH_SIZES = ((500, 375), (500, 375), (500, 333), (375, 500))
_PHOTOGRAPH_BYTES = 110_000
_DISTINCT_PHOTOGRAPHS = 64
_COCO_SIZES = ((640, 480), (640, 427), (640, 427), (480, 640))
_COCO_BYTES, _COCO_CLASSES = 160_000, 80


def noise_jpegs(count: int, width: int, height: int) -> list[bytes]:
    """Return JPEGs of smooth noise, for measurements that the content doesn't affect."""
    rng, jpegs = np.random.default_rng(0), []
    for _ in range(count):
        coarse = rng.integers(0, 256, (round(height / 4), round(width / 4), 3), dtype=np.uint8)
        jpegs.append(_encode(Image.fromarray(coarse).resize((width, height)), quality=90))
    return jpegs


def pack_noise(work: Path, count: int) -> Path:
    """Return small shards of 500x375 JPEGs of noise."""
    _write_class_folders(work / "images", noise_jpegs(count, 500, 375), count)
    run("vitscale", "pack", work / "images", work / "shards", "--samples_per_shard", 16)
    return work / "shards"


def pack_photographs(work: Path, count: int) -> Path:
    """Return shards of JPEGs like ImageNet's, cut from the photographs that scikit-image ships.

    Each has about 500x375 pixels and 110 kB, and a quarter of them have subsampled colour.
    """
    from vitscale.data.sets.pack import pack

    jpegs = _photographs(min(count, _DISTINCT_PHOTOGRAPHS), _PHOTOGRAPH_SIZES, _PHOTOGRAPH_BYTES)
    _write_class_folders(work / "images", jpegs, count)
    pack(work / "images", work / "shards", samples_per_shard=1024, seed=0, workers=1)
    return work / "shards"


def pack_scenes(work: Path, count: int, width: int, height: int) -> Path:
    """Return shards of photographs as JPEGs, each with its superpixels as a mask of 150 classes."""
    from skimage import data, segmentation

    arrays, rng = (data.astronaut(), data.coffee(), data.chelsea()), np.random.default_rng(0)
    regions = [segmentation.slic(array, 30) for array in arrays]
    for kind in "images", "masks":
        (work / kind).mkdir(parents=True)
    for number in range(count):
        array, region = arrays[number % len(arrays)], regions[number % len(arrays)]
        image = Image.fromarray(array).resize((width, height), Image.Resampling.LANCZOS)
        image.save(work / "images" / f"{number}.jpg", quality=90)
        mask = Image.fromarray(rng.integers(150, size=100, dtype=np.uint8)[region])
        mask.resize(image.size, Image.Resampling.NEAREST).save(work / "masks" / f"{number}.png")
    run("vitscale", "pack", work / "images", work / "shards", "--data.labels", work / "masks")
    return work / "shards"


def write_like_coco(work: Path, images: int, objects: int) -> tuple[Path, Path]:
    """Return a folder of JPEGs like COCO's, and a file of random boxes and polygons for them.

    The images are hard links to a few photographs of about 640x480 pixels and 160 kB.
    """
    jpegs, rng = _photographs(min(images, 32), _COCO_SIZES, _COCO_BYTES), random.Random(0)
    sizes = [Image.open(io.BytesIO(jpeg)).size for jpeg in jpegs]
    (folder := work / "images").mkdir(parents=True)
    entries = []
    for number in range(images):
        path, (width, height) = folder / f"{number:012d}.jpg", sizes[number % len(jpegs)]
        if number < len(jpegs):
            path.write_bytes(jpegs[number])
        else:
            path.hardlink_to(folder / f"{number % len(jpegs):012d}.jpg")
        entry = {"id": number, "file_name": path.name, "height": height, "width": width}
        entries.append(entry | {"license": 1, "date_captured": "2013-11-14 11:18:45"})
    categories = [{"id": n, "name": f"class {n}"} for n in range(1, _COCO_CLASSES + 1)]
    # Formatting numbers is slow, so the objects share the texts of a few outlines.
    outlines = [
        json.dumps([[round(rng.uniform(0, 427), 2) for _ in range(2 * rng.randint(4, 45))]])
        for _ in range(1000)
    ]
    with (labels := work / "instances.json").open("w") as file:
        file.write(json.dumps({"images": entries, "categories": categories})[:-1])
        file.write(', "annotations": [')
        for number in range(objects):
            box = [round(rng.uniform(5, 210), 2) for _ in range(4)]
            entry = {"area": box[2] * box[3] / 2, "iscrowd": 0, "image_id": rng.randrange(images)}
            entry |= {"bbox": box, "category_id": rng.randint(1, _COCO_CLASSES), "id": number + 1}
            file.write(f'{"," * bool(number)}{{"segmentation": {rng.choice(outlines)}, ')
            file.write(json.dumps(entry)[1:])
        file.write("]}")
    return folder, labels


def _photographs(count: int, sizes: Sequence[tuple[int, int]], length: int) -> list[bytes]:
    """Return JPEGs that each have one of these sizes, and about this length in bytes."""
    from skimage import data

    arrays = data.astronaut(), data.coffee(), data.chelsea(), data.rocket()
    photographs = [Image.fromarray(array) for array in (*arrays, data.stereo_motorcycle()[0])]
    rng = random.Random(0)
    return [
        _random_crop(rng.choice(photographs), rng.choice(sizes), length, rng) for _ in range(count)
    ]


def _random_crop(
    photograph: Image.Image, size: tuple[int, int], length: int, rng: random.Random
) -> bytes:
    width, height = size
    zoom = min(photograph.width / width, photograph.height / height) * rng.uniform(0.9, 1)
    left = rng.uniform(0, photograph.width - zoom * width)
    top = rng.uniform(0, photograph.height - zoom * height)
    box = left, top, left + zoom * width, top + zoom * height
    image = photograph.resize((width, height), Image.Resampling.LANCZOS, box)
    subsampling = rng.choice(["4:4:4", "4:4:4", "4:4:4", "4:2:0"])
    jpegs = (_encode(image, quality=quality, subsampling=subsampling) for quality in range(90, 101))
    return min(jpegs, key=lambda jpeg: abs(len(jpeg) - length))


def _encode(image: Image.Image, **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def _write_class_folders(folder: Path, jpegs: list[bytes], count: int) -> None:
    """Write `count` files in 8 classes, repeating the JPEGs if there are too few."""
    for number in range(count):
        path = folder / f"class-{number % 8}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpegs[number % len(jpegs)])


def write_fashion_mnist(source: Path, split: str, folder: Path, sizes: Sequence[int]) -> None:
    """Write the first `sizes[c]` images of each class c into class folders."""
    images, labels = read_fashion_mnist(source, split)
    for label, (name, size) in enumerate(zip(FASHION_CLASSES, sizes, strict=True)):
        (folder / name).mkdir(parents=True)
        for number in np.flatnonzero(labels == label)[:size]:
            Image.fromarray(images[number]).save(folder / name / f"{number}.png")


def pack_fashion_mnist(source: Path, split: str, shards: Path, count: int | None = None) -> float:
    """Pack a split's first `count` images, and return the seconds that `vitscale pack` took."""
    sizes = np.bincount(read_fashion_mnist(source, split)[1][:count], minlength=10)
    with tempfile.TemporaryDirectory() as folder:
        write_fashion_mnist(source, split, Path(folder), sizes.tolist())
        start = time.perf_counter()
        run("vitscale", "pack", folder, shards)
        return time.perf_counter() - start


def read_fashion_mnist(source: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images [N, 28, 28] and labels [N] of the split `train` or `t10k`."""

    def read(kind: str, header: int) -> np.ndarray:
        path = source / f"{split}-{kind}-ubyte.gz"
        if not path.exists():
            raise SystemExit(
                f"{path} is missing. Install Debian's dataset-fashion-mnist, or give the folder "
                "of the idx files as --source."
            )
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
