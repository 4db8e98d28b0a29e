"""Run an optimiser of named tensors on DeepSpeed's flat shards, without waiting for the GPU."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from vitscale.engine.internals import Fragment
from vitscale.errors import UserError
from vitscale.optim.base import Optimizer, ParamOptions, TensorShard, Update, norms
from vitscale.optim.sharding import Sharding

_RESERVED_KINDS = {"weights", "ema", "step", "buffer"}


class Stepper(torch.optim.Optimizer):
    """The optimiser that DeepSpeed is given. Its groups only say what is sharded together."""

    sharding: Sharding

    def __init__(self, groups: list[list[Tensor]], optimizer: Optimizer) -> None:
        super().__init__([{"params": group} for group in groups], {"lr": 0.0})
        if taken := [kind for kind in optimizer.state if kind in _RESERVED_KINDS or "/" in kind]:
            raise UserError(f"An optimiser's state can't be called {taken[0]}. Rename it.")
        self.optimizer = optimizer
        self.lr = 0.0
        self.buffers: dict[str, Tensor] = {}
        self.bounds: Mapping[str, tuple[float, float]] = {}  # An update clamps these parameters.
        self._tensors: dict[Tensor, list[TensorShard]] = defaultdict(list)  # by master
        self._updates: dict[tuple[int, ...], Update] = {}
        self._grad_scale: Tensor | None = None
        self._found_inf: Tensor | None = None
        self._squares: dict[str, Tensor] | None = None

    def bind(
        self,
        masters: list[Tensor],
        fragments: list[Fragment],
        options_of: Callable[[str], ParamOptions],
        sharding: Sharding,
    ) -> None:
        """Set up the state, once DeepSpeed has partitioned. Until then, steps do nothing."""
        self.sharding, kinds = sharding, self.optimizer.state
        for master in masters:
            # State is made early, so that it can be restored into, and exists after a skipped step.
            self.state[master] = {kind: torch.zeros_like(master) for kind in kinds}
            self.state[master]["step"] = torch.zeros((), device=master.device)
        for part in fragments:
            name, master, shape = part.name, part.master, sharding.shapes[part.name]
            whole = {k: t.to(master.device) for k, t in self.optimizer.buffers(name, shape).items()}
            self.buffers |= {f"optim/{kind}/{name}": buffer for kind, buffer in whole.items()}
            state = {kind: part.within(self.state[master][kind]) for kind in kinds} | whole
            (lr_scale, decay), weight = options_of(name), part.within(master)
            self._tensors[master].append(
                TensorShard(
                    name, shape, part.span, lr_scale, decay, weight, state, master, part.offset
                )
            )

    def set_options(self, options_of: Callable[[str], ParamOptions]) -> None:
        """Give each tensor, by its name, a new share of the learning rate and a new decay."""
        for tensor in (tensor for tensors in self._tensors.values() for tensor in tensors):
            tensor.lr_scale, tensor.weight_decay = options_of(tensor.name)
        for update in self._updates.values():
            vars(update).pop("groups", None)

    @torch.no_grad()
    def clip(self, summed_over: int) -> Tensor:
        """Have the next step average and clip the gradients, or skip if they aren't finite.

        Returns their norm. The fused kernels read both decisions on the device.
        """
        gradients = [master.grad for master in self._tensors if master.grad is not None]
        norm = (self.sharding.sum(norms(gradients).square().sum()).sqrt() / summed_over).float()
        most = self.optimizer.config.clip or torch.inf
        self._grad_scale = ((norm + 1e-6) / most).clamp(min=1) * summed_over
        self._found_inf = (~norm.isfinite()).float()
        return norm

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the groups that DeepSpeed has left in, which are all of them or one."""
        if self._tensors:
            self.update([master for group in self.param_groups for master in group["params"]])

    def measure_next_update(self) -> None:
        self._squares = {}

    def measured_squares(self) -> dict[str, list[float]]:
        """Return each parameter's squared norms of gradient and update. All ranks call it."""
        measured, self._squares = self._squares or {}, None
        trained = {tensor.name for tensors in self._tensors.values() for tensor in tensors}
        names = [name for name in self.sharding.shapes if name in trained]
        squares = torch.stack([measured.get(name, torch.zeros(2).double()) for name in names])
        return dict(zip(names, self.sharding.sum(squares).tolist(), strict=True))

    @torch.no_grad()
    def update(self, masters: list[Tensor]) -> None:
        if masters := [master for master in masters if master.grad is not None]:
            with nullcontext() if self._squares is None else self._measuring(masters):
                self._update(masters)

    @contextmanager
    def _measuring(self, masters: list[Tensor]) -> Iterator[None]:
        """Measure an update. The old weights wait on the host, as the device may have no room."""
        tensors = [t for master in masters for t in self._tensors[master] if len(t.weight)]
        gradients = [norms([tensor.grad]) for tensor in tensors]
        before = [tensor.weight.to("cpu", copy=True) for tensor in tensors]
        yield
        assert self._squares is not None
        for tensor, gradient, old in zip(tensors, gradients, before, strict=True):
            update = norms([tensor.weight - old.to(tensor.weight.device)])
            self._squares[tensor.name] = torch.cat([gradient, update]).square().cpu()

    def _update(self, masters: list[Tensor]) -> None:
        counts, skipped = [self.state[master]["step"] for master in masters], self._found_inf
        torch._foreach_add_(counts, 1)
        if (key := tuple(map(id, masters))) not in self._updates:
            tensors = [tensor for master in masters for tensor in self._tensors[master]]
            self._updates[key] = Update(tensors, self.sharding, counts[0])
        update = self._updates[key]
        update.lr = self.lr
        if self.optimizer.fused:
            update.grad_scale, update.found_inf = self._grad_scale, skipped
            self.optimizer.step(update)
        elif skipped is None:  # DeepSpeed has clipped and checked the gradients.
            self._step_in_place(update)
        else:
            self._step_unfused(update, masters, skipped.bool())
        for tensor in update.tensors if self.bounds else ():
            if tensor.name in self.bounds:
                tensor.weight.clamp_(*self.bounds[tensor.name])
        if skipped is not None:
            torch._foreach_sub_(counts, [skipped] * len(counts))

    def _step_unfused(self, update: Update, masters: list[Tensor], skipped: Tensor) -> None:
        for gradient in (master.grad for master in masters):
            assert gradient is not None
            assert self._grad_scale is not None
            gradient.div_(self._grad_scale).masked_fill_(skipped, 0)
        state = [self.state[master][kind] for master in masters for kind in self.optimizer.state]
        with undone_if(skipped, [*masters, *state, *self.buffers.values()]):
            self._step_in_place(update)

    def _step_in_place(self, update: Update) -> None:
        """Step, and copy any state that the optimiser reassigns to where checkpoints read it."""
        saved = [dict(tensor.state) for tensor in update.tensors]
        self.optimizer.step(update)
        for tensor, before in zip(update.tensors, saved, strict=True):
            if unknown := tensor.state.keys() - before.keys():
                raise UserError(f"The optimiser must name {min(unknown)} in its state or buffers.")
            for kind in (kind for kind in before if tensor.state[kind] is not before[kind]):
                tensor.state[kind] = before[kind].copy_(tensor.state[kind])


@contextmanager
def undone_if(condition: Tensor, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Undo changes to `tensors` if `condition`. The device decides, so the host doesn't wait."""
    before = [tensor.clone() for tensor in tensors]
    yield
    for tensor, old in zip(tensors, before, strict=True):
        torch.where(condition, old, tensor, out=tensor.detach())
