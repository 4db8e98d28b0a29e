"""A plug-in's detector in `predict`, `evaluate` and training, which are the same for every head."""

import json
import runpy
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import vitscale
from tests.support.boxed_scenes import CATEGORIES, as_data, draw_boxed_scenes
from tests.support.boxes import NAMES, as_coco, write_boxes
from tests.support.commands import call, evaluate, refusal, rows_of, succeed
from tests.support.models import save_small_model
from tests.support.processes import REPOSITORY
from tests.support.ranks import run_ranks
from tests.support.runs import as_arguments, column, shipped_with, train
from tests.support.scenes import SMALL
from tests.support.shards import write_files
from vitscale.config import load_config
from vitscale.data.labels.overlays import palette
from vitscale.errors import UserError
from vitscale.training.configuration import run_config
from vitscale.training.initial_weights import objective_from_init
from vitscale.training.spec import make_spec

FIXED = """
import torch, vitscale

@vitscale.register("fixed")
class FixedHead(vitscale.DetectionHead):
    objective = "fixed"

    def forward(self, maps, size):
        boxes = torch.tensor([[10.0, 0, 20, 5], [1, 2, 6, 10], [5, 4, 15, 8], [0, 17, 9, 20]])
        slots = boxes, torch.tensor([0.125, 0.75, 0.5, 1]), torch.tensor([0, 2, 1, 0])
        return vitscale.Detections(*(torch.stack([each] * len(maps[0])) for each in slots))

@vitscale.register("fixed")
class Fixed(vitscale.Objective):
    needs_labels = False

    @classmethod
    def spec(cls, config):
        return vitscale.Spec(fields={"boxes": vitscale.Boxes()})

    def score(self, images, batch, key):
        return vitscale.Scores(images.mean(dim=(1, 2, 3)), self.model(images))
"""
# The model's input is half as wide as the images, and its last box lies in the padding.
FOUND = [
    {"label": "cat", "score": 0.75, "box": [2, 4, 12, 20], "category_id": 90},
    {"label": "bee", "score": 0.5, "box": [10, 8, 30, 16], "category_id": 9},
    {"label": "ant", "score": 0.125, "box": [20, 0, 40, 10], "category_id": 5},
]
# Every image has the cat, and one has the bee. The ant is missed.
CAT = "cat", 2, 4, 12, 20
TRUTH = {"a": [CAT, ("ant", 0, 20, 9, 30)], "b": [CAT, ("bee", 10, 8, 30, 16)], "c": [CAT]}


@pytest.fixture
def detector(tmp_path):
    """The words that name a model with fixed answers."""
    plugin = write_files(tmp_path, {"fixed.py": FIXED}) / "fixed.py"
    load_config([], {"plugins": str(plugin)})
    fields = {"head": "fixed", "num_classes": 3, "class_ids": (5, 9, 90), "depth": 1}
    save_small_model(tmp_path / "model", NAMES, **fields)
    return tmp_path / "model", "--plugins", plugin, "--data.workers", 0


@pytest.fixture
def dense(tmp_path):
    """A copy of the example, which each test imports anew."""
    return str(shutil.copy(REPOSITORY / "examples" / "dense_detector.py", tmp_path))


def predict(detector, images, *more):
    return "predict", detector[0], images, *detector[1:], *more


def scoring(detector, flags):
    data = {"data.val": flags["data.train"]} | {n: v for n, v in flags.items() if n != "data.train"}
    return "--init", *detector[:3], *as_arguments(data)


def by_pycocotools(content, results):
    truth = COCO()
    truth.dataset = content
    for number, each in enumerate(content["annotations"], 1):
        each |= {"id": number, "iscrowd": 0, "area": each["bbox"][2] * each["bbox"][3]}
    truth.createIndex()
    peer = COCOeval(truth, truth.loadRes(str(results)), "bbox")
    peer.evaluate(), peer.accumulate(), peer.summarize()
    return (100 * peer.stats[:3]).tolist()


