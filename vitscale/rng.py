"""Random numbers that depend only on the seed, the step and a sample's position."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitscale.errors import UserError


def keyed_seed(*key: int | str) -> int:
    """64 well-mixed bits that depend on `key` alone."""
    text = " ".join(map(str, key)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


# They set each kind of draw apart from others that are keyed by the seed and the step.
DROP_PATH_STREAM, PATCH_STREAM, CORRUPTION_STREAM, ROPE_STREAM, BLOCK_MASK_STREAM = 1, 2, 3, 4, 5
DROPOUT_STREAM = 6


class RandomKey(NamedTuple):
    """A micro-batch's position in a run. What is drawn for it depends on nothing else."""

    seed: int
    step: int
    first: int  # the position of its first sample in the global batch

    def rand(self, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
        """Numbers in [0, 1), each row those of one sample. `name` sets them apart from others."""
        skip = self.first * math.prod(shape[1:])
        values = uniform(keyed_seed("stream", name), self, skip, tuple(shape))
        return upload((np.floor(values * 2**24) / 2**24).astype(np.float32), device)  # never 1

    def fork(self, name: str | int) -> "RandomKey":
        """For another pass over the same samples, with drop path and masks of its own."""
        return self._replace(seed=keyed_seed("fork", self.seed, name))


def fresh_key() -> RandomKey:
    """For a model that is used outside a run."""
    return RandomKey(int(torch.randint(2**62, (), device="cpu")), 0, 0)


_lent: list[tuple[RandomKey, int, Iterator[int]]] = []


@contextmanager
def lending(key: RandomKey, samples: int) -> Iterator[None]:
    """Lend a micro-batch's key to the models that an objective calls without one."""
    _lent.append((key, samples, itertools.count()))
    try:
        yield
    finally:
        _lent.pop()


def lent_key(samples: int) -> RandomKey | None:
    """Return a key of its own for each such call, or None outside a run."""
    if not _lent:
        return None
    key, expected, calls = _lent[-1]
    if samples != expected:
        raise UserError(
            f"The objective calls its model on {samples} images of {expected} samples, with no "
            "key, so drop path and dropout would depend on the layout. Call it once for each "
            "view, or pass it a key."
        )
    return key.fork(f"call {next(calls)}")


def uniform(stream: int, key: RandomKey, skip: int, shape: tuple[int, ...]) -> np.ndarray:
    """The step's numbers in [0, 1), from the `skip`th on. Skipping costs nothing."""
    bits = np.random.PCG64([stream, key.seed, key.step]).advance(skip)
    return np.random.Generator(bits).random(shape)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    # Pinned, because a pageable copy would make the host wait for the GPU.
    host = torch.from_numpy(np.ascontiguousarray(values))
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
