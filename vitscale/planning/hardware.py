"""Published figures of GPUs, and the cluster that a plan is made for."""

from typing import NamedTuple

GIB = 2**30


class Gpu(NamedTuple):
    memory_gib: float  # as CUDA reports it, rounded down
    bf16_peak: float  # dense FLOP/s
    bandwidth: float  # of its memory, in bytes/s
    link: float  # to the node's other GPUs, in bytes/s each way: NVLink, or else PCIe


GPUS = {
    "a100-40gb": Gpu(39, 312e12, 1.55e12, 300e9),
    "a100": Gpu(79, 312e12, 2.0e12, 300e9),
    "h100-pcie": Gpu(79, 756e12, 2.0e12, 64e9),
    "h100-nvl": Gpu(93, 835e12, 3.9e12, 64e9),
    "h100": Gpu(79, 989e12, 3.35e12, 450e9),
    "h200-nvl": Gpu(139, 835e12, 4.8e12, 64e9),
    "h200": Gpu(139, 989e12, 4.8e12, 450e9),
}


class Cluster(NamedTuple):
    gpu: Gpu
    gpus_per_node: int = 8
    cpus_per_gpu: int = 10
    network_gbps: float = 3200  # of all of a node's adapters together
    utilisation: float | None = None  # of the peak while kernels run, if the user knows it


def listed_gpu(device_name: str) -> Gpu | None:
    """Look up a GPU by CUDA's name for it. The table lists a variant before its plain model."""
    name = f"-{device_name.lower().replace(' ', '-')}-"
    return next((gpu for part, gpu in GPUS.items() if f"-{part}-" in name), None)


def bf16_peak(device_name: str) -> float | None:
    return gpu.bf16_peak if (gpu := listed_gpu(device_name)) else None
