"""What a rank's device can do and hold. CPU ranks share their machine."""

import resource
import time

import torch

from vitscale.launcher import memory_per_rank
from vitscale.planning.hardware import bf16_peak


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def total_memory(device: torch.device) -> int:
    """Never the free memory, which would make automatic choices differ from run to run."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return memory_per_rank()


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_flops(device: torch.device, in_bf16: bool) -> float:
    """The GPU's published bf16 peak if it is known, else the best of a few timed products."""
    if published := bf16_peak(device_name(device)):
        return published
    on_gpu = device.type == "cuda"
    size, dtype = (4096, torch.bfloat16 if in_bf16 else torch.float32) if on_gpu else (768, None)
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    timings = []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        timings.append(time.perf_counter() - start)
    return 2 * size**3 / min(timings)
