"""The first weights of a Transformer's layers."""

import torch
from torch import nn


@torch.no_grad()
def initialise_layers(module: nn.Module, is_xavier: bool) -> None:
    """Every Linear and, if `is_xavier`, the patch embedding. A ResNet's layers have no bias."""
    kinds = (nn.Linear, nn.Conv2d) if is_xavier else nn.Linear
    for name, layer in module.named_modules():
        if not isinstance(layer, kinds) or layer.bias is None:
            continue
        if is_xavier:
            for kernel in layer.weight.flatten(1).chunk(3 if name.endswith("qkv") else 1):
                nn.init.xavier_uniform_(kernel)
        else:
            nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
