"""For each store of a field, how its sets get their classes."""

from collections.abc import Callable
from typing import NamedTuple

from vitscale.config import Config, ModelConfig
from vitscale.data.labels.legends import Legend
from vitscale.data.sets.box_classes import match_boxes, with_box_classes
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.mask_classes import with_mask_classes
from vitscale.data.sets.mask_matching import legend_of, match_masks

Settled = tuple[Config, Dataset, Dataset | None]


class Matching(NamedTuple):
    of_run: Callable[[Config, Dataset, Dataset | None, Legend | None], Settled]
    to_model: Callable[[Dataset, Legend, bool], Dataset]


_BY_STORE = {
    "masks": Matching(with_mask_classes, match_masks),
    "boxes": Matching(with_box_classes, match_boxes),
}


def with_field_classes(
    config: Config, train: Dataset, val: Dataset | None, earlier: Legend | None
) -> Settled:
    """Fill in the model's classes from the training set's store, and match both sets to them."""
    return _BY_STORE[str(train.spec.store)].of_run(config, train, val, earlier)


def match_field(
    samples: Dataset, model: ModelConfig, names: list[str] | None, like: Dataset | None = None
) -> Dataset:
    """Match a set's store to a model's classes, as the set `like` is, or else by data.classes."""
    legend = legend_of(model, names, like)
    return _BY_STORE[str(samples.spec.store)].to_model(samples, legend, like is None)
