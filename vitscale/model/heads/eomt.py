"""EoMT's head (Kerssies et al., arXiv 2503.19108), which has no decoder.

Learned queries go through the ViT's last blocks with the patches. Each query then gives a class,
and a vector whose dot product with the upscaled patches is its mask.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vitscale.config import ModelConfig
from vitscale.config.built_in import EomtHeadSettings
from vitscale.config.model import Size
from vitscale.errors import UserError
from vitscale.model.block import matmuls_saved
from vitscale.model.heads.base import ExtraTokens
from vitscale.model.heads.layers import pixel_shuffle
from vitscale.model.heads.segmentation import SegmentationHead

_QUERIES_AT_A_TIME = 25  # At least this many masks are held at the image's size.
_LEAST_SCORE = 1e-30  # A pixel that no query claims gets even odds.


class QueryLogits(NamedTuple):
    """What the queries predict."""

    classes: Tensor  # (batch, queries, classes + 1). The last one is "no object".
    masks: Tensor  # (batch, queries, rows, columns), on the upscaled grid


class Upscaling(nn.Module):
    """Doubles a map: a 2x2 transposed convolution, GELU, a depthwise convolution and a norm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # A transposed convolution whose stride is its size is a Linear from one pixel to four.
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.bias = nn.Parameter(torch.empty(width))
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        for parameter in self.expand.weight, self.bias:  # ConvTranspose2d starts like this.
            nn.init.uniform_(parameter, -((4 * width) ** -0.5), (4 * width) ** -0.5)

    def up_to_norm(self, expanded: Tensor) -> Tensor:
        """Map `expand`'s output to the norm's input (batch, 2 x rows, 2 x columns, width)."""
        x = pixel_shuffle(expanded)
        x = F.gelu(x + self.bias.to(x.dtype))
        return self.depthwise(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class EomtHead(SegmentationHead):
    """A pixel's score for a class is the sum over queries of sigmoid(mask) x softmax(class)."""

    Settings = EomtHeadSettings
    objective = "eomt"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        settings, width, depth = self.settings, config.width, config.depth
        if config.is_resnet:
            raise UserError(
                "EoMT's queries go through a ViT's blocks, and a ResNet has none. Use a ViT, or "
                "--recipe segment/setr_pup."
            )
        self.query_blocks = settings.query_blocks or usual_query_blocks(depth)
        if self.query_blocks > depth:
            raise UserError(
                f"model.query_blocks {self.query_blocks} must not exceed the {depth} blocks."
            )
        self.queries = nn.Parameter(nn.init.normal_(torch.empty(settings.queries, width)))
        self.classifier = nn.Linear(width, config.classes + 1)
        self.mask_mlp = nn.Sequential(
            *(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.GELU()),
            nn.Linear(width, width),
        )
        count = settings.upscalings or usual_upscalings(config.patch_size)
        self.upscalings: Any = nn.ModuleList(Upscaling(width) for _ in range(count))

    def extra_tokens(self) -> ExtraTokens:
        return ExtraTokens(self.queries, self.query_blocks)

    def forward(self, maps: list[Tensor], size: Size) -> Tensor:
        classes, masks = self.query_logits(maps)
        with torch.autocast(masks.device.type, enabled=False):
            odds = classes.float().softmax(dim=2)[:, :, :-1]
            scores = odds.new_zeros(odds.shape[0], odds.shape[2], size[0] * size[1])
            count = max(_QUERIES_AT_A_TIME, odds.shape[2])
            for part, logits in zip(odds.split(count, 1), masks.split(count, 1), strict=True):
                resized = F.interpolate(logits.float(), size, mode="bilinear")
                scores.baddbmm_(part.mT, resized.sigmoid_().flatten(2))
        return scores.unflatten(2, size)

    @staticmethod
    def probabilities(scores: Tensor) -> Tensor:
        return F.normalize(scores + _LEAST_SCORE, p=1, dim=1, eps=0)

    def query_logits(self, maps: list[Tensor]) -> QueryLogits:
        """Predict from the patches' map and the queries, before or after any of their blocks."""
        return QueryLogits(*self.tuned(EomtHead._query_logits)(self, *maps))

    def _query_logits(self, patches: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Keep only each upscaling's matmul for the backward pass, which is a quarter of all."""
        expanded = self.upscalings[0].expand(patches.permute(0, 2, 3, 1))
        for number in range(1, len(self.upscalings)):
            expanded = _recomputed(self._expand_again, expanded, number)

        # The last norm is applied to the few vectors, and not to the large map y:
        # vector . norm(y) = centred(vector x gain) . y / std(y) + vector . bias
        norm, vectors = self.upscalings[-1].norm, self.mask_mlp(queries)
        scaled, offsets = vectors.float() * norm.weight, (vectors.float() * norm.bias).sum(dim=2)
        centred = (scaled - scaled.mean(dim=2, keepdim=True)).to(vectors.dtype)
        products, variances = _recomputed(self._products_and_variances, expanded, centred)
        masks = products * (variances[:, None] + norm.eps).rsqrt() + offsets[:, :, None, None]
        return self.classifier(queries), masks.to(products.dtype)

    def _expand_again(self, expanded: Tensor, number: int) -> Tensor:
        earlier = self.upscalings[number - 1]
        return self.upscalings[number].expand(earlier.norm(earlier.up_to_norm(expanded)))

    def _products_and_variances(self, expanded: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        y = self.upscalings[-1].up_to_norm(expanded)
        variances = y.float().var(dim=3, correction=0)
        return (vectors @ y.flatten(1, 2).mT).unflatten(2, y.shape[1:3]), variances


def usual_query_blocks(depth: int) -> int:
    return min(depth, round(2 + depth / 12))


def usual_upscalings(patch_size: int) -> int:
    return max(1, round(math.log2(patch_size)) - 2)


def _recomputed(region: Callable[..., Any], *inputs: Any) -> Any:
    """Return `region(*inputs)`. The backward pass computes all but its final matmul again."""
    if not torch.is_grad_enabled():
        return region(*inputs)
    policy: Any = {"context_fn": matmuls_saved} if torch.compiler.is_compiling() else {}
    return checkpoint(region, *inputs, use_reentrant=False, preserve_rng_state=False, **policy)
