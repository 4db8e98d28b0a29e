"""Counting live bytes, and lending memory to other contenders, on a GPU or with glibc's malloc."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_PIECE = 2**20


class _MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in str.split(_NAMES))


class GpuAllocator:
    def live_bytes(self) -> int:
        return torch.cuda.memory_allocated()

    @contextmanager
    def taking_a_turn(self) -> Iterator[None]:
        yield
        torch.cuda.empty_cache()


class CpuAllocator:
    """It keeps what is freed, as CUDA's does, so that no contender is timed on page faults."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.mallinfo2.restype = _MallocInfo
        self._libc.mallopt(_M_MMAP_MAX, 0)
        self._libc.mallopt(_M_TRIM_THRESHOLD, -1)
        self._lent = 0

    def live_bytes(self) -> int:
        info = self._libc.mallinfo2()
        return info.uordblks + info.hblkhd

    @contextmanager
    def taking_a_turn(self) -> Iterator[None]:
        touched = [torch.ones(_PIECE, dtype=torch.uint8) for _ in range(self._lent // _PIECE)]
        touched.clear()
        yield
        self._lent = self._libc.mallinfo2().fordblks
        self._libc.malloc_trim(0)
