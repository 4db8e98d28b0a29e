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

    @property
    def classifier(self) -> Any:
        """The layer that gives the logits."""
        return self.head

    def compile_blocks(self) -> None:
        compile_blocks(self)

    def _freeze(self) -> None:
        for name, parameter in self.named_parameters():
            parameter.requires_grad = not self.config.is_frozen(name)

    def _check_size(self, images: Tensor) -> None:
        if images.shape[1:] != (expected := (3, *self.config.input_size)):
            raise UserError(f"Expected (batch, {str(expected)[1:]}, got {tuple(images.shape)}.")

    def _layers_among(self, numbers: Sequence[int]) -> list[int]:
        count = self.config.layers
        if not numbers or not all(-count <= number < count for number in numbers):
            raise UserError(f"blocks must be some of 0 to {count - 1}, not {list(numbers)}.")
        return [number % count for number in numbers]
