"""DETR's head, matcher and loss against transformers'."""

import re
from dataclasses import replace

import pytest
import torch
from torchvision.ops import box_convert
from transformers.loss.loss_for_object_detection import HungarianMatcher

from benchmarks.cases import plain_detectors
from tests.support.detectors import detector, random_batch
from vitscale.model import RandomKey
from vitscale.model.heads.detr import QueryPredictions
from vitscale.objectives.base import Ranks
from vitscale.objectives.detection import Objects
from vitscale.objectives.detr import matching_costs
from vitscale.objectives.matching import UNMATCHED, match

KEY, SIZE = RandomKey(0, 0, 0), (24, 40)
THEIR_NAMES = {
    r"^(en|de)coder\.": r"model.\1coder.layers.",
    r"\.attn\.": ".self_attn.",
    "cross_attn": "encoder_attn",
    r"\.([qkv])\.": r".\1_proj.",
    r"\.proj\.": ".o_proj.",
    r"\.attn_norm": ".self_attn_layer_norm",
    "cross_norm": "encoder_attn_layer_norm",
    "mlp_norm": "final_layer_norm",
    r"\.fc": ".mlp.fc",
    "^project": "model.input_projection",
    "^queries": "model.query_position_embeddings.weight",
    "decoder_norm": "model.decoder.layernorm",
    "classifier": "class_labels_classifier",
    "box_mlp.0": "bbox_predictor.layers.0",
    "box_mlp.2": "bbox_predictor.layers.1",
    "regressor": "bbox_predictor.layers.2",
}


def their_name(name):
    for pattern, replacement in THEIR_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def their_labels(batch):
    boxes, classes, is_object = Objects.of(batch)
    fractions = box_convert(boxes / torch.tensor(2 * SIZE[::-1]), "xyxy", "cxcywh")
    rows = zip(classes, fractions, is_object, strict=True)
    return [{"class_labels": c[kept], "boxes": b[kept]} for c, b, kept in rows]


@pytest.mark.parametrize("counts", [(2, 0, 6, 1), (0, 0)], ids=str)
def test_the_loss_and_every_gradient_are_those_of_transformers(counts):
    flags = {"model.head_width": 64, "model.head_dropout": 0, "train.batch_size": len(counts)}
    ours, batch = detector("detr", flags), random_batch(counts, SIZE, capacity=7)
    sizes = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 6, "dropout": 0.0}
    theirs = plain_detectors.Detr(16, 64, 3, **sizes).network
    own = {their_name(name): value for name, value in ours.model.head.named_parameters()}
    for value in own.values():  # The first layer's queries are all alike, so rounding would decide.
        value.data += 0.05 * torch.randn_like(value)
    theirs.load_state_dict({n: own[n].view_as(p) for n, p in theirs.named_parameters()})
    parameters = dict(theirs.named_parameters())
    assert own.keys() == parameters.keys()
    # transformers feeds the final norm's output to the next layer too. The authors' code doesn't.
    norm, theirs.model.decoder.layernorm = theirs.model.decoder.layernorm, torch.nn.Identity()
    for predictor in theirs.class_labels_classifier, theirs.bbox_predictor:
        predictor.register_forward_pre_hook(lambda _, inputs: norm(*inputs))

    (count,) = ours([(batch, KEY)], Ranks())
    loss = ours(replace(batch, prepared=count), KEY).losses.mean()
    expected = theirs(
        ours.model.maps_for_head(batch.images)[0].detach(), labels=their_labels(batch)
    )
    (loss + expected.loss).backward()
    torch.testing.assert_close(loss, expected.loss)
    for name, parameter in parameters.items():
        found = own[name].grad.view_as(parameter)
        torch.testing.assert_close(found, parameter.grad, atol=1e-4, rtol=1e-3, msg=name)

    found = ours.model.eval()(batch.images)
    corners = box_convert(expected.pred_boxes, "cxcywh", "xyxy") * torch.tensor(2 * SIZE[::-1])
    best = expected.logits.softmax(dim=2)[:, :, :-1].max(dim=2)
    torch.testing.assert_close(tuple(found), (corners, *best), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_the_matches_are_those_of_transformers(seed):
    torch.manual_seed(seed)
    batch = random_batch(torch.randint(12, (4,)).tolist(), SIZE)
    predicted = QueryPredictions(torch.randn(2, 4, 9, 4), torch.rand(2, 4, 9, 4))
    objects = Objects.of(batch)
    objects = objects._replace(boxes=objects.boxes / torch.tensor(2 * SIZE[::-1]))
    slots = match(matching_costs(predicted, objects, 5, 2), objects.is_object)
    for found, logits, boxes in zip(slots, *predicted, strict=True):
        pairs = HungarianMatcher(1, 5, 2)(
            {"logits": logits, "pred_boxes": boxes}, their_labels(batch)
        )
        expected = torch.full(found.shape, UNMATCHED)
        for image, (queries, targets) in enumerate(pairs):
            expected[image, queries] = targets
        assert found.tolist() == expected.tolist()
