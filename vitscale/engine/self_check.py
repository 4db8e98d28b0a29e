"""Compare a run's tuned blocks with plain ones before its first step, on its own devices.

Each block runs on the real micro-batch, with the kernels that training will use. On a few samples,
its output and all its gradients are compared with those of eager torch in fp32. A compiled head's
gradients are compared with its eager ones. The loss is then compared with that of a pass through
plain blocks. A fast path that fails is turned off on all ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.engine.flat import Flat, Member
from vitscale.engine.head_check import gradient_fault
from vitscale.engine.world import World, same_draws
from vitscale.errors import Fault, first_line, is_out_of_memory
from vitscale.model import Block
from vitscale.model.drop_path import Kept
from vitscale.model.heads.base import Head
from vitscale.model.tuning import PLAIN, Tuning, heads_in, is_as_built, tune, tune_heads
from vitscale.objectives.base import Objective
from vitscale.store.run_folder import Fallback

_SAMPLES = 8
_MOST_LOGITS = 2**27  # Plain attention forms them all, so large images get fewer samples.
# A result may be off by a fraction of its size, plus a multiple of the plain path's own rounding
# error. The loss may be off by that fraction. Each is given without FP8, and with it.
_TOLERANCES = {False: (0.05, 3), True: (0.25, 48)}
# A gradient can be pure rounding error, as a key bias's is. So its size is taken to be at least
# this fraction of its neighbours'.
_NEIGHBOUR_FRACTION = 0.25

Results = dict[str, Tensor]


class _Finding(NamedTuple):
    remedy: Tuning
    why: str


class SelfCheck:
    def __init__(self, root: Objective, flats: list[Flat], tuning: Tuning, world: World) -> None:
        """Prepare to check the blocks of `root`, which run with `tuning`."""
        self.tuning = tuning
        self.fallbacks: list[Fallback] = []
        self._root = root
        self._world = world
        self._members = [member for flat in flats for member in flat.members]
        self._finding: _Finding | None = None
        self._seen: set[object] = set()
        self._is_conclusive = True

    def run(self, prepare: Callable[[], Any], losses: Callable[[Any], Tensor]) -> bool:
        """Check `losses(prepare())`. All ranks call it together.

        Return False if a rank's inputs were not finite, so that the check was inconclusive.
        """
        while True:
            self._finding, self._seen, self._is_conclusive = None, set(), True
            with self._replacing_blocks(self._checked), self._checking_heads():
                tuned = losses(inputs := prepare()).detach()
            tune_heads(self._root, PLAIN)
            with self._replacing_blocks(self._plain):
                plain = losses(inputs).detach()
            tune_heads(self._root, self.tuning)
            self._compare_losses(tuned, plain)
            outcomes = self._world.on_all(lambda: (self._finding, self._is_conclusive))
            found = [(rank, finding) for rank, (finding, _) in enumerate(outcomes) if finding]
            if not found:
                return all(is_conclusive for _, is_conclusive in outcomes)
            self._fall_back(*found[0])

    def _fall_back(self, rank: int, finding: _Finding) -> None:
        why = f"On rank {rank}, {finding.why}"
        if finding.remedy == self.tuning:
            raise Fault(
                f"The self-check has failed, and no plainer kernel is left to try. {why}. The "
                "device or its libraries are faulty: run `vitscale doctor` on that node."
            )
        self.fallbacks.append(Fallback(what=finding.remedy.lacks_of(self.tuning), why=why))
        self.tuning = finding.remedy
        tune(self._root, self.tuning)

    @contextmanager
    def _replacing_blocks(self, run: Callable[..., Tensor]) -> Iterator[None]:
        """Have `run` compute the blocks, and put torch's generators back afterwards."""
        device = self._world.device
        blocks = {name: m for name, m in self._root.named_modules() if is_as_built(m)}
        before = {block: vars(block).get("run") for block in blocks.values()}
        for name, block in blocks.items():
            vars(block)["run"] = partial(run, name, block)
        try:
            with same_draws(device):
                yield
        finally:
            for block, earlier_run in before.items():
                del vars(block)["run"]
                if earlier_run:
                    vars(block)["run"] = earlier_run
                tune(block, self.tuning)

    def _checked(self, name: str, block: Block, x: Tensor, **options: Any) -> Tensor:
        """Return the tuned block's output. No error may end the pass, as other ranks are in it."""
        call = _Call(block, self._members, x, options)
        if self._finding:
            return call.plain_output()
        if (key := (block, x.shape, call.trains)) in self._seen:
            return call.output(self.tuning)
        self._seen.add(key)
        if not call.can_judge():
            self._is_conclusive = False
            return call.plain_output()
        if not (why := call.fault(self.tuning)):
            return call.last_output
        self._finding = _Finding(_remedy(call, self.tuning), f"{name} {why}")
        return call.plain_output()

    @contextmanager
    def _checking_heads(self) -> Iterator[None]:
        heads = heads_in(self._root)
        for head in heads:
            vars(head)["tuned"] = lambda function, h=head: partial(self._checked_part, h, function)
        try:
            yield
        finally:
            for head in heads:
                del vars(head)["tuned"]

    def _checked_part(self, head: Head, function: Callable[..., Any], *inputs: Any) -> Any:
        """Call one of a head's compiled functions, and the first time check its gradients."""
        compiled, is_new = Head.tuned(head, function), function not in self._seen
        if is_new and head.runs_compiled and torch.is_grad_enabled() and not self._finding:
            self._seen.add(function)
            layers = set(head.modules())
            with _as_leaves({m.name: m for m in self._members if m.layer in layers}) as weights:
                if why := gradient_fault(function, compiled, inputs, weights):
                    self._finding = _Finding(self.tuning.plainer(), f"the head {why}")
        return compiled(*inputs)

    def _plain(self, _name: str, block: Block, x: Tensor, **options: Any) -> Tensor:
        return _Call(block, self._members, x, options).plain_output()

    def _compare_losses(self, tuned: Tensor, plain: Tensor) -> None:
        """Compare by the median, as rounding can flip a sample's target, such as a teacher's."""
        if self._finding or not self._is_conclusive or _count_not_finite(plain):
            return
        error = ((tuned - plain).abs().median() / plain.abs().mean().clamp(min=1)).item()
        if not error <= _TOLERANCES[self.tuning.fp8][0] + self._root.loss_noise:
            why = f"the loss is {tuned.mean():.4g}, but {plain.mean():.4g} on the plain path"
            self._finding = _Finding(self.tuning.plainer(), why)


