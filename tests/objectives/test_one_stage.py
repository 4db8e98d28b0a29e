"""The one-stage detector's assignment and losses, against loops that follow their definitions."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

from tests.support.detectors import random_objects
from vitscale.model.heads.box_ops import moved
from vitscale.model.heads.one_stage import PointPredictions
from vitscale.model.heads.pyramid import Grids
from vitscale.objectives.one_stage import assign, summed_losses

GRIDS, SIZE = Grids(((8, 12), (4, 6), (2, 3)), (4, 8, 16)), (32, 48)
POINTS = [
    ((column + 0.5) * stride, (row + 0.5) * stride, stride)
    for (rows, columns), stride in zip(*GRIDS, strict=True)
    for row in range(rows)
    for column in range(columns)
]


def random_predictions(images):
    squares = GRIDS.squares(3, torch.device("cpu"))
    boxes = moved(squares, 0.1 * torch.randn(images, len(POINTS), 4))
    return PointPredictions(torch.randn(images, len(POINTS), 3), boxes, GRIDS)


def may_learn(point, box):
    *place, stride = point
    for position, low, high in zip(place, box[:2], box[2:], strict=True):
        distance = abs(position // stride - (low + high) / 2 // stride)
        if distance > 2 or not (low < position < high or (distance == 0 and stride == 4)):
            return False
    return True


def assigned_by_loops(logits, boxes, objects, classes, most):
    """Return the slot, the score and the share of each point that has an object."""
    ious, wishes = box_iou(objects, boxes), {}
    alignments = logits.sigmoid().T[classes] * ious**6
    for slot, box in enumerate(objects.tolist()):
        allowed = [n for n, point in enumerate(POINTS) if may_learn(point, box)]
        for n in sorted(allowed, key=lambda n: -alignments[slot, n])[:most]:
            wishes.setdefault(n, []).append((ious[slot, n].item(), slot))
    result = {}
    for slot in range(len(objects)):
        if own := [n for n, wish in wishes.items() if max(wish)[1] == slot]:
            values = alignments[slot, own]
            scores, shares = values / values.max() * ious[slot, own].max(), values / values.sum()
            result |= {n: (slot, *pair) for n, *pair in zip(own, scores, shares, strict=True)}
    return result


@pytest.mark.parametrize("seed", range(8))
def test_assignment_and_losses_follow_their_definitions(seed):
    torch.manual_seed(seed)
    objects, predicted = random_objects([8, 0, 3], SIZE), random_predictions(3)
    objects.boxes[0, 0] = torch.tensor([12.1, 8.2, 12.9, 9.0])  # No point lies inside it.
    objects.boxes[2, 1] = objects.boxes[2, 0]  # This one is labelled twice.
    assignment = assign(predicted, objects, 2 + seed)
    losses = torch.stack(summed_losses(*predicted[:2], objects, assignment), dim=1)
    for image, is_object in enumerate(objects.is_object):
        logits, boxes = predicted.logits[image], predicted.boxes[image]
        truth, classes = objects.boxes[image][is_object], objects.classes[image][is_object]
        expected, wanted, of_boxes = torch.zeros(len(POINTS), 3), torch.zeros_like(logits), 0.0
        for n, (slot, score, share) in assigned_by_loops(
            logits, boxes, truth, classes, 2 + seed
        ).items():
            expected[n], wanted[n, classes[slot]] = torch.tensor([slot, score, share]), score
            of_boxes += share * generalized_box_iou_loss(boxes[n], truth[slot])
        found = torch.stack([each[image].float() for each in assignment], dim=1)
        torch.testing.assert_close(found, expected)
        odds = logits.sigmoid()
        of_classes = F.binary_cross_entropy(odds, wanted, (odds - wanted).square(), reduction="sum")
        torch.testing.assert_close(losses[image], torch.tensor([of_classes, of_boxes]))


def test_an_object_smaller_than_a_stride_is_learned():
    objects = random_objects([1], SIZE)
    objects.boxes[0, 0] = torch.tensor([47.5, 31.5, 48, 32])
    shares = assign(random_predictions(1), objects, 9).shares[0]
    assert (shares.nonzero().item(), shares.sum().item()) == (8 * 12 - 1, 1)
