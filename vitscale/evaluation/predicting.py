"""Classifying image files."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from vitscale.config import Config
from vitscale.data.device import lone_device
from vitscale.data.loose_images import load_pixels, normalised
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
    source.require_head()
    device = lone_device()
    model, names = build_model(source, config.model).to(device), source.card.labels

    def classify(pixels: list[np.ndarray]) -> Iterator[list[Guess]]:
        best = model(normalised(pixels, config.data, device)).softmax(1).topk(min(top, len(names)))
        for indices, shares in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            yield [Guess(i, names[i], share) for i, share in zip(indices, shares, strict=True)]

    with ThreadPoolExecutor(cpus_per_rank()) as pool:
        for start in range(0, len(images), _BATCH_SIZE):
            paths = images[start : start + _BATCH_SIZE]
            loaded = list(pool.map(partial(load_pixels, config=config), paths))
            guesses = classify([each for each in loaded if not isinstance(each, str)])
            for path, each in zip(paths, loaded, strict=True):
                if isinstance(each, str):
                    yield Prediction(str(path), [], error=each)
                else:
                    yield Prediction(str(path), next(guesses))
