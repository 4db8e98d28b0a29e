"""Optimisers that must know where each tensor lies in ZeRO's flat partitions."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from vitscale.engine.internals import Fragment
from vitscale.engine.world import World

Group = dict[str, Any]


class ByTensor(Optimizer, ABC):
    """Each tensor has its own share of the rate. A group for each would cost two collectives."""

    found_inf: Tensor | None = None  # the Engine sets these two, and here the host waits for them
    grad_scale: Tensor | None = None

    def __init__(self, groups: list[Group], rate_shares: dict[str, float], **defaults: Any) -> None:
        super().__init__(groups, {"lr": 0.0, **defaults})
        self.rate_shares = rate_shares  # by name, in the same order on all ranks
        self.world: World | None = None
        self._fragments: defaultdict[Tensor, list[Fragment]] = defaultdict(list)
        self._is_bound = False

    def bind(self, fragments: Iterable[Fragment], sharded_over: World | None) -> None:
        """Call it once DeepSpeed has partitioned. Until then, its trial steps do nothing."""
        for fragment in fragments:
            self._fragments[fragment.master].append(fragment)
        self.world, self._is_bound = sharded_over, True

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """DeepSpeed calls it for all groups at once, or with one at a time left in."""
        if not self._is_bound or self.found_inf:
            return
        for group in self.param_groups:
            if masters := [master for master in group["params"] if master.grad is not None]:
                if self.grad_scale is not None:
                    torch._foreach_div_([master.grad for master in masters], self.grad_scale)
                self._update(group, masters, [f for m in masters for f in self._fragments[m]])

    @abstractmethod
    def _update(self, group: Group, masters: list[Tensor], parts: list[Fragment]) -> None: ...

    def _by_rate(self, group: Group, parts: list[Fragment]) -> dict[float, list[Fragment]]:
        by_rate = defaultdict(list)
        for part in parts:
            by_rate[group["lr"] * self.rate_shares[part.name]].append(part)
        return by_rate

    def _views(self, kind: str, parts: list[Fragment]) -> list[Tensor]:
        return [part.within(self._whole(kind, part.master)) for part in parts]

    def _whole(self, kind: str, master: Any) -> Tensor:
        return {"weights": master, "grad": master.grad, **self.state[master]}[kind]

    def _count_step(self, masters: list[Tensor]) -> Tensor:
        torch._foreach_add_([self.state[master]["step"] for master in masters], 1)
        return self.state[masters[0]]["step"]


class LayerwiseAdamW(ByTensor):
    def _update(self, group: Group, masters: list[Tensor], parts: list[Fragment]) -> None:
        done = self._count_step(masters) - 1
        for lr, alike in self._by_rate(group, parts).items():
            adamw(
                params=self._views("weights", alike),
                grads=self._views("grad", alike),
                exp_avgs=self._views("exp_avg", alike),
                exp_avg_sqs=self._views("exp_avg_sq", alike),
                max_exp_avg_sqs=[],
                state_steps=list(done.repeat(len(alike))),
                fused=True,
                amsgrad=False,
                maximize=False,
                lr=lr,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                weight_decay=group["weight_decay"],
            )


class LayerwiseSGD(ByTensor):
    def _update(self, group: Group, masters: list[Tensor], parts: list[Fragment]) -> None:
        for lr, alike in self._by_rate(group, parts).items():
            buffers: Any = self._views("momentum_buffer", alike) if group["momentum"] else []
            sgd(
                self._views("weights", alike),
                self._views("grad", alike),
                buffers,
                fused=True,
                nesterov=False,
                maximize=False,
                dampening=0.0,
                lr=lr,
                momentum=group["momentum"],
                weight_decay=group["weight_decay"],
            )


class Lamb(ByTensor):
    """You et al., arXiv 1904.00962, as timm has it: no trust ratio where there is no decay."""

    def _update(self, group: Group, masters: list[Tensor], parts: list[Fragment]) -> None:
        self._write_adam_updates(group, masters)
        ratios = self._trust_ratios(parts, masters[0].device) if group["weight_decay"] else {}
        if parts:
            updates = self._views("grad", parts)
            shares = [self.rate_shares[p.name] * ratios.get(p.name, 1.0) for p in parts]
            torch._foreach_mul_(updates, shares)
            torch._foreach_add_(self._views("weights", parts), updates, alpha=-group["lr"])

    def _write_adam_updates(self, group: Group, masters: list[Tensor]) -> None:
        """Over the gradients, which are spent by then, so that a step needs no more memory."""
        (beta1, beta2), step = group["betas"], int(self._count_step(masters))
        grads, means, squares = (
            [self._whole(kind, master) for master in masters]
            for kind in ("grad", "exp_avg", "exp_avg_sq")
        )
        torch._foreach_lerp_(means, grads, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)

        torch._foreach_copy_(grads, squares)
        torch._foreach_div_(grads, 1 - beta2**step)
        torch._foreach_sqrt_(grads)
        torch._foreach_add_(grads, group["eps"])
        torch._foreach_mul_(grads, 1 - beta1**step)
        torch._foreach_reciprocal_(grads)
        torch._foreach_mul_(grads, means)
        if group["weight_decay"]:
            torch._foreach_add_(grads, masters, alpha=group["weight_decay"])

    def _trust_ratios(self, parts: list[Fragment], device: torch.device) -> dict[str, float]:
        """Each whole tensor's weight norm over its update norm. All ranks call it together."""
        places = {name: place for place, name in enumerate(self.rate_shares)}
        squares = torch.zeros(2, len(places), dtype=torch.float64, device=device)
        if parts:
            views = self._views("weights", parts) + self._views("grad", parts)
            norms = torch.stack(_norms(views)).double().view(2, -1)
            squares[:, [places[part.name] for part in parts]] = norms.square()
        if self.world:  # offloaded masters are on the host, where NCCL can't reach them
            dist.all_reduce(squares, group=self.world.host_group if squares.is_cpu else None)
        weights, updates = squares.sqrt().tolist()
        pairs = zip(places, weights, updates, strict=True)
        return {name: weight / update for name, weight, update in pairs if weight and update}


def _norms(flat: list[Tensor]) -> list[Tensor]:
    if flat[0].is_cuda:
        return list(torch._foreach_norm(flat))
    # The host's `norm` is off by 1e-3 on a large tensor. Its `sum` adds in a tree.
    return [tensor.square().sum().sqrt() for tensor in flat]