def test_predict_gives_rows_in_the_originals_pixels(detector, tmp_path):
    images = write_boxes(tmp_path, "coco")["data.train"]
    rows = list(map(json.loads, succeed(*predict(detector, images, "--json")).splitlines()))
    assert rows == [{"path": f"{images}/{stem}.jpg", "boxes": FOUND[:2]} for stem in "abc"]
    for least, expected in (0, FOUND), (0.75, FOUND[:1]), (0.9, []):
        printed = succeed(*predict(detector, f"{images}/a.jpg", "--json", "--min_score", least))
        assert json.loads(printed)["boxes"] == expected
    assert "a.jpg: cat 75.0% at [2, 4, 12, 20]; bee" in succeed(*predict(detector, images))
    succeed(*predict(detector, images, "--output", tmp_path / "rows.csv"))
    assert json.loads(rows_of(tmp_path / "rows.csv")[0]["result"]) == FOUND[:2]


def test_predict_draws_on_the_upright_image_and_reports_a_broken_one(detector, tmp_path):
    exif, photos = Image.Exif(), write_files(tmp_path / "photos", {"broken.jpg": b"no image"})
    exif[0x0112] = 6
    Image.new("RGB", (640, 800)).save(photos / "turned.jpg", exif=exif)
    status, out, err = call(*predict(detector, photos, "--json", "--overlays", tmp_path / "drawn"))
    broken, turned = map(json.loads, out.splitlines())
    assert (status, "broken.jpg" in err, "boxes" in broken) == (2, True, False)
    assert turned["boxes"][0]["box"] == [40, 80, 240, 400]
    picture = np.array(Image.open(tmp_path / "drawn" / "turned.jpg"))
    assert picture.shape == (640, 800, 3)
    assert picture[300, 41] == pytest.approx(palette(3)[2], abs=70)
    assert picture[370, 100].max() < 10


def test_cocos_results_have_every_box_and_the_files_ids(detector, tmp_path):
    content, results = as_coco(TRUTH, ids=(3, 2, 1)), tmp_path / "results.json"
    flags = write_boxes(tmp_path, "coco", TRUTH, {"boxes.json": json.dumps(content)})
    words = predict(detector, flags["data.train"], "--output", results, "--overwrite")
    succeed(*words)
    first = {"image_id": "a.jpg", "category_id": 90, "bbox": [2, 4, 10, 16], "score": 0.75}
    assert (len(written := json.loads(results.read_text())), written[0]) == (9, first)

    succeed(*words, "--data.labels", flags["data.labels"])
    assert json.loads(results.read_text())[0] == first | {"image_id": 7, "category_id": 1}
    scores = evaluate(1, *scoring(detector, flags), "--predictions", tmp_path / "scored.json")
    assert (tmp_path / "scored.json").read_text() == results.read_text()
    ours = [scores[f"val_{name}"] for name in ("ap", "ap50", "ap75")]
    assert ours == pytest.approx(by_pycocotools(content, results)) == 3 * [50]

    write_files(tmp_path, {"boxes.json": json.dumps(as_coco(TRUTH, size=(80, 64)))})
    assert "another size" in refusal(*words, "--data.labels", flags["data.labels"])


def test_predicts_mistakes_are_refused(detector, tmp_path):
    images = write_boxes(tmp_path, "voc")["data.train"]
    for words, message in {
        ("--min_score", 30): "from 0 to 1",
        ("--output", tmp_path / "folder"): ".json file",
        ("--data.center_crop", 0.5): "sees whole images",
        ("--data.labels", tmp_path / "labels"): "only be a COCO file",
    }.items():
        assert message in refusal(*predict(detector, images, *words))
    save_small_model(tmp_path / "classifier")
    assert "needs a detector" in refusal(
        "predict", tmp_path / "classifier", images, "--min_score", 0.5
    )


