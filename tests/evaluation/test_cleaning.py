"""The finders of wrong labels and near duplicates, and the files that they give back to a run."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file, save_file

import vitscale
from tests.support.commands import check, refusal, rows_of, succeed
from tests.support.models import save_small_model
from vitscale.config import DataConfig
from vitscale.data.sets.opening import open_sets
from vitscale.evaluation import near_pairs
from vitscale.evaluation.embeddings import Embeddings
from vitscale.evaluation.label_noise import judge_labels

CLASSES = "=red", "<green>", "blue sky"  # A spreadsheet and a page must take these as text.
QUIET = "--data.workers", 0


def picture(rng, colour):
    blobs = rng.integers(120, size=(5, 5, 3)) + 130 * np.eye(3)[colour]
    return Image.fromarray(blobs.astype(np.uint8)).resize((48, 48), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Both splits use the same file names. Two labels are wrong, and there are four copies."""
    folder, rng = tmp_path_factory.mktemp("cleaning"), np.random.default_rng(0)
    for split, count in ("train", 20), ("val", 6):
        for colour, name in enumerate(CLASSES):
            (place := folder / "photos" / split / name).mkdir(parents=True)
            for number in range(count):
                is_wrong = (split, number) == ("train", 3) and colour < 2
                picture(rng, colour + is_wrong).save(place / f"{number}.png")
    train = folder / "photos" / "train" / CLASSES[2]
    Image.open(train / "0.png").save(train / "0.jpg", quality=70)
    Image.open(train / "1.png").resize((30, 30)).save(train / "small.png")
    Image.open(train / "1.png").resize((99, 99)).save(train / "large.png")
    Image.open(folder / "photos" / "val" / CLASSES[2] / "5.png").save(train / "leak.jpg")
    (train / "broken.png").write_bytes((train / "2.png").read_bytes()[:99])
    torch.manual_seed(0)
    save_small_model(folder / "model", None, num_classes=0, pool="mean")
    return folder


def labelled(samples):
    return {samples.key(n): samples.label_text(n) for n in range(len(samples))}


def opened(**settings):
    return open_sets(DataConfig.parse({k: str(v) for k, v in settings.items()}), strict=True)


def stored(path, features, labels):
    keys = np.frombuffer(json.dumps(list(range(len(labels)))).encode(), np.uint8)
    save_file({"features": features.astype(np.float32), "labels": labels, "keys": keys}, path)
    return path


@pytest.mark.parametrize("is_packed", [False, True], ids=["folders", "shards"])
def test_a_corrected_table_and_the_list_go_back_into_a_run(is_packed, work, tmp_path):
    train, val = work / "photos" / "train", work / "photos" / "val"
    if is_packed:
        (copy := shutil.copytree(train, tmp_path / "loose")).joinpath(
            CLASSES[2], "broken.png"
        ).unlink()
        succeed("pack", copy, train := tmp_path / "shards", "--samples_per_shard", 25)
    words = train, "--init", work / "model", *QUIET
    counts = json.loads(succeed("mislabelled", *words, "--output", tmp_path / "labels", "--json"))
    assert (counts["train"]["suspects"], counts["train"]["unjudged"]) == (2, not is_packed)
    rows = rows_of(table := tmp_path / "labels" / "labels.csv")
    suspects = {row["image"].partition("/")[2]: row["suggested"] for row in rows[:2]}
    assert suspects == {"=red/3.png": "<green>", "<green>/3.png": "blue sky"}
    assert "'=red" in {row["label"] for row in rows}
    page = (tmp_path / "labels" / "report.html").read_text()
    assert (page.count("<img"), "<green>" in page) == (2, False)

    with table.open("w", encoding="utf-8-sig", newline="") as file:  # as a German Excel saves it
        corrected = [row | {"label": row["suggested"] or row["label"]} for row in rows]
        csv.writer(file, delimiter=";").writerows([rows[0], *(r.values() for r in corrected)])
    own = {"val": work / "photos"} if not is_packed else {}
    fixed, of_val = opened(train=train, labels=table, **own)
    assert labelled(fixed) == labelled(opened(train=train)[0]) | suspects
    assert is_packed or labelled(of_val) == labelled(opened(train=val)[0])

    file = tmp_path / "labels" / "train.safetensors"
    words = file, "--data.val", val, "--init", work / "model", "--cosine", 1, *QUIET
    counts = json.loads(succeed("duplicates", *words, "--output", tmp_path / "copies", "--json"))
    assert [counts[name] for name in ("groups", "left_out", "val_in_train")] == [3, 4, 1]
    assert (tmp_path / "copies" / "report.html").read_text().count("<img") == 7
    kept, _ = opened(train=train, labels=table, train_list=counts["list"])
    left_out = {f"blue sky/{name}" for name in ("0.jpg", "1.png", "small.png", "leak.jpg")}
    assert labelled(kept) == {k: v for k, v in labelled(fixed).items() if k not in left_out}
    flags = "--data.train_list", counts["list"], "--train.batch_size", 4
    assert check(train, *flags)[1]["samples"] == len(kept)
    if is_packed:
        succeed("pack", train, tmp_path / "clean", "--list", counts["list"])
        assert labelled(opened(train=tmp_path / "clean")[0]).keys() == labelled(kept).keys()


