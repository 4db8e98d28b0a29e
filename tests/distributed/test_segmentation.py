"""Segmentation from masks to predictions, on real ranks."""

import json
import os
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

import vitscale
from tests.support.commands import call, evaluate, refusal, rows_of, succeed
from tests.support.marks import slow
from tests.support.models import save_small_model
from tests.support.ranks import run_ranks
from tests.support.runs import (
    as_arguments,
    assert_same_run,
    at_step,
    column,
    final_weights,
    saved_steps,
    shipped_with,
    train,
)
from tests.support.scenes import SMALL, as_data, draw_scenes
from tests.support.shards import flat_png, write_tar
from vitscale.config import load_config

pytestmark = pytest.mark.xdist_group("segmentation")

IDS = 3, 7, 40
FEW_STEPS = {"train.duration": 6, "eval.every": 3, "model.drop_path": 0.3, "model.dropout": 0.1}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return draw_scenes(folder / "train", 48, IDS, range(12)), draw_scenes(folder / "val", 7, IDS)


def config_of(recipe, scenes, output, flags):
    own = {"from_scratch": True} if recipe == "linear" else {"model.head_width": 10}
    flags = SMALL | as_data(*scenes) | own | {"output": str(output)} | flags
    return load_config([f"segment/{recipe}"], flags)


