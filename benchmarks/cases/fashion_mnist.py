"""Shards of Fashion-MNIST, by Xiao, Rasul and Vollgraf (Zalando Research, arXiv 1708.07747)."""

import argparse
import gzip
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from harness import run
from PIL import Image

CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot"


def add_source_flag(parser: argparse.ArgumentParser) -> None:
    def with_idx_files(folder: str) -> Path:
        if not Path(folder, "train-images-idx3-ubyte.gz").exists():
            parser.error("install Debian's dataset-fashion-mnist, or give the idx files' --source")
        return Path(folder)

    default = "/usr/share/datasets/fashion-mnist"
    parser.add_argument("--source", type=with_idx_files, default=default)


def _read(source: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(kind: str, header: int) -> np.ndarray:
        content = gzip.decompress((source / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def write_folders(source: Path, split: str, folder: Path, sizes: Sequence[int]) -> None:
    """So many of each class's first images, of `train` or `t10k`."""
    images, labels = _read(source, split)
    for label, (name, size) in enumerate(zip(CLASSES.split(), sizes, strict=True)):
        (folder / name).mkdir(parents=True)
        for number in np.flatnonzero(labels == label)[:size]:
            Image.fromarray(images[number]).save(folder / name / f"{number}.png")


def pack(source: Path, split: str, shards: Path, count: int | None = None) -> float:
    """The first `count` images. Returns the seconds that packing took."""
    sizes = np.bincount(_read(source, split)[1][:count], minlength=10)
    with tempfile.TemporaryDirectory() as folder:
        write_folders(source, split, Path(folder), sizes.tolist())
        return run("vitscale", "pack", folder, shards)
