"""Stand in for NCCL when the null GPU computes: gloo moves the values, in NCCL's stream order.

A collective that the caller doesn't wait for runs on a stream of its own. That stream first waits
for the caller's, and the tensors are kept alive until the caller has waited.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from null_gpu.launches import Launch, Memory, tell

COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather_into_tensor", "all_gather_single"),
    *("reduce_scatter_tensor", "reduce_scatter_single", "all_to_all_single", "all_gather"),
)

_unfinished: set["_Work"] = set()
_stream: list[torch.cuda.Stream] = []


class _Work:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors, self._done = tensors, _stream[0].record_event()
        _unfinished.add(self)

    def wait(self) -> bool:
        torch.cuda.current_stream().wait_event(self._done)
        self._tensors = []
        _unfinished.discard(self)
        return True


def install() -> None:
    start, new_group = dist.init_process_group, dist.new_group

    def start_gloo(_backend: str = "", *args: Any, device_id: Any = None, **options: Any) -> None:
        options.pop("backend", None)
        start("gloo", *args, **options)

    dist.init_process_group = start_gloo
    dist.get_backend = lambda group=None: "nccl"  # Or DeepSpeed would copy through the host.
    dist.new_group = lambda ranks=None, **options: new_group(ranks, **options | {"backend": "gloo"})
    for name in filter(vars(dist).__contains__, COLLECTIVES):
        setattr(dist, name, _like_nccl(name, getattr(dist, name)))


def _like_nccl(name: str, on_gloo: Callable[..., Any]) -> Callable[..., Any]:
    def collective(*args: Any, **options: Any) -> Any:
        written, *read = (
            [leaf for leaf in tree_leaves(each) if torch.is_tensor(leaf)]
            for each in (*args, *options.values())
        )
        if not any(tensor.is_cuda for tensor in written):
            return on_gloo(*args, **options)
        tensors = sum(read, written)
        if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in tensors):
            raise RuntimeError(f"NCCL's {name} takes only dense tensors on the GPU.")
        is_async = options.pop("async_op", False)
        args, options = tree_map_only(
            torch.Tensor, lambda t: Memory.of(t).on_host(), (args, options)
        )
        if work := on_gloo(*args, **options):
            work.wait()

        _stream[:] = _stream or [torch.cuda.Stream()]
        if is_async:
            _stream[0].wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(_stream[0] if is_async else None):
            tell(Launch(name, "collective", *([*map(Memory.of, t)] for t in (tensors, written))))
        return _Work(tensors) if is_async else None

    return collective
