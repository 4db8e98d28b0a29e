"""Pack Fashion-MNIST, train the shipped recipe under ZeRO-2, and score all 10,000 test images."""

import argparse
import tempfile
from pathlib import Path

from cases import fashion_mnist
from harness import pretrain, read_metrics, record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_source_flag(parser)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        pack_seconds = sum(
            fashion_mnist.pack(options.source, split, work / split) for split in ("train", "t10k")
        )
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
