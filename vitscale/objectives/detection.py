"""What the detection objectives share: a batch's objects, and their count in the whole step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import generalized_box_iou

from vitscale.config import Config
from vitscale.data.labels.boxes import Boxes
from vitscale.data.sample import Batch
from vitscale.errors import UserError
from vitscale.objectives.base import MicroBatches, Objective, Ranks
from vitscale.objectives.spec import Spec


class Objects(NamedTuple):
    """A micro-batch's labelled objects. Every image has as many slots."""

    boxes: Tensor  # (batch, slots, 4). An empty slot has a box of one pixel, so nothing is NaN.
    classes: Tensor  # (batch, slots)
    is_object: Tensor  # (batch, slots)

    @classmethod
    def of(cls, batch: Batch) -> "Objects":
        field = batch.fields["boxes"]
        return cls(
            boxes_or_pixel(field["boxes"], field["is_object"]), field["classes"], field["is_object"]
        )


class ObjectCount(NamedTuple):
    """The number of objects that divides an image's loss.

    In training it is the global batch's mean for an image. In evaluation it is (batch,).
    """

    exact: Tensor
    nonzero: Tensor  # This counts one object if there is none at all.


class Detection(Objective):
    """The base of the objectives that learn from boxes."""

    needs_labels = False
    recipe: str  # A user who has chosen the objective without its head is sent to this recipe.

    @classmethod
    def spec(cls, config: Config) -> Spec:
        if not config.model.head:
            raise UserError(
                f"The objective {config.objective.name} needs its head as model.head. Start from "
                f"--recipe {cls.recipe}."
            )
        return Spec(fields={"boxes": Boxes()})


class CountedDetection(Detection):
    """A detection objective whose loss is a mean over the objects of the whole global batch."""

    def prepare(self, micro_batches: MicroBatches, ranks: Ranks) -> Sequence[ObjectCount]:
        own = torch.stack([batch.fields["boxes"]["is_object"].sum() for batch, _ in micro_batches])
        total, images = ranks.sum(own.sum()), self.config.train.batch_size
        return [ObjectCount(total / images, total.clamp(min=1) / images)] * len(micro_batches)

    @staticmethod
    def count_for(batch: Batch) -> ObjectCount:
        """Return the step's count. In evaluation each image stands alone, and has its own."""
        if batch.prepared is not None:
            return batch.prepared
        own = batch.fields["boxes"]["is_object"].sum(dim=1)
        return ObjectCount(own, own.clamp(min=1))


def boxes_or_pixel(boxes: Tensor, is_box: Tensor) -> Tensor:
    """Put the box 0, 0, 1, 1 into each empty slot, since its area is safe to divide by."""
    return boxes.where(is_box[..., None], torch.arange(4, device=boxes.device) // 2)


def paired_giou(boxes: Tensor, others: Tensor) -> Tensor:
    """Return each box's generalised IoU with its own partner."""
    # torchvision's generalized_box_iou_loss would wait for the device.
    return generalized_box_iou(boxes[..., None, :], others[..., None, :])[..., 0, 0]