def test_both_sets_are_judged_together_and_nothing_of_the_users_is_touched(work, tmp_path):
    before = {file: file.stat().st_mtime_ns for file in work.rglob("*")}
    settings = {"data.val": work / "photos", "data.workers": 0}
    counts = vitscale.mislabelled(work / "photos", tmp_path / "a", settings, model=work / "model")
    assert [(each["images"], each["suspects"]) for each in counts.values()] == [(65, 2), (18, 0)]
    tables = {"labels": counts["train"]["table"], "val_labels": counts["val"]["table"]}
    sets = opened(train=work / "photos", val=work / "photos", **tables)
    assert list(map(len, sets)) == [65, 18]
    files = tmp_path / "a" / "train.safetensors", {"data.val": tmp_path / "a" / "val.safetensors"}
    assert vitscale.duplicates(files[0], tmp_path / "b", files[1], cosine=1)["left_out"] == 4
    assert before == {file: file.stat().st_mtime_ns for file in work.rglob("*")}


def test_classes_that_are_named_by_numbers_keep_their_names(work, tmp_path):
    for name, number in zip(CLASSES, ("01", "02", "10"), strict=True):
        shutil.copytree(work / "photos" / "val" / name, tmp_path / "photos" / number)
    words = tmp_path / "photos", "--init", work / "model", "--output", tmp_path / "out", *QUIET
    flags = succeed("mislabelled", *words).splitlines()[1].partition("train with ")[2].split()
    assert (
        check(tmp_path / "photos", *flags)[1]["classes"] == check(tmp_path / "photos")[1]["classes"]
    )


def test_unfit_input_is_refused_with_its_cause(work, tmp_path):
    photos, model = shutil.copytree(work / "photos" / "val", tmp_path / "photos"), work / "model"
    succeed("embed", model, photos, "--output", file := tmp_path / "f.safetensors", *QUIET)
    out = "--output", tmp_path / "out"
    assert "as --init facebook/dinov2-small" in refusal("duplicates", photos, *out)
    assert "has its own model" in refusal("duplicates", file, "--init", model, *out)
    assert "from 0.5 to 1" in refusal("duplicates", file, "--cosine", 97, *out)
    assert refusal("mislabelled", photos, "--init", model, "--output", photos, "--overwrite")
    assert "no class folder" in refusal("mislabelled", photos / CLASSES[2], "--init", model, *out)
    other = stored(tmp_path / "other.safetensors", np.ones((4, 3)), np.arange(4))
    assert "Embed both with one model" in refusal("duplicates", file, "--data.val", other, *out)
    assert "two classes of 5 images" in refusal("mislabelled", other, *out)
    piped = {"files": json.dumps([[f"pipe:touch {tmp_path}/ran", 4]])}
    save_file(load_file(other), other, piped)
    assert "never run" in refusal("duplicates", other, *out)
    (photos / CLASSES[0] / "1.png").unlink()
    assert "1.png is gone" in refusal("duplicates", file, *out)
    assert not (tmp_path / "out").exists()
    assert "Only embeddings were compared" in succeed("duplicates", file, *out, "--without_images")


@pytest.mark.parametrize(("classes", "rate"), [(2, 0.1), (12, 0.05), (5, 0)])
def test_the_chances_are_those_of_the_model_that_made_the_labels(classes, rate, tmp_path):
    rng, count = np.random.default_rng(classes), 3000
    centres, truth = 0.8 * rng.normal(size=(classes, 16)), rng.integers(classes, size=count)
    features = centres[truth] + rng.normal(size=(count, 16))
    labels = (truth + (rng.random(count) < rate) * rng.integers(1, classes, count)) % classes
    file = Embeddings.open(stored(tmp_path / "f.safetensors", features, labels))
    _, (judged,) = judge_labels([file])

    distances = torch.from_numpy(((features[:, None] - centres) ** 2).sum(axis=2))
    own = (-distances / 2).softmax(dim=1)[range(count), labels]
    wrong = rate * (1 - own) / (classes - 1)
    assert (judged.chances - wrong / (wrong + (1 - rate) * own)).abs().mean() < 0.02
    assert judged.chances.sum().item() == pytest.approx((labels != truth).sum(), rel=0.2, abs=15)


def test_faiss_finds_the_pairs_that_comparing_all_does(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    features = 50 + rng.normal(size=(3000, 48))  # All have a cosine of nearly 1 before centring.
    features[2000:2100] = features[:100] + 0.05 * rng.normal(size=(100, 48))
    features[500] = np.nan
    halves = (
        stored(tmp_path / f"{n}", x, np.zeros(1500, int))
        for n, x in enumerate(np.split(features, 2))
    )
    files = [Embeddings.open(half, needs_labels=False) for half in halves]
    for most_exact in 3000, 10:
        monkeypatch.setattr(near_pairs, "MOST_EXACT", most_exact)
        pairs = near_pairs.near_pairs(files, 0.97)
        found = {tuple(sorted(pair)) for pair in zip(pairs.first, pairs.second, strict=True)}
        assert found == {(row, row + 2000) for row in range(100)}
