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
    """Return a well-mixed 64-bit seed that depends on `key` alone."""
    text = " ".join(map(str, key)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


# Each kind of draw has its own stream, so that draws with the same seed and step are independent.
DROP_PATH_STREAM, PATCH_STREAM, CORRUPTION_STREAM, ROPE_STREAM, BLOCK_MASK_STREAM = 1, 2, 3, 4, 5
DROPOUT_STREAM = 6


class RandomKey(NamedTuple):
    """A micro-batch's position in a run, which alone decides its random draws."""

    seed: int
    step: int
    first: int  # The position of the micro-batch's first sample in the global batch.

    def rand(self, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
        """Return numbers in [0, 1), a row for each sample. Each `name` is its own stream."""
        skip = self.first * math.prod(shape[1:])
        values = uniform(keyed_seed("stream", name), self, skip, tuple(shape))
        # Rounding down to 24 bits keeps the cast to fp32 from giving 1.
        return upload((np.floor(values * 2**24) / 2**24).astype(np.float32), device)

    def fork(self, name: str | int) -> "RandomKey":
        """Return a key for another pass over the same samples, with its own drop path and masks."""
        return self._replace(seed=keyed_seed("fork", self.seed, name))


def fresh_key() -> RandomKey:
    """Draw a key from torch's global generator, for a model that is used outside a run."""
    return RandomKey(int(torch.randint(2**62, (), device="cpu")), 0, 0)


_lent: list[tuple[RandomKey | None, int, Iterator[int]]] = []  # (key, samples, call counter)


@contextmanager
def lending(key: RandomKey | None, samples: int = 0) -> Iterator[None]:
    """Lend a micro-batch's key to the models that an objective calls without one."""
    _lent.append((key, samples, itertools.count()))
    try:
        yield
    finally:
        _lent.pop()


def lent_key(samples: int) -> RandomKey | None:
    """Return a new fork of the lent key for each call of a model, or None outside `lending`."""
    if not _lent:
        return None
    key, expected, calls = _lent[-1]
    if key is None:
        raise UserError(
            "In `prepare`, pass the model the key of the micro-batch that it is called on."
        )
    if samples != expected:
        raise UserError(
            f"The objective calls its model on {samples} images of {expected} samples, with no "
            "key, so drop path and dropout would depend on the layout. Call it once for each "
            "view, or pass it a key."
        )
    return key.fork(f"call {next(calls)}")


def uniform(stream: int, key: RandomKey, skip: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return a stream's numbers in [0, 1) for this step. Skipping the first `skip` is free."""
    bits = np.random.PCG64([stream, key.seed, key.step]).advance(skip)
    return np.random.Generator(bits).random(shape)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    # The memory is pinned, because a pageable copy would make the host wait for the GPU.
    host = torch.from_numpy(np.ascontiguousarray(values))
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
