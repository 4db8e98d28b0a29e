"""Fine-tune Google's ImageNet-21k B/16 on a little Fashion-MNIST, beside training from scratch."""

import argparse
import shutil
import tempfile
from pathlib import Path

from cases import fashion_mnist
from harness import as_flags, read_metrics, record, run

WEIGHTS = "google/vit-base-patch16-224-in21k"
SETTINGS = {
    "ds_config": "zero0",
    "model.image_size": 64,
    "augment.crop_scale": "null",
    "data.center_crop": 1.0,
    "data.workers": 0,
    "optim.weight_decay": 0.05,
    "train.batch_size": 32,
    "train.duration": 80,
    "train.warmup": 10,
    "eval.every": "null",
}
# Training from scratch gets two rates to fine-tuning's one, so that it doesn't lose by its tuning.
STARTS = {
    "fine-tuned": (("finetune", "--init", WEIGHTS), [2e-4]),
    "from scratch": (("pretrain",), [1e-4, 3e-4]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_source_flag(parser)
    source, results = parser.parse_args().source, []
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for split, count in ("train", 2000), ("t10k", 1000):
            fashion_mnist.pack(source, split, work / split, count)
        paths = {"data.train": work / "train", "data.val": work / "t10k", "output": work / "run"}
        for start, (command, rates) in STARTS.items():
            for lr in rates:
                run("vitscale", *command, *as_flags(SETTINGS | paths | {"optim.lr": lr}))
                results.append(
                    {"start": start, "lr": lr, **read_metrics(work / "run", "val_top1")[0]}
                )
                shutil.rmtree(work / "run")
    record("transfer", {"settings": SETTINGS, "runs": results})


if __name__ == "__main__":
    main()
