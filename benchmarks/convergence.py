"""Pack Fashion-MNIST, train the shipped recipe under ZeRO-2, and score all 10,000 test images.

Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research, arXiv 1708.07747).
"""

import argparse
import gzip
import tempfile
from pathlib import Path

import numpy as np
from harness import pretrain, read_metrics, record, run
from PIL import Image

CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot"


def write_class_folders(source: Path, split: str, folder: Path) -> None:
    def read(kind: str, header: int) -> np.ndarray:
        content = gzip.decompress((source / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    class_folders = [folder / name for name in CLASSES.split()]
    for class_folder in class_folders:
        class_folder.mkdir(parents=True)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(image).save(class_folders[label] / f"{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    if not (options.source / "train-images-idx3-ubyte.gz").exists():
        parser.error("install Debian's dataset-fashion-mnist, or give the idx files' --source")

    with tempfile.TemporaryDirectory() as temporary:
        work, pack_seconds = Path(temporary), 0.0
        for split in "train", "t10k":
            write_class_folders(options.source, split, work / "images" / split)
            pack_seconds += run("vitscale", "pack", work / "images" / split, work / split)
        train_seconds = pretrain(
            options.ranks,
            *("--recipe", "fashion_mnist", "--ds_config", "zero2", "--output", work / "run"),
            *("--data.train", work / "train", "--data.val", work / "t10k"),
        )
        results = {
            "ranks": options.ranks,
            "pack_seconds": round(pack_seconds),
            "train_seconds": round(train_seconds),
            "evaluations": read_metrics(work / "run", "val_top1"),
        }
    record("convergence", results)


if __name__ == "__main__":
    main()
