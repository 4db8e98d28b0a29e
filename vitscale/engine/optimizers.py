"""The optimiser and its parameter groups."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from vitscale.config import OptimConfig
from vitscale.engine.by_tensor import Lamb, LayerwiseAdamW, LayerwiseSGD
from vitscale.model import Network


def create_optimizer(module: nn.Module, config: OptimConfig) -> Optimizer:
    """Call it before partitioning: in stage 3 every parameter then looks one-dimensional."""
    decayed: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in module.named_parameters():
        is_kernel = name.endswith(".weight") and parameter.ndim > 1
        if parameter.requires_grad:
            (decayed if is_kernel else others).append(parameter)
    groups = [
        {"params": decayed, "weight_decay": config.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    settings: dict[str, Any] = {"betas": config.betas, "eps": config.eps}
    if config.name == "sgd":
        settings = {"momentum": config.momentum}
    if config.name == "lamb" or config.layer_decay < 1:
        kind: Any = {"lamb": Lamb, "adamw": LayerwiseAdamW, "sgd": LayerwiseSGD}[config.name]
        return kind(groups, _rate_shares(module, config.layer_decay), **settings)
    # The rate is set at each step. It starts at 0 as DeepSpeed's stage 0 in bf16 takes a trial one.
    return (SGD if config.name == "sgd" else AdamW)(groups, lr=0.0, fused=True, **settings)


def _rate_shares(module: nn.Module, layer_decay: float) -> dict[str, float]:
    model = next(inner for inner in module.modules() if isinstance(inner, Network))
    top = model.config.layers + 1
    layers = {p: model.config.layer_of(name) for name, p in model.named_parameters()}
    return {n: layer_decay ** (top - layers.get(p, top)) for n, p in module.named_parameters()}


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