@pytest.mark.parametrize(
    "recipe", ["setr_mla", slow("linear"), slow("setr_naive"), slow("setr_pup")]
)
def test_ranks_stages_and_micro_batches_give_the_same_run(recipe, scenes, tmp_path):
    def run(name, ranks, flags):
        return train(ranks, config_of(recipe, scenes, tmp_path / name, FEW_STEPS | flags))

    plain = run("plain", 1, {"ds_config": "zero0"})
    run("other", 3, {"ds_config": "zero2", "train.micro_batch_size": 1, "train.stop_at": 3})
    other = run(
        "other", 2, {"ds_config": shipped_with("zero3", tmp_path), "model.recompute": "full"}
    )
    for name in "loss", "grad_norm", "val_loss":
        assert column(other, name) == pytest.approx(column(plain, name), rel=1e-4)
    assert column(other, "val_miou") == pytest.approx(column(plain, "val_miou"), abs=0.05)
    assert column(other, "val_samples") == [7, 7]
    torch.testing.assert_close(final_weights(other), final_weights(plain), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("recipe", ["setr_pup", slow("linear")])
def test_a_killed_run_resumes_bit_for_bit(recipe, scenes, tmp_path):
    flags = FEW_STEPS | {"checkpoint.every": 1, "data.workers": 1}
    whole, killed = (config_of(recipe, scenes, tmp_path / name, flags) for name in "ab")
    with pytest.raises(EOFError):  # The rank never answers.
        train(1, killed, at_step(5, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert saved_steps(tmp_path / "b")[-1] in (3, 4)
    assert_same_run(train(1, killed), train(1, whole))


def test_steps_without_a_labelled_pixel_are_harmless(tmp_path):
    mostly_ignored = draw_scenes(tmp_path / "train", 12, all_ignored=range(2, 12))
    flags = {"train.batch_size": 2, "train.duration": 12}
    run = train(2, config_of("setr_naive", [mostly_ignored], tmp_path / "run", flags))
    assert column(run, "loss").count(0) >= 8
    assert max(column(run, "loss")) > 0
    assert not any(column(run, "skipped"))
    assert all(weight.isfinite().all() for weight in final_weights(run).values())


@pytest.fixture(scope="module")
def trained(scenes):
    flags = {"train.duration": 40, "eval.every": 20, "model.image_size": 24, "eval.stride": 0.5}
    flags |= {"optim.lr": 3e-3, "optim.head_lr_scale": 10}  # The recipe's rate is for fine-tuning.
    return train(1, config_of("setr_naive", scenes, scenes[0].parent / "run", flags))


def pixels_of(folder):
    return [np.array(Image.open(path)) for path in sorted(folder.glob("*.png"))]


@pytest.mark.parametrize("flags", [(), ("--eval.scales", "0.5,1,1.5", "--eval.flip", "true")])
def test_the_scores_are_scikit_learns_of_the_masks_that_predict_writes(
    flags, trained, scenes, tmp_path
):
    images, masks = scenes[1] / "images", scenes[1] / "masks"
    succeed("predict", trained, images, "--output", tmp_path / "out", *flags)
    predicted, true = pixels_of(tmp_path / "out"), pixels_of(masks)
    assert [each.shape for each in predicted] == [each.shape for each in true]
    predicted, true = (np.concatenate([m.ravel() for m in each]) for each in (predicted, true))
    pair = true[true != 255], predicted[true != 255]
    ious = 100 * metrics.jaccard_score(*pair, average=None)
    expected = {"val_miou": ious.mean(), "val_pixel_accuracy": 100 * metrics.accuracy_score(*pair)}
    expected["val_mean_class_accuracy"] = 100 * metrics.balanced_accuracy_score(*pair)

    scores = evaluate(
        2, "--init", trained, "--data.val", images, "--data.val_labels", masks, *flags
    )
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert [row["iou"] for row in scores["classes"]] == pytest.approx(ious)
    assert scores["val_miou"] > 70
    in_the_run = {name: column(trained, name)[-1] for name in expected}
    assert (in_the_run == pytest.approx(expected)) == (not flags)


def test_a_value_that_the_source_run_ignored_does_not_become_a_class(scenes, tmp_path):
    flags = {"train.duration": 1, "data.ignore_index": [3, 255]}
    source = train(1, config_of("setr_naive", scenes[:1], tmp_path / "first", flags))
    flags = SMALL | as_data(scenes[0]) | {"recipe": "segment/linear", "train.duration": 1}
    words = "finetune", "--init", source, "--output", tmp_path / "next", *as_arguments(flags)
    assert "also 3, which its run ignored" in run_ranks(1, refusal, *words)[0]
    run_ranks(1, succeed, *words, "--model.num_classes", 3)
    assert vitscale.load_model(tmp_path / "next").config.class_ids == IDS


def test_miou_chooses_the_best_checkpoint(trained):
    status = json.loads(succeed("status", trained, "--json"))
    assert (status["best_metric"], status["best_score"]) == (
        "miou",
        max(column(trained, "val_miou")),
    )


def test_the_report_shows_the_worst_images_first(trained, scenes, tmp_path):
    words = "evaluate", "--init", trained, "--data.val", scenes[1] / "images"
    words += "--data.val_labels", scenes[1] / "masks"
    words += "--report", tmp_path / "report.html", "--predictions", tmp_path / "rows.csv"
    assert "mIoU" in run_ranks(2, lambda: succeed(*words))[0]
    rows = sorted(rows_of(tmp_path / "rows.csv"), key=lambda row: float(row["pixel_accuracy"]))
    page = (tmp_path / "report.html").read_text()
    places = [page.index(f"<h3>{row['key']}:") for row in rows]
    assert places == sorted(places)
    assert page.count("<img") == 3 * 7


def test_predict_keeps_names_and_sizes_on_any_ranks_and_draws_overlays(trained, scenes, tmp_path):
    (photos := tmp_path / "photos" / "a.b").mkdir(parents=True)
    picture = Image.open(scenes[1] / "images" / "0.jpg")
    picture.save(photos / "upright.v1.png")
    exif = Image.Exif()
    exif[274] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(photos / "turned.png", exif=exif)
    picture.resize((3, 400)).save(thin := tmp_path / "thin.jpeg")
    (photos / "broken.jpg").write_bytes(b"no image")
    words = "predict", trained, photos.parent, thin, "--output", tmp_path / "out"
    status, _, errors = run_ranks(2, call, *words, "--overlays", tmp_path / "drawn")[0]
    assert (status, "broken.jpg" in errors) == (2, True)

    sizes = {"a.b/upright.v1": picture.size, "a.b/turned": picture.size, "thin": (3, 400)}
    for folder, suffix in (tmp_path / "out", "png"), (tmp_path / "drawn", "jpg"):
        found = {
            str(p.relative_to(folder)): Image.open(p).size for p in folder.rglob(f"*.{suffix}")
        }
        assert found == {f"{stem}.{suffix}": size for stem, size in sizes.items()}
    turned, upright = pixels_of(tmp_path / "out" / "a.b")
    (prediction,) = vitscale.predict(trained, picture)
    assert (turned == upright).all()
    assert (prediction.mask == upright).all()
    assert set(np.unique(upright)) == set(IDS)
    assert sorted(prediction.result.values()) == pytest.approx(
        sorted((upright == n).mean() for n in IDS), abs=1e-5
    )


def test_predict_loses_no_file(trained, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for name in "a.png", "a.jpg":
        Image.new("RGB", (8, 8)).save(photos / name)
    assert "both be saved as a.png" in refusal(
        "predict", trained, photos, "--output", tmp_path / "out"
    )
    (photos / "a.jpg").unlink()
    assert "is an input" in refusal("predict", trained, photos, "--output", photos, "--overwrite")
    write_tar(tar := tmp_path / "odd.tar", [("../../up.png", flat_png()), ("/abs.png", flat_png())])
    succeed("predict", trained, tar, "--output", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["abs.png", "up.png"]
    assert "--overwrite" in refusal("predict", trained, photos, "--output", tmp_path / "out")
    assert "Give a folder" in refusal("predict", trained, photos, "--output", tmp_path / "mask.png")
    save_small_model(classifier := tmp_path / "classifier")
    assert "segmentation model" in refusal(
        "predict", classifier, photos, "--overlays", tmp_path / "x"
    )


def test_the_whole_network_is_loaded_and_only_its_backbone_exported(trained, tmp_path):
    model = vitscale.load_model(trained)
    torch.testing.assert_close(model.state_dict(), final_weights(trained))
    assert model(torch.rand(2, 3, 16, 40)).shape == (2, 3, 16, 40)
    words = "export", trained, tmp_path / "out", "--format", "timm"
    assert "no head like setr_naive. Add --headless" in refusal(*words)
    succeed(*words, "--headless")
    assert vitscale.load_model(tmp_path / "out").config.head is None
