"""LAMB (You et al., arXiv 1904.00962), as timm has it: no trust ratio where there is no decay."""

import torch
from torch import Tensor

from vitscale.config import OptimConfig
from vitscale.optim.adamw import AdamW
from vitscale.optim.base import TensorShard, Update, norms


class Lamb(AdamW):
    temporaries, bytes_moved = 1, 64

    def __init__(self, config: OptimConfig) -> None:
        super().__init__(config)
        self._columns: dict[tuple[TensorShard, ...], Tensor] = {}
        self.steps_by_norm = bool(config.weight_decay)

    def step(self, update: Update) -> None:
        decayed, directions = [], []
        for (lr_scale, weight_decay), tensors in update.groups.items():
            weights = [tensor.weight for tensor in tensors]
            if not weight_decay:
                self.adamw(update, tensors, weights, update.lr * lr_scale, 0.0)
                continue
            decay = list(torch._foreach_mul(weights, weight_decay))
            # With a learning rate of -1, the fused kernel adds Adam's update to the decay.
            self.adamw(update, tensors, decay, lr=-1.0, weight_decay=0.0)
            decayed += tensors
            directions += decay
        if not any(tensor.weight_decay for tensor in update.tensors):
            return
        ratios = self._trust_ratios(update, decayed, directions)
        if update.found_inf is not None:
            ratios *= 1 - update.found_inf
        for tensor, direction, ratio in zip(decayed, directions, ratios, strict=True):
            tensor.weight.addcmul_(direction, ratio, value=-update.lr * tensor.lr_scale)

    def _trust_ratios(
        self, update: Update, tensors: list[TensorShard], directions: list[Tensor]
    ) -> Tensor:
        """Return each tensor's weight norm over its update's norm, both taken over all ranks."""
        device = update.count.device
        # The indices are cached on the device, since a schedule seldom regroups the tensors.
        if (key := tuple(tensors)) not in self._columns:
            column = {tensor: number for number, tensor in enumerate(update.tensors)}
            self._columns[key] = torch.tensor([column[t] for t in tensors]).long().to(device)
        columns = self._columns[key]
        squares = torch.zeros(2, len(update.tensors), dtype=torch.float64, device=device)
        if tensors:
            shard_norms = norms([tensor.weight for tensor in tensors] + directions).view(2, -1)
            squares.index_copy_(1, columns, shard_norms.square())
        weight, direction = update.sharding.sum(squares).index_select(1, columns).sqrt()
        return torch.where((weight > 0) & (direction > 0), weight / direction, 1).float()
