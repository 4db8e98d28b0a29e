"""What all detection heads share: the output that evaluation and `predict` need of them."""

from typing import NamedTuple

from torch import Tensor

from vitscale.config.built_in import DetectionHeadSettings
from vitscale.config.model import Size
from vitscale.model.heads.base import Head


class Detections(NamedTuple):
    """A detector's final answer for a batch. Every image has as many slots, in any order."""

    boxes: Tensor  # They are float32 (batch, slots, 4): x0, y0, x1, y1 in the input's pixels.
    scores: Tensor  # They are (batch, slots), from 0 to 1. A slot with the score 0 is empty.
    classes: Tensor  # They are int64 (batch, slots), from 0. No class stands for the background.


class DetectionHead(Head):
    """A head that makes the model return `Detections`. Define `forward`, and name the `objective`.

    Evaluation and `predict` fit each whole image into the input, and map its boxes back to the
    original. They remove no duplicates: that is the head's job. For its loss, an objective calls
    another method of the head, with the model's `maps_for_head`.
    """

    Settings = DetectionHeadSettings

    def forward(self, maps: list[Tensor], size: Size) -> Detections:
        """Detect objects in maps (batch, width, rows, columns) of inputs of this size."""
        raise NotImplementedError

    @classmethod
    def gives_logits(cls) -> bool:
        return False
