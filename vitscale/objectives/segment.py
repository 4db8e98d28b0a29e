"""Semantic segmentation by each pixel's cross-entropy, for the linear head and SETR's."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.config.built_in import SegmentSettings
from vitscale.data.labels.masks import Mask
from vitscale.data.sample import Batch
from vitscale.errors import UserError
from vitscale.model import Network, RandomKey
from vitscale.model.heads.segmentation import PixelHead
from vitscale.objectives.base import MicroBatches, Objective, Ranks, Scores
from vitscale.objectives.pixel_loss import summed_cross_entropy
from vitscale.objectives.spec import Spec


class Segment(Objective):
    """The loss is the mean over the labelled pixels of the whole global batch."""

    Settings = SegmentSettings

    needs_labels = False

    @classmethod
    def spec(cls, config: Config) -> Spec:
        if not config.model.head:
            raise UserError(
                f"The objective {config.objective.name} needs a segmentation head. Set model.head, "
                "or start from --recipe segment/linear."
            )
        return Spec(fields={"mask": Mask.of(config)})

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model, config)
        heads = 1 + self.settings.aux_weight * cast(PixelHead, model.head).auxiliary_heads
        self.untrained_loss = heads * math.log(config.model.classes)

    def prepare(self, micro_batches: MicroBatches, ranks: Ranks) -> Sequence[Tensor]:
        """Return the number of labelled pixels that the global batch has for each of its images."""
        labelled = torch.stack([self._labelled_pixels(batch) for batch, _ in micro_batches])
        mean = ranks.sum(labelled.sum()).clamp(min=1) / self.config.train.batch_size
        return [mean] * len(micro_batches)

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        head, masks = cast(PixelHead, self.model.head), batch.fields["mask"]
        logits = head.training_logits(self.model.maps_for_head(images, key), masks.shape[1:])
        main, *auxiliary = (summed_cross_entropy(each, masks, head.tuned) for each in logits)
        pixels = batch.prepared
        if pixels is None:  # Outside a training step, the batch stands alone.
            pixels = self._labelled_pixels(batch).clamp(min=1) / len(images)
        return Scores((main + self.settings.aux_weight * sum(auxiliary)) / pixels)

    def _labelled_pixels(self, batch: Batch) -> Tensor:
        return (batch.fields["mask"] < self.config.model.classes).sum()
