"""A linear probe: logistic regression on standardised features, fitted by L-BFGS.

It minimises scikit-learn's objective: the summed cross-entropy, and half of `penalty` times the
squared weights.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

PENALTY, ITERATIONS = 1.0, 300

Parts = Callable[[], Iterable[tuple[Tensor, Tensor]]]  # features and labels, a few rows at a time


class Logistic(NamedTuple):
    mean: Tensor
    std: Tensor
    weights: Tensor  # (classes, features + 1), with the biases last

    def __call__(self, features: Tensor) -> Tensor:
        """(samples, features) -> logits (samples, classes)"""
        return F.linear(
            (features - self.mean) / self.std, self.weights[:, :-1], self.weights[:, -1]
        )


def fit_logistic(
    parts: Parts,
    start: Tensor,
    penalty: float = PENALTY,
    iterations: int = ITERATIONS,
    is_sharded: bool = False,
) -> Logistic:
    """Fit the probe from the weights `start`. If `is_sharded`, all ranks call it together."""
    moments = start.new_zeros(3, start.shape[1] - 1, dtype=torch.float64)
    for features, _ in parts():
        moments += torch.stack([features.double().pow(power).sum(dim=0) for power in range(3)])
    if is_sharded:
        dist.all_reduce(moments)
    count, mean = moments[0, 0].item(), moments[1] / moments[0]
    std = (moments[2] / count - mean**2).clamp(min=0).sqrt()
    weights = start.clone().requires_grad_()
    model = Logistic(mean.float(), std.where(std > 1e-6 * mean.abs(), 1).float(), weights)

    @torch.enable_grad()
    def loss_and_gradient() -> Tensor:
        weights.grad, loss = torch.zeros_like(weights), moments.new_zeros(())
        for features, labels in parts():
            part_loss = F.cross_entropy(model(features), labels, reduction="sum") / count
            part_loss.backward()
            loss += part_loss.detach()
        if is_sharded:
            dist.all_reduce(loss)
            dist.all_reduce(weights.grad)
        slopes = weights.detach()[:, :-1]
        weights.grad[:, :-1] += penalty / count * slopes
        return loss + penalty / count * slopes.double().square().sum() / 2

    # Rank 0 leads, since ranks that rounded differently would take different numbers of steps.
    def goes_on(leader_does: bool = False) -> bool:
        if not is_sharded:
            return leader_does
        dist.broadcast(flag := start.new_tensor(leader_does), 0)
        dist.broadcast(weights.detach(), 0)
        return bool(flag)

    def lead() -> Tensor:
        goes_on(True)
        return loss_and_gradient()

    if not (is_sharded and dist.get_rank()) and moments.isfinite().all():
        settings = {"history_size": 20, "tolerance_grad": 1e-5, "line_search_fn": "strong_wolfe"}
        torch.optim.LBFGS([weights], max_iter=iterations, **settings).step(lead)  # type: ignore[arg-type]
    while goes_on():
        loss_and_gradient()
    return model._replace(weights=weights.detach())
