"""Train segment/linear with plain torch, transformers and torchvision, and print its mIoU.

It shares no code with vitscale. Give it the folders of the training and the validation set, each
with images/ and masks/, then the model, the crop's size, the batch size, the steps and the seed.
"""

import math
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import jaccard_score
from torchvision import tv_tensors
from torchvision.transforms import v2
from transformers import AutoModel

CLASSES = IGNORED = 11
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

normalise = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)])
jitter = v2.RandomApply([v2.ColorJitter(0.3, 0.3, 0.5, 0.1)])


def read(folder: Path) -> list[tuple[Image.Image, torch.Tensor]]:
    return [
        (Image.open(path).convert("RGB"), tv_tensors.Mask(Image.open(folder / "masks" / path.name)))
        for path in sorted((folder / "images").iterdir())
    ]


def random_crop(image: Image.Image, mask: torch.Tensor, size: int) -> tuple[torch.Tensor, ...]:
    """Scale, crop where no class has 75% of the pixels, flip, jitter and pad, as mmseg does."""
    image, mask = v2.Resize(round(size * random.uniform(0.5, 2)))(image, mask)
    crop = v2.RandomCrop([min(size, side) for side in mask.shape[1:]])
    for _ in range(10):
        part, labels = crop(image, mask)
        counts = labels.flatten().bincount()[:CLASSES]
        if counts.max() < 0.75 * counts.sum():
            break
    part, labels = v2.RandomHorizontalFlip()(part, labels)
    padding = 0, size - part.width, 0, size - part.height
    return F.pad(normalise(jitter(part)), padding), F.pad(labels[0].long(), padding, value=IGNORED)


def main(train: str, val: str, name: str, *numbers: str) -> None:
    size, batch_size, steps, seed = map(int, numbers)
    random.seed(seed)
    torch.manual_seed(seed)
    backbone = AutoModel.from_pretrained(name).eval().requires_grad_(False)
    head = torch.nn.Conv2d(backbone.config.hidden_size, CLASSES, 1)
    torch.nn.init.normal_(head.weight, std=0.01)
    torch.nn.init.zeros_(head.bias)

    def logits_of(images: torch.Tensor) -> torch.Tensor:
        patches = backbone(images).last_hidden_state[:, 1:].mT
        maps = patches.unflatten(2, (size // backbone.config.patch_size, -1))
        return F.interpolate(head(maps), size, mode="bilinear")

    optimizer = torch.optim.AdamW(head.parameters(), 1e-3, weight_decay=1e-3)
    warmup = max(1, round(0.0375 * steps))

    def rate(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2

    schedule, samples = torch.optim.lr_scheduler.LambdaLR(optimizer, rate), read(Path(train))
    for _ in range(steps):
        crops = (random_crop(*sample, size) for sample in random.sample(samples, batch_size))
        images, masks = map(torch.stack, zip(*crops, strict=True))
        F.cross_entropy(logits_of(images), masks, ignore_index=IGNORED).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    true, predicted = [], []
    head.requires_grad_(False)
    for image, mask in read(Path(val)):  # The images are wider than high, so one row of windows.
        pixels = normalise(v2.Resize(size)(image))[None]
        last = pixels.shape[3] - size
        total, counts = torch.zeros(1, CLASSES, *pixels.shape[2:]), torch.zeros(pixels.shape[3])
        for left in (*range(0, last, round(size * 2 / 3)), last):
            total[..., left : left + size] += logits_of(pixels[..., left : left + size])
            counts[left : left + size] += 1
        classes = F.interpolate(total / counts, mask.shape[1:], mode="bilinear").argmax(1)
        true.append(mask[mask != IGNORED].numpy())
        predicted.append(classes[mask != IGNORED].numpy())
    print(100 * jaccard_score(np.concatenate(true), np.concatenate(predicted), average="macro"))


if __name__ == "__main__":
    main(*sys.argv[1:])
