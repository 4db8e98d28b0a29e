import math

import torch
import torch.nn.functional as F
from timm.loss import BinaryCrossEntropy

from tests.support.models import SMALL, images, small_model
from vitscale.config import Config
from vitscale.data.device import Batch
from vitscale.model import RandomKey
from vitscale.objectives import create_objective
from vitscale.objectives.supervised import Supervised

LABELS = torch.tensor([0, 1, 2, 3, 4, 4])
KEY = RandomKey(0, 0, 0)


def test_mixed_cross_entropy_is_the_mix_of_the_two_losses():
    objective = Supervised(small_model(), Config(objective={"smoothing": 0.1}))
    partners, own = LABELS.view(3, 2).flip(1).flatten(), torch.linspace(0, 1, 6)
    losses, logits, *_ = objective(Batch(images(), LABELS, 6, partners, own), KEY)
    first, second = (
        F.cross_entropy(logits, labels, label_smoothing=0.1, reduction="none")
        for labels in (LABELS, partners)
    )
    torch.testing.assert_close(losses, own * first + (1 - own) * second)


def test_the_sigmoid_loss_sums_over_classes_and_starts_at_the_prior():
    objective = create_objective(Config.parse({"model": SMALL, "objective": {"loss": "sigmoid"}}))
    losses, logits, *_ = objective(Batch(images(), LABELS, 6), KEY)
    torch.testing.assert_close(logits, torch.full((6, 5), -math.log(5)))
    torch.testing.assert_close(losses, torch.full((6,), -math.log(1 / 6) - 4 * math.log(5 / 6)))


def test_bce_on_binary_targets_is_timms():
    objective = Supervised(small_model(), Config(objective={"loss": "bce"}))
    partners, own = LABELS.view(3, 2).flip(1).flatten(), torch.linspace(0, 1, 6)
    losses, logits, *_ = objective(Batch(images(), LABELS, 6, partners, own), KEY)
    mixed = own[:, None] * F.one_hot(LABELS) + (1 - own[:, None]) * F.one_hot(partners)
    expected = BinaryCrossEntropy(smoothing=0, target_threshold=0)(logits, mixed)
    torch.testing.assert_close(losses.mean(), expected)
