"""Image files that lie in no shard, as a model takes them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vitscale.config import Config, DataConfig
from vitscale.data.decoding import Undecodable, decode
from vitscale.data.device import normaliser
from vitscale.data.image_files import files_under, has_image_suffix, read_image_file
from vitscale.data.images import evaluation_pixels
from vitscale.errors import UserError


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


def load_pixels(path: Path, config: Config) -> np.ndarray | str:
    """uint8 (height, width, 3), or the reason why there are none."""
    try:
        image = decode(read_image_file(path))
    except (Undecodable, OSError) as reason:
        return str(reason)
    return evaluation_pixels(image, config.model.input_size, config.data)


def normalised(pixels: Sequence[np.ndarray], data: DataConfig, device: torch.device) -> Tensor:
    """(batch, 3, height, width)"""
    return normaliser(data, device)(torch.from_numpy(np.stack(pixels)).to(device).float())
