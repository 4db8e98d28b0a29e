"""Weighted sampling, which changes the share of an epoch that each set or class gets."""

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
    """Each group's slots in an epoch. A group is a set or, with data.balance, a set's class."""

    def __init__(self, samples: Dataset, data: DataConfig) -> None:
        starts = samples.source.starts if isinstance(samples.source, Mixture) else [0]
        self._members: np.ndarray | None = None  # Without classes, the groups lie in order.
        if data.balance:
            refuse(samples.label_problems)
            samples.require_one_class("data.balance")
            sets = np.searchsorted(starts, samples.source_indices, side="right") - 1
            classes = samples.classes_of(slice(None))
            codes = sets * (width := classes.max() + 1) + classes
            groups, self.sizes = np.unique(codes, return_counts=True)
            self._members = np.argsort(codes, kind="stable")
        else:
            bounds = starts if samples.indices is None else samples.indices.searchsorted(starts)
            sizes, width = np.diff(bounds if starts[1:] else [0, len(samples)]), 1
            groups, self.sizes = sizes.nonzero()[0], sizes[sizes > 0]
        self.starts = self.sizes.cumsum() - self.sizes

        weights, set_of = np.array(data.weights or [1.0]), groups // width
        self.set_of = set_of
        if len(set(set_of.tolist())) < len(weights):
            raise UserError("The subset has no sample of one of the sets. Take a larger one.")
        within = self.sizes ** (1.0 - data.balance)
        parts = (weights / weights.sum())[set_of] * within / np.bincount(set_of, within)[set_of]
        self.slots = _rounded(parts * len(samples), len(samples))
        self.ends = self.slots.cumsum()

    def members(self, places: np.ndarray) -> np.ndarray:
        """Return the samples at these places, in a list that holds one group after the other."""
        return places if self._members is None else self._members[places]

    def visits(self) -> np.ndarray:
        """Return how often each sample is drawn in an epoch, on average."""
        visits = np.empty(self.sizes.sum())
        visits[self.members(np.arange(len(visits)))] = np.repeat(
            self.slots / self.sizes, self.sizes
        )
        return visits


def _rounded(wanted: np.ndarray, total: int) -> np.ndarray:
    """Round to whole numbers that sum to `total`. None is 0, or its group would go unseen."""
    slots = np.maximum(1, np.floor(wanted)).astype(np.int64)
    while missing := total - int(slots.sum()):
        shortfall = wanted - slots if missing > 0 else np.where(slots > 1, slots - wanted, -np.inf)
        chosen = np.argsort(-shortfall, kind="stable")[: abs(missing)]
        slots[chosen[np.isfinite(shortfall[chosen])]] += np.sign(missing)
    return slots


@dataclass(frozen=True)
class WeightedOrder(Order):
    """Shuffles the slots. Each group goes through all its samples before it repeats one."""

    quotas: Quotas = field(kw_only=True)

    def _shuffled(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        quotas, slots = self.quotas, super()._shuffled(epoch, positions)
        groups = np.searchsorted(quotas.ends, slots, side="right")
        draws = (epoch + 1) * quotas.slots[groups] + slots - quotas.ends[groups]
        passes, within = np.divmod(draws, quotas.sizes[groups])
        keys = keys_of(keyed_seed("group", self.seed), groups, passes)
        return quotas.members(quotas.starts[groups] + permute(within, quotas.sizes[groups], keys))


def quotas_of(samples: Dataset, data: DataConfig) -> Quotas | None:
    return Quotas(samples, data) if data.weights or data.balance else None


def order_of(samples: Dataset, config: Config) -> Order:
    train, data = config.train, config.data
    fields = len(samples), train.batch_size, train.seed, data.run_length, config.augment.repeats
    quotas = quotas_of(samples, data)
    return WeightedOrder(*fields, quotas=quotas) if quotas else Order(*fields)


def class_frequencies(samples: Dataset, config: Config) -> np.ndarray:
    """Return the fraction of the drawn samples that have each of the head's classes."""
    quotas = quotas_of(samples, config.data)
    counts = samples.class_counts(quotas.visits() if quotas else None)
    return np.pad(counts, (0, config.model.classes - len(counts))) / len(samples)


def log_epoch(order: Order, data: DataConfig) -> None:
    if not isinstance(order, WeightedOrder):
        return
    quotas = order.quotas
    log.info("An epoch is %s draws, as many as there are samples.", f"{quotas.slots.sum():,}")
    names = map(redact_address, data.train) if data.weights else ["The data"]
    for number, name in enumerate(names):
        slots = quotas.slots[quotas.set_of == number]
        visits = slots / quotas.sizes[quotas.set_of == number]
        times = " to ".join(dict.fromkeys([f"{visits.min():.3g}", f"{visits.max():.3g}"]))
        log.info("  %s has %s, or %s for each sample.", name, f"{slots.sum():,}", times)
