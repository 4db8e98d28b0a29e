"""Predict each kernel's time from its bytes and FLOPs alone, which gives a lower bound."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from null_gpu.launches import Launch, Watcher, watching

# What an H100's best kernels reach, of its published 989 TFLOP/s and 3.35 TB/s.
FLOPS, BANDWIDTH, FP8_SPEEDUP = 700e12, 3e12, 1.85


class Kernel(NamedTuple):
    kind: str
    name: str
    bytes_moved: int
    flops: int = 0

    @property
    def seconds(self) -> float:
        peak = FLOPS * (FP8_SPEEDUP if "scaled_mm" in self.name else 1)
        return max(self.bytes_moved / BANDWIDTH, self.flops / peak)


@contextmanager
def recording() -> Iterator[list[Kernel]]:
    kernels: list[Kernel] = []

    class Recorder(Watcher):
        def launched(self, launch: Launch) -> None:
            if launch.writes and launch.kind != "collective":
                kernels.append(Kernel(launch.kind, launch.name, launch.bytes_moved, launch.flops))

    with watching(Recorder()):
        yield kernels
