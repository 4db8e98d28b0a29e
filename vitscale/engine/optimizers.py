"""The optimiser and its parameter groups."""

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from vitscale.config import OptimConfig


def create_optimizer(module: nn.Module, config: OptimConfig) -> Optimizer:
    """Call it before partitioning: in stage 3 every parameter then looks one-dimensional."""
    decayed: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in module.named_parameters():
        is_kernel = name.endswith(".weight") and parameter.ndim > 1
        (decayed if is_kernel else others).append(parameter)
    groups = [
        {"params": decayed, "weight_decay": config.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    # The rate is set at each step. It starts at 0 as DeepSpeed's stage 0 in bf16 takes a trial one.
    if config.name == "sgd":
        return SGD(groups, lr=0.0, momentum=config.momentum, fused=True)
    return AdamW(groups, lr=0.0, betas=config.betas, eps=config.eps, fused=True)


def initial_state(master: Tensor, config: OptimConfig) -> dict[str, Tensor]:
    """What torch would make at the first step.

    Made early, it can be restored into, and a skipped first step can't leave it undefined.
    """
    if config.name == "sgd":
        return {"momentum_buffer": torch.zeros_like(master)} if config.momentum else {}
    return {
        "step": torch.zeros((), device=master.device),
        "exp_avg": torch.zeros_like(master),
        "exp_avg_sq": torch.zeros_like(master),
    }
