"""Classifying image files."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from vitscale.config import Config
from vitscale.data.decoding import Undecodable, decode
from vitscale.data.image_files import files_under, has_image_suffix, read_image_file
from vitscale.data.images import evaluation_pixels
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


@torch.no_grad()
def predict(config: Config, source: Source, images: list[Path], top: int) -> Iterator[Prediction]:
    """In fp32, on a GPU if there is one."""
    classes = source.card.model.classes
    if not classes:
        raise UserError(f"{source.name} has no head, so it can't classify. Fine-tune it first.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = build_model(source, config.model).to(device)
    names = source.card.class_names or list(map(str, range(classes)))
    mean, std = (255 * torch.tensor(v, device=device) for v in (config.data.mean, config.data.std))

    def load(path: Path) -> np.ndarray | str:
        try:
            return evaluation_pixels(
                decode(read_image_file(path)), config.model.input_size, config.data
            )
        except (Undecodable, OSError) as reason:
            return str(reason)

    with ThreadPoolExecutor(cpus_per_rank()) as pool:
        for start in range(0, len(images), _BATCH_SIZE):
            paths = images[start : start + _BATCH_SIZE]
            loaded = list(pool.map(load, paths))
            guesses: Iterator[list[Guess]] = iter(())
            if pixels := [each for each in loaded if not isinstance(each, str)]:
                batch = (torch.from_numpy(np.stack(pixels)).to(device) - mean) / std
                best = model(batch.permute(0, 3, 1, 2)).softmax(dim=1).topk(min(top, classes))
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
