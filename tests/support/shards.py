"""Tar files made with the standard library alone, and the product's reading of them."""

import io
import tarfile
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from vitscale.config import DataConfig, load_config
from vitscale.data.sets.matching import with_classes
from vitscale.data.sets.opening import open_data, open_dataset
from vitscale.data.sources.spec import SetSpec

CLASSES = 7


def encode(pixels, format="PNG", **options):
    encoded = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(encoded, format, **options)
    return encoded.getvalue()


def flat_png(value=0):
    return encode(np.full((8, 8, 3), value, dtype=np.uint8))


class Link(NamedTuple):
    target: str
    kind: bytes = tarfile.SYMTYPE


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """A member's content is bytes, a Link, or None for a folder."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
            else:
                info.linkname, info.type = content or ("", tarfile.DIRTYPE)
                tar.addfile(info)
    return file.getvalue()


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members, format))
    return path


def open_samples(*sources, role="train", strict=True, **settings):
    data = DataConfig(**{name: str(value) for name, value in settings.items()})
    return open_dataset(SetSpec.of(data, role, list(map(str, sources))), strict)


def training_set(config, fields=None):
    return open_dataset(SetSpec.of(config.data, fields=fields))


def open_labelled(train, val=None, **settings):
    """As a supervised run opens its data. Returns the two sets and the number of classes."""
    flags = {"train": train, "val": val, **settings}
    named = {k if "." in k else f"data.{k}": str(v) for k, v in flags.items() if v is not None}
    config = load_config([], named)
    config, train, val = with_classes(config, *open_data(config.data))
    return train, val, config.model.num_classes


def contents(samples):
    """(image bytes, label) for every sample."""
    return [(samples.read(i), samples.label(i)) for i in range(len(samples))]


def named_contents(samples):
    return [(image, samples.classes.name(label)) for image, label in contents(samples)]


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
            parts = [tar.extractfile(member).read() for member in tar]
        samples += zip(parts[::2], map(int, parts[1::2]), strict=True)
    return samples


def write_files(folder, files):
    """Each is given by its path in `folder`, as bytes or text."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_noise(folder, names, seed=0):
    """Loose 16 x 16 PNGs. Gives their pixels as a model takes them, (images, 3, 16, 16)."""
    pixels = np.random.default_rng(seed).integers(0, 256, (len(names), 4, 4, 3), dtype=np.uint8)
    pixels = pixels.repeat(4, axis=1).repeat(4, axis=2)
    write_files(folder, dict(zip(names, map(encode, pixels), strict=True)))
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1
