"""Tar files made with the standard library alone."""

import io
import tarfile

import numpy as np
from PIL import Image

CLASSES = 7


def encode(pixels, format="PNG", **options):
    encoded = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(encoded, format, **options)
    return encoded.getvalue()


def flat_png(value=0):
    return encode(np.full((8, 8, 3), value, dtype=np.uint8))


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def write_labelled(path, labels):
    """Each image is flat, with its label as its grey level."""
    members = []
    for i, label in enumerate(labels):
        members += [(f"{i}.png", flat_png(label % 256)), (f"{i}.cls", b"%d" % label)]
    return write_tar(path, members)


def write_random_shards(folder, sizes, seed=0):
    rng = np.random.default_rng(seed)
    for number, size in enumerate(sizes):
        members = []
        for i in range(size):
            pixels = rng.integers(0, 256, (*rng.integers(16, 30, 2), 3), dtype=np.uint8)
            label = b"%d" % rng.integers(CLASSES)
            members += [(f"{i:04d}.jpg", encode(pixels, "JPEG")), (f"{i:04d}.cls", label)]
        write_tar(folder / f"part-{number:02d}.tar", members)
    return folder


def read_with_tarfile(folder):
    """(image bytes, label) for every sample of `write_random_shards`."""
    samples = []
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as tar:
            contents = [tar.extractfile(member).read() for member in tar]
        samples += zip(contents[::2], map(int, contents[1::2]), strict=True)
    return samples
