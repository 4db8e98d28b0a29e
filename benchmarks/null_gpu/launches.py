"""Watch the launches on the null GPU, with what each one reads, writes and computes.

Operations are caught in torch's dispatcher, and Triton's kernels where they are launched. A CUDA
graph keeps the launches of its capture, and gives them to the watchers at each replay.
"""

import ctypes
import inspect
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch._inductor.constant_folding import ConstantFolder
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry
from triton.runtime.jit import KernelInterface

_LAUNCHES_NOTHING = re.compile(
    "empty|_unsafe_view|reinterpret|^set_|resize|is_pinned|_fused_sdp_choice|record_function"
)
_READS_NO_INPUT = re.compile(r"(copy|zero|fill)_$|_like$|^new_")


@dataclass(frozen=True)
class Memory:
    """Where a tensor lies. Unlike the tensor, this doesn't stop the allocator from reusing it."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return all(self.shape) * self.dtype.itemsize * (1 + sum((n - 1) * s for n, s in steps))

    @property
    def size(self) -> int:
        return min(self.extent, math.prod(self.shape) * self.dtype.itemsize)

    def on_host(self) -> torch.Tensor:
        """Return a CPU tensor over the same bytes."""
        if not self.extent:
            return torch.empty(self.shape, dtype=self.dtype)
        memory = (ctypes.c_uint8 * self.extent).from_address(self.address)
        return torch.frombuffer(memory, dtype=self.dtype).as_strided(self.shape, self.strides)


class Launch(NamedTuple):
    name: str
    kind: str  # matmuls, attention, eager, compiled (any Triton kernel) or collective
    reads: list[Memory]
    writes: list[Memory]
    bytes_moved: int = 0
    flops: int = 0
    # To compute it: the operation, its arguments and its results, with a Memory for each tensor.
    call: tuple[Any, Any, Any, Any] | None = None


class Watcher:
    """Hooks that are called for all that happens on the device, inside `watching`."""

    def launched(self, launch: Launch) -> Any:
        """Handle a launch. A result other than None replaces the operation's."""

    def on_host(self, name: str, reads: list[torch.Tensor], writes: list[torch.Tensor]) -> None:
        """Handle an operation's use of CPU tensors, in a copy or on the host alone."""

    def lent(self, tensor: torch.Tensor, stream: torch.Stream) -> None:
        """Handle a call of `tensor.record_stream(stream)`."""

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Wrap an operation's CUDA code, and the calls of the hooks above."""
        yield

    @contextmanager
    def on_driver(self, is_random: bool) -> Iterator[None]:
        """Wrap the operation's CUDA code alone."""
        yield


_watchers: list[Watcher] = []
_capture: list[list[Launch]] = []  # It holds one list while a graph is captured.


@contextmanager
def watching(*watchers: Watcher) -> Iterator[None]:
    """Watch this thread, and the backward passes that it starts."""
    with ExitStack() as stack:
        if not _watchers:
            stack.enter_context(_Operations())
        _watchers.extend(watchers)
        try:
            yield
        finally:
            del _watchers[-len(watchers) :]


def tell(launch: Launch) -> Any:
    """Give a launch to the watchers, or to the graph that is being captured."""
    if _capture:
        return _capture[0].append(launch)
    with torch._C._DisableTorchDispatch():
        results = [watcher.launched(launch) for watcher in _watchers]
    return next((result for result in results if result is not None), None)


