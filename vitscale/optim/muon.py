"""Muon (Jordan et al., 2024) for the blocks' matrices, and AdamW for all else."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.config.built_in import MuonSettings
from vitscale.errors import UserError
from vitscale.optim.adamw import AdamW
from vitscale.optim.base import TensorShard, Update
from vitscale.optim.sharding import Shards

_COEFFICIENTS, _ITERATIONS, _EPS = (3.4445, -4.7750, 2.0315), 5, 1e-7
_MOST_AT_ONCE = 2**28  # The most elements in one batch of matrices, to bound its memory.
_IN_A_BLOCK = re.compile(r"(^|\.)blocks\.\d+\..*\.weight$")


class Muon(AdamW):
    Settings = MuonSettings

    temporaries, bytes_moved = 3, 70

    def check(self, config: Config) -> None:
        if config.model.is_resnet:
            raise UserError("Muon is for a Transformer's matrices, and a ResNet has none.")

    def flops(self, name: str, shape: tuple[int, ...]) -> float:
        if not _is_matrix(name, shape):
            return 0
        parts = self._parts(name)
        short, long = sorted((shape[0] // parts, shape[1]))
        return parts * _ITERATIONS * 2 * short**2 * (2 * long + short)

    def step(self, update: Update) -> None:
        matrices = [tensor for tensor in update.tensors if _is_matrix(tensor.name, tensor.shape)]
        directions = self._directions(update, matrices) if matrices else {}
        for (lr_scale, weight_decay), tensors in update.groups.items():
            lr = update.lr * lr_scale
            if others := [tensor for tensor in tensors if tensor.name not in directions]:
                self.adamw(update, others, [tensor.weight for tensor in others], lr, weight_decay)
            if orthogonal := [tensor for tensor in tensors if tensor.name in directions]:
                # Plain SGD's decay is decoupled, and the fused kernel can skip the step.
                weights, steps = (
                    [t.weight for t in orthogonal],
                    [directions[t.name] for t in orthogonal],
                )
                _sgd(weights, steps, [], lr * self.settings.muon_lr, weight_decay, 0, None, update)

    def _directions(self, update: Update, matrices: list[TensorShard]) -> dict[str, Tensor]:
        """Update the momenta, and return this rank's shards of their orthogonalised values."""
        lengths = [len(tensor.weight) for tensor in matrices]
        flat = matrices[0].weight.new_zeros(sum(lengths))
        directions = dict(zip((t.name for t in matrices), flat.split(lengths), strict=True))
        momentum = self.settings.muon_momentum
        if nonempty := [tensor for tensor in matrices if len(tensor.weight)]:
            # From zero, at a learning rate of -1, SGD gives the clipped gradients' momentum.
            targets, grads = [directions[t.name] for t in nonempty], [t.grad for t in nonempty]
            momenta = [tensor.state["exp_avg"] for tensor in nonempty] if momentum else []
            _sgd(targets, grads, momenta, -1.0, 0, momentum, update.grad_scale, update)
        # Scale to a running mean, which _EPS is chosen for. Only a GPU is fast in bf16.
        sent = (flat * (1 - momentum)).to(torch.bfloat16 if flat.is_cuda else flat.dtype)
        update.sharding.transform(
            self._orthogonalise_all, dict(zip(directions, sent.split(lengths), strict=True))
        )
        flat.copy_(sent)
        return directions

    def _orthogonalise_all(self, wholes: Shards) -> Shards:
        """Orthogonalise and scale whole matrices, in batches of one shape."""
        by_shape, results = defaultdict(list), dict[str, Tensor]()
        for name, whole in wholes.items():
            by_shape[self._parts(name), *whole.shape].append(name)
        for (parts, rows, columns), names in by_shape.items():
            side, count = rows // parts, max(1, _MOST_AT_ONCE // (rows * columns))
            matches_adamw = self.settings.muon_scale == "match_rms_adamw"
            scale = (
                0.2 * max(side, columns) ** 0.5 if matches_adamw else max(1, side / columns) ** 0.5
            )
            for batch in (names[start : start + count] for start in range(0, len(names), count)):
                stacked = torch.stack([wholes[name] for name in batch]).view(-1, side, columns)
                steps = (scale * orthogonalise(stacked)).reshape(-1, rows, columns)
                results |= dict(zip(batch, steps, strict=True))
        return results

    def _parts(self, name: str) -> int:
        """Return the number of stacked matrices in this weight that are treated separately."""
        return 3 if self.settings.muon_split_qkv and name.endswith("qkv.weight") else 1


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of (batch, rows, columns) near 1 by Newton-Schulz iterations."""
    a, b, c = _COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    # The norm is taken row by row first, since on a CPU that of a large tensor is off by 1e-3.
    norms = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32)
    x = x / norms.norm(dim=1, keepdim=True).clamp(min=_EPS).to(x.dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and bool(_IN_A_BLOCK.search(name))


def _sgd(
    targets: list[Tensor],
    grads: list[Tensor],
    momenta: list[Tensor],
    lr: float,
    weight_decay: float,
    momentum: float,
    grad_scale: Tensor | None,
    update: Update,
) -> None:
    torch._fused_sgd_(
        targets,
        grads,
        momenta,
        lr=lr,
        weight_decay=weight_decay,
        momentum=momentum,
        dampening=0.0,
        nesterov=bool(momentum),
        maximize=False,
        is_first_step=False,
        grad_scale=grad_scale,
        found_inf=update.found_inf,
    )
