"""big_vision's few-shot probe: a ridge regression from standardised features to targets of ±1."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CONSTANT = 100.0  # This feature is so large that its weight, the bias, is hardly penalised.


class Ridge(NamedTuple):
    mean: Tensor
    std: Tensor
    weights: Tensor  # (features + 1, classes)

    def __call__(self, features: Tensor) -> Tensor:
        """(samples, features) -> scores (samples, classes)"""
        return _design(features, self.mean, self.std) @ self.weights


def fit_ridge(
    features: Tensor,
    labels: Tensor,
    classes: int,
    penalty: float,
    total: Callable[[Tensor], Tensor] = lambda local: local,
) -> Ridge:
    """Fit the probe. `total` sums a tensor over the ranks, which each have some of the samples."""
    features = features.double()
    count = total(features.new_tensor(len(features)))
    mean = total(features.sum(dim=0)) / count
    std = (total((features - mean).square().sum(dim=0)) / count).sqrt() + 1e-5
    x = _design(features, mean, std)
    by_class = x.new_zeros(classes, x.shape[1]).index_add_(0, labels, x)
    gram = total(x.T @ x) + penalty * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    # `solve` would raise on a diverged model's NaN, which `solve_ex` passes through.
    return Ridge(mean, std, torch.linalg.solve_ex(gram, total(2 * by_class - x.sum(dim=0)).T)[0])


def _design(features: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return F.pad((features.double() - mean) / std, (0, 1), value=_CONSTANT)
