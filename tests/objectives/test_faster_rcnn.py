"""Faster R-CNN's parts against torchvision's, and against plain torch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torchvision.models.detection import _utils as parts
from torchvision.models.detection.roi_heads import RoIHeads, fastrcnn_loss
from torchvision.ops import box_iou, nms, roi_align
from torchvision.ops.poolers import LevelMapper

from benchmarks.cases.plain_detectors import pyramid_level
from tests.support.detectors import detector, random_boxes, random_objects
from vitscale.model.heads.box_ops import deltas_between, moved
from vitscale.model.heads.faster_rcnn import pool_regions, stack_levels, weighted
from vitscale.model.heads.proposals import ProposalNetwork, Proposals
from vitscale.model.heads.pyramid import Grids, Level
from vitscale.objectives import faster_rcnn
from vitscale.objectives.faster_rcnn import (
    anchor_losses,
    match_anchors,
    region_losses,
    sample,
    sample_anchors,
    sample_proposals,
    shuffled,
)

CPU = torch.device("cpu")
seeds = pytest.mark.parametrize("seed", range(5))


def random_levels(seed, count, finest=(5, 20), images=2):
    """Return levels of 3 channels, their grids with a first stride of 4, and the image's size."""
    torch.manual_seed(seed)
    rows, columns = torch.randint(*finest, (2,)).tolist()
    shapes = [(-(-rows // 2**n), -(-columns // 2**n)) for n in range(count)]
    levels = [torch.randn(images, *shape, 3, requires_grad=True) for shape in shapes]
    return levels, Grids.of(levels, 4), (4 * rows, 4 * columns)


def assert_close_with_gradients(found, expected, inputs):
    direction = torch.randn_like(expected)
    results = [(y, torch.autograd.grad(y, inputs, direction)) for y in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def random_network(convs=2, sizes=1):
    network = ProposalNetwork(3, convs, least_side=2, sizes=sizes)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return network


def test_deltas_are_torchvisions():
    torch.manual_seed(0)
    coder, boxes, targets = parts.BoxCoder((10, 10, 5, 5)), random_boxes(50), random_boxes(50)
    deltas = weighted(deltas_between(boxes, targets))
    torch.testing.assert_close(deltas, coder.encode_single(targets, boxes), atol=1e-4, rtol=1e-4)
    deltas = 20 * torch.randn(50, 4)
    torch.testing.assert_close(
        moved(boxes, weighted(deltas, -1)), coder.decode_single(deltas, boxes), atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("scale", [4, 2, 1, 0.5])
def test_a_pyramids_level_is_that_of_plain_convolutions(scale):
    torch.manual_seed(0)
    ours, plain, x = Level(8, 6, scale), pyramid_level(8, 6, scale), torch.randn(2, 5, 3, 8)
    own = dict(ours.named_parameters())
    names = sorted(
        own,
        key=lambda n: (
            (int(n.split(".")[1]), "expand" not in n, "bias" in n) if "resize" in n else (9,)
        ),
    )
    for name, theirs in zip(names, plain.parameters(), strict=True):
        value = torch.nn.init.normal_(own[name]).detach()
        theirs.data = (
            value.view(2, 2, -1, value.shape[1]).permute(3, 2, 0, 1)
            if "expand" in name
            else value.view_as(theirs)
        )
    expected = plain(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    torch.testing.assert_close(ours(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "last_count"), [("vitdet_b16", 3), ("vit_frcnn", 15)])
def test_anchors_are_of_32_to_512_pixels_in_three_shapes(name, last_count):
    head = detector(name, {"model.patch_size": 16, "model.image_size": 64}).model.head
    _, grids = head.levels_of([torch.zeros(1, 16, 4, 4)])
    anchors = head.proposal_network.anchors(grids, CPU)
    widths, heights = (anchors[:, 2:] - anchors[:, :2]).T
    kinds = torch.stack([(widths * heights).sqrt(), 10 * heights / widths], 1).round().unique(dim=0)
    assert kinds.tolist() == [[32 * 2**n, ratio] for n in range(5) for ratio in (5, 10, 20)]
    centres = (anchors[:, 2:] + anchors[:, :2])[-last_count:] / 2
    torch.testing.assert_close(centres, torch.full_like(centres, 32 if last_count == 3 else 56))


@seeds
def test_some_anchors_outputs_and_gradients_are_those_of_the_dense_network(seed):
    levels, grids, _ = random_levels(seed, 1 + seed)
    network = random_network(convs=1 + seed % 2, sizes=1 + seed % 3)
    dense = torch.cat([network.everywhere(level) for level in levels], dim=1)
    chosen = torch.stack([torch.randperm(dense.shape[1]) for _ in range(2)])
    expected = dense.take_along_dim(chosen[..., None], 1)
    assert_close_with_gradients(
        network.at(levels, grids, chosen), expected, [*levels, *network.parameters()]
    )


@seeds
def test_proposals_are_each_levels_best_after_suppression(seed):
    levels, grids, size = random_levels(seed, 3)
    network = random_network().requires_grad_(False)
    network.convs[-1].bias += 1  # A point whose channels were all zero would tie with others.
    found = network.candidates([level.detach() for level in levels], grids, size, 25).best(70)
    by_level = network.anchors(grids, CPU).split([3 * n for n in grids.sizes])
    for image in range(2):
        rows = []
        for level, anchors in zip(levels, by_level, strict=True):
            outputs = network.everywhere(level.detach())[image]
            best = outputs[:, 0].topk(min(25, len(outputs))).indices
            boxes = parts.BoxCoder((1, 1, 1, 1)).decode_single(outputs[best, 1:], anchors[best])
            boxes = boxes.clamp(torch.zeros(4), torch.tensor(2 * size[::-1]).float())
            real = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
            boxes, scores = boxes[real], outputs[best, 0][real]
            rows += torch.cat([scores[:, None], boxes], 1)[nms(boxes, scores, 0.7)].tolist()
        expected = torch.tensor(sorted(rows, reverse=True)[:70])
        own = torch.cat([found.scores[image, :, None], found.boxes[image]], dim=1)
        own = torch.tensor(sorted(own[own[:, 0] > -math.inf].tolist(), reverse=True))
        torch.testing.assert_close(own, expected, atol=1e-3, rtol=1e-4)


@seeds
def test_one_pooling_of_stacked_levels_equals_one_for_each_level(seed):
    levels, grids, size = random_levels(seed, 4, finest=(130, 150))
    boxes = random_boxes(2, 60, size=size)
    boxes[:, :4] = torch.tensor(
        [[0, 0, *size[::-1]], [0, 0, 3, 3], [0, 0, 150, 150], [0, size[0] - 130, size[1], size[0]]]
    )
    boxes[:, 4] = torch.tensor(2 * size[::-1]) - torch.tensor([2, 2, 0, 0])
    found = roi_align(*stack_levels(levels, grids, boxes), 7, sampling_ratio=2, aligned=True)
    numbers = LevelMapper(2, 5)(list(boxes))
    assert len(numbers.unique()) == 4
    pooled = (
        roi_align(level.permute(0, 3, 1, 2), list(boxes), 7, 1 / stride, 2, aligned=True)
        for level, stride in zip(levels, grids.strides, strict=True)
    )
    expected = torch.stack(list(pooled))[numbers, torch.arange(120)]
    assert_close_with_gradients(found, expected, levels)


def test_a_batch_beyond_32_bit_indices_is_pooled_in_parts(monkeypatch):
    levels, grids, size = random_levels(0, 2, images=5)
    boxes, sizes = random_boxes(5, 4, size=size), []
    expected = pool_regions(*stack_levels(levels, grids, boxes))

    def counting(images, *args, **options):
        sizes.append(len(images))
        return roi_align(images, *args, **options)

    stacked, regions = stack_levels(levels, grids, boxes)
    limit = 2 * max(stacked[0].numel(), expected[:4].numel())
    monkeypatch.setattr("vitscale.model.heads.faster_rcnn._MOST_NUMBERS", limit)
    monkeypatch.setattr("vitscale.model.heads.faster_rcnn.roi_align", counting)
    assert_close_with_gradients(pool_regions(stacked, regions), expected, levels)
    assert sizes == [2, 1, 2]


@seeds
def test_anchors_are_matched_as_by_torchvision_however_many_are_held(seed, monkeypatch):
    _, grids, size = random_levels(seed, 3)
    objects, anchors = random_objects([5, 0, 2], size), random_network().anchors(grids, CPU)
    monkeypatch.setattr(faster_rcnn, "_MOST_PAIRS", 3 * len(anchors) * (1 + seed))
    ious, slots, is_best = match_anchors(anchors, objects)
    assert not (ious[1].any())
    assert not (is_best[1].any())
    for image in 0, 2:
        # Rounding the IoUs keeps the ties that arithmetic would break.
        pairs = box_iou(objects.boxes[image][objects.is_object[image]].double(), anchors.double())
        expected = parts.Matcher(0.7, 0.3, allow_low_quality_matches=True)(pairs.round(decimals=5))
        labels = torch.where(ious[image] < 0.3, -1, -2)
        labels = slots[image].where(is_best[image] | (ious[image] >= 0.7), labels)
        assert labels.tolist() == expected.tolist()


@pytest.mark.parametrize(("positives", "negatives"), [(0, 50), (2, 48), (30, 20), (5, 3), (0, 0)])
def test_a_sample_is_filled_with_negatives_after_at_most_its_share_of_positives(
    positives, negatives
):
    torch.manual_seed(0)
    numbers, draws = torch.arange(60), torch.rand(3000, 1)
    is_positive, is_negative = numbers < positives, numbers >= 60 - negatives
    indices, are_positive, are_sampled = sample(
        shuffled(numbers, draws), is_positive, is_negative, 16, 4
    )
    taken = min(positives, 4)
    assert (are_positive.sum(dim=1) == taken).all()
    assert (are_sampled.sum(dim=1) == min(16, taken + negatives)).all()
    assert is_positive[indices[are_positive]].all()
    assert is_negative[indices[are_sampled & ~are_positive]].all()
    times = (F.one_hot(indices, 60) * are_sampled[..., None]).sum(dim=1)
    assert times.max() <= 1
    odds = is_positive * taken / max(positives, 1) + is_negative * min(
        1, (16 - taken) / max(negatives, 1)
    )
    torch.testing.assert_close(times.float().mean(dim=0), odds, atol=0.04, rtol=0)


def test_the_sampled_proposals_dont_depend_on_their_order():
    torch.manual_seed(0)
    objects, draws, order = random_objects([3, 1]), torch.rand(2, 1), torch.randperm(40)
    scores = torch.randn(2, 40).where(torch.arange(40) < 30, -math.inf)
    proposals = Proposals(random_boxes(2, 40), scores, *[torch.arange(40).expand(2, -1)] * 2)
    found = sample_proposals(proposals, objects, draws, 16)
    again = sample_proposals(Proposals(*(each[:, order] for each in proposals)), objects, draws, 16)
    torch.testing.assert_close(found[1:], again[1:])
    assert not ((found.indices >= 30) & (found.indices < 40)).any()
    overlaps = box_iou(found.boxes, objects.boxes).amax(dim=2)
    assert torch.equal(found.is_positive, overlaps >= 0.5)


def test_both_stages_losses_are_torchvisions_with_an_l1_loss(monkeypatch):
    levels, grids, size = random_levels(1, 3)
    network, objects, draws = random_network(), random_objects([4, 2], size), torch.rand(2, 1)
    images = torch.arange(2)[:, None]

    anchors = sample_anchors(network, grids, objects, draws, 32)
    outputs = torch.cat([network.everywhere(each) for each in levels], 1)[images, anchors.indices]
    wanted = parts.BoxCoder((1, 1, 1, 1)).encode_single(
        objects.boxes[images, anchors.slots].view(-1, 4), anchors.boxes.view(-1, 4)
    )
    positive = anchors.is_positive
    expected = [
        F.binary_cross_entropy_with_logits(outputs[..., 0], positive.float()),
        F.l1_loss(outputs[..., 1:][positive], wanted[positive.flatten()], reduction="sum") / 64,
    ]
    found = anchor_losses(network, levels, grids, objects, anchors).mean(dim=1) / 32
    torch.testing.assert_close(list(found), expected)

    proposals = Proposals(
        random_boxes(2, 40, size=size), torch.randn(2, 40), *[torch.arange(40).expand(2, -1)] * 2
    )
    regions = sample_proposals(proposals, objects, draws, 16)
    logits, deltas = torch.randn(2, 16, 4), torch.randn(2, 16, 3, 4)
    labels = (objects.classes[images, regions.slots] + 1) * regions.is_positive
    targets = parts.BoxCoder((10, 10, 5, 5)).encode(
        list(objects.boxes[images, regions.slots]), list(regions.boxes)
    )
    monkeypatch.setattr(F, "smooth_l1_loss", lambda a, b, beta, reduction: (a - b).abs().sum())
    # torchvision has the background first.
    theirs = logits.roll(1, 2).view(32, 4), F.pad(deltas.view(32, 12), (4, 0))
    found = region_losses(logits, deltas, objects, regions).mean(dim=1) / 16
    torch.testing.assert_close(tuple(found), fastrcnn_loss(*theirs, list(labels), targets))


def test_detections_are_torchvisions():
    head, size = detector("vit_frcnn", {"model.max_detections": 25}).model.head, (32, 48)
    logits, deltas = 2 * torch.randn(2, 30, 4), torch.randn(2, 30, 3, 4)
    head.refine = lambda *_: (logits, deltas)
    scores = torch.zeros(2, 30).where(torch.arange(30) < torch.tensor([[30], [4]]), -math.inf)
    proposals = Proposals(random_boxes(2, 30, size=size), scores, None, None)
    found = head.detections(None, None, proposals, size)

    plain = RoIHeads(None, None, None, 0.5, 0.5, 512, 0.25, None, 0.05, 0.5, 25)
    for image, count in enumerate((30, 4)):
        inputs = logits[image, :count].roll(1, 1), F.pad(deltas[image, :count].flatten(1), (4, 0))
        (boxes,), (odds,), (labels,) = plain.postprocess_detections(
            *inputs, [proposals.boxes[image, :count]], [size]
        )
        own = [each[image][found.scores[image] > 0] for each in found]
        torch.testing.assert_close(own, [boxes, odds, labels - 1], atol=1e-4, rtol=1e-4)
