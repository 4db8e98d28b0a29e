"""A contender's memory: counting its live bytes, and leaving room for the others."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class _MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in str.split(_NAMES))


class GpuMemory:
    def live_bytes(self) -> int:
        return torch.cuda.memory_allocated()

    @contextmanager
    def holding(self, model: nn.Module) -> Iterator[None]:
        """For one turn. Between turns the GPU is another contender's."""
        on_host = {parameter: parameter.data for parameter in model.parameters()}
        torch.cuda.reset_peak_memory_stats()  # or the warm-up's tuning would count
        model.cuda()
        yield
        for parameter, data in on_host.items():
            parameter.data = data
        torch.cuda.empty_cache()


class CpuMemory:
    """glibc's malloc keeps what is freed, as CUDA's does, so nobody is timed on page faults."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.mallinfo2.restype = _MallocInfo
        self._libc.mallopt(_M_MMAP_MAX, 0)
        self._libc.mallopt(_M_TRIM_THRESHOLD, -1)

    def live_bytes(self) -> int:
        info = self._libc.mallinfo2()
        return info.uordblks + info.hblkhd

    @contextmanager
    def holding(self, model: nn.Module) -> Iterator[None]:
        """All contenders are in mid-step at once, so each gradient is dropped once it is made."""
        hooks = [p.register_post_accumulate_grad_hook(_drop_gradient) for p in model.parameters()]
        yield
        for hook in hooks:
            hook.remove()


def _drop_gradient(parameter: torch.Tensor) -> None:
    parameter.grad = None
