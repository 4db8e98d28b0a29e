"""CUDA graphs: each block's kernels are recorded once, and replayed in one launch a pass.

A graph reads and writes fixed addresses. So a block's arguments are copied into static buffers,
and its weights must always be at the same place. No collective is recorded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vitscale.engine.flat import Flat, Member
from vitscale.engine.internals import is_sharded
from vitscale.engine.world import World, same_draws
from vitscale.errors import UserError, first_line
from vitscale.model import Block
from vitscale.model.drop_path import Kept
from vitscale.model.tuning import is_as_built

_TOLERANCE = 0.1  # Attention's backward pass adds in no fixed order, and bf16 magnifies that.
_SAMPLE_STRIDE = 61  # The check compares every so many elements of each gradient.


class Graph:
    """A CUDA graph of `work`. On a CPU, `work` runs again, through the same static buffers."""

    def __init__(self, work: Callable[[], Sequence[Tensor]], pool: Any) -> None:
        self._graph = torch.cuda.CUDAGraph() if pool else None
        if self._graph is None:
            self._work = work  # A GPU's graph doesn't keep it, as that would be a reference cycle.
            self.outputs = [output.clone() for output in work()]
            return
        # Other threads go on calling CUDA: the loader pins memory, and NCCL polls its events.
        capture = torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local")
        # A capture that fails would leave its own stream as the current one.
        with torch.cuda.stream(torch.cuda.current_stream()), capture:
            self.outputs = list(work())

    def replay(self) -> None:
        if self._graph is None:
            torch._foreach_copy_(self.outputs, list(self._work()))
        else:
            self._graph.replay()


class BlockCall:
    """One call of a block in the forward pass, with its static buffers and its two graphs."""

    forward_graph: Graph
    backward_graph: Graph
    output_gradient: Tensor

    def __init__(
        self,
        forward: Callable[..., Tensor],
        members: list[Member],
        x: Tensor,
        options: dict[str, Any],
        follows: bool,  # whether its input is the output of the call before it
    ) -> None:
        self.follows = follows
        self.signature = _signature(forward, x, options)
        self.x = x.new_empty(0) if follows else x.detach().clone()
        # The blocks share some tensors, such as RoPE's table, and each needs a buffer of its own.
        options = {n: v.clone() if isinstance(v, Tensor) else v for n, v in options.items()}
        self.indices = _indices(options)
        self._needs_gradient = x.requires_grad
        self._forward = partial(forward, **options)
        self._members = members
        self._leaves = [weight.detach().requires_grad_() for weight in self.weights]
        self._inputs: list[Tensor] = []
        self._output = x.new_empty(0)

    @property
    def weights(self) -> list[Tensor]:
        return [vars(member.layer)[member.attribute] for member in self._members]

    @property
    def trains(self) -> bool:
        return self._needs_gradient or bool(self._members)

    def run_forward(self) -> list[Tensor]:
        """Run the block on detached leaves, so that the backward pass stops at this block."""
        x = self.x.detach().requires_grad_(self._needs_gradient)
        with self._on_leaves(), torch.enable_grad():
            self._output = self._forward(x)
        self._inputs = [x, *self._leaves] if self._needs_gradient else list(self._leaves)
        return [self._output.detach()]

    def run_backward(self) -> Sequence[Tensor]:
        with self._on_leaves():  # Eager recomputation runs the layers again.
            return torch.autograd.grad(self._output, self._inputs, self.output_gradient)

    @contextmanager
    def _on_leaves(self) -> Iterator[None]:
        bound = self.weights
        self._bind(self._leaves)
        try:
            yield
        finally:
            self._bind(bound)
            torch.clear_autocast_cache()  # Otherwise a cast would outlive its graph.

    def _bind(self, weights: list[Tensor]) -> None:
        for member, weight in zip(self._members, weights, strict=True):
            vars(member.layer)[member.attribute] = weight


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: BlockCall, x: Tensor, *_weights: Tensor) -> Tensor:
        ctx.call = call
        _fill(call.x, x)
        call.forward_graph.replay()
        return call.forward_graph.outputs[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, ctx.call = ctx.call, None
        if call is None:  # The first pass has written over what the block saved.
            raise UserError(
                "A CUDA graph allows one backward pass through a block, and the objective makes "
                "two. Set --train.cuda_graphs false."
            )
        _fill(call.output_gradient, gradient)
        call.backward_graph.replay()
        no_gradients = [None] if ctx.needs_input_grad[1] else [None, None]
        return *no_gradients, *call.backward_graph.outputs


class BlockGraphs:
    """Records the calls of all blocks as CUDA graphs, and replays them."""

    def __init__(self, root: nn.Module, flats: list[Flat], world: World) -> None:
        self.calls: list[BlockCall] = []
        self._root = root
        self._flats = flats
        self._world = world
        self._mode: Literal["waiting", "record", "replay", "failed"] = "waiting"
        self._position = 0
        self._ends: list[Tensor] = []  # The last output of each chain of blocks, during a check.
        self._is_checking = False
        members = [member for flat in flats for member in flat.members]
        # Skip blocks that someone has changed, and those whose frozen weights DeepSpeed gathers.
        blocks: list[Any] = [inner for inner in root.modules() if is_as_built(inner)]
        for block in (b for b in blocks if not any(map(is_sharded, nn.Module.parameters(b)))):
            layers = set(block.modules())
            block_members = [member for member in members if member.layer in layers]
            vars(block)["run"] = partial(self._run, block, block.run, block_members)

    @property
    def await_capture(self) -> bool:
        return self._mode == "waiting"

    def rewind(self) -> None:
        """Start again at the first recorded call. Do this before each forward pass."""
        self._position = 0

    def discard(self) -> None:
        """Give the graphs' memory back, as when the shapes change. They can be captured anew."""
        self.calls, self._mode = [], "waiting"
        if self._world.device.type == "cuda":
            torch.cuda.empty_cache()

    def capture(self, inputs: tuple[Any, ...], autocast: Callable[[], Any]) -> str | None:
        """Record the graphs, and compare one replayed pass with an ordinary one.

        If that fails on any rank, it returns why, and all ranks run their blocks as usual.
        """
        self._mode = "record"
        ordinary = self._probe(inputs, autocast)  # This compiles and tunes the kernels too.
        failure = self._world.first_of(partial(self._try_to_capture, autocast))
        if not failure:
            for call in self.calls:  # Zero the buffers, so that a missed copy shows.
                torch._foreach_zero_([call.x, *chain(*call.indices)])
            self._mode = "replay"
            replayed = self._probe(inputs, autocast)
            failure = self._world.first_of(partial(_difference, ordinary, replayed))
        if failure:
            self.discard()
            self._mode = "failed"
        return failure

    def _try_to_capture(self, autocast: Callable[[], Any]) -> str | None:
        try:
            with same_draws(self._world.device):
                self._capture(autocast)
        except RuntimeError as error:  # Without graphs, a run needs less memory too.
            return f"the blocks can't be captured: {first_line(error)}"
        return None

    def _run(
        self,
        block: Block,
        forward: Callable[..., Tensor],
        members: list[Member],
        x: Tensor,
        **options: Any,
    ) -> Tensor:
        if self._mode in ("waiting", "failed") or not (block.training and torch.is_grad_enabled()):
            return forward(x, **options)
        follows = bool(self._ends) and x is self._ends[-1]
        if self._mode == "record":
            self.calls.append(BlockCall(forward, members, x, options, follows))
            output = forward(x, **options)
        else:
            output = self._replay(forward, x, options)
        if self._is_checking:
            if follows:
                self._ends.pop()
            self._ends.append(output)
        return output

    def _replay(self, forward: Callable[..., Tensor], x: Tensor, options: dict[str, Any]) -> Tensor:
        call = self.calls[self._position] if self._position < len(self.calls) else None
        self._position += 1
        if call is None or call.signature != _signature(forward, x, options):
            return forward(x, **options)
        for static, given in zip(call.indices, _indices(options), strict=True):
            torch._foreach_copy_(static, given)
        return _Replay.apply(call, x, *call.weights)

    def _capture(self, autocast: Callable[[], Any]) -> None:
        """Capture in the order of the replays, so that all graphs can share one memory pool."""
        pool = torch.cuda.graph_pool_handle() if self._world.device.type == "cuda" else None
        with autocast():
            for number, call in enumerate(self.calls):
                if call.follows:
                    call.x = self.calls[number - 1].forward_graph.outputs[0]
                call.forward_graph = Graph(call.run_forward, pool)
        later = None
        for call in filter(lambda call: call.trains, self.calls[::-1]):
            if later and later.follows:
                call.output_gradient = later.backward_graph.outputs[0]
            else:
                call.output_gradient = torch.zeros_like(call.forward_graph.outputs[0])
            call.backward_graph, later = Graph(call.run_backward, pool), call
        if pool:  # Whatever a capture has launched on its own stream ends before any replay.
            torch.cuda.synchronize()

    def _probe(self, inputs: tuple[Any, ...], autocast: Callable[[], Any]) -> dict[str, Tensor]:
        """Return each pass's last output, and the gradients of a random projection of those.

        The loss wouldn't do: under a head that starts at zero, the blocks' gradients are zero.
        """
        found = {}

        def note(flat: Flat, gradient: Tensor) -> None:
            found[f"the gradient of {flat.members[0].name}"] = gradient[::_SAMPLE_STRIDE].clone()

        with same_draws(self._world.device), self._checking(note):
            with autocast():
                self._root(*inputs)
            for number, end in enumerate(self._ends):
                found[f"the last block's output in pass {number}"] = end.detach().clone()
            if ends := [end for end in self._ends if end.requires_grad]:
                parameters = [flat.parameter for flat in self._flats]
                directions = list(map(torch.randn_like, ends))
                torch.autograd.grad(ends, parameters, directions, allow_unused=True)
        return found

    @contextmanager
    def _checking(self, note: Callable[[Flat, Tensor], None]) -> Iterator[None]:
        self.rewind()
        self._is_checking = True
        diversions = [flat.divert for flat in self._flats]
        for flat in self._flats:
            flat.divert = partial(note, flat)
        yield
        self._is_checking, self._ends = False, []
        for flat, divert in zip(self._flats, diversions, strict=True):
            flat.divert = divert


