"""What the objectives that hide patches have in common."""

from collections.abc import Mapping

import numpy as np

from vitscale.config import Config, ModelConfig
from vitscale.config.model import Size
from vitscale.objectives.spec import refuse_obstacles
from vitscale.rng import BLOCK_MASK_STREAM, RandomKey, uniform

_RECTANGLES = 12
_DRAWS = 2 + 4 * _RECTANGLES  # for each image


def masked_patches(model: ModelConfig, ratio: float) -> int:
    return model.patches - model.patches_left_by(ratio)


def block_masks(
    key: RandomKey, count: int, grid: Size, probability: float, ratios: tuple[float, float]
) -> np.ndarray:
    """Return iBOT's masks (count, patches). Rectangles are added until a ratio is reached."""
    draws = uniform(BLOCK_MASK_STREAM, key, key.first * _DRAWS, (count, _DRAWS))
    patches = grid[0] * grid[1]
    ratio = ratios[0] + draws[:, 1] * (ratios[1] - ratios[0])
    wanted = np.maximum(1, (ratio * patches).astype(int)) * (draws[:, 0] < probability)

    # Each is (count, rectangles, 1). Areas go up to `wanted`, and aspects from 0.3 to 1 / 0.3.
    area, aspect, *corner = np.moveaxis(draws[:, 2:].reshape(count, _RECTANGLES, 4, 1), 2, 0)
    area, aspect = np.maximum(1, area * wanted[:, None, None]), 0.3 ** (2 * aspect - 1)
    covers = []
    for side, squared, start in zip(grid, (area * aspect, area / aspect), corner, strict=True):
        length = np.sqrt(squared).round().clip(1, side)
        offsets = np.arange(side) - np.floor(start * (side - length + 1))
        covers.append((offsets >= 0) & (offsets < length))
    covered = (covers[0][..., None] & covers[1][:, :, None]).reshape(count, _RECTANGLES, patches)
    # Patches are taken in the order of the first rectangle that covers them, so the last is cut.
    first = np.where(covered.any(axis=1), covered.argmax(axis=1), _RECTANGLES)
    masks = np.zeros((count, patches), bool)
    np.put_along_axis(masks, first.argsort(kind="stable"), np.arange(patches) < wanted[:, None], 1)
    return masks


def check_maskable(config: Config, also: Mapping[str, object] | None = None) -> None:
    """Refuse a model whose patches can't be masked. `also` has further conflicts."""
    model = config.model
    obstacles = {
        "a ResNet, whose convolutions would see the masked pixels": model.resnet_stages,
        "model.pre_logits, which it would not train": model.pre_logits,
        "model.fc_norm, which it would not train": model.fc_norm,
        "attention pooling, which it would not train. Set model.pool to mean": (
            model.pool == "attention"
        ),
        "model.freeze all, which leaves nothing to train": model.freeze == "all",
        "model.patch_dropout. Set objective.mask_ratio": model.patch_dropout,
        "an image of one patch": model.patches == 1,
        **(also or {}),
    }
    refuse_obstacles(config.objective.name, obstacles)
