"""Inside a process on the null GPU: the other ranks, and what the driver has counted."""

import ctypes
import math
import os
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore

# How often a ring sends the largest tensor of each collective, in the limit of many ranks.
_ROUNDS = {"all_reduce": 2} | dict.fromkeys(
    [
        *("reduce", "broadcast", "all_gather_into_tensor", "all_gather_single"),
        *("reduce_scatter_tensor", "reduce_scatter_single", "all_to_all_single"),
    ],
    1,
)
_OF_THE_DRIVER = "launches", "replays", "captured", "escaped", "syncs"

_sent: Counter[str] = Counter()


def counts() -> Counter[str]:
    """Since the process began. Bytes sent are also given by collective and type."""
    driver = ctypes.CDLL("libcuda.so.1")
    counted = Counter({name: ctypes.c_long.in_dll(driver, name).value for name in _OF_THE_DRIVER})
    counted["compiled_graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    counted.update(_sent)
    return counted


def install(ranks: int) -> None:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    # cuDNN is not faked. The flash kernel is built into torch.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.enabled = False
    CachingAutotuner.bench = lambda *_, **__: 1.0  # there is nothing to time

    os.environ.update(RANK="0", WORLD_SIZE=str(ranks), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # nothing connects to it
    start, new_group = dist.init_process_group, dist.new_group

    def start_alone(*_: Any, **__: Any) -> None:
        start("fake", store=FakeStore(), rank=0, world_size=ranks)
        for module in "stage3", "partitioned_param_coordinator":  # they'd read zeros
            zero = import_module(f"deepspeed.runtime.zero.{module}")
            zero.assert_ints_same_as_other_ranks = lambda _: None

    def gather_own(gathered: list[Any], own: Any, **_: Any) -> None:
        gathered[:] = [own] * ranks

    dist.init_process_group = start_alone
    dist.new_group = lambda ranks=None, *_, **__: new_group(ranks, backend="fake")
    dist.all_gather_object = gather_own
    dist.broadcast_object_list = lambda *_, **__: None
    for name in filter(vars(dist).__contains__, _ROUNDS):
        setattr(dist, name, _counting(name))


def give_others_their_shards() -> None:
    """`gather_own` has every rank claim rank 0's spans, which don't add up to whole tensors."""
    from vitscale.optim.sharding import Sharding

    build = Sharding.__init__

    def with_the_rest(self: Sharding, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        if self.ranks > 1:
            own, others = self.spans[0], [dict[str, slice]() for _ in self.spans[1:]]
            for (name, shape), other in zip(self.shapes.items(), cycle(others)):
                other[name] = slice(own[name].stop if name in own else 0, math.prod(shape))
            self.spans = [own, *others]

    Sharding.__init__ = with_the_rest


def _counting(name: str) -> Callable[..., FakeWork]:
    kind = name.removesuffix("_single").removesuffix("_tensor").removesuffix("_into")

    def collective(*args: Any, **kwargs: Any) -> FakeWork:
        largest = max(filter(torch.is_tensor, (*args, *kwargs.values())), key=torch.numel)
        if largest.is_cuda:
            size = _ROUNDS[name] * largest.nbytes
            _sent.update({"collectives": 1, "sent": size, f"{kind} {largest.dtype}": size})
        return FakeWork()

    return collective
