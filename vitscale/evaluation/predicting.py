"""Classifying image files."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from vitscale.config import Config
from vitscale.data.loose_images import load_pixels, normalised
from vitscale.errors import UserError
from vitscale.launcher import cpus_per_rank
from vitscale.weights.loading import build_model
from vitscale.weights.source import Source

_BATCH_SIZE = 32


@dataclass(frozen=True)
class Guess:
    index: int
    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    path: str
    top: list[Guess]
    error: str | None = None  # why there is none


@torch.no_grad()
def predict(config: Config, source: Source, images: list[Path], top: int) -> Iterator[Prediction]:
    """In fp32, on a GPU if there is one."""
    classes = source.card.model.classes
    if not classes:
        raise UserError(f"{source.name} has no head, so it can't classify. Fine-tune it first.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = build_model(source, config.model).to(device)
    names = source.card.class_names or list(map(str, range(classes)))

    with ThreadPoolExecutor(cpus_per_rank()) as pool:
        for start in range(0, len(images), _BATCH_SIZE):
            paths = images[start : start + _BATCH_SIZE]
            loaded = list(pool.map(partial(load_pixels, config=config), paths))
            guesses: Iterator[list[Guess]] = iter(())
            if pixels := [each for each in loaded if not isinstance(each, str)]:
                best = (
                    model(normalised(pixels, config.data, device))
                    .softmax(dim=1)
                    .topk(min(top, classes))
                )
                guesses = (
                    [Guess(index, names[index], p) for index, p in zip(*row, strict=True)]
                    for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
                )
            for path, each in zip(paths, loaded, strict=True):
                is_error = isinstance(each, str)
                yield (
                    Prediction(str(path), [], str(each))
                    if is_error
                    else Prediction(str(path), next(guesses))
                )
