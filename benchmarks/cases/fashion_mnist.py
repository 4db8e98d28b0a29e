"""Shards of Fashion-MNIST, by Xiao, Rasul and Vollgraf (Zalando Research, arXiv 1708.07747)."""

import argparse
import gzip
import tempfile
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


def pack(source: Path, split: str, shards: Path, count: int | None = None) -> float:
    """The first `count` images of `train` or `t10k`. Returns the seconds that packing took."""

    def read(kind: str, header: int) -> np.ndarray:
        content = gzip.decompress((source / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    with tempfile.TemporaryDirectory() as folder:
        class_folders = [Path(folder, name) for name in CLASSES.split()]
        for class_folder in class_folders:
            class_folder.mkdir()
        for number, (image, label) in enumerate(zip(images[:count], labels[:count], strict=True)):
            Image.fromarray(image).save(class_folders[label] / f"{number}.png")
        return run("vitscale", "pack", folder, shards)
