"""AdamW, on torch's fused kernel."""

import torch
from torch import Tensor

from vitscale.config.built_in import AdamWSettings
from vitscale.optim.base import Optimizer, TensorShard, Update


class AdamW(Optimizer):
    Settings = AdamWSettings

    state = ("exp_avg", "exp_avg_sq")
    fused, temporaries, bytes_moved = True, 0, 36

    def step(self, update: Update) -> None:
        for (lr_scale, weight_decay), tensors in update.groups.items():
            weights = [tensor.weight for tensor in tensors]
            self.adamw(update, tensors, weights, update.lr * lr_scale, weight_decay)

    def adamw(
        self,
        update: Update,
        tensors: list[TensorShard],
        targets: list[Tensor],
        lr: float,
        weight_decay: float,
    ) -> None:
        """Apply one AdamW step to `targets`, with the gradients and the moments of `tensors`."""
        torch._fused_adamw_(
            targets,
            [tensor.grad for tensor in tensors],
            [tensor.state["exp_avg"] for tensor in tensors],
            [tensor.state["exp_avg_sq"] for tensor in tensors],
            [],
            [update.count] * len(tensors),
            lr=lr,
            beta1=self.settings.betas[0],
            beta2=self.settings.betas[1],
            eps=self.settings.eps,
            weight_decay=weight_decay,
            amsgrad=False,
            maximize=False,
            grad_scale=update.grad_scale,
            found_inf=update.found_inf,
        )
