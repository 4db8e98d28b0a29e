"""Recall at 1, 5 and 10 between a set's images and all their captions, in both directions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.data.sample import Batch
from vitscale.data.sets.captioned import captions_of
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import UserError
from vitscale.evaluation.evaluators.base import Runner, SetEvaluator
from vitscale.model.text import unit_length
from vitscale.objectives import Scores
from vitscale.objectives.base import Ranks
from vitscale.objectives.pair_loss import pair_loss

_KS = 1, 5, 10
_DIRECTIONS = "image_to_text", "text_to_image"
_MOST_IMAGES = 200_000
_COSINES_AT_A_TIME = 2**24


class Retrieval(SetEvaluator):
    """An image scores if any of its captions is among the nearest k. A caption needs its image.

    The loss is that of the whole set as one batch, with each image's first caption.
    """

    names = "mean_recall", *(f"{direction}_r{k}" for direction in _DIRECTIONS for k in _KS)

    def __init__(self, set_name: str, dataset: Dataset, config: Config) -> None:
        super().__init__(set_name, dataset, config)
        if len(dataset) > _MOST_IMAGES:
            raise UserError(
                f"Retrieval compares each image with each caption, so it takes {_MOST_IMAGES:,} "
                f"images at most. {dataset.file_of(0)} begins a set of {len(dataset):,}."
            )

    def run(self, runner: Runner) -> dict[str, float]:
        self._runner, self._images, self._samples = runner, list[Tensor](), list[int]()
        return super().run(runner)

    def score(self, runner: Runner, batch: Batch) -> Scores:
        images = unit_length(runner.objective(batch, "embedding"))
        return Scores(images.new_zeros(len(images)), images)

    def add(self, batch: Batch, scores: Scores) -> None:
        self._images.append(scores.outputs[batch.decoded_rows])
        self._samples += [batch.samples[row] for row in batch.decoded_rows]

    def finish(self) -> Mapping[str, Any]:
        runner, device = self._runner, self.world.device
        images = torch.cat(self.gather(torch.cat(self._images).cpu())).to(device)
        own_captions = list(captions_of(self.dataset, self._samples))
        by_image = [captions for part in self.gather(own_captions) for captions in part]
        self._images = []
        if not by_image:
            return {}
        texts = runner.embed_texts(runner.text.tokenize([t for each in by_image for t in each]))
        counts = torch.tensor(list(map(len, by_image)))
        numbers = torch.arange(len(images), device=device)
        owners = torch.repeat_interleave(counts).to(device)

        scale, bias = runner.objective(runner.text.scale_and_bias)
        firsts, is_sigmoid = texts[counts.cumsum(0) - counts], self.config.text.loss == "sigmoid"
        with torch.autocast(device.type, enabled=False):
            places = (
                _places(images, numbers, texts, owners),
                _places(texts, owners, images, numbers),
            )
        recalls = [100 * (each < k).double().mean() for each in places for k in _KS]
        loss = pair_loss(images, firsts, scale, bias, is_sigmoid, Ranks()).losses.double().mean()
        scores = dict(zip(self.names, [sum(recalls) / len(recalls), *recalls], strict=True))
        return {"loss": loss, **scores}


def _places(queries: Tensor, query_ids: Tensor, keys: Tensor, key_ids: Tensor) -> Tensor:
    """Return how many keys come before each query's best key of the same id. Ties go by order."""
    places, order = [], torch.arange(len(keys), device=keys.device)
    rows = max(1, _COSINES_AT_A_TIME // len(keys))
    for part, ids in zip(queries.split(rows), query_ids.split(rows), strict=True):
        cosines = part @ keys.T
        best, at = cosines.where(ids[:, None] == key_ids, -torch.inf).max(dim=1, keepdim=True)
        ahead = ((cosines > best) | ((cosines == best) & (order < at))).sum(dim=1)
        places.append(ahead.where(cosines.isfinite().all(dim=1), len(keys) + max(_KS)))
    return torch.cat(places)
