"""What a run, a probe or an export needs of any model."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.errors import UserError

# Logits (batch, classes); the head's input (batch, features); or (batch, tokens, width).
Output = Literal["logits", "features", "tokens"]


class Unit(nn.Module):
    """A residual block: ZeRO-3 gathers one at a time, and recomputation stays inside it."""

    compiled = False
    static_shapes = False  # its arguments must have the same shapes in every step


def compile_blocks(module: nn.Module) -> None:
    """Train through torch.compile, block by block. Equal blocks share one graph.

    A ResNet's units stay eager: they have more shapes than the compiler keeps graphs.
    """
    for unit in module.modules():
        if isinstance(unit, Unit):
            unit.compiled = True


class Network(nn.Module):
    """Called with normalised images, a DropKey or None, and `output`."""

    card: Any = None  # a loaded model's, with its preprocessing and class names

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.patch_dropout = config.patch_dropout  # a run may end it early

    @property
    def classifier(self) -> Any:
        """The layer that gives the logits."""
        return self.head

    def compile_blocks(self) -> None:
        compile_blocks(self)

    def _freeze(self) -> None:
        for name, parameter in self.named_parameters():
            parameter.requires_grad = not self.config.is_frozen(name)

    def config_for(self, images: Tensor) -> ModelConfig:
        """At these images' size, and with the patch dropout that is in force."""
        shape, patch = tuple(images.shape), 1 if self.config.is_resnet else self.config.patch_size
        if len(shape) != 4 or shape[1] != 3 or shape[2] % patch or shape[3] % patch:
            raise UserError(f"Expected (batch, 3, {patch}m, {patch}n), got {shape}.")
        if (shape[2:], self.patch_dropout) == (self.config.input_size, self.config.patch_dropout):
            return self.config
        now = {"image_size": shape[2:], "patch_dropout": self.patch_dropout}
        return self.config.model_copy(update=now)

    def _layers_among(self, numbers: Sequence[int]) -> list[int]:
        count = self.config.layers
        if not numbers or not all(-count <= number < count for number in numbers):
            raise UserError(f"blocks must be some of 0 to {count - 1}, not {list(numbers)}.")
        return [number % count for number in numbers]
