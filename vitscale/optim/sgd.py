"""SGD with momentum, on torch's fused kernel."""

from collections.abc import Sequence

import torch

from vitscale.config.built_in import SgdSettings
from vitscale.optim.base import Optimizer, Update


class SGD(Optimizer):
    Settings = SgdSettings

    fused, temporaries, bytes_moved = True, 0, 28

    @property
    def state(self) -> Sequence[str]:
        return ("momentum_buffer",) if self.settings.momentum else ()

    def step(self, update: Update) -> None:
        for (lr_scale, weight_decay), tensors in update.groups.items():
            torch._fused_sgd_(
                [tensor.weight for tensor in tensors],
                [tensor.grad for tensor in tensors],
                [tensor.state[kind] for kind in self.state for tensor in tensors],
                lr=update.lr * lr_scale,
                weight_decay=weight_decay,
                momentum=self.settings.momentum,
                dampening=0.0,
                nesterov=False,
                maximize=False,
                is_first_step=False,
                grad_scale=update.grad_scale,
                found_inf=update.found_inf,
            )
