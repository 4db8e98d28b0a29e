"""The chance that each label is wrong, by linear probes that haven't seen it.

A label is taken to be the true class or else, at some rate, any other. That rate and the probes'
temperature are fitted to the labels, and Bayes' rule then gives each one's chance.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from vitscale.data.pipeline.device import lone_device
from vitscale.errors import UserError
from vitscale.evaluation.embeddings import Embeddings, decoded_rows, require_one_model
from vitscale.evaluation.logistic import Logistic, fit_logistic

FOLDS = 5  # A class with fewer images than this isn't judged.
ROUNDS = 2  # The second is fitted without the first one's suspects.
_PENALTY, _ITERATIONS = 100.0, 100
_MOST_FITTED = 2**27  # numbers, in all the features that are held for fitting
_MOST_LOGITS = 2**24
_LEAST_RATE, _MOST_RATE = 1e-4, 0.4


class Judgement(NamedTuple):
    """A row for each image."""

    chances: Tensor  # of a wrong label, or NaN for an image that can't be judged
    likeliest: Tensor  # the class, apart from its label
    agreement: float  # This is the fraction of the labels that the probes predict.


class _Noise(NamedTuple):
    sharpness: float  # It multiplies the logits.
    rate: float

    def log_odds(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log probabilities of getting this label rightly, and of getting it wrongly."""
        logits, classes = (self.sharpness * logits).log_softmax(dim=1), logits.shape[1]
        own = logits.gather(1, labels[:, None])[:, 0]
        others = logits.scatter(1, labels[:, None], -math.inf).logsumexp(dim=1)
        return own + math.log1p(-self.rate), others + math.log(self.rate / (classes - 1))

    def chances(self, logits: Tensor, labels: Tensor) -> Tensor:
        right, wrong = self.log_odds(logits, labels)
        return (wrong - right).sigmoid()


def judge_labels(
    files: Sequence[Embeddings], on_fit: Callable[[], object] = tuple
) -> tuple[list[str], list[Judgement]]:
    """Judge the files' labels together. Return all their classes, and a judgement for each file.

    `on_fit` is called after each of the ROUNDS x FOLDS probes.
    """
    require_one_model(files)
    named = [np.array(file.label_names, object)[file.labels.numpy()] for file in files]
    for file, names in zip(files[1:], named[1:], strict=True):
        if set(named[0]).isdisjoint(names):
            raise UserError(
                f"The two sets have no class in common: {file.path.name} has {names[0]!r}, and the "
                f"other {named[0][0]!r}. Embed both with the classes' names as --data.classes."
            )
    classes = sorted({name for names in named for name in names})
    numbers_of = {name: number for number, name in enumerate(classes)}
    labels = torch.tensor([numbers_of[name] for names in named for name in names])
    is_judged = labels.bincount() >= FOLDS
    if is_judged.sum() < 2:
        raise UserError(f"Judging labels takes at least two classes of {FOLDS} images or more.")
    device, width, places = lone_device(), files[0].width, _places_in_class(labels)
    rows = max(1, _MOST_LOGITS // max(len(classes), width))

    # If not all rows fit in memory, the largest classes are cut down first.
    is_fitted = torch.zeros(len(labels), dtype=torch.bool, device=device)
    is_fitted[places.argsort(stable=True)[: _MOST_FITTED // width]] = True
    held = [(x[is_fitted[n]], n[is_fitted[n]]) for x, n in decoded_rows(files, rows, device)]
    features, numbers = (torch.cat(each) for each in zip(*held, strict=True))
    del held
    folds, labels = (places % FOLDS).to(device), labels.to(device)
    probes, noise = _fit(features, labels[numbers], folds[numbers], len(classes), rows, on_fit)

    chances, likeliest = features.new_full(labels.shape, math.nan), labels.clone()
    agrees = chances.clone()
    for features, numbers in decoded_rows(files, rows, device):
        logits, own = _unseen_logits(probes, features, folds[numbers]), labels[numbers]
        chances[numbers] = noise.chances(logits, own)
        likeliest[numbers] = logits.scatter(1, own[:, None], -math.inf).argmax(dim=1)
        agrees[numbers] = (logits.argmax(dim=1) == own).float()
    columns = chances.where(is_judged.to(device)[labels], math.nan), likeliest, agrees
    by_file = zip(*(each.cpu().split(list(map(len, named))) for each in columns), strict=True)
    return classes, [Judgement(c, likely, agree.nanmean().item()) for c, likely, agree in by_file]


def _places_in_class(labels: Tensor) -> Tensor:
    """Return for each row how many of its class come before it, in a fixed shuffled order."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    ordered, by_class = labels[shuffled].sort(stable=True)
    places = torch.arange(len(labels)) - torch.searchsorted(ordered, ordered)
    return places.scatter(0, shuffled[by_class], places)


def _fit(
    features: Tensor,
    labels: Tensor,
    folds: Tensor,
    classes: int,
    rows: int,
    on_fit: Callable[[], object],
) -> tuple[list[Logistic], _Noise]:
    """Fit a probe without each fold, and the noise to the probes' logits."""
    is_trusted, probes = torch.ones_like(labels, dtype=torch.bool), list[Logistic]()
    some = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:rows]
    for _ in range(ROUNDS):
        starts = [p.weights for p in probes] or [features.new_zeros(classes, features.shape[1] + 1)]
        probes = []
        for fold in range(FOLDS):
            chosen = ((folds != fold) & is_trusted).nonzero()[:, 0].split(rows)
            examples = partial(_examples, features, labels, chosen)
            probes.append(fit_logistic(examples, starts[fold % len(starts)], _PENALTY, _ITERATIONS))
            on_fit()
        noise = _fit_noise(_unseen_logits(probes, features[some], folds[some]), labels[some])
        parts = zip(*(each.split(rows) for each in (features, folds, labels)), strict=True)
        chances = [noise.chances(_unseen_logits(probes, x, fold), own) for x, fold, own in parts]
        is_trusted = torch.cat(chances) < 0.5
    return probes, noise


def _examples(
    features: Tensor, labels: Tensor, parts: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    return ((features[rows], labels[rows]) for rows in parts)


def _unseen_logits(probes: list[Logistic], features: Tensor, folds: Tensor) -> Tensor:
    logits = features.new_empty(len(features), len(probes[0].weights))
    for fold, probe in enumerate(probes):
        logits[folds == fold] = probe(features[folds == fold])
    return logits


def _fit_noise(logits: Tensor, labels: Tensor) -> _Noise:
    """Return the noise under which the labels are likeliest."""

    def loss(logs: np.ndarray) -> float:
        right, wrong = _Noise(*np.exp(logs).tolist()).log_odds(logits.double(), labels)
        return -torch.logaddexp(right, wrong).mean().item()

    bounds = np.log([[0.1, 20], [_LEAST_RATE, _MOST_RATE]])
    return _Noise(*np.exp(minimize(loss, np.log([1, 0.02]), bounds=bounds).x).tolist())
