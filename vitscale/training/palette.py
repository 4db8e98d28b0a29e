"""Fit a new model's palette to the training set."""

import logging
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.data.io.images import Undecodable, decode
from vitscale.data.pipeline.transforms import evaluation_view
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import UserError
from vitscale.model.pixels import fit_palette

log = logging.getLogger(__name__)

_IMAGES, _PIXELS_OF_EACH = 1024, 128


def palette_of(train: Dataset, config: Config) -> Tensor:
    """Return the palette of a sample of pixels. It is the same for every seed and layout."""
    generator, pixels = np.random.default_rng(0), []
    samples = np.sort(generator.choice(len(train), min(len(train), _IMAGES), replace=False))
    for part in np.array_split(samples, -(-len(samples) // 64)):
        for read in train.request(part.tolist()):
            with suppress(Undecodable):
                view, _ = evaluation_view(decode(read()), config.model.input_size, config.data)
                pixels.append(generator.permutation(view.reshape(-1, 3))[:_PIXELS_OF_EACH])
    if not pixels:
        raise UserError("No training image can be decoded. `vitscale check --decode` says why.")
    count = config.model.palette or 0
    log.info("Fitting a palette of %d colours to %s training images.", count, f"{len(pixels):,}")
    return fit_palette(torch.from_numpy(np.concatenate(pixels)), count)