def test_scores_are_the_same_from_any_format_ranks_and_reduced_shards(detector, tmp_path):
    sets = [write_boxes(tmp_path / name, name, TRUTH) for name in ("voc", "yolo", "coco")]
    labels = "--data.labels", sets[-1]["data.labels"]
    succeed(
        "pack",
        sets[-1]["data.train"],
        tmp_path / "shards",
        *labels,
        "--short_side",
        16,
        "--seed",
        1,
    )
    sets[-1] = {"data.train": tmp_path / "shards"}
    for ranks, flags in zip((1, 1, 2), sets, strict=True):
        scores = evaluate(ranks, *scoring(detector, flags))
        by_class = {row["name"]: row["ap"] for row in scores["classes"]}
        assert by_class == {"ant": 0, "bee": 50, "cat": 100}  # The bees' scores are tied.
        assert (scores["val_ap"], scores["val_ap_small"], scores["val_samples"]) == (50, 50, 3)
        assert (scores["min_score"], scores["misses"], scores["false_alarms"]) == (0.75, 2, 0)
        assert "val_ap_large" not in scores


def test_the_report_shows_mistakes_and_keeps_names_as_text(detector, tmp_path):
    name, bee = "<img src=x>", TRUTH["b"][1]
    truth = {name: [bee, TRUTH["a"][1]], "b": [CAT, bee], "c": [CAT, bee], "broken": [CAT]}
    flags = write_boxes(tmp_path, "coco", truth, {"images/broken.jpg": b"no image"})
    content = (tmp_path / "boxes.json").read_text().replace('"ant"', '"<script>"')
    write_files(tmp_path, {"boxes.json": content})
    fields = {"head": "fixed", "num_classes": 3, "depth": 1}
    save_small_model(tmp_path / "other", ("<script>", "bee", "cat"), **fields)
    outputs = "--report", tmp_path / "report.html", "--predictions", tmp_path / "rows.csv"
    words = *scoring((tmp_path / "other", *detector[1:]), flags), "--data.max_undecodable", 0.5
    status, out, err = run_ranks(1, call, "evaluate", *words, *outputs, "--data.workers", 0)[0]
    assert status == 0, err
    assert "2 misses and 1 false alarm" in out
    rows = {
        r["key"]: (r["boxes"], r["misses"], r["false_alarms"])
        for r in rows_of(tmp_path / "rows.csv")
    }
    assert rows[f"{name}.jpg"] == ("2", "1", "1")
    assert rows["broken.jpg"] == ("1", "1", "0")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;img src=x&gt;.jpg: misses 1, false alarms 1" in page
    assert "&lt;script&gt;" in page
    assert (page.count("<img"), page.count("<script")) == (2, 0)


def test_the_python_api(detector, tmp_path):
    model, image = vitscale.load_model(detector[0]), Image.new("RGB", (40, 32))
    assert isinstance(model(torch.zeros(1, 3, 20, 20)), vitscale.Detections)
    (result,) = vitscale.predict(model, image, min_score=0.6)
    assert [vars(each) for each in result.boxes] == [FOUND[0] | {"box": (2, 4, 12, 20)}]

    def score_a_dataset():
        runpy.run_path(str(detector[2]))
        target = {"boxes": torch.tensor([CAT[1:]]), "labels": ["cat"]}
        return vitscale.evaluate(detector[0], 2 * [(image, target)], {"data.workers": 0})

    assert run_ranks(1, score_a_dataset)[0]["val_ap"] == 100


def test_further_sets_are_scored_with_their_own_boxes(detector, tmp_path):
    flags, cats = write_boxes(tmp_path / "main", "voc", TRUTH), tmp_path / "cats"
    other = write_boxes(tmp_path / "other", "coco", {"x": [CAT]})
    succeed("pack", other["data.train"], cats, "--data.labels", other["data.labels"])
    scores = evaluate(1, *scoring(detector, flags), "--eval.sets", f"cats={cats}")
    assert (scores["val_ap"], scores["val_ap/cats"]) == (50, 100)


