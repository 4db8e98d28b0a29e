"""Where masks are kept, and the commands that read them: check, pack, evaluate and finetune."""

import io
import json
import os
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.commands import check, refusal, remarks, succeed
from tests.support.marks import shares_the_demo
from tests.support.masks import (
    as_val,
    blocks,
    config_with,
    grey,
    learned,
    loaded,
    photo,
    settled,
    with_palette,
    write_set,
)
from tests.support.ranks import run_ranks
from tests.support.runs import as_arguments, column, train
from tests.support.servers import Server, web
from tests.support.shards import (
    encode,
    flat_png,
    open_labelled,
    open_samples,
    write_files,
    write_tar,
)
from vitscale.config import load_config
from vitscale.config.plugins import registering
from vitscale.data.sets.opening import open_data
from vitscale.data.sources import mask_scan
from vitscale.data.sources.map_style import MapStyle
from vitscale.errors import UserError
from vitscale.objectives.spec import spec_of
from vitscale.training.configuration import run_config
from vitscale.training.initial_weights import objective_from_init
from vitscale.training.spec import make_spec
from vitscale.weights.loading import load_model

MASKS = [blocks(range(6), seed) for seed in range(6)]
AS_LISTS = [mask.tolist() for mask in MASKS]


def laid_out(folder, images, masks, roots="i m"):
    files = {name: photo(n) for n, name in enumerate(images.split())}
    write_files(folder, files | {name: grey(MASKS[n]) for n, name in enumerate(masks.split())})
    names = "data.train", "data.labels"
    return {name: str(folder / root) for name, root in zip(names, roots.split(), strict=False)}


@pytest.mark.parametrize(
    ("images", "masks", "roots"),
    [
        ("i/A.JPG i/b.jpeg", "m/a.PNG m/B.gif m/unused.png", "i m"),
        ("i/A.jpg i/a.jpg", "m/A.png m/a.png", "i m"),
        ("i/1.jpg i/1.5.jpg", "m/1.jpg.png m/1.5.jpg.png", "i m"),
        ("i/1.jpg i/10.jpg", "m/1_mask.png m/10_Segmentation.png", "i m"),
        ("i/img1.jpg i/img_2.jpg", "m/mask1.png m/label-2.png", "i m"),
        ("i/1_sat.jpg i/2.jpg", "m/1_mask.png m/2_L.png", "i m"),
        ("i/leg_L.jpg i/leg_M.jpg", "m/leg_L_gt.png m/leg_M_gt.png", "i m"),
        ("i/\u00e9.jpg i/\u00fc.jpg", "m/e\u0301.png m/u\u0308.png", "i m"),
        ("i/a/1.jpg i/b/1.jpg", "m/a/1.png m/b/1.png", "i m"),
        ("i/a/1.jpg i/b/2.jpg", "m/1.png m/2.png", "i m"),
        ("i/1.jpg i/2.jpg", "m/a/1.png m/b/2.png", "i m"),
        (
            "i/train/1.jpg i/train/2.jpg",
            "m/training/1.png m/training/2.png m/val/1.png",
            "i/train m",
        ),
        ("i/1.jpg i/2.jpg", "i/m/1.png i/m/2.png", "i i/m"),
        ("i/1.jpg i/2.jpg", "i/1.png i/2.png", "i i"),
        ("i/1.jpg i/2.jpg", "i/1_mask.png i/2.mask.png", "i"),
        ("i/a/image.jpg i/b/image.jpg", "i/a/mask.png i/b/mask.png", "i"),
        ("i/a/images/1.jpg i/b/images/1.jpg", "i/a/masks/1.png i/b/masks/1.png", "i"),
        ("i/images/1.jpg", "i/masks/1.png i/masks/unused.png", "i"),
        ("i/1.jpg i/2.jpg", "masks/1.png masks/2.png", "i ."),
    ],
)
def test_masks_are_paired_by_name(images, masks, roots, tmp_path):
    config, samples, _ = settled(laid_out(tmp_path, images, masks, roots))
    paths = (samples.source.path_of(n).relative_to(tmp_path) for n in range(len(samples)))
    found = dict(zip(map(str, paths), (m.tolist() for m in loaded(config, samples)), strict=True))
    assert found == dict(zip(images.split(), AS_LISTS, strict=False))


