"""Optimisers that find each named tensor in ZeRO's flat shards, and never wait for the GPU."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from vitscale.config import OptimConfig
from vitscale.engine.internals import Fragment
from vitscale.engine.world import World
from vitscale.model import Network


class Treatment(NamedTuple):
    lr_scale: float
    weight_decay: float


def treatments(module: nn.Module, config: OptimConfig) -> dict[str, Treatment]:
    """By parameter name. Call it before flattening, which hides the names and the shapes."""
    model = next(inner for inner in module.modules() if isinstance(inner, Network))
    top = model.config.layers + 1
    layers = {p: model.config.layer_of(name) for name, p in model.named_parameters()}
    return {
        name: Treatment(
            config.layer_decay ** (top - layers.get(p, top)),
            config.weight_decay if name.endswith(".weight") and p.ndim > 1 else 0.0,
        )
        for name, p in module.named_parameters()
    }


@dataclass(frozen=True)
class Alike:
    """Fragments with one treatment, which one fused kernel updates."""

    treatment: Treatment
    fragments: list[Fragment]
    weights: list[Tensor]
    state: dict[str, list[Tensor]]

    @property
    def gradients(self) -> list[Tensor]:
        return [fragment.within(fragment.master.grad) for fragment in self.fragments]  # type: ignore[arg-type]


class ShardOptimizer(Optimizer, ABC):
    """DeepSpeed's groups only say what is sharded together. Settings go by a tensor's name."""

    def __init__(
        self, groups: list[list[Tensor]], treatments: dict[str, Treatment], config: OptimConfig
    ) -> None:
        super().__init__([{"params": group} for group in groups], {"lr": 0.0})
        self.config = config
        self.treatments = treatments  # in the same order on all ranks
        self.lr = 0.0
        self.sharded_over: World | None = None
        self._fragments: dict[Tensor, list[Fragment]] = {}
        self._alike: dict[tuple[int, ...], list[Alike]] = {}
        self._guard: dict[str, Any] = {"grad_scale": None, "found_inf": None}

    def bind(
        self, masters: list[Tensor], fragments: Iterable[Fragment], sharded_over: World | None
    ) -> None:
        """Call it once DeepSpeed has partitioned. Until then, its trial steps do nothing."""
        self.sharded_over = sharded_over
        for master in masters:
            # Made early, state can be restored into, and a skipped first step leaves it defined.
            self.state[master] = self._initial_state(master)
            self._fragments[master] = []
        for fragment in fragments:
            self._fragments[fragment.master].append(fragment)

    @torch.no_grad()
    def clip(self, summed_over: int) -> Tensor:
        """Have the next step average and clip the gradients, or skip if they aren't finite.

        Returns their norm. The fused kernels read both decisions on the device.
        """
        gradients = [master.grad for master in self._fragments if master.grad is not None]
        square = torch.stack(_norms(gradients)).double().square().sum()
        if self.sharded_over:
            dist.all_reduce(square)
        norm = (square.sqrt() / summed_over).float()
        scale = ((norm + 1e-6) / (self.config.clip or torch.inf)).clamp(min=1) * summed_over
        self._guard = {"grad_scale": scale, "found_inf": (~norm.isfinite()).float()}
        return norm

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """DeepSpeed calls it for all groups at once, or with one at a time left in."""
        if self._fragments:
            self.update([master for group in self.param_groups for master in group["params"]])

    @torch.no_grad()
    def update(self, masters: list[Tensor]) -> None:
        masters = [master for master in masters if master.grad is not None]
        if steps := [self.state[m]["step"] for m in masters if "step" in self.state[m]]:
            torch._foreach_add_(steps, 1)
            if (skipped := self._guard["found_inf"]) is not None:
                torch._foreach_sub_(steps, [skipped] * len(steps))
        if (key := tuple(map(id, masters))) not in self._alike:
            self._alike[key] = self._sort(masters)
        self._update(self._alike[key], masters)

    @abstractmethod
    def _initial_state(self, master: Tensor) -> dict[str, Tensor]: ...

    @abstractmethod
    def _update(self, groups: list[Alike], masters: list[Tensor]) -> None: ...

    def _sort(self, masters: list[Tensor]) -> list[Alike]:
        by_treatment = defaultdict(list)
        for fragment in (f for master in masters for f in self._fragments[master]):
            by_treatment[self.treatments[fragment.name]].append(fragment)

        def state(kind: str, fragment: Fragment) -> Tensor:
            whole = self.state[fragment.master][kind]
            return whole if kind == "step" else fragment.within(whole)

        return [
            Alike(
                treatment,
                fragments,
                [fragment.within(fragment.master) for fragment in fragments],
                {kind: [state(kind, f) for f in fragments] for kind in self.state[masters[0]]},
            )
            for treatment, fragments in by_treatment.items()
        ]


class SGD(ShardOptimizer):
    def _initial_state(self, master: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(master)} if self.config.momentum else {}

    def _update(self, groups: list[Alike], masters: list[Tensor]) -> None:
        for alike in groups:
            torch._fused_sgd_(
                alike.weights,
                alike.gradients,
                alike.state.get("momentum_buffer", []),
                lr=self.lr * alike.treatment.lr_scale,
                weight_decay=alike.treatment.weight_decay,
                momentum=self.config.momentum,
                dampening=0.0,
                nesterov=False,
                maximize=False,
                is_first_step=False,
                **self._guard,
            )


class AdamW(ShardOptimizer):
    def _initial_state(self, master: Tensor) -> dict[str, Tensor]:
        return {
            "step": torch.zeros((), device=master.device),
            "exp_avg": torch.zeros_like(master),
            "exp_avg_sq": torch.zeros_like(master),
        }

    def _update(self, groups: list[Alike], masters: list[Tensor]) -> None:
        for alike in groups:
            lr_scale, weight_decay = alike.treatment
            self._adamw(alike, alike.weights, self.lr * lr_scale, weight_decay)

    def _adamw(self, alike: Alike, targets: list[Tensor], lr: float, weight_decay: float) -> None:
        torch._fused_adamw_(
            targets,
            alike.gradients,
            alike.state["exp_avg"],
            alike.state["exp_avg_sq"],
            [],
            alike.state["step"],
            lr=lr,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            eps=self.config.eps,
            weight_decay=weight_decay,
            amsgrad=False,
            maximize=False,
            **self._guard,
        )


class Lamb(AdamW):
    """You et al., arXiv 1904.00962, as timm has it: no trust ratio where there is no decay."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._columns: dict[tuple[str, ...], Tensor] = {}

    def _update(self, groups: list[Alike], masters: list[Tensor]) -> None:
        super()._update([alike for alike in groups if not alike.treatment.weight_decay], masters)
        if not (self.config.weight_decay and masters):
            return
        fragments, weights, updates = [], [], []
        for alike in (alike for alike in groups if alike.treatment.weight_decay):
            decay = list(torch._foreach_mul(alike.weights, alike.treatment.weight_decay))
            # With a learning rate of -1, the fused kernel adds Adam's update to the decay.
            self._adamw(alike, decay, lr=-1.0, weight_decay=0.0)
            fragments += alike.fragments
            weights += alike.weights
            updates += decay

        names = tuple(fragment.name for fragment in fragments)
        ratios = self._trust_ratios(names, weights + updates, masters[0].device)
        if (skipped := self._guard["found_inf"]) is not None:
            ratios *= 1 - skipped
        for name, weight, update, ratio in zip(names, weights, updates, ratios, strict=True):
            weight.addcmul_(update, ratio, value=-self.lr * self.treatments[name].lr_scale)

    def _trust_ratios(
        self, names: tuple[str, ...], weights_and_updates: list[Tensor], device: torch.device
    ) -> Tensor:
        """Each whole tensor's weight norm over its update norm. All ranks call it together."""
        if names not in self._columns:  # once, as the host waits for an upload
            column = {name: number for number, name in enumerate(self.treatments)}
            self._columns[names] = torch.tensor([column[n] for n in names], device=device).long()
        columns = self._columns[names]
        squares = torch.zeros(2, len(self.treatments), dtype=torch.float64, device=device)
        if names:
            norms = torch.stack(_norms(weights_and_updates)).double().view(2, -1)
            squares.index_copy_(1, columns, norms.square())
        if world := self.sharded_over:  # offloaded masters are on the host, out of NCCL's reach
            dist.all_reduce(squares, group=world.host_group if squares.is_cpu else None)
        weight, update = squares.index_select(1, columns).sqrt()
        return torch.where((weight > 0) & (update > 0), weight / update, 1).float()


OPTIMIZERS = {"adamw": AdamW, "sgd": SGD, "lamb": Lamb}


def _norms(flat: list[Tensor]) -> list[Tensor]:
    if flat[0].is_cuda:
        return list(torch._foreach_norm(flat))
    # The host's `norm` is off by 1e-3 on a large tensor. Its `sum` adds in a tree.
    return [tensor.square().sum().sqrt() for tensor in flat]
