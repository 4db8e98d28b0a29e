"""The cross-entropy of coarse logits after bilinear resizing, without storing the resized logits.

150 classes at 512 px would take 157 MB for each image and head. Here the forward pass keeps one
number a pixel, and the backward pass interpolates the logits again. Compiled, no kernel writes them
at full size. Eagerly, a part of the batch is resized at a time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitscale.model.bilinear import positions_of, readers, sample, stretch, stretch_gradient, take
from vitscale.model.network import Tune, stores_only_sums

_EAGER_PARTS = 8


def summed_cross_entropy(logits: Tensor, masks: Tensor, tune: Tune = lambda f: f) -> Tensor:
    """Return each image's loss, summed over its pixels.

    `logits` are (batch, rows, columns, classes), and `masks` (batch, height, width). Pixels whose
    value is `classes` or more are ignored. `tune` may return a function's compiled form.
    """
    return _CrossEntropy.apply(logits, masks, tune)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, masks: Tensor, tune: Tune) -> Tensor:
        log_sums = _run(_log_sums, tune, logits, masks)
        ctx.save_for_backward(logits, masks, log_sums)
        ctx.tune = tune
        return _run(_losses, tune, logits, masks, log_sums)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        return _run(_gradient, ctx.tune, *ctx.saved_tensors, weights.contiguous()), None, None


def _run(function: Callable[..., Tensor], tune: Tune, *tensors: Tensor) -> Tensor:
    """Call the compiled function on the whole batch, or else the plain one on parts of it."""
    tensors = tuple(tensor.detach() for tensor in tensors)
    if (tuned := tune(function)) is not function:
        return tuned(*tensors)
    parts = zip(*(tensor.chunk(_EAGER_PARTS) for tensor in tensors), strict=True)
    return torch.cat([function(*part) for part in parts])


@stores_only_sums
def _log_sums(logits: Tensor, masks: Tensor) -> Tensor:
    """Return the logarithm of each pixel's softmax denominator (batch, height, width)."""
    _, height, width = masks.shape
    return stretch(stretch(logits, 2, width), 1, height).logsumexp(dim=3)


def _losses(logits: Tensor, masks: Tensor, log_sums: Tensor) -> Tensor:
    """Interpolate each pixel's logit for its own class alone, and sum the losses."""
    (batch, rows, columns, classes), (_, height, width) = logits.shape, masks.shape
    images, ys, xs = (torch.arange(n, device=masks.device) for n in (batch, height, width))
    y, x = positions_of(ys, rows, height)[:, None], positions_of(xs, columns, width)
    labels = masks.long()

    def corner(down: int, right: int) -> Tensor:
        row, column = (
            (y.long() + down).clamp(max=rows - 1),
            (x.long() + right).clamp(max=columns - 1),
        )
        return logits[images[:, None, None], row, column, labels.clamp(max=classes - 1)].float()

    upper, lower = (corner(down, 0).lerp(corner(down, 1), x.frac()) for down in (0, 1))
    losses = log_sums - upper.lerp(lower, y.frac())
    return losses.where(labels < classes, 0).sum(dim=(1, 2))


@stores_only_sums
def _gradient(logits: Tensor, masks: Tensor, log_sums: Tensor, weights: Tensor) -> Tensor:
    """For each coarse row, sum softmax minus target over the pixel rows that have read it."""
    (_, rows, columns, classes), (_, height, width) = logits.shape, masks.shape
    ys, shares = readers(rows, height, masks.device)
    # These three are (batch, rows, readers, width, 1 or classes).
    resized = sample(stretch(logits, 2, width), 1, positions_of(ys, rows, height))
    labels, log_sums = take(masks, 1, ys).long()[..., None], take(log_sums, 1, ys)[..., None]
    is_target = labels == torch.arange(classes, device=masks.device)
    errors = ((resized - log_sums).exp() - is_target.float()).where(labels < classes, 0)
    by_row = (errors * shares[:, :, None, None]).sum(dim=2)
    return (stretch_gradient(by_row, 2, columns) * weights[:, None, None, None]).to(logits.dtype)
