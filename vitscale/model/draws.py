"""Random choices that are made on the host, by a sample's position in the global batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# They set each kind of draw apart from others that are keyed by the seed and the step.
DROP_PATH_STREAM, PATCH_STREAM, CORRUPTION_STREAM = 1, 2, 3


class DropKey(NamedTuple):
    """Where a micro-batch stands in a run. What is dropped from it depends on nothing else."""

    seed: int
    step: int
    first: int  # the position of its first sample in the global batch


def fresh_key() -> DropKey:
    """For a model that is used outside a run."""
    return DropKey(int(torch.randint(2**62, (), device="cpu")), 0, 0)


def uniform(stream: int, key: DropKey, skip: int, shape: tuple[int, ...]) -> np.ndarray:
    """The step's numbers in [0, 1), from the `skip`th on. Skipping costs nothing."""
    bits = np.random.PCG64([stream, key.seed, key.step]).advance(skip)
    return np.random.Generator(bits).random(shape)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    # Pinned, because a pageable copy would make the host wait for the GPU.
    host = torch.from_numpy(np.ascontiguousarray(values))
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