def test_fine_tuning_keeps_the_head_only_for_the_same_classes(dense, tmp_path):
    load_config([], {"plugins": dense})
    fields = {"head": "dense", "num_classes": 3, "class_ids": (5, 9, 90), "depth": 1}
    old = save_small_model(tmp_path / "model", NAMES, **fields).head.state_dict()

    def start(name, format, objects, more=None):
        flags = write_boxes(tmp_path / name, format, objects) | {"init": str(tmp_path / "model")}
        flags |= {"model.head": "dense", "objective.name": "dense", "train.batch_size": 1}
        spec = make_spec(run_config(flags | (more or {})), 1, False)
        new = objective_from_init(spec.config, spec.class_names, 1).model.head.state_dict()
        assert spec.config.data.resize == "pad"
        return spec.config.model.class_ids, all(map(torch.equal, new.values(), old.values()))

    assert start("same", "coco", TRUTH) == ((5, 9, 90), True)
    assert start("renumbered", "yolo", TRUTH) == ((0, 1, 2), True)
    assert start("fewer", "voc", {"c": [CAT]}) == ((0,), False)
    assert start("kept", "voc", {"c": [CAT]}, {"finetune.head": "keep"}) == ((5, 9, 90), True)
    others = {"a": [(name, 1, 1, 9, 9) for name in ("x", "y", "z")]}
    assert start("others", "voc", others) == ((0, 1, 2), False)
    with pytest.raises(UserError, match="boxes can't follow mixed images"):
        start("mixed", "voc", TRUTH, {"augment.mixup": 0.5, "train.batch_size": 2})


def test_a_detector_learns_from_shards_alike_in_any_layout(dense, tmp_path):
    sets = (
        draw_boxed_scenes(tmp_path / "train", 48, range(8)),
        draw_boxed_scenes(tmp_path / "val", 7),
    )
    words = "pack", sets[0] / "images", tmp_path / "shards", "--data.labels", sets[0] / "boxes.json"
    succeed(*words)
    flags = SMALL | as_data(*sets) | {"data.train": str(tmp_path / "shards"), "data.labels": None}
    flags |= {"plugins": dense, "model.head": "dense", "objective.name": "dense", "model.depth": 1}
    flags |= {"augment.scale_jitter": (0.8, 1.25), "optim.lr": 0.02, "optim.eps": 1e-5}
    flags |= {"train.duration": 24, "train.warmup": 2, "eval.every": 12}

    def run(name, ranks, more):
        config = load_config([], flags | more | {"output": str(tmp_path / name)})
        return train(ranks, config, lambda: load_config([], {"plugins": dense}), random_head=False)

    plain = run("plain", 1, {"ds_config": "zero0"})
    other = run(
        "other", 2, {"ds_config": shipped_with("zero3", tmp_path), "train.micro_batch_size": 3}
    )
    for name in "loss", "val_loss", "val_ap", "val_ap50":
        assert column(other, name) == pytest.approx(column(plain, name), rel=1e-3)
    assert column(plain, "val_ap50")[-1] > 5
    scores = evaluate(
        1,
        "--init",
        f"{plain}:best",
        "--plugins",
        dense,
        "--data.val",
        flags["data.val"],
        "--data.labels",
        flags["data.val_labels"],
    )
    assert scores["val_ap"] == pytest.approx(max(column(plain, "val_ap")))
    (result,) = vitscale.predict(plain, sets[1] / "images/0.png", min_score=0)
    assert {(box.category_id, box.label) for box in result.boxes} == set(CATEGORIES.items())


@pytest.mark.parametrize("cats", [100, 101])
def test_a_set_that_is_too_crowded_for_cocos_ap_is_remarked_on(detector, tmp_path, cats):
    flags = write_boxes(tmp_path / "crowded", "coco", TRUTH | {"a": [CAT] * cats + TRUTH["a"][1:]})
    status, out, err = run_ranks(1, call, "evaluate", *scoring(detector, flags))[0]
    assert status == 0, err
    assert ("can't reach 100%" in out) == (cats > 100)
