"""What all segmentation heads share, and the simplest one: a linear classifier of patches."""

from collections.abc import Sequence

from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.config.built_in import SegmentationHeadSettings
from vitscale.config.model import Size
from vitscale.errors import UserError
from vitscale.model.bilinear import resize
from vitscale.model.heads.base import Head
from vitscale.model.heads.layers import channels_last, channels_of, new_classifier


class SegmentationHead(Head):
    """A head that makes the model return a score for each pixel: (batch, classes, height, width).

    Evaluation and `predict` slide such a model over whole images.
    """

    Settings = SegmentationHeadSettings

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if config.classes < 2:
            raise UserError(
                f"The head {config.head} needs at least 2 classes, the background among them. Set "
                "model.num_classes."
            )

    @staticmethod
    def probabilities(scores: Tensor) -> Tensor:
        """Turn scores (batch, classes, height, width) into each pixel's class probabilities."""
        return scores.softmax(dim=1)

    @classmethod
    def gives_logits(cls) -> bool:
        return False


class PixelHead(SegmentationHead):
    """A head that gives logits on a coarse grid, which are then resized. Define `logits`.

    Inside it, maps are (batch, rows, columns, channels), so a Linear is a 1x1 convolution.
    """

    objective = "segment"

    def logits(self, maps: Sequence[Tensor], size: Size, auxiliary: bool) -> list[Tensor]:
        """Return the coarse logits and then, if `auxiliary`, those of the auxiliary heads."""
        raise NotImplementedError

    def forward(self, maps: list[Tensor], size: Size) -> Tensor:
        (logits,) = self.logits(channels_last(maps), size, auxiliary=False)
        return resize(logits.float(), size).permute(0, 3, 1, 2)

    def training_logits(self, maps: list[Tensor], size: Size) -> list[Tensor]:
        """Return all coarse logits. The loss resizes them, without ever holding the result."""
        return self.tuned(type(self).logits)(self, channels_last(maps), size, True)

    @property
    def auxiliary_heads(self) -> int:
        return 0


class LinearHead(PixelHead):
    """Classifies each patch of the last block, as DINOv2's linear evaluation does."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        channels, is_normed = channels_of(config, -1), config.final_norm and not config.is_resnet
        self.input_norm = nn.Identity() if is_normed else nn.LayerNorm(channels)
        self.classifier = new_classifier(nn.Linear(channels, config.classes))

    def logits(self, maps: Sequence[Tensor], size: Size, auxiliary: bool) -> list[Tensor]:
        return [self.classifier(self.input_norm(maps[0]))]
