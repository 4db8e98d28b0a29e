"""All the figures that a model has, and their numbers, in one folder."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vitscale.config import Config
from vitscale.data.device import lone_device
from vitscale.data.loose_images import load_pixels, normalised
from vitscale.errors import UserError
from vitscale.files import write_text
from vitscale.inspection import figures
from vitscale.inspection.measures import (
    Attending,
    filter_components,
    follow_attention,
    position_similarity,
)
from vitscale.model import VisionTransformer
from vitscale.weights.loading import build_model
from vitscale.weights.source import Source

log = logging.getLogger(__name__)

_FIGURES = {"filters", "positions", "attention_distance", "rollout"}
_COMPONENTS, _IMAGES_MEASURED, _IMAGES_SHOWN = 28, 128, 24  # the first two are the paper's


@torch.no_grad()
def inspect(config: Config, source: Source, paths: list[Path], folder: Path) -> Iterator[Path]:
    """Yields each file that it writes. In fp32, on a GPU if there is one."""
    if len(paths) > _IMAGES_MEASURED:
        log.info("Of %s images, %d are taken at even strides.", f"{len(paths):,}", _IMAGES_MEASURED)
        paths = [paths[i * len(paths) // _IMAGES_MEASURED] for i in range(_IMAGES_MEASURED)]
    pixels = [_pixels(path, config) for path in paths]
    device = lone_device()
    model = build_model(source, config.model).to(device)
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise UserError(f"{source.name} has weights that are not finite.")

    drawn = {"filters": figures.draw_filters(filter_components(model, _COMPONENTS).cpu().numpy())}
    numbers: dict[str, Any] = {"format_version": 1, "images": list(map(str, paths))}
    if isinstance(model, VisionTransformer):
        if (similarity := position_similarity(model)) is not None:
            drawn["positions"] = figures.draw_positions(similarity.cpu().numpy())
        # One at a time: at a high resolution, a single block's maps are large.
        each = [follow_attention(model, normalised([p], config.data, device)) for p in pixels]
        attending = Attending(*(torch.cat(parts).cpu() for parts in zip(*each, strict=True)))
        distances, rollout = attending.distances.mean(dim=0).numpy(), attending.rollout.numpy()
        drawn["attention_distance"] = figures.draw_distances(distances, len(pixels))
        drawn["rollout"] = figures.draw_rollout(pixels[:_IMAGES_SHOWN], rollout[:_IMAGES_SHOWN])
        numbers |= {"attention_distance": distances.tolist(), "rollout": rollout.tolist()}
    if "positions" not in drawn:
        log.info(
            "It has no %s to draw.", "positions" if len(drawn) > 1 else "positions or attention"
        )

    try:
        for name in _FIGURES - drawn.keys():  # or another model's would pass for this one's
            (folder / f"{name}.png").unlink(missing_ok=True)
        for name, figure in drawn.items():
            figure.savefig(folder / f"{name}.png", dpi=110)
            yield folder / f"{name}.png"
        write_text(folder / "inspection.json", json.dumps(numbers) + "\n")
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}.") from error
    yield folder / "inspection.json"


def _pixels(path: Path, config: Config) -> np.ndarray:
    if isinstance(pixels := load_pixels(path, config), str):
        raise UserError(f"Can't decode {path}: {pixels}.")
    return pixels
