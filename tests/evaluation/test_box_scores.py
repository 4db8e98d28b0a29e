"""Average precision against pycocotools, and the hits and false alarms of the report."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from vitscale import Detections, Geometry
from vitscale.data.io.paths import LocalPath
from vitscale.data.labels.box_tables import CROWD, DIFFICULT, Annotation, BoxTable, Object
from vitscale.data.labels.coco_boxes import read_coco_boxes
from vitscale.errors import UserError
from vitscale.evaluation.box_scores import (
    FALSE_ALARM,
    HIT,
    IGNORED,
    average_precisions,
    best_threshold,
    match,
)
from vitscale.evaluation.found_boxes import NOTHING, Found, coco_results, found_in

IDS = 0, 4, 17, 90  # The last has detections but no object.


def random_case(seed):
    """Return a COCO file's content and detections, with crowds, tied scores and empty images."""
    rng, objects, found = np.random.default_rng(seed), [], {}
    for image in range(5):
        count = rng.integers(1, 7) * (image != 2)
        boxes = rng.integers(1, 5, (count, 4)) * rng.choice([8.0, 16, 48], (count, 1))
        classes = rng.integers(3, size=count)
        for box, number in zip(boxes.tolist(), classes, strict=True):
            entry = {"id": len(objects) + 1, "image_id": image, "category_id": IDS[number]}
            area, is_crowd = box[2] * box[3] * rng.choice([0.5, 1]), rng.random() < 0.2
            objects.append(entry | {"bbox": box, "area": area, "iscrowd": int(is_crowd)})
        strays = 130 if image == 1 else 3  # The first is over COCO's limit for a class.
        near = boxes.repeat(2, 0) + rng.integers(-3, 4, (2 * count, 4))
        boxes = np.concatenate([near, rng.integers(1, 150, (strays, 4))])
        classes = np.append(classes.repeat(2), np.resize([0] if image == 1 else [1, 3], strays))
        corners = np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)
        scores = rng.integers(1, 6, len(boxes)) / 8
        order = np.argsort(-scores, kind="stable")
        found[image] = Found(corners, scores, classes).where(order) if image != 3 else NOTHING
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in found]
    categories = [{"id": n, "name": f"class {n}"} for n in IDS]
    return {"images": images, "annotations": objects, "categories": categories}, found


@given(st.integers(0, 10**6))
def test_scores_and_matches_are_those_of_pycocotools(tmp_path_factory, seed):
    (content, found), folder = random_case(seed), tmp_path_factory.mktemp("case")
    (folder / "truth.json").write_text(json.dumps(content))
    table, _ = read_coco_boxes(LocalPath(folder / "truth.json"))
    with coco_results(folder / "results.json", IDS) as write:
        for image, each in found.items():
            write(image, each)
    truth = COCO(folder / "truth.json")
    peer = COCOeval(truth, truth.loadRes(str(folder / "results.json")), "bbox")
    peer.evaluate(), peer.accumulate(), peer.summarize()

    means, by_class = average_precisions(table, dict(reversed(found.items())))
    expected = np.where(peer.stats[:6] < 0, np.nan, 100 * peer.stats[:6])
    assert list(means) == ["ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"]
    assert list(means.values()) == pytest.approx(expected, nan_ok=True)
    of_classes = peer.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    expected = np.where(of_classes < 0, np.nan, 100 * of_classes)
    assert by_class["ap"] == pytest.approx(expected, nan_ok=True)

    for each in filter(None, peer.evalImgs):
        if each["aRng"] == peer.params.areaRng[0] and (image := each["image_id"]) != 1:
            outcomes = match(table.rows_of(image), found[image]).outcomes
            expected = np.where(each["dtMatches"][0], HIT, FALSE_ALARM)
            expected[each["dtIgnore"][0].astype(bool)] = IGNORED
            is_of_class = found[image].classes == IDS.index(each["category_id"])
            assert outcomes[is_of_class].tolist() == expected.tolist()


LEFT, MIDDLE, RIGHT = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10)


def detected(*boxes):
    scores = np.linspace(0.9, 0.5, len(boxes))
    return Found(np.array(boxes, float), scores, np.zeros(len(boxes), int))


def test_the_truth_scores_100_and_nothing_scores_0():
    table = BoxTable.of([Annotation([Object(LEFT, 0)]), Annotation()])
    assert average_precisions(table, {0: detected(LEFT), 1: NOTHING})[0]["ap"] == 100
    assert average_precisions(table, {0: NOTHING, 1: NOTHING})[0]["ap"] == 0


@pytest.mark.parametrize("kind", [CROWD, DIFFICULT])
def test_crowds_and_difficult_objects_count_neither_way(kind):
    table = BoxTable.of([Annotation([Object(LEFT, 0), Object(MIDDLE, 0, kind)])])
    for found, ap in (
        (detected(LEFT), 100),
        (detected(MIDDLE, LEFT), 100),
        (detected(RIGHT, LEFT), 50),
    ):
        assert average_precisions(table, {0: found})[0]["ap"] == pytest.approx(ap)
    outcomes, found_with = match(table.rows, detected(MIDDLE, LEFT, LEFT))
    assert outcomes.tolist() == [IGNORED, HIT, FALSE_ALARM]
    assert found_with.tolist() == [0.7, np.inf]


def test_the_reports_threshold_has_the_highest_f1_and_splits_no_tie():
    outcomes = np.array([HIT, HIT, FALSE_ALARM, FALSE_ALARM, FALSE_ALARM])
    assert best_threshold(np.array([0.9, 0.8, 0.3, 0.2, 0.1]), outcomes, 2) == 0.8
    assert best_threshold(np.array([0.9, 0.2, 0.2, 0.2, 0.2]), outcomes, 2) == 0.9
    assert best_threshold(np.array([0.9]), outcomes[-1:], 2) is None


HALVED = Geometry((40, 80), (40, 80), (0, 0, 80, 40), (20, 40), (0, 0), (40, 40))


def test_detections_are_mapped_back_and_those_that_show_nothing_are_dropped():
    inside, past_the_edge, in_the_padding = (1, 2, 3, 4), (30, 10, 50, 30), (0, 25, 9, 35)
    boxes = [inside, past_the_edge, in_the_padding, (9, 9, 2, 2), (0, 0, np.nan, 5), inside]
    scores = torch.tensor([[0.25, 0.5, 0.9, 0.9, 0.9, 0]])
    outputs = Detections(torch.tensor([boxes]), scores, torch.arange(6)[None])
    ((corners, scores, classes),) = found_in(outputs, [HALVED], 6)
    assert corners == pytest.approx(np.array([[60, 20, 80, 40], [2, 4, 6, 8]]))
    assert (scores.tolist(), classes.tolist()) == ([0.5, 0.25], [1, 0])


GOOD = Detections(torch.tensor([[[0.0, 0, 5, 5]]]), torch.ones(1, 1), torch.zeros(1, 1).long())


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (tuple(GOOD), "must give vitscale.Detections"),
        (GOOD._replace(boxes=GOOD.boxes.bfloat16()), "float32 boxes"),
        (GOOD._replace(scores=3 * GOOD.scores), "scores from 0 to 1"),
        (GOOD._replace(classes=GOOD.classes + 2), "classes from 0 to 1"),
    ],
)
def test_a_heads_faulty_output_is_refused(outputs, message):
    with pytest.raises(UserError, match=message):
        found_in(outputs, [HALVED], 2)