def _remedy(call: "_Call", tuning: Tuning) -> Tuning:
    """Return the tuning that avoids the fault. Eager runs find it, as they need no compiling."""
    eager = Tuning(failed_attention=tuning.failed_attention)
    while call.fault(eager):
        if eager == PLAIN:
            return tuning
        eager = eager.plainer()
    if eager.failed_attention != tuning.failed_attention:
        return tuning._replace(failed_attention=eager.failed_attention)
    if tuning.fp8 and call.fault(eager._replace(fp8=True)):
        return tuning._replace(fp8=False)
    return tuning.plainer()


class _Call:
    """One call of a block, which can be repeated under any tuning. It makes no collective."""

    last_output: Tensor

    def __init__(self, block: Block, members: list[Member], x: Tensor, options: dict[str, Any]):
        self._block, self._x, self._options = block, x, options
        paths = {layer: path for path, layer in block.named_modules()}
        self._members = {f"{paths[m.layer]}.{m.attribute}": m for m in members if m.layer in paths}
        self.trains = torch.is_grad_enabled() and (x.requires_grad or bool(self._members))
        self._at_a_time = max(1, _MOST_LOGITS // (block.attn.heads * x.shape[1] ** 2))
        # Spread the samples from the first to the last, where a kernel's edge cases are.
        count = min(_SAMPLES, self._at_a_time, len(x))
        self._few = torch.linspace(0, len(x) - 1, count).round().long().to(x.device)

    def can_judge(self) -> bool:
        """Compute the plain results, and return whether they and the whole input are finite."""
        x = self._x
        shape = len(self._few), self._options["queries"] or x.shape[1], x.shape[2]
        generator = torch.Generator(x.device).manual_seed(0)
        self._direction = torch.randn(shape, generator=generator, device=x.device).to(x.dtype)
        self._rounded = self._results(PLAIN, self._few)
        with _in_fp32(self._block, x.device):
            self._exact = self._results(PLAIN, self._few, torch.float32)
        return not _count_not_finite(x, *self._rounded.values(), *self._exact.values())

    def fault(self, tuning: Tuning) -> str | None:
        """Return what is wrong with the block under this tuning, if anything."""
        try:
            results = self._results(tuning)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"raised {type(error).__name__}: {first_line(error)}"
        if _count_not_finite(self.last_output, *results.values()):
            return "gave numbers that are not finite"
        rows = [
            torch.stack([tensor.norm() for tensor in (e, self._rounded[n] - e, results[n] - e)])
            for n, e in self._exact.items()
        ]
        figures = dict(zip(self._exact, torch.stack(rows).tolist(), strict=True))
        fraction, factor = _TOLERANCES[tuning.fp8]
        # An update that LayerScale keeps small is lost in the rounding of the stream.
        stream = (self._x[self._few].float().norm() + self._direction.float().norm()).item()
        noise = 4 * torch.finfo(self._x.dtype).eps * stream
        for name, (size, rounding, off) in figures.items():
            neighbours = (figures[other][0] for other in figures if self._are_alike(name, other))
            scale = max(size, _NEIGHBOUR_FRACTION * max(neighbours))
            allowed = fraction * scale + factor * rounding + (0 if "." in name else noise)
            if not off <= allowed:
                what = name if "." not in name else f"gradient of {name}"
                return f"is off by {off / (scale or 1):.0%} in its {what}"
        return None

    def output(self, tuning: Tuning) -> Tensor:
        self._results(tuning)
        return self.last_output

    def plain_output(self) -> Tensor:
        tune(self._block, PLAIN)
        size = min(self._at_a_time, max(_SAMPLES, len(self._x) // 8))
        with torch.no_grad():
            parts = torch.arange(len(self._x), device=self._x.device).split(size)
            outputs = [self._run(self._x[rows], rows) for rows in parts]
        return torch.cat(outputs).requires_grad_(self.trains)

    def _results(
        self, tuning: Tuning, rows: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Results:
        """Run on `rows`, or on all. Return the output and gradients of the few checked samples."""
        x, few = self._x, self._few if rows is None else slice(None)
        x = (x if rows is None else x[rows]).detach().to(dtype).requires_grad_(x.requires_grad)
        tune(self._block, tuning)
        with _as_leaves(self._members) as weights:
            output = self._run(x, rows)
            self.last_output = output.detach().requires_grad_(self.trains)
            update = output.detach()[few].float() - x.detach()[few, : output.shape[1]].float()
            if not self.trains:
                return {"output": update}
            direction = torch.zeros_like(output)
            direction[few] = self._direction.to(output.dtype)
            leaves = weights | ({"input's gradient": x} if x.requires_grad else {})
            with torch.autocast(x.device.type, enabled=False):
                gradients = torch.autograd.grad(output, list(leaves.values()), direction)
        results = {name: tensor.float() for name, tensor in zip(leaves, gradients, strict=True)}
        if x.requires_grad:  # Subtract what the residual passes on, which would hide the rest.
            passed = F.pad(self._direction, (0, 0, 0, x.shape[1] - output.shape[1]))
            results["input's gradient"] = results["input's gradient"][few] - passed
        return {"output": update} | results

    def _run(self, x: Tensor, rows: Tensor | None) -> Tensor:
        options = self._options
        if rows is not None:
            options = {name: _option_for_rows(value, rows) for name, value in options.items()}
        return Block.run(self._block, x, **options)

    def _are_alike(self, name: str, other: str) -> bool:
        """Return whether both are matrices, or both vectors, of one part of the block."""
        is_same_part = name.partition(".")[0] == other.partition(".")[0]
        return is_same_part and self._exact[name].ndim == self._exact[other].ndim


def _option_for_rows(option: Any, rows: Tensor) -> Any:
    """Return a block's option for some of the samples. Dropped ones are computed, with weight 0."""
    if isinstance(option, Kept):
        slots, all_rows = option.slots[rows], torch.arange(len(rows), device=rows.device)
        return Kept(all_rows, option.scale[slots.clamp(min=0)] * (slots >= 0), all_rows)
    return option[rows] if isinstance(option, Tensor) and option.ndim == 3 else option


@contextmanager
def _shadowed(tensors: dict[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    """Have layers see these tensors in place of their attributes."""
    before = {(layer, attribute): vars(layer).get(attribute) for layer, attribute in tensors}
    for (layer, attribute), tensor in tensors.items():
        vars(layer)[attribute] = tensor
    try:
        yield
    finally:
        for (layer, attribute), original in before.items():
            del vars(layer)[attribute]
            if original is not None:
                vars(layer)[attribute] = original
        torch.clear_autocast_cache()


@contextmanager
def _as_leaves(members: dict[str, Member]) -> Iterator[Results]:
    """Stop the backward pass at the block's weights, so that no gradient reaches the engine."""
    slots = [(member.layer, member.attribute) for member in members.values()]
    leaves = [getattr(*slot).detach().requires_grad_() for slot in slots]
    with _shadowed(dict(zip(slots, leaves, strict=True))):
        yield dict(zip(members, leaves, strict=True))


@contextmanager
def _in_fp32(block: Block, device: torch.device) -> Iterator[None]:
    widened = {
        (layer, name): tensor.detach().float()
        for layer in block.modules()
        for table in (layer._parameters, layer._buffers, vars(layer))
        for name, tensor in table.items()
        if isinstance(tensor, Tensor) and tensor.dtype == torch.bfloat16 and layer is not block
    }
    with _shadowed(widened), torch.autocast(device.type, enabled=False):
        yield


def _count_not_finite(*tensors: Tensor) -> int:
    return int(sum((~tensor.isfinite()).any().int() for tensor in tensors))
