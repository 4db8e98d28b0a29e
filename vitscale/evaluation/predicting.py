"""Classifying image files."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitscale.config import Config, DataConfig, ModelConfig
from vitscale.data.device import lone_device, normaliser
from vitscale.data.images import Undecodable, decode, files_under, has_image_suffix, read_image_file
from vitscale.data.transforms import evaluation_pixels
from vitscale.errors import UserError
from vitscale.launcher import cpus_per_rank
from vitscale.weights.loading import build_model
from vitscale.weights.sources import Source

_BATCH_SIZE = 32


@dataclass(frozen=True)
class Guess:
    index: int
    label: str
    probability: float | None
    value: float | None = None  # in its place, from a head with no activation


@dataclass(frozen=True)
class Prediction:
    path: str
    top: list[Guess]
    error: str | None = None  # why there is none


@torch.no_grad()
def predict(
    config: Config, source: Source, images: Sequence[Path | Image.Image], top: int
) -> Iterator[Prediction]:
    """In fp32, on a GPU if there is one."""
    source.require_head()
    device = lone_device()
    model, names = build_model(source, config.model).to(device), source.card.labels

    def classify(pixels: list[np.ndarray]) -> Iterator[list[Guess]]:
        outputs = model(normalised(pixels, config.data, device))
        if config.model.activation == "none":  # they have no order, so all are given
            for values in outputs.tolist():
                yield [Guess(i, names[i], None, value) for i, value in enumerate(values)]
            return
        best = probabilities_of(outputs, config.model).topk(min(top, len(names)))
        for indices, probabilities in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            yield [Guess(i, names[i], p) for i, p in zip(indices, probabilities, strict=True)]

    with ThreadPoolExecutor(cpus_per_rank()) as pool:
        for start in range(0, len(images), _BATCH_SIZE):
            paths = images[start : start + _BATCH_SIZE]
            loaded = list(pool.map(partial(load_pixels, config=config), paths))
            guesses = classify([each for each in loaded if not isinstance(each, str)])
            for path, each in zip(paths, loaded, strict=True):
                name = str(path) if isinstance(path, Path) else getattr(path, "filename", "")
                if isinstance(each, str):
                    yield Prediction(name, [], error=each)
                    continue
                best = next(guesses)
                if all(math.isfinite(guess.probability or guess.value or 0) for guess in best):
                    yield Prediction(name, best)
                else:
                    raise UserError(
                        f"The output of {source.name} for {name or 'an image'} is not finite. "
                        "Check data.mean and data.std, or use an earlier checkpoint."
                    )


def probabilities_of(logits: Tensor, model: ModelConfig) -> Tensor:
    return logits.sigmoid() if model.activation == "sigmoid" else logits.softmax(dim=1)


# Image files that are in no shard, as a model takes them.


def find_images(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the images in it, at any depth."""
    images = []
    for path in paths:
        try:
            found = filter(has_image_suffix, files_under(path)) if path.is_dir() else None
            inside = [path] if found is None else [path / name for name in found]
            path.stat()
        except OSError as error:
            raise UserError(f"Can't read {path}: {error.strerror}.") from error
        if not inside:
            raise UserError(f"The folder {path} holds no images.")
        images += inside
    return images


def load_pixels(path: Path | Image.Image, config: Config) -> np.ndarray | str:
    """uint8 (height, width, 3), or the reason why there are none."""
    try:
        image = decode(read_image_file(path) if isinstance(path, Path) else path)
    except (Undecodable, OSError) as reason:
        return str(reason)
    return evaluation_pixels(image, config.model.input_size, config.data)


def normalised(pixels: Sequence[np.ndarray], data: DataConfig, device: torch.device) -> Tensor:
    """(batch, 3, height, width)"""
    return normaliser(data, device)(torch.from_numpy(np.stack(pixels)).to(device).float())
