"""A run from Python, on a torch dataset with torchvision's transforms. Then the model is used.

python examples/train_from_python.py runs/stripes
torchrun --nproc_per_node 2 examples/train_from_python.py runs/stripes
"""

import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import Dataset
from torchvision.transforms import v2

import vitscale


class Stripes(Dataset):
    """As torchvision's: an item is a PIL image and its class. `targets` spares reading them all."""

    classes = ("horizontal", "vertical")

    def __init__(self, numbers):
        self.numbers = numbers
        self.targets = [number % 2 for number in numbers]

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        rows = np.random.default_rng(self.numbers[index]).integers(256, size=(40, 1, 3))
        pixels = rows.repeat(40, axis=1).astype(np.uint8)
        label = self.targets[index]
        return Image.fromarray(pixels.swapaxes(0, 1) if label else pixels), label


def main(output):
    data = {"dataset": Stripes(range(512)), "val_dataset": Stripes(range(512, 576))}
    settings = {
        "model": {"name": "Ti/8", "image_size": 32, "depth": 2, "width": 48, "heads": 2},
        "train": {"batch_size": 32, "duration": "4ep"},
        "eval.every": "2ep",
    }
    # The run seeds it for each sample, and normalises on the device.
    transform = v2.Compose([v2.RandomResizedCrop(32, scale=(0.5, 1)), v2.RandomGrayscale()])
    run = vitscale.train(settings=settings, output=output / "first", transform=transform, **data)

    # A second run, at another size. It inherits the architecture and the preprocessing.
    settings = {"model.image_size": 40, "train.batch_size": 32, "train.duration": 8}
    run = vitscale.train(settings=settings, output=output / "second", init=run.folder, **data)
    scores = vitscale.evaluate(run.folder, data["val_dataset"])
    if os.environ.get("RANK", "0") != "0":
        return
    print(f"Top-1 {run.metrics['val_top1']:.1f}% in the run, {scores['val_top1']:.1f}% after it.")

    model, (image, _) = vitscale.load_model(run.folder), data["val_dataset"][1]
    logits = model(model.transform(image)[None])
    print(model.card.class_names[logits.argmax()], vitscale.predict(model, image)[0].top[0])
    vitscale.save_model(model, output / "saved")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
