"""The image-text loss over the global batch, with its gradients.

Each rank scores its own images against all texts, and its own texts against all images, a few rows
at a time. The gradients come from their formulas, so no logits are kept for a backward pass, and
no gradient has to travel back to another rank.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.objectives.base import Ranks

_LOGITS_AT_A_TIME = 2**24
_TEMPORARIES = 4  # This many blocks of logits are alive at once.


class PairLoss(NamedTuple):
    """A row for each of this rank's pairs. The gradients are those of the sum of all losses."""

    losses: Tensor
    hits: Tensor  # Of all texts in the batch, the image's own has the highest logit.
    image_gradients: Tensor  # (pairs, size)
    text_gradients: Tensor
    scale_gradients: Tensor  # (pairs,): the share of the image's row of logits
    bias_gradients: Tensor

    def split(self, sizes: list[int]) -> list["PairLoss"]:
        return list(map(PairLoss._make, zip(*(part.split(sizes) for part in self), strict=True)))


def working_bytes(batch_size: int, size: int) -> int:
    """Return the memory that `pair_loss` takes for a global batch, with embeddings of this size."""
    return 4 * (2 * batch_size * size + _TEMPORARIES * min(batch_size**2, _LOGITS_AT_A_TIME))


@torch.no_grad()
def pair_loss(
    images: Tensor, texts: Tensor, scale: Tensor, bias: Tensor, is_sigmoid: bool, ranks: Ranks
) -> PairLoss:
    """Compute CLIP's or SigLIP's loss from this rank's unit-length embeddings (pairs, size)."""
    all_images, all_texts = ranks.gather(images), ranks.gather(texts)
    first = ranks.rank * len(images)

    def blocks(own: Tensor, others: Tensor) -> Iterator[tuple[slice, Tensor, int]]:
        """Yield some of the own rows, their logits, and the diagonal that holds the true pairs."""
        count = max(1, _LOGITS_AT_A_TIME // len(others))
        for start in range(0, len(own), count):
            rows = slice(start, start + count)
            yield rows, torch.addmm(bias, scale * own[rows], others.T), first + start

    def log_sums(own: Tensor, others: Tensor) -> Tensor:
        return torch.cat([logits.logsumexp(dim=1) for _, logits, _ in blocks(own, others)])

    def slopes(logits: Tensor, diagonal: int, own_sums: Tensor, other_sums: Tensor) -> Tensor:
        """Return the total loss's gradient for these logits, which it overwrites."""
        if is_sigmoid:
            odds = logits.sigmoid_()
        else:  # A logit is in one softmax along its row, and in one along its column.
            odds = (logits - own_sums[:, None]).exp_().add_(logits.sub_(other_sums).exp_()).div_(2)
        odds.diagonal(diagonal).sub_(1)
        return odds

    with torch.autocast(images.device.type, enabled=False):
        true_logits = scale * (images * texts).sum(dim=1) + bias
        image_sums = text_sums = all_image_sums = all_text_sums = true_logits  # Sigmoid needs none.
        if not is_sigmoid:
            image_sums, text_sums = log_sums(images, all_texts), log_sums(texts, all_images)
            all_image_sums, all_text_sums = ranks.gather(
                torch.stack([image_sums, text_sums], dim=1)
            ).unbind(dim=1)

        losses = (image_sums + text_sums) / 2 - true_logits
        hits, bias_gradients = torch.empty_like(losses), torch.empty_like(losses)
        image_pulls, text_pulls = torch.empty_like(images), torch.empty_like(texts)
        for rows, logits, diagonal in blocks(images, all_texts):
            own_columns = diagonal + torch.arange(len(logits), device=logits.device)
            hits[rows] = logits.argmax(dim=1) == own_columns
            if is_sigmoid:
                signed = logits.clone()
                signed.diagonal(diagonal).neg_()
                losses[rows] = F.softplus(signed).sum(dim=1)
            block = slopes(logits, diagonal, image_sums[rows], all_text_sums)
            image_pulls[rows], bias_gradients[rows] = block @ all_texts, block.sum(dim=1)
        for rows, logits, diagonal in blocks(texts, all_images):
            text_pulls[rows] = (
                slopes(logits, diagonal, text_sums[rows], all_image_sums) @ all_images
            )

        of_scale = (image_pulls * images).sum(dim=1)
        return PairLoss(
            losses, hits, scale * image_pulls, scale * text_pulls, of_scale, bias_gradients
        )
