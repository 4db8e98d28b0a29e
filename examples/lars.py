"""An optimiser: LARS (You et al., arXiv 1708.03888), which needs the norms of whole tensors.

vitscale pretrain --plugins examples/lars.py --optim.name lars --optim.lr 0.1 --optim.trust 0.02
python examples/lars.py    # the check
"""

import torch
from pydantic import Field, PositiveFloat

import vitscale


@vitscale.register("lars")
class Lars(vitscale.Optimizer):
    class Settings(vitscale.Section):
        momentum: float = Field(0.9, ge=0, lt=1)
        """The decay of the updates' running sum."""
        trust: PositiveFloat = 0.001
        """A tensor's step, as a fraction of its norm, at a learning rate of 1."""

    state = ("momentum_buffer",)

    def step(self, update):
        # Each tensor is this rank's shard of a parameter: flat, and possibly empty.
        squares = [[t.weight.square().sum(), t.grad.square().sum()] for t in update.tensors]
        norms = update.sharding.sum(torch.stack([torch.stack(pair) for pair in squares])).sqrt()

        for tensor, (of_weight, of_grad) in zip(update.tensors, norms, strict=True):
            direction = tensor.grad
            if decay := tensor.weight_decay:  # biases and norms have none, and get plain SGD
                ratio = self.settings.trust * of_weight / (of_grad + decay * of_weight + 1e-8)
                is_defined = (of_weight > 0) & (of_grad > 0)  # an `if` would wait for the GPU
                direction = (direction + decay * tensor.weight) * ratio.where(is_defined, 1)
            velocity = tensor.state["momentum_buffer"].mul_(self.settings.momentum).add_(direction)
            tensor.weight.sub_(velocity, alpha=update.lr * tensor.lr_scale)


if __name__ == "__main__":
    print(vitscale.check_plugin(optimizer=Lars, settings={"optim.lr": 0.3}))