@pytest.mark.parametrize(
    ("images", "masks", "roots", "message"),
    [
        ("i/1.jpg i/2.jpg", "m/1.png", "i m", "2.jpg in .* has no mask"),
        ("i/1.jpg", "m/1_manual.png", "i m", "such as 1_manual.png.* --data.label_field"),
        ("i/1.jpg", "m/1.png m/1_mask.png", "i m", "several masks .* 1.png and 1_mask.png"),
        ("i/1.jpg", "m/a/1.png m/b/1.png", "i m", "several masks"),
        ("i/a/1.jpg i/b/1.jpg", "m/1.png", "i m", "would both have the mask"),
        ("i/a/1.jpg", "m/b/1.png", "i m", "has no mask"),
        ("i/train/1.jpg", "m/val/1.png", "i/train m", "has no mask"),
        ("i/1.jpg", "m/1.png", "i", "have no masks. Give a folder .* --data.labels"),
        ("i/1.jpg", "m/1.png", "i x", "no folder of masks at"),
    ],
)
def test_a_missing_or_ambiguous_mask_is_refused(images, masks, roots, message, tmp_path):
    with pytest.raises(UserError, match=message):
        settled(laid_out(tmp_path, images, masks, roots))


def test_label_field_says_how_the_names_end(tmp_path):
    flags = laid_out(tmp_path, "i/1.jpg", "m/1_first.png m/1_second.png")
    assert learned(flags | {"data.label_field": "_second.png"})[1] == AS_LISTS[1:2]


@pytest.mark.parametrize("name", ["lab_2", "face_mask", "with_mask/2"])
def test_an_image_that_is_named_like_a_mask_is_not_left_out(name, tmp_path):
    flags = laid_out(tmp_path, f"i/1.jpg i/{name}.jpg", f"i/1_gt.png i/{name}_gt.png", "i")
    with pytest.raises(UserError, match=r"may be an image itself.* --data\.label_field"):
        settled(flags)
    assert learned(flags | {"data.label_field": "_gt.png"})[1] == AS_LISTS[:2]


def test_validation_images_never_take_the_masks_of_training_images(tmp_path):
    flags = laid_out(tmp_path, "i/1.jpg v/1.jpg", "m/1.png") | {"data.val": str(tmp_path / "v")}
    with pytest.raises(UserError, match=r"--data\.val_labels"):
        settled(flags)


def test_masks_given_to_a_classifier_name_the_recipe(tmp_path):
    flags = write_set(tmp_path, map(grey, MASKS))
    assert "--recipe segment/linear" in refusal("pretrain", *as_arguments(flags))


def test_a_member_of_each_tar_sample(tmp_path):
    members = [
        (f"{n}.{s}", c)
        for n in range(3)
        for s, c in [("jpg", photo(n)), ("seg.png", grey(MASKS[n]))]
    ]
    flags = {"data.train": str(write_tar(tmp_path / "a.tar", members))}
    with pytest.raises(UserError, match=r"0\.seg\.png.* --data\.label_field seg\.png"):
        settled(flags)
    assert learned(flags | {"data.label_field": "seg.png"})[1] == AS_LISTS[:3]
    write_tar(tmp_path / "a.tar", members[:-1])
    with pytest.raises(UserError, match=r"2\.jpg in .* has no \.seg\.png"):
        settled(flags | {"data.label_field": "seg.png"})


@pytest.mark.parametrize(
    "item",
    [
        lambda image, mask: (image, Image.fromarray(mask.astype(np.uint8))),
        lambda image, mask: (image, torch.from_numpy(mask)[None]),
        lambda image, mask: {"image": image, "mask": mask},
    ],
)
def test_a_map_style_dataset_gives_masks(item):
    datasets = {"dataset": [item(photo(n), mask) for n, mask in enumerate(MASKS)]}
    with registering("items", type("Items", (MapStyle,), {"datasets": datasets})):
        assert learned({"data.source": "items", "data.train": "dataset"})[1] == AS_LISTS


