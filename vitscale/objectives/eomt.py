"""EoMT's training (Kerssies et al., arXiv 2503.19108): each class in a crop gets one query.

The head predicts before each of the queries' blocks and after the last, and every prediction is
matched and scored. Early in a run, a query attends only to the patches of the mask that it has just
predicted. That help fades block by block, so the trained model needs none.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import Config
from vitscale.config.built_in import EomtSettings
from vitscale.data.labels.masks import Mask
from vitscale.data.sample import Batch
from vitscale.errors import UserError
from vitscale.model import Network, RandomKey, VisionTransformer
from vitscale.model.heads.eomt import EomtHead, QueryLogits
from vitscale.objectives.base import MicroBatches, Objective, Ranks, Scores
from vitscale.objectives.matching import UNMATCHED, match
from vitscale.objectives.point_loss import PointLoss
from vitscale.objectives.spec import Spec
from vitscale.optim.base import ParamOptions
from vitscale.rng import upload

_POINTS_ACROSS = 112
_FADING_POWER = 0.9


class Targets(NamedTuple):
    """A micro-batch's classes, and the global batch's counts that divide its losses."""

    classes: Tensor  # (batch, slots): an image's classes, and then the ignored value as padding
    masks_per_image: Tensor
    query_weight_per_image: Tensor


class Eomt(Objective):
    """The loss is Mask2Former's, summed over the predictions. Ignored pixels add nothing to it."""

    Settings = EomtSettings

    needs_labels, follows_length = False, True

    @classmethod
    def spec(cls, config: Config) -> Spec:
        settings = cls.settings_in(config.objective)
        if not config.model.head:
            raise UserError(
                "The objective eomt needs its head. Set model.head to eomt, or start from --recipe "
                "segment/eomt."
            )
        for name in "mask_fading", "backbone_warmup":
            start, end = getattr(settings, name)
            if start > end:
                raise UserError(f"objective.{name} starts at {start:g}, after its end at {end:g}.")
        note, masked_until = "", settings.mask_fading[1]
        if masked_until:
            note = (
                f"Attention is masked in the first {masked_until:.0%} of training, but never in "
                "evaluation or prediction. So scores and checkpoints lag until then."
            )
            if config.eval.patience:
                raise UserError(
                    "eval.patience could end the run while the model still relies on masked "
                    "attention. Leave it unset, or set objective.mask_fading to 0,0."
                )
        return Spec(fields={"mask": Mask.of(config)}, note=note)

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model, config)
        settings, self.classes = self.settings, config.model.classes
        across = settings.points_across or min(_POINTS_ACROSS, max(2, *config.model.input_size))
        self.point_loss = PointLoss(
            self.classes, across, settings.mask_weight, settings.dice_weight
        )
        of_masks = settings.mask_weight * math.log(2) + settings.dice_weight
        of_classes = settings.class_weight * math.log(self.classes + 1)
        self.untrained_loss = (self.head.query_blocks + 1) * (of_classes + of_masks)

    @property
    def head(self) -> EomtHead:
        return cast(EomtHead, self.model.head)

    def prepare(self, micro_batches: MicroBatches, ranks: Ranks) -> Sequence[Targets]:
        masks = [batch.fields["mask"] for batch, _ in micro_batches]
        return self._targets(masks, ranks, self.config.train.batch_size)

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        masks, targets = batch.fields["mask"], batch.prepared
        if targets is None:  # Outside a training step, the batch stands alone.
            (targets,) = self._targets([masks], Ranks(), len(masks))
        masking = self.masked_fractions(key.step + 1) if self.training else []
        predictions = self._predict(images, key, masking)
        with torch.autocast(images.device.type, enabled=False):
            of_classes, of_masks = self._losses(predictions, masks, targets, key)
        metrics = {
            "class_loss": of_classes[-1],
            "mask_loss": of_masks[-1],
            "masked_attention": of_masks.new_full((), sum(masking) / self.head.query_blocks),
        }
        return Scores((of_classes + of_masks).sum(dim=0), metrics=metrics)

    def masked_fractions(self, step: int) -> list[float]:
        """Return the fraction of queries that each of their blocks masks in update number `step`.

        The blocks fade one after another, and in a run's last step all are at 0. A run with no
        masks gets an empty list.
        """
        (start, end), blocks = self.settings.mask_fading, self.head.query_blocks
        faded = blocks * _ramp(step / self.total_steps, start, end)
        left = (1 - _ramp(faded, block, block + 1) for block in range(blocks))
        return [fraction**_FADING_POWER for fraction in left] if end else []

    def param_options(self, name: str, parameter: Tensor, step: int) -> ParamOptions:
        """Warm the backbone up after the head. As in the paper, the last block has no decay."""
        options = super().param_options(name, parameter, step)
        if name.startswith("model.head."):
            return options
        depth, layer = self.config.model.depth, self.model.layer_of(name.removeprefix("model."))
        scale = self.config.optim.layer_decay ** (depth - min(max(layer, 1), depth))
        warmth = _ramp(step / self.total_steps, *self.settings.backbone_warmup)
        return options._replace(lr_scale=scale * warmth)

    def _targets(self, masks: list[Tensor], ranks: Ranks, batch_size: int) -> list[Targets]:
        queries, no_object = self.head.settings.queries, self.settings.no_object_weight
        # This stays eager. Compiled, it gives wrong classes in Triton's interpreter.
        classes = [largest_classes(each, self.classes, queries) for each in masks]
        counts = (torch.cat(classes) < self.classes).sum(dim=1)
        matched, images = ranks.sum(torch.stack([counts.sum(), (counts > 0).sum()]))
        weight = matched + no_object * (images * queries - matched)
        totals = [total.clamp(min=1) / batch_size for total in (matched, weight)]
        return [Targets(each, *totals) for each in classes]

    def _predict(self, images: Tensor, key: RandomKey, masking: list[float]) -> list[QueryLogits]:
        head = self.head
        predictions: list[QueryLogits] = []
        shape = len(images), head.query_blocks, head.settings.queries, 1
        draws = key.rand("masked queries", shape, images.device)

        def before_block(maps: list[Tensor]) -> Tensor | None:
            block = len(predictions)
            predictions.append(head.query_logits(maps))
            if not masking:
                return None
            # A block that has faded gets a mask that allows everything, so its graph stays.
            inside = head.tuned(_patches_inside)(predictions[-1].masks.detach(), *maps[0].shape[2:])
            return inside | (draws[:, block] >= masking[block])

        extra = head.extra_tokens()._replace(before_block=before_block)
        maps = cast(VisionTransformer, self.model).run_with_tokens(images, extra, key)
        return [*predictions, head.query_logits(maps)]

    def _losses(
        self, predictions: list[QueryLogits], masks: Tensor, targets: Targets, key: RandomKey
    ) -> tuple[Tensor, Tensor]:
        """Return the class losses and the mask losses, both (layers, batch)."""
        settings, device = self.settings, masks.device
        class_logits, mask_logits = (torch.stack(each) for each in zip(*predictions, strict=True))
        class_logits, is_target = class_logits.float(), targets.classes < self.classes
        slots = match(self._costs(predictions, masks, targets.classes, key), is_target)

        # UNMATCHED is the last index, and "no object" has the number of the ignored pixels.
        with_no_object = F.pad(targets.classes, (0, 1), value=self.classes)
        images = torch.arange(len(masks), device=device)[:, None]
        wanted = with_no_object[images, upload(slots, device)]
        by_query = F.cross_entropy(class_logits.flatten(0, 2), wanted.flatten(), reduction="none")
        weights = (
            torch.where(wanted < self.classes, 1, settings.no_object_weight) * is_target[:, :1]
        )
        of_classes = settings.class_weight * (by_query.view_as(wanted) * weights).sum(dim=2)

        points = self.point_loss.draw_for_loss(key, len(masks), len(predictions), device)
        of_masks = self.point_loss.of_matched(
            mask_logits, slots != UNMATCHED, wanted, masks, points, self.head.tuned
        ).sum(dim=2)
        return of_classes / targets.query_weight_per_image, of_masks / targets.masks_per_image

    @torch.no_grad()
    def _costs(
        self, predictions: list[QueryLogits], masks: Tensor, classes: Tensor, key: RandomKey
    ) -> Tensor:
        """Return the cost (layers, batch, queries, slots) of giving a query a class."""
        loss, tuned = self.point_loss, self.head.tuned
        lines = loss.draw_for_matching(key, len(masks), masks.device)
        labels = tuned(PointLoss.labels_at)(loss, masks, classes, lines)
        of_masks = [tuned(PointLoss.costs)(loss, p.masks, lines, *labels) for p in predictions]
        odds = torch.stack([each.classes for each in predictions]).float().softmax(dim=3)
        of_classes = odds.gather(3, classes[:, None].expand(*odds.shape[:3], -1))
        return torch.stack(of_masks) - self.settings.class_weight * of_classes


def largest_classes(masks: Tensor, classes: int, most: int) -> Tensor:
    """List each mask's classes (batch, slots), largest first, and pad with the value `classes`.

    If a crop has more than `most` classes, the smallest get no query.
    """
    # Counting each column apart keeps the threads from all adding to one number.
    counts = masks.new_zeros(len(masks), classes + 1, masks.shape[2], dtype=torch.int32)
    counts.scatter_add_(1, masks.long(), torch.ones_like(masks, dtype=torch.int32))
    areas, order = counts[:, :classes].sum(dim=2).sort(dim=1, descending=True, stable=True)
    return order.where(areas > 0, classes)[:, :most].contiguous()


def _patches_inside(mask_logits: Tensor, rows: int, columns: int) -> Tensor:
    """Return which patches lie inside each query's mask (batch, queries, patches)."""
    return F.interpolate(mask_logits.float(), (rows, columns), mode="bilinear").flatten(2) > 0


def _ramp(value: float, start: float, end: float) -> float:
    """Return 0 up to `start`, 1 from `end` on, and a straight line between them."""
    if value >= end:
        return 1.0
    return 0.0 if value <= start else (value - start) / (end - start)