def _difference(ordinary: dict[str, Tensor], replayed: dict[str, Tensor]) -> str | None:
    for name, expected in ordinary.items():
        size = expected.float().norm()
        error = (replayed[name].float() - expected).norm() / size.clamp(min=1e-30)
        if size.isfinite() and not error.item() <= _TOLERANCE:
            return f"a replayed pass differs from an ordinary one by {error:.1%} in {name}"
    return None


def _indices(options: dict[str, Any]) -> list[list[Tensor]]:
    """Return the tensors of drop path, dropout and RoPE, in lists that one kernel each can copy."""
    by_type = defaultdict(list)
    for value in options.values():
        if isinstance(value, Kept):
            for tensor in value:
                by_type[tensor.dtype].append(tensor)
        elif isinstance(value, Tensor):
            by_type[value.dtype].append(value)
    return list(by_type.values())


def _signature(forward: Callable[..., Tensor], x: Tensor, options: dict[str, Any]) -> object:
    """Return what must stay the same for a recorded call to be replayed."""
    values = (value.rows if isinstance(value, Kept) else value for value in options.values())
    return forward, x.shape, x.requires_grad, [getattr(v, "shape", v) for v in values]


def _fill(static: Tensor, given: Tensor) -> None:
    if given.data_ptr() != static.data_ptr():
        static.copy_(given)
