"""A model's filters, positions and attention, measured and written to a folder."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import Config, DataConfig
from vitscale.data.io.images import (
    Undecodable,
    at_white_level,
    decode,
    files_under,
    has_image_suffix,
    read_image_file,
)
from vitscale.data.pipeline.device import lone_device, normaliser
from vitscale.data.pipeline.transforms import evaluation_view
from vitscale.errors import UserError
from vitscale.evaluation import plots
from vitscale.evaluation.outputs import claim_outputs
from vitscale.model import Network, VisionTransformer
from vitscale.model.positions import offset_rows
from vitscale.store.atomic import write_text
from vitscale.store.json_files import as_json
from vitscale.weights.loading import build_model
from vitscale.weights.sources import Source

log = logging.getLogger(__name__)


class Attention(NamedTuple):
    distances: Tensor  # (images, blocks, heads): how far a patch attends on average, in pixels
    rollout: Tensor  # (images, rows, columns): each patch's weight in what is classified


def filter_components(model: Network, count: int) -> Tensor:
    """Return the principal components (count, 3, side, side) of the first convolution's filters."""
    filters = next(m for m in model.modules() if isinstance(m, nn.Conv2d)).weight
    centred = filters.flatten(1) - filters.flatten(1).mean(dim=0)
    components = torch.linalg.svd(centred, full_matrices=False).Vh[:count]
    return components.view(-1, *filters.shape[1:])


def position_similarity(model: VisionTransformer) -> Tensor | None:
    """Return the cosines (rows, columns, rows, columns) between patches' position embeddings.

    With relative positions, the first block's embedding of each offset is compared with offset 0's.
    """
    grid = model.config.grid
    if model.config.positions == "relative":
        table = model.get_parameter("blocks.0.attn.rel_pos")
        offsets = table[offset_rows(grid, 0, table.device)]
        return F.cosine_similarity(offsets, offsets[:1, :1], dim=-1).view(*grid, *grid)
    if (positions := model.positions_on(grid)) is None:
        return None
    directions = F.normalize(positions[0], dim=1)
    return (directions @ directions.T).view(*grid, *grid)


def follow_attention(model: VisionTransformer, images: Tensor) -> Attention:
    """Measure attention distances, and rollout (Abnar and Zuidema, arXiv 2005.00928)."""
    config, device = model.config, images.device
    centres = config.patch_size * torch.cartesian_prod(*map(torch.arange, config.grid)).float()
    pixels_apart = (centres[:, None] - centres).norm(dim=-1).to(device)
    identity, patches = torch.eye(config.tokens, device=device), slice(-config.patches, None)

    distances, flow = [], identity
    for weights in model.attention_maps(images):
        # A prefix token is at no distance, so a patch's attention to it is left out.
        between_patches = F.normalize(weights[..., patches, patches], p=1, dim=-1)
        distances.append((between_patches * pixels_apart).sum(dim=-1).mean(dim=-1))
        flow = (weights.mean(dim=1) + identity) / 2 @ flow  # Half takes the residual path.
    token, mean = flow[:, 0], flow[:, patches].mean(dim=1)
    if model.attn_pool is not None:
        weights = model.attn_pool.weights(model.patch_tokens(model.forward_features(images)))
        pooled = (weights @ flow[:, patches]).mean(dim=1)
    else:
        pooled = {"token": token, "mean": mean, "token_and_mean": (token + mean) / 2}[config.pool]
    return Attention(torch.stack(distances, dim=1), pooled[:, patches].unflatten(1, config.grid))


_FIGURES = {"filters", "positions", "attention_distance", "rollout"}
_COMPONENTS, _IMAGES_MEASURED, _IMAGES_SHOWN = 28, 128, 24  # The first two are the ViT paper's.


@torch.no_grad()
def inspect(
    config: Config, source: Source, paths: list[Path], folder: Path, overwrite: bool = False
) -> Iterator[Path]:
    """Write a model's figures and their numbers to `folder`, and yield each file. It uses fp32."""
    outputs = [folder / "inspection.json", *(folder / f"{name}.png" for name in sorted(_FIGURES))]
    claim_outputs(config, outputs, overwrite, paths)
    if len(paths) > _IMAGES_MEASURED:
        log.info("Of %s images, %d are taken at even strides.", f"{len(paths):,}", _IMAGES_MEASURED)
        paths = [paths[i * len(paths) // _IMAGES_MEASURED] for i in range(_IMAGES_MEASURED)]
    pixels = [_pixels(path, config) for path in paths]
    device = lone_device()
    model = build_model(source, config.model).to(device)

    drawn = {}
    if not config.model.palette:  # A palette takes the filters' place.
        drawn["filters"] = plots.draw_filters(filter_components(model, _COMPONENTS).cpu().numpy())
    numbers: dict[str, Any] = {"format_version": 1, "images": list(map(str, paths))}
    if isinstance(model, VisionTransformer):
        if (similarity := position_similarity(model)) is not None:
            drawn["positions"] = plots.draw_positions(similarity.cpu().numpy())
        # Images go one at a time, since at a high resolution, the maps are large.
        summaries = [follow_attention(model, normalised([p], config.data, device)) for p in pixels]
        attention = Attention(*(torch.cat(parts).cpu() for parts in zip(*summaries, strict=True)))
        distances, rollout = attention.distances.mean(dim=0).numpy(), attention.rollout.numpy()
        drawn["attention_distance"] = plots.draw_distances(distances, len(pixels))
        drawn["rollout"] = plots.draw_rollout(pixels[:_IMAGES_SHOWN], rollout[:_IMAGES_SHOWN])
        numbers |= {"attention_distance": distances.tolist(), "rollout": rollout.tolist()}
    if "positions" not in drawn:
        missing = "positions" if len(drawn) > 1 else "positions or attention"
        log.info("The model has no %s to draw.", missing)

    try:
        for name in _FIGURES - drawn.keys():  # Remove what an earlier model left here.
            (folder / f"{name}.png").unlink(missing_ok=True)
        for name, figure in drawn.items():
            plots.save(figure, folder / f"{name}.png")
            yield folder / f"{name}.png"
        write_text(folder / "inspection.json", as_json(numbers) + "\n")
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}.") from error
    yield folder / "inspection.json"


def _pixels(path: Path, config: Config) -> np.ndarray:
    if isinstance(pixels := load_pixels(path, config), str):
        raise UserError(f"Can't decode {path}: {pixels}.")
    return pixels


def find_images(paths: Sequence[Path]) -> list[Path]:
    """Return the image files. A folder stands for the images in it, at any depth."""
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
    """Return the evaluation view, uint8 (height, width, 3), or why the file can't be decoded."""
    try:
        image = decode(at_white_level(read_image_file(path), config.data.white_level))
    except (Undecodable, OSError) as reason:
        return str(reason)
    return evaluation_view(image, config.model.input_size, config.data)[0]


def normalised(pixels: Sequence[np.ndarray], data: DataConfig, device: torch.device) -> Tensor:
    """Return the images as the model takes them: normalised (batch, 3, height, width)."""
    return normaliser(data, device)(torch.from_numpy(np.stack(pixels)).to(device).float())
