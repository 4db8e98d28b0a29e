"""Every kernel of a step, timed by its bytes and FLOPs alone: a lower bound, and a prediction."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

# What an H100's best kernels reach, of its published 989 TFLOP/s and 3.35 TB/s.
FLOPS, BANDWIDTH, FP8_SPEEDUP = 700e12, 3e12, 1.85

_MOVES_NOTHING = "empty|_unsafe_view|reinterpret|set_|resize|record_stream"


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
    run = CachingAutotuner.run

    def noting(kernel: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
        kernels.append(_of_triton(kernel, args))
        return run(kernel, *args, **kwargs)

    with patch.object(CachingAutotuner, "run", noting), _Aten(kernels):
        yield kernels


def _of_triton(kernel: CachingAutotuner, args: tuple[Any, ...]) -> Kernel:
    named = dict(zip(kernel.triton_meta["signature"], args, strict=False))
    points = math.prod(n for name, n in named.items() if re.fullmatch(r"(x|y|r\d_)numel", name))
    moved = 0
    for name, tensor in named.items():
        if torch.is_tensor(tensor):
            accesses = sum(f"tl.{verb}({name} " in kernel.fn.src for verb in ("load", "store"))
            moved += accesses * min(_size(tensor), points * tensor.itemsize)  # a gather reads less
    return Kernel("compiled", kernel.fn.__name__, moved)


class _Aten(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, kernels: list[Kernel]) -> None:
        super().__init__()
        self._kernels = kernels

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or the blocks would be left eager

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        if not isinstance(op, torch._ops.OpOverload):  # one that draws dropout's seeds
            return out
        name = op.overloadpacket.__name__
        given = {key: value for key, value in (kwargs or {}).items() if key != "out"}
        read, written = (args, given), args[0] if name.endswith("_") else out
        if name.endswith(("copy_", "zero_", "fill_")) or "_like" in name or "new_" in name:
            read = args[1:]
        elif name.startswith(("_fused_adam", "_fused_sgd")):  # the gradients only if it scales them
            written = args[0], args[2:4], args[1] if given.get("grad_scale") is not None else ()
        if _bytes(written) and not op.is_view and not re.search(_MOVES_NOTHING, name):
            count = flop_registry.get(op.overloadpacket)
            flops = count(*args, **given, out_val=out) if count else 0
            kind = "attention" if "attention" in name else "matmuls" if flops else "eager"
            self._kernels.append(Kernel(kind, name, _bytes(read) + _bytes(written), flops))
        return out


def _bytes(tree: Any) -> int:
    return sum(_size(leaf) for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_cuda)


def _size(tensor: torch.Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
