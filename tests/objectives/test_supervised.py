import math

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_class_weight
from timm.loss import BinaryCrossEntropy

from tests.support.models import SMALL, images, small_model
from vitscale.config import Config
from vitscale.data.sample import Batch
from vitscale.model import RandomKey
from vitscale.objectives import create_objective
from vitscale.objectives.supervised import Supervised

LABELS = torch.tensor([0, 1, 2, 3, 4, 4])
KEY = RandomKey(0, 0, 0)


def test_mixed_cross_entropy_is_the_mix_of_the_two_losses():
    objective = Supervised(small_model(), Config(objective={"smoothing": 0.1}))
    partners, own = LABELS.view(3, 2).flip(1).flatten(), torch.linspace(0, 1, 6)
    losses, logits, *_ = objective(
        Batch([images()], LABELS, 6, partner_labels=partners, mix_weight=own), KEY
    )
    first, second = (
        F.cross_entropy(logits, labels, label_smoothing=0.1, reduction="none")
        for labels in (LABELS, partners)
    )
    torch.testing.assert_close(losses, own * first + (1 - own) * second)


def test_the_sigmoid_loss_sums_over_classes_and_starts_at_the_prior():
    objective = create_objective(Config.parse({"model": SMALL, "objective": {"loss": "sigmoid"}}))
    losses, logits, *_ = objective(Batch([images()], LABELS, 6), KEY)
    torch.testing.assert_close(logits, torch.full((6, 5), -math.log(5)))
    torch.testing.assert_close(losses, torch.full((6,), -math.log(1 / 6) - 4 * math.log(5 / 6)))


def test_bce_on_binary_targets_is_timms():
    objective = Supervised(small_model(), Config(objective={"loss": "bce"}))
    partners, own = LABELS.view(3, 2).flip(1).flatten(), torch.linspace(0, 1, 6)
    losses, logits, *_ = objective(
        Batch([images()], LABELS, 6, partner_labels=partners, mix_weight=own), KEY
    )
    mixed = own[:, None] * F.one_hot(LABELS) + (1 - own[:, None]) * F.one_hot(partners)
    expected = BinaryCrossEntropy(smoothing=0, target_threshold=0)(logits, mixed)
    torch.testing.assert_close(losses.mean(), expected)


def copy_small_model(model):
    model.load_state_dict(small_model().state_dict())


def weighted(frequencies, **sections):
    config = Config.parse({"model": SMALL} | sections)
    return create_objective(config, load=copy_small_model, class_frequencies=lambda: frequencies)


def test_class_weights_are_scikit_learns_balanced_ones_and_only_for_training():
    objective = weighted(LABELS.bincount() / 6, objective={"class_weights": 1})
    weights = compute_class_weight("balanced", classes=np.arange(5), y=LABELS.numpy())
    for is_training, each in (True, torch.from_numpy(weights).float()[LABELS]), (False, 1):
        losses, logits, *_ = objective.train(is_training)(Batch([images()], LABELS, 6), KEY)
        torch.testing.assert_close(losses, each * F.cross_entropy(logits, LABELS, reduction="none"))


def test_with_several_classes_the_positives_are_weighed_against_the_negatives():
    marks = torch.ones(6, 5).tril(-1)
    settings = {"objective": {"class_weights": 1, "loss": "bce"}, "data": {"task": "multi_label"}}
    losses, logits, *_ = weighted(marks.mean(0), **settings)(Batch([images()], marks, 6), KEY)
    theirs = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - marks).sum(0) / marks.sum(0))
    torch.testing.assert_close(losses.mean(), theirs(logits, marks))
