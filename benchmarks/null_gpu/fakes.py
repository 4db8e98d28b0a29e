"""Set up a process on the null GPU: fake the other ranks, and read the driver's counts."""

import atexit
import ctypes
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from null_gpu import attention, launches

# How often a ring sends the largest tensor of each collective, in the limit of many ranks.
_ROUNDS = {"all_reduce": 2} | dict.fromkeys(
    [
        *("reduce", "broadcast", "all_gather_into_tensor", "all_gather_single"),
        *("reduce_scatter_tensor", "reduce_scatter_single", "all_to_all_single"),
    ],
    1,
)
_OF_THE_DRIVER = "launches", "replays", "captured", "escaped", "syncs"

races: Counter[str] = Counter()
_sent: Counter[str] = Counter()
_for_ever = ExitStack()


def counts() -> Counter[str]:
    """Return the counts since the process began, with the bytes sent by collective and type."""
    driver = ctypes.CDLL("libcuda.so.1")
    counted = Counter({name: ctypes.c_long.in_dll(driver, name).value for name in _OF_THE_DRIVER})
    counted["compiled_graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    counted.update(_sent)
    return counted


@contextmanager
def copying_small_tensors() -> Iterator[None]:
    """Really copy small tensors, for code that reads back from the device, as DDP does."""
    most = ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "copies")
    most.value = 2**16
    yield
    most.value = 0


def install_computing() -> None:
    """Make this process compute values, and end with an error if it has had a race."""
    from null_gpu import network, order, values

    _install_device(interprets=True)
    network.install()
    os.environ["LOCAL_RANK"] = "0"  # Each rank has a null GPU of its own.
    watcher = order.Races()
    watcher.found = races
    _for_ever.enter_context(launches.watching(values.Values(), watcher))
    atexit.register(_fail_if_raced)


def _fail_if_raced() -> None:
    for race, count in races.items():
        print(f"Race, {count} times: {race}", file=sys.stderr, flush=True)
    if races:
        os._exit(1)


def _install_device(interprets: bool) -> None:
    attention.replace_cudnn()
    launches.install(interprets)
    CachingAutotuner.bench = lambda *_, **__: 1.0  # There is nothing to time.


def install(ranks: int) -> None:
    """Make this process rank 0 of `ranks`. It counts launches, and computes nothing."""
    _install_device(interprets=False)
    os.environ.update(RANK="0", WORLD_SIZE=str(ranks), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # Nothing connects to it.
    start, new_group = dist.init_process_group, dist.new_group

    def start_alone(*_: Any, **__: Any) -> None:
        start("fake", store=FakeStore(), rank=0, world_size=ranks)
        for module in "stage3", "partitioned_param_coordinator":  # Their checks would read zeros.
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
    _reduce_ddp_in_python()


def _reduce_ddp_in_python() -> None:
    """Replace DDP's hook, which needs a result that the fake process group doesn't give."""
    build = DistributedDataParallel.__init__

    def reduce(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        dist.all_reduce(bucket.buffer())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    def with_the_hook(module: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        build(module, *args, **kwargs)
        module.register_comm_hook(None, reduce)

    DistributedDataParallel.__init__ = with_the_hook


def give_others_their_shards() -> None:
    """Give the fake ranks the rest of each tensor. By default all claim rank 0's spans."""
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