def test_a_dataset_of_masks_given_to_a_classifier_names_the_recipe():
    source = type("Items", (MapStyle,), {"datasets": {"dataset": [(photo(), MASKS[0])]}})
    with registering("items", source):
        (problem,) = open_samples("dataset", source="items").label_problems
    assert "--recipe segment/linear" in problem.message


# The scan.


def test_the_ranks_share_one_scan_which_is_cached_until_a_mask_changes(tmp_path):
    flags, log = write_set(tmp_path, map(grey, MASKS)), tmp_path / "log"

    def rank():
        def logged(*arguments, scan=mask_scan._scan_part):
            with log.open("a") as file:
                file.writelines(f"{sample}\n" for sample in arguments[-1])
            return scan(*arguments)

        mask_scan._scan_part, mask_scan._LEAST_PART = logged, 2
        return settled(flags)[0].model.classes

    assert run_ranks(2, rank) == [6, 6]
    assert sorted(log.read_text().split()) == list("012345")
    assert settled(flags)[0].model.classes == 6
    write_files(tmp_path, {"masks/4.png": grey(MASKS[0] + 1)})
    assert settled(flags)[0].model.classes == 7


def test_a_large_set_is_sampled_unless_its_classes_must_be_found(tmp_path, monkeypatch):
    monkeypatch.setattr(mask_scan, "MOST_LOCAL", 2)
    flags = write_set(tmp_path, [grey(mask + (n == 4)) for n, mask in enumerate(MASKS)])
    assert settled(flags)[0].model.classes == 7
    config, samples, _ = settled(flags | {"model.num_classes": 6})
    assert samples.mask_scan.scanned == 2
    with pytest.raises(UserError, match=r"masks/4\.png has the value 6"):
        loaded(config, samples)
    assert "4.png has the value 6" in remarks(
        check(
            *as_arguments(flags),
            "--recipe",
            "segment/setr_naive",
            "--model.num_classes",
            6,
            "--decode",
        )[1]
    )


def test_any_changed_mask_changes_the_fingerprint(tmp_path):
    flags = write_set(tmp_path, [encode(MASKS[0].astype(np.uint8), "BMP")] * 130, "bmp")
    samples = settled(flags)[1]
    before, path = samples.fingerprint, tmp_path / "masks" / "1.bmp"
    os.utime(path, (1, 1))
    assert "1.bmp is gone, or has been written to" in str(samples.changes()[0])
    assert settled(flags)[1].fingerprint == before
    path.write_bytes(encode(MASKS[1].astype(np.uint8), "BMP"))
    assert settled(flags)[1].fingerprint != before


# pack and check.


def packed_members(folder):
    with tarfile.open(folder / "shard-000000.tar") as tar:
        members = [tar.extractfile(member).read() for member in tar]
    return {
        path.decode(): (image, mask) for path, image, mask in zip(*[iter(members)] * 3, strict=True)
    }


def test_pack_writes_plain_upright_masks_that_follow_its_shrinking(tmp_path):
    colours = np.array([[0, 0, 0], [9, 0, 0], [0, 9, 0], [9, 9, 9]], np.uint8)
    masks = [blocks(range(4), seed) for seed in range(4)]
    flags = write_set(tmp_path, [encode(colours[mask]) for mask in masks])
    exif = Image.Exif()
    exif[274] = 8
    classes = "a 0 0 0\nb 9 0 0\nc 0 9 0\nvoid 9 9 9"
    write_files(tmp_path, {"images/0.jpg": photo(exif=exif), "classes.txt": classes})
    words = "--data.labels", flags["data.labels"], "--data.classes", tmp_path / "classes.txt"
    words += "--data.ignore_index", 3, "--max_side", 12
    assert "masks of 3 classes" in succeed("pack", flags["data.train"], tmp_path / "out", *words)

    expected = [np.rot90(masks[0])[::2, ::2], *(mask[::2, ::2] for mask in masks[1:])]
    for name, files in packed_members(tmp_path / "out").items():
        image, mask = (np.array(Image.open(io.BytesIO(file))) for file in files)
        assert mask.tolist() == np.array([0, 1, 2, 255])[expected[int(name[0])]].tolist()
        assert image.shape[:2] == mask.shape

    succeed("pack", tmp_path / "out", tmp_path / "again")
    with Server(web(tmp_path)) as server:
        config, samples, _ = settled({"data.train": f"{server.url}/again"})
        found = {samples.key(n): m.tolist() for n, m in enumerate(loaded(config, samples))}
    assert found == {f"{n}.jpg": mask.tolist() for n, mask in enumerate(expected)}
    assert (samples.class_names, config.model.class_colours[1]) == (["a", "b", "c"], "090000")
    for_predict = open_samples(tmp_path / "out")
    assert len(for_predict) == 4
    assert "--recipe segment/linear" in str(for_predict.label_problems[0])
    assert check(tmp_path / "out")[1]["classes"] == 3


