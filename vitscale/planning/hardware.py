"""Published figures of GPUs."""

from typing import NamedTuple


class Gpu(NamedTuple):
    memory_gib: float  # as CUDA reports it, rounded down
    bf16_peak: float  # dense FLOP/s


GPUS = {
    "a100-40gb": Gpu(39, 312e12),
    "a100": Gpu(79, 312e12),
    "h100-pcie": Gpu(79, 756e12),
    "h100-nvl": Gpu(93, 835e12),
    "h100": Gpu(79, 989e12),
    "h200-nvl": Gpu(139, 835e12),
    "h200": Gpu(139, 989e12),
}


def bf16_peak(device_name: str) -> float | None:
    """For a name as CUDA reports it. A variant stands before its plain model in the table."""
    name = f"-{device_name.lower().replace(' ', '-')}-"
    return next((gpu.bf16_peak for part, gpu in GPUS.items() if f"-{part}-" in name), None)
