"""The numbers behind each figure."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.model import Network, VisionTransformer
from vitscale.model.positions import offset_rows


class Attending(NamedTuple):
    distances: Tensor  # (images, blocks, heads): how far a patch attends on average, in pixels
    rollout: Tensor  # (images, rows, columns): each patch's share in what is classified


def filter_components(model: Network, count: int) -> Tensor:
    """(count, 3, side, side): the principal components of the filters that see the pixels."""
    filters = next(m for m in model.modules() if isinstance(m, nn.Conv2d)).weight
    centred = filters.flatten(1) - filters.flatten(1).mean(dim=0)
    components = torch.linalg.svd(centred, full_matrices=False).Vh[:count]
    return components.view(-1, *filters.shape[1:])


def position_similarity(model: VisionTransformer) -> Tensor | None:
    """(rows, columns, rows, columns): the cosine between each two patches' position embeddings.

    With relative positions, the first block's embedding of their offset against that of none.
    """
    grid = model.config.grid
    if model.config.positions == "relative":
        table = model.get_parameter("blocks.0.attn.rel_pos")
        offsets = table[offset_rows(grid, False, table.device)]
        return F.cosine_similarity(offsets, offsets[:1, :1], dim=-1).view(*grid, *grid)
    if (positions := model.positions_on(grid)) is None:
        return None
    directions = F.normalize(positions[0], dim=1)
    return (directions @ directions.T).view(*grid, *grid)


def follow_attention(model: VisionTransformer, images: Tensor) -> Attending:
    """Rollout (Abnar and Zuidema, arXiv 2005.00928) multiplies the blocks' mean attention."""
    config, device = model.config, images.device
    centres = config.patch_size * torch.cartesian_prod(*map(torch.arange, config.grid)).float()
    pixels_apart = (centres[:, None] - centres).norm(dim=-1).to(device)
    identity, patches = torch.eye(config.tokens, device=device), slice(-config.patches, None)

    distances, flow = [], identity
    for weights in model.attention_maps(images):
        # The class token is at no distance, so a patch's attention to it is left out.
        between_patches = F.normalize(weights[..., patches, patches], p=1, dim=-1)
        distances.append((between_patches * pixels_apart).sum(dim=-1).mean(dim=-1))
        flow = (weights.mean(dim=1) + identity) / 2 @ flow  # half passes by the residual
    pooled = flow[:, 0] if config.pool == "token" else flow[:, patches].mean(dim=1)
    return Attending(torch.stack(distances, dim=1), pooled[:, patches].unflatten(1, config.grid))
