"""Predicted masks: computing them for whole images, and saving them as PNG files and overlays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from vitscale.config import Config, ModelConfig
from vitscale.config.plugins import find
from vitscale.data.io.images import decode
from vitscale.data.labels.overlays import overlay, palette
from vitscale.data.sample import Batch
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import UserError
from vitscale.evaluation.image_files import Destinations, NameOf, file_in, refuse_equal_names
from vitscale.evaluation.windows import SlidingWindows
from vitscale.model import Network
from vitscale.model.heads.segmentation import SegmentationHead
from vitscale.store.atomic import staged_folder

_PIXELS_AT_A_TIME = 2**22  # numpy indexes with 8 bytes a pixel.


def gives_masks(model: ModelConfig) -> bool:
    return bool(model.head) and issubclass(find("model.head", str(model.head)), SegmentationHead)


def segmenter(model: Network, config: Config) -> Callable[[Batch], list[list[Any]]]:
    """Return a function that gives a whole image's class numbers, and whether all is finite."""
    windows = SlidingWindows(config, next(model.parameters()).device)
    dtype = np.min_scalar_type(config.model.classes)

    @torch.no_grad()
    def compute(batch: Batch) -> list[list[Any]]:
        if (geometry := next(iter(batch.geometries), None)) is None:
            return [[None], [True]]
        classes, is_finite = np.empty(geometry.size, dtype), True
        for strip in windows.strips(model, batch.views, geometry.size):
            classes[strip.area] = strip.classes.cpu().numpy()
            is_finite &= bool(strip.probabilities.sum().isfinite())
        return [[classes], [is_finite]]

    return compute


def class_ids(classes: np.ndarray, model: ModelConfig) -> np.ndarray:
    """Turn class numbers into the ids that the training masks had: uint8, or uint16 if need be."""
    ids = _ids(model)
    return np.concatenate([ids[rows] for rows in _in_parts(classes)])


def class_fractions(classes: np.ndarray, names: Sequence[str], top: int) -> dict[str, float]:
    """Return the `top` commonest classes' fractions of the pixels."""
    counts = np.sum([np.bincount(p.ravel(), minlength=len(names)) for p in _in_parts(classes)], 0)
    order = np.argsort(-counts, kind="stable")[:top]
    return {names[n]: round(float(counts[n] / classes.size), 6) for n in order if counts[n]}


def _ids(model: ModelConfig) -> np.ndarray:
    ids = np.array(model.plugin_settings.get("class_ids") or range(model.classes))
    return ids.astype(np.min_scalar_type(ids.max()))


def _in_parts(mask: np.ndarray) -> list[np.ndarray]:
    return np.array_split(mask, 1 + mask.size // _PIXELS_AT_A_TIME)


# The files.


@contextmanager
def saving(
    sets: Sequence[Dataset], name_of: NameOf, model: ModelConfig, folders: Destinations | None
) -> Iterator[Callable[[Dataset, int, np.ndarray], None]]:
    """Yield a function that saves a sample's classes as files. The folders appear once whole."""
    if folders is None:
        yield lambda *_: None
        return
    masks, overlays, overwrite = folders
    refuse_equal_names(sets, name_of, "png")
    given_colours = model.plugin_settings.get("class_colours", ())
    colours = palette(model.classes, given_colours)

    def as_png(classes: np.ndarray) -> Image.Image:
        picture = Image.fromarray(class_ids(classes, model))
        if given_colours and picture.mode == "L":  # It then looks as the training masks did.
            by_id = np.zeros((256, 3), np.uint8)
            by_id[_ids(model)] = colours
            picture.putpalette(by_id.tobytes())
        return picture

    def save(samples: Dataset, sample: int, classes: np.ndarray) -> None:
        pictures: Mapping[str, Callable[[], Image.Image]] = {
            "png": lambda: as_png(classes),
            "jpg": lambda: overlay(decode(samples.read(sample)), classes, colours),
        }
        for suffix, folder in drafts.items():
            pictures[suffix]().save(file_in(folder, name_of(samples, sample), sample, suffix))

    try:
        with ExitStack() as stack:
            wanted = {"png": masks, "jpg": overlays}.items()
            drafts = {s: stack.enter_context(staged_folder(f, overwrite)) for s, f in wanted if f}
            yield save
    except OSError as error:
        raise UserError(f"Can't write the masks to {masks or overlays}: {error}") from error