def test_a_held_out_split_keeps_all_the_classes(tmp_path):
    flags = write_set(tmp_path, [grey(blocks([0, 10 + n])) for n in range(4)])
    out = tmp_path / "out"
    succeed(
        "pack",
        flags["data.train"],
        out,
        "--data.labels",
        flags["data.labels"],
        "--val_fraction",
        0.25,
    )
    config, samples, val = settled({"data.train": str(out), "data.val": str(out)})
    assert (config.model.class_ids, len(samples)) == ((0, 10, 11, 12, 13), 3)
    assert loaded(config, val)[0].tolist() == blocks([0, 1 + int(val.key(0)[0])]).tolist()


def test_a_mixture_joins_its_sets_ids(tmp_path):
    for name, ids in ("a", [0, 5]), ("b", [0, 2]), ("c", [0, 255]):
        flags = write_set(tmp_path / name, [grey(blocks(ids))])
        succeed(
            "pack",
            flags["data.train"],
            tmp_path / name / "out",
            "--data.labels",
            flags["data.labels"],
        )

    def mixed(*names):
        return {"data.train": [str(tmp_path / n / "out") for n in names], "data.weights": [1, 1]}

    assert learned(mixed("a", "b")) == ((0, 2, 5), [blocks([0, n]).tolist() for n in (2, 1)])
    with pytest.raises(UserError, match="different classes"):
        settled(mixed("a", "c"))


def test_check_gives_the_fractions_and_draws_overlays(tmp_path):
    masks = [blocks([0, 0, 0, 1, 1, 255], seed) for seed in range(2)]
    palette = [[0, 0, 0], [255, 0, 0]] + [[9, 9, 9]] * 254
    flags = write_set(tmp_path, [with_palette(mask, palette) for mask in masks])
    write_files(tmp_path, {"images/0.jpg": encode(np.full((16, 24, 3), 255, np.uint8))})
    status, report = check(*as_arguments(flags), "--contact_sheet", tmp_path / "sheet.png")
    assert (status, report["masks"]["ignored"]) == (0, pytest.approx(1 / 6))
    assert [row["fraction"] for row in report["masks"]["classes"]] == pytest.approx([1 / 2, 1 / 3])
    first = np.array(Image.open(tmp_path / "sheet.png"))[6:166, 6:166]
    assert (first == (255, 115, 115)).all(axis=2).mean() == pytest.approx(2 / 9, abs=0.02)
    assert "33.333%  1" in succeed("check", *as_arguments(flags))


@shares_the_demo
def test_the_demo_has_masks_of_its_shapes():
    config = load_config(["demo_segment"])
    samples, _ = open_data(config.data, spec_of(config).fields)
    spec = make_spec(config, 1, on_gpu=False)
    assert spec.class_names[:3] == ["background", "bars", "cross"]
    for sample, mask in enumerate(loaded(spec.config, spec.train.subset(np.arange(20)))):
        brightness = np.array(Image.open(io.BytesIO(samples.read(sample)))).max(axis=2)
        assert ((brightness > 140) == (mask > 0)).mean() > 0.9