def install(interprets: bool) -> None:
    """Hook Triton and CUDA graphs. With `interprets`, a kernel runs only if a watcher runs it."""
    run, bind_grid = CachingAutotuner.run, KernelInterface.__getitem__

    def run_generated(kernel: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
        if _watchers:
            tell(_of_generated(kernel, args))
        return None if interprets else run(kernel, *args, **kwargs)

    def bind_handwritten(kernel: Any, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            # torch has some too, which are part of an operation.
            if _watchers and kernel.fn.__module__.startswith("vitscale."):
                tell(_of_handwritten(kernel, grid, args))
            if not interprets:
                bind_grid(kernel, grid)(*args, **kwargs)

        return launch

    CachingAutotuner.run, KernelInterface.__getitem__ = run_generated, bind_handwritten
    _record_graphs()
    if interprets:
        _watch_constant_folding()


def _watch_constant_folding() -> None:
    """Watch Inductor compute constants, which it does with all dispatch modes switched off."""
    fold = ConstantFolder.run

    def watched(folder: ConstantFolder) -> Any:
        with _Operations():
            return fold(folder)

    ConstantFolder.run = watched


def _record_graphs() -> None:
    graph_class, stack = torch.cuda.CUDAGraph, ExitStack()
    begin, end, replay = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        graph.launches = []
        _capture.append(graph.launches)
        stack.enter_context(watching(Watcher()))

    def capture_end(graph: Any) -> None:
        stack.close()
        _capture.clear()
        end(graph)

    def replay_and_tell(graph: Any) -> None:
        if not _watchers:
            return replay(graph)
        with _each("on_driver", True), torch._C._DisableTorchDispatch():
            replay(graph)
        for launch in graph.launches:
            tell(launch)
        return None

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
    graph_class.replay = replay_and_tell


def _of_generated(kernel: CachingAutotuner, args: tuple[Any, ...]) -> Launch:
    named = dict(zip(kernel.triton_meta["signature"], args, strict=False))
    points = math.prod(n for name, n in named.items() if re.fullmatch(r"(x|y|r\d_)numel", name))
    tensors = {name: Memory.of(t) for name, t in named.items() if torch.is_tensor(t)}
    source = source_of(kernel)
    reads, writes = (
        [each for name, each in tensors.items() if re.search(rf"tl\.{verb}\({name} ", source)]
        for verb in ("load", "(store|atomic_add)")
    )
    # A gather reads no more than it writes.
    moved = sum(min(each.size, points * each.dtype.itemsize) for each in reads + writes)
    call = kernel, _placed(args), {}, None
    return Launch(kernel.fn.__name__, "compiled", reads, writes, moved, call=call)


def source_of(kernel: CachingAutotuner) -> str:
    """Return a kernel's source. A cached kernel has it as text; an interpreted one doesn't."""
    return getattr(kernel.fn, "src", None) or _read_source(kernel.fn.fn)


_read_source = cache(inspect.getsource)


def _of_handwritten(kernel: Any, grid: Any, args: tuple[Any, ...]) -> Launch:
    """Describe a launch of one of vitscale's kernels, whose pointers are named in_ and out_."""
    named = dict(zip(kernel.arg_names, args, strict=True))
    reads, writes = (
        _on_device([value for name, value in named.items() if name.startswith(prefix)])
        for prefix in ("in_", "out_")
    )
    moved, call = sum(each.size for each in reads + writes), (kernel, _placed(args), {}, grid)
    return Launch(f"vitscale{kernel.fn.__name__}", "compiled", reads, writes, moved, call=call)


class _Operations(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise the blocks would be left eager.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):  # It keeps the generator's state for another.
            return op(*tree_map_only(torch._ops.OpOverload, self._watched, args), **kwargs)
        if op is torch.ops.aten.contiguous.default:  # It is listed as a view, but it may copy.
            with self:
                return op.decompose(*args, **kwargs)
        name, is_idle = _described(op)
        if is_idle:
            return op(*args, **kwargs)
        given = _tensors((args, kwargs))
        if types or any(type(each) not in (torch.Tensor, torch.nn.Parameter) for each in given):
            return op(*args, **kwargs)  # The planner and the compiler trace with fake tensors.
        if op.namespace == "vitscale" and given[0].is_cuda:
            with self:
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
                return op.redispatch(keys, *args, **kwargs)
        if name == "record_stream":
            for watcher in _watchers:
                watcher.lent(*args)
            return op(*args, **kwargs)
        is_on_device = any(each.is_cuda for each in given) or _is_cuda(kwargs.get("device"))
        if not (is_on_device or any(each.is_pinned() for each in given)):
            return op(*args, **kwargs)

        with _each("launching"):
            with _each("on_driver", torch.Tag.nondeterministic_seeded in op.tags):
                out = op(*args, **kwargs)
            reads, writes = _accesses(op, args, kwargs, out)
            result = None
            if is_on_device:
                result = tell(_of_operation(op, args, kwargs, out, reads, writes))
            for watcher in _watchers:
                watcher.on_host(name, *([t for t in each if t.is_cpu] for each in (reads, writes)))
        return out if result is None else result

    def _watched(self, op: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.__torch_dispatch__(op, (), args, kwargs)


@cache
def _described(op: Any) -> tuple[str, bool]:
    """Return an operation's name, and whether it launches no kernel."""
    name = op.overloadpacket.__name__
    return name, bool(op.is_view or op.namespace == "c10d" or _LAUNCHES_NOTHING.search(name))


def _is_cuda(device: Any) -> bool:
    return device is not None and torch.device(device).type == "cuda"


def _accesses(op: Any, args: Any, kwargs: Any, out: Any) -> tuple[list[Any], list[Any]]:
    """Return the tensors that an operation reads, and those that it writes."""
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    named = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    changed = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    if name.startswith("_fused_") and "grads" in changed and named.get("grad_scale") is None:
        changed.remove("grads")
    unread = {each.name for each in arguments if each.is_out}
    if _READS_NO_INPUT.search(name) or named.get("beta") == 0:
        unread.add(arguments[0].name)
    reads = _tensors([value for key, value in named.items() if key not in unread])
    return reads, _tensors([named.get(key) for key in changed] if changed else out)


def _of_operation(op: Any, args: Any, kwargs: Any, out: Any, reads: Any, writes: Any) -> Launch:
    name = op.overloadpacket.__name__
    count = flop_registry.get(torch.ops.aten.addmm if name == "addmm_" else op.overloadpacket)
    inputs = {key: value for key, value in kwargs.items() if key != "out"}
    flops = count(*args, **inputs, out_val=out) if count else 0
    if name == "convolution_backward" and args[9] > 1:  # torch's count ignores the groups.
        grad_output, _, weight = args[:3]
        flops = 2 * grad_output.numel() * weight.shape[1:].numel() * sum(args[10][:2])
    kind = "attention" if "attention" in name else "matmuls" if flops else "eager"
    reads, writes = _on_device(reads), _on_device(writes)
    moved = sum(each.size for each in reads + writes)
    return Launch(name, kind, reads, writes, moved, flops, (op, *_placed((args, kwargs, out))))


@contextmanager
def _each(method: str, *args: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for watcher in () if _capture else _watchers:
            stack.enter_context(getattr(watcher, method)(*args))
        yield


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Map over nested dicts and lists. torch's tree_map would take longer than the operation."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_leaves(function, value) for value in tree]
    return function(tree)


def _placed(tree: Any) -> Any:
    return map_leaves(
        lambda t: Memory.of(t) if isinstance(t, torch.Tensor) and t.is_cuda else t, tree
    )


def _tensors(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_leaves(lambda leaf: isinstance(leaf, torch.Tensor) and found.append(leaf), tree)
    return found


def _on_device(tree: Any) -> list[Memory]:
    return [Memory.of(tensor) for tensor in _tensors(tree) if tensor.is_cuda and tensor.numel()]
