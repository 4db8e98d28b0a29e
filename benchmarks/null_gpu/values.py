"""Makes the null GPU compute. Its memory is the host's, so CPU tensors can share its bytes.

An operation first runs its CUDA code, which checks its arguments and allocates its results. Then
torch's CPU version fills those in, or for a Triton kernel the interpreter does.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions
from torch.utils._pytree import tree_leaves, tree_map_only

from null_gpu import attention, interpreter
from null_gpu.launches import Launch, Memory, Watcher, map_leaves

aten = torch.ops.aten
_ANY_SIZE = 2**62


def _scaled_mm(a: Tensor, b: Tensor, unit_a: Tensor, unit_b: Tensor, bias: Any = None, *_, **rest):
    product = (a.float() * unit_a) @ (b.float() * unit_b)
    product = product if bias is None else product + bias
    return rest["out"].copy_(product) if "out" in rest else product


_STAND_INS = attention.STAND_INS | {aten._scaled_mm: _scaled_mm}
_STAND_INS[aten._fused_rms_norm_backward] = decompositions._fused_rms_norm_backward  # no CPU kernel


class Values(Watcher):
    def __init__(self) -> None:
        interpreter.install()
        # Printing goes round the dispatcher too, and would read what was never computed.
        printed = Tensor.__repr__
        Tensor.__repr__ = lambda t, **more: printed(_on_host(_place_of(t)), **more)
        # Some copies never reach the dispatcher, such as torch.tensor's.
        self._driver_copies = ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "copies")
        self._driver_copies.value = _ANY_SIZE

    @contextmanager
    def on_driver(self, is_random: bool) -> Iterator[None]:
        """Keep CUDA's code from reading values not yet computed, and from moving the generator."""
        generator = torch.cuda.default_generators[0] if torch.cuda.is_initialized() else None
        offset = generator.get_offset() if is_random and generator else None
        self._driver_copies.value = 0
        try:
            yield
        finally:
            self._driver_copies.value = _ANY_SIZE
            if offset is not None:
                generator.set_offset(offset)

    def launched(self, launch: Launch) -> Any:
        if launch.call is None:
            return None
        op, args, kwargs, out = launch.call
        args, kwargs = map_leaves(_on_host, (args, kwargs))
        if launch.kind == "compiled":
            return interpreter.run(op, args, grid=out)
        if not op._schema.is_mutable:  # As on a GPU, bf16 is rounded only when it is stored.
            args, kwargs = map_leaves(_widened, (args, kwargs))
        is_random = torch.Tag.nondeterministic_seeded in op.tags and launch.kind != "attention"
        with _next_draw() if is_random else nullcontext(), torch.no_grad():
            results = _STAND_INS.get(op.overloadpacket, op)(*args, **kwargs)
        return None if op._schema.is_mutable else _store(results, out)


def _place_of(tensor: Tensor) -> Memory | Tensor:
    is_real = tensor.is_cuda and type(tensor) in (Tensor, torch.nn.Parameter)
    return Memory.of(tensor) if is_real else tensor


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return torch.Generator().manual_seed(value.initial_seed())
    return value.on_host() if isinstance(value, Memory) else value


def _widened(value: Any) -> Any:
    if value is torch.bfloat16:
        return torch.float32
    return value.float() if torch.is_tensor(value) and value.dtype == torch.bfloat16 else value


def _store(results: Any, out: Any) -> Any:
    """Fill in `out`. Return the results themselves if the data decide their shapes or values."""
    if isinstance(results, bool | int | float):
        return results
    pairs = zip(tree_leaves(out), tree_leaves(results), strict=False)
    pairs = [pair for pair in pairs if all(each is not None for each in pair)]
    if any(tuple(target.shape) != result.shape for target, result in pairs):
        return tree_map_only(Tensor, Tensor.cuda, results)
    for target, result in pairs:
        _on_host(target).copy_(result)
    return None


@contextmanager
def _next_draw() -> Iterator[None]:
    """Draw on the CPU, from a seed that the state of the GPU's generator decides."""
    generator = torch.cuda.default_generators[0]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        yield