# Models that have classes already.


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")
    flags = write_set(folder, [grey(blocks([3, 7, 40, 11], seed)) for seed in range(2)])
    write_files(folder, {"classes.txt": "a\nb\nc"})
    flags |= {"data.classes": str(folder / "classes.txt"), "data.ignore_index": 11}
    flags |= {"train.batch_size": 2, "train.duration": 1, "output": str(folder / "run")}
    return train(1, config_with(flags)), flags


def test_evaluate_reads_masks_with_the_models_ids(run, tmp_path):
    def pixels(values, *words):
        flags = as_val(write_set(tmp_path / str(values[0]), [grey(blocks(values))]))
        words = "--init", run[0], *as_arguments(flags), "--data.workers", 0, *words
        scores = json.loads(run_ranks(1, succeed, "evaluate", "--json", *words)[0])
        return {row["name"]: row["pixels"] for row in scores["classes"] if row["pixels"]}

    write_files(tmp_path, {"other.csv": "id,name\n1,c\n2,b"})
    expected = {"b": 64, "c": 256}
    assert pixels([7, 11, 40, 40, 40, 40]) == expected
    assert pixels([2, 11, 1, 1, 1, 1], "--data.classes", tmp_path / "other.csv") == expected
    assert pixels([5, 11, 6, 6, 6, 6], "--model.class_ids", "4,5,6") == expected


def test_a_resume_notices_a_changed_mask(run, tmp_path):
    flags = write_set(tmp_path, [grey(blocks([3, 7, 40, 11], seed)) for seed in (0, 5)])
    config = config_with(run[1] | flags)
    with pytest.raises(Exception, match=r"differs from its checkpoint.*\n  data\.train"):
        train(1, config)
    assert column(run[0], "step") == [1]


def test_fine_tuning_keeps_the_head_and_its_ids_only_for_the_same_classes(run, tmp_path):
    def start(values, flags):
        flags |= write_set(tmp_path / str(values), [grey(blocks(values))])
        flags |= {"recipe": ["segment/setr_naive"], "init": str(run[0]), "model.head_width": 4}
        spec = make_spec(
            run_config(flags | {"train.batch_size": 1, "model.image_size": 16}), 1, False
        )
        new = objective_from_init(spec.config, spec.class_names, 1).model.head.state_dict()
        is_kept = all(map(torch.equal, new.values(), old.values()))
        return spec.config.model.class_ids, is_kept

    old = load_model(run[0]).head.state_dict()
    assert start([3, 7, 40], {}) == ((3, 7, 40), True)
    assert start([0, 1, 2], {}) == ((0, 1, 2), False)
    assert start([7, 40], {}) == ((7, 40), False)
    assert start([7, 40], {"finetune.head": "keep"}) == ((3, 7, 40), True)
    names = {"data.classes": run[1]["data.classes"]}
    assert start([7, 40], dict(names)) == ((3, 7, 40), True)
    assert start([0, 1, 2], dict(names)) == ((0, 1, 2), True)


def test_folders_of_images_and_masks_are_not_taken_for_two_classes(tmp_path):
    write_set(tmp_path / "set", [grey(blocks([0, 1]))] * 3)
    assert "would be two classes" in refusal("pack", tmp_path / "set", tmp_path / "shards")
    succeed("pack", tmp_path / "set", tmp_path / "shards", "--data.label_field", "folder")
    assert len(open_samples(tmp_path / "shards")) == 6


def test_a_tar_of_images_and_masks_is_not_taken_for_two_classes(tmp_path):
    members = [(f"{folder}/{n}.png", flat_png(n)) for folder in ("images", "masks") for n in (0, 1)]
    tar = write_tar(tmp_path / "set.tar", members)
    with pytest.raises(UserError, match="would be two classes"):
        open_labelled(tar)
    assert len(open_samples(tar, label_field="folder")) == 4


def test_validation_masks_that_are_not_given_are_asked_for(tmp_path):
    flags = write_set(tmp_path / "train", [grey(blocks([0, 1]))] * 3)
    write_files(tmp_path / "val", {"other.jpg": photo(9)})
    with pytest.raises(UserError, match=r"--data\.val_labels"):
        settled(flags | {"data.val": str(tmp_path / "val")})
