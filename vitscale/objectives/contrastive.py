"""Contrastive training on images and their captions: CLIP, SigLIP and LiT.

The loss is always that of the global batch. With one micro-step it is computed inside the forward
pass. With several, a first pass without gradients embeds them all, and each micro-batch then takes
its share of the embeddings' gradients back through the towers (Gao et al., arXiv 2101.06983).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.data.labels.captions import Captions
from vitscale.data.sample import Batch
from vitscale.model import Network, RandomKey
from vitscale.model.text import unit_length
from vitscale.objectives.base import MicroBatches, Objective, Ranks, Scores
from vitscale.objectives.pair_loss import PairLoss, pair_loss, working_bytes
from vitscale.objectives.spec import Spec, refuse_obstacles

_SCALE_BOUNDS = 0.0, math.log(100)  # CLIP's logarithm of the scale stays within these.


class Contrastive(Objective):
    needs_labels = False

    @classmethod
    def spec(cls, config: Config) -> Spec:
        model = config.model
        obstacles = {
            "text.depth 0. Give a text tower, by --recipe clip/b16 or an --init with one": (
                not config.text.depth
            ),
            "a ResNet. Choose a ViT or a hybrid as model.name": model.is_resnet,
            "augment.repeats, whose copies would be each other's negatives. Set it to 1": (
                config.augment.repeats > 1
            ),
            "a train.batch_size of 1, which has no negatives": config.train.batch_size == 1,
        }
        refuse_obstacles(config.objective.name, obstacles)
        return Spec(
            fields={"captions": Captions(config.text.context)},
            repeats_forward=True,
            batch_bytes=working_bytes(config.train.batch_size, model.embedding_size),
        )

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model, config)
        self._is_sigmoid = config.text.loss == "sigmoid"
        self._trains_images = config.model.freeze != "all"
        if not self._is_sigmoid:
            self.untrained_loss = math.log(config.train.batch_size)
            self.bounds = {"model.text.logit_scale": _SCALE_BOUNDS}

    def prepare(self, micro_batches: MicroBatches, ranks: Ranks) -> Sequence[PairLoss | Ranks]:
        """Return each micro-batch's part of the loss. A lone one gets the ranks, to compute it."""
        if len(micro_batches) == 1:
            return [ranks]
        images = [self._embed_images(batch.images, key) for batch, key in micro_batches]
        texts = [self._embed_texts(batch) for batch, _ in micro_batches]
        loss = self._loss(torch.cat(images), torch.cat(texts), ranks)
        return loss.split(list(map(len, images)))

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        is_cached = isinstance(batch.prepared, PairLoss)
        of_images = (
            self._embed_images(images, key) if self._trains_images or not is_cached else None
        )
        of_texts, loss = self._embed_texts(batch), batch.prepared
        if not is_cached:
            assert of_images is not None
            loss = self._loss(of_images, of_texts, batch.prepared or Ranks())

        # This sum has the loss's gradient for everything in it. Its value is taken out again.
        scale, bias = self.model.text.scale_and_bias()
        linear = (of_texts * loss.text_gradients).sum(dim=1)
        linear = linear + scale * loss.scale_gradients + bias * loss.bias_gradients
        if of_images is not None:
            linear = linear + (of_images * loss.image_gradients).sum(dim=1)
        metrics = {"batch_top1": 100 * loss.hits, "logit_scale": scale.detach()[0]}
        if self._is_sigmoid:
            metrics["logit_bias"] = bias.detach()[0].clone()
        return Scores(loss.losses + (linear - linear.detach()), metrics=metrics)

    def _embed_images(self, images: Tensor, key: RandomKey) -> Tensor:
        return unit_length(self.model(images, key, output="embedding"))

    def _embed_texts(self, batch: Batch) -> Tensor:
        return unit_length(self.model.text(batch.fields["captions"]))

    def _loss(self, images: Tensor, texts: Tensor, ranks: Ranks) -> PairLoss:
        scale, bias = self.model.text.scale_and_bias()
        return pair_loss(images.detach(), texts.detach(), scale, bias, self._is_sigmoid, ranks)
