"""The interface of a head that takes the classifier's place, such as a decoder of masks."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from vitscale.config import ModelConfig
from vitscale.config.model import Size
from vitscale.config.plugins import Plugin, find
from vitscale.data.sample import Geometry
from vitscale.errors import UserError
from vitscale.model.network import Compilable


class ExtraTokens(NamedTuple):
    """A head's own tokens, which go through a ViT's last blocks together with the image's."""

    tokens: Tensor  # (count, width)
    blocks: int  # They join for this many blocks.
    # Before each of those blocks, it gets the patches' map and the extra tokens as a head would.
    # It may return (batch, count, patches), with True for the patches that a token may attend to.
    before_block: Callable[[list[Tensor]], Tensor | None] | None = None


class Head(Compilable, Plugin):
    """A module from the backbone's feature maps to the model's output. Define `forward`.

    It is the model's `head`, so it is saved, loaded and fine-tuned with the model's weights.
    """

    seam = "model.head"
    objective: ClassVar[str] = "supervised"  # `vitscale evaluate` scores the model by this one.
    blocks: Sequence[int] = (-1,)  # It gets the feature maps of these blocks.
    norm = True  # Those maps first go through a ViT's final norm.
    # Fine-tuning on other classes replaces these layers, and keeps the rest. None replaces all.
    class_layers: ClassVar[tuple[str, ...] | None] = None
    failed_kernels: tuple[str, ...] = ()  # A run's self-check has ruled out these for attention.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.settings = self.settings_in(config)

    def forward(self, maps: list[Tensor], size: Size) -> Any:
        """Compute the output from maps (batch, width, rows, columns) of images of this size."""
        raise NotImplementedError

    def extra_tokens(self) -> ExtraTokens | None:
        """Return the tokens that join a ViT's last blocks, if the head has any.

        `forward` then gets the last block's map and these tokens (batch, count, width), both after
        the final norm.
        """
        return None

    def predict(self, outputs: Any, geometries: Sequence[Geometry]) -> list[Any]:
        """Turn a batch's outputs into a result for each image, which JSON must be able to hold.

        A head that doesn't define it must give logits (batch, classes).
        """
        raise NotImplementedError

    @classmethod
    def gives_logits(cls) -> bool:
        return cls.predict is Head.predict


def new_head(config: ModelConfig) -> Head:
    """Build the head that model.head names."""
    head = find("model.head", str(config.head))(config)
    if buffers := [name for name, _ in head.named_buffers()]:
        raise UserError(
            f"{type(head).__name__} has the buffer {buffers[0]}, but only a model's parameters are "
            "saved. Compute constants in `forward`, and use LayerNorm or GroupNorm for BatchNorm."
        )
    return head
