"""Hungarian matching of a model's queries to an image's targets, with one wait for the device."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch._subclasses import FakeTensor

UNMATCHED = -1
_HIGHEST_COST = 1e9  # It replaces a cost that isn't finite. Such a step is skipped anyway.


def match(costs: Tensor, is_target: Tensor) -> np.ndarray:
    """Pair queries with targets, one to one, at the least total cost.

    `costs` are (..., queries, slots), with any leading axes, such as layers and images. Pass all of
    a micro-batch's at once, since each call waits for the device. `is_target` (..., slots) is False
    for slots that are only padding, and may leave out leading axes.

    The result (..., queries) is on the host, and has each query's slot or UNMATCHED.
    """
    if isinstance(costs, FakeTensor):  # The planner traces shapes, and has no values.
        return np.full(costs.shape[:-1], UNMATCHED)
    costs = costs.detach().float().nan_to_num(_HIGHEST_COST, _HIGHEST_COST, -_HIGHEST_COST)
    return solve(costs.where(is_target[..., None, :], torch.inf).cpu().numpy())


def solve(costs: np.ndarray) -> np.ndarray:
    """Do the host's part of `match`. The slots that are padding have infinite costs."""
    slots = np.full(costs.shape[:-1], UNMATCHED)
    for problem in np.ndindex(costs.shape[:-2]):
        (targets,) = np.isfinite(costs[problem]).all(axis=0).nonzero()
        queries, columns = linear_sum_assignment(costs[problem][:, targets])
        slots[problem][queries] = targets[columns]
    return slots
