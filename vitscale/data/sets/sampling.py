"""An order in which sets or classes have other parts of an epoch than their sizes would give."""

import logging
from dataclasses import dataclass, field

import numpy as np

from vitscale.config import Config, DataConfig
from vitscale.credentials import redact_address
from vitscale.data.problems import refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.mixture import Mixture
from vitscale.data.sets.order import Order, keys_of, permute
from vitscale.errors import UserError
from vitscale.rng import keyed_seed

log = logging.getLogger(__name__)


class Quotas:
    """A group is a set or, with data.balance, a class of a set. Each has its slots in an epoch."""

    def __init__(self, samples: Dataset, data: DataConfig) -> None:
        starts = samples.source.starts if isinstance(samples.source, Mixture) else [0]
        sets = np.searchsorted(starts, samples.source_indices, side="right") - 1
        classes = np.zeros_like(sets)
        if data.balance:
            refuse(samples.label_problems)
            samples.require_one_class("data.balance")
            classes = samples.classes_of(slice(None))
        codes = sets * (width := classes.max() + 1) + classes
        groups, self.sizes = np.unique(codes, return_counts=True)
        self.members = np.argsort(codes, kind="stable")
        self.starts = self.sizes.cumsum() - self.sizes

        weights, set_of = np.array(data.weights or [1.0]), groups // width
        self.set_of = set_of
        if len(set(set_of.tolist())) < len(weights):
            raise UserError("The subset has no sample of one of the sets. Take a larger one.")
        within = self.sizes ** (1.0 - data.balance)
        parts = (weights / weights.sum())[set_of] * within / np.bincount(set_of, within)[set_of]
        self.slots = _rounded(parts * len(samples), len(samples))
        self.ends = self.slots.cumsum()

    def visits(self) -> np.ndarray:
        """How often each sample is drawn in an epoch, in the mean."""
        visits = np.empty(len(self.members))
        visits[self.members] = np.repeat(self.slots / self.sizes, self.sizes)
        return visits


def _rounded(wanted: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers with that sum, none of them 0, or its samples would never be drawn."""
    slots = np.maximum(1, np.floor(wanted)).astype(np.int64)
    while missing := total - int(slots.sum()):
        shortfall = wanted - slots if missing > 0 else np.where(slots > 1, slots - wanted, -np.inf)
        chosen = np.argsort(-shortfall, kind="stable")[: abs(missing)]
        slots[chosen[np.isfinite(shortfall[chosen])]] += np.sign(missing)
    return slots


@dataclass(frozen=True)
class WeightedOrder(Order):
    """The slots are shuffled. A group goes through all of its samples before it starts again."""

    quotas: Quotas = field(kw_only=True)

    def _shuffled(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        quotas, slots = self.quotas, super()._shuffled(epoch, positions)
        groups = np.searchsorted(quotas.ends, slots, side="right")
        draws = (epoch + 1) * quotas.slots[groups] + slots - quotas.ends[groups]
        passes, places = np.divmod(draws, quotas.sizes[groups])
        keys = keys_of(keyed_seed("group", self.seed), groups, passes)
        return quotas.members[quotas.starts[groups] + permute(places, quotas.sizes[groups], keys)]


def quotas_of(samples: Dataset, data: DataConfig) -> Quotas | None:
    return Quotas(samples, data) if data.weights or data.balance else None


def order_of(samples: Dataset, config: Config) -> Order:
    train, data = config.train, config.data
    fields = len(samples), train.batch_size, train.seed, data.run_length, config.augment.repeats
    quotas = quotas_of(samples, data)
    return WeightedOrder(*fields, quotas=quotas) if quotas else Order(*fields)


def class_frequencies(samples: Dataset, config: Config) -> np.ndarray:
    """The fraction of the drawn samples that have each of the head's classes."""
    quotas = quotas_of(samples, config.data)
    counts = samples.class_counts(quotas.visits() if quotas else None)
    return np.pad(counts, (0, config.model.classes - len(counts))) / len(samples)


def log_epoch(order: Order, data: DataConfig) -> None:
    if not isinstance(order, WeightedOrder):
        return
    quotas = order.quotas
    log.info("An epoch is %s draws, as many as there are samples.", f"{quotas.slots.sum():,}")
    for number, name in enumerate(
        map(redact_address, data.train) if data.weights else ["The data"]
    ):
        own = quotas.set_of == number
        visits = quotas.slots[own] / quotas.sizes[own]
        times = " to ".join(dict.fromkeys(f"{each:.3g}" for each in (visits.min(), visits.max())))
        log.info("  %s has %s, or %s for each sample.", name, f"{quotas.slots[own].sum():,}", times)
