"""Loose images as a data source."""

import os

import pytest
from torchvision.datasets import ImageFolder

from tests.support.commands import check, remarks
from tests.support.shards import (
    contents,
    flat_png,
    named_contents,
    open_labelled,
    open_samples,
    write_files,
)
from vitscale import UserError
from vitscale.config import load_config
from vitscale.data.sets.opening import open_named_sets
from vitscale.errors import Fault


def tree(folder, *names):
    return write_files(folder, {name: flat_png(50 + n) for n, name in enumerate(names)})


def test_class_folders_give_what_torchvision_finds(tmp_path):
    tree(tmp_path, "owl/2.png", "owl/10.PNG", "elk 2/a b.png", "elk 10/c.png", "Yak/d.png")
    theirs = ImageFolder(tmp_path)
    write_files(tmp_path, {"notes.txt": "", "owl/._2.png": "litter", ".git/x.png": flat_png()})
    ours = open_samples(tmp_path)
    assert ours.class_names == theirs.classes
    found = [(str(tmp_path / ours.key(n)), ours.label(n)) for n in range(len(ours))]
    assert sorted(found) == sorted(theirs.samples)
    assert all(ours.read(n) == (tmp_path / ours.key(n)).read_bytes() for n in range(5))


def test_each_role_takes_its_split_and_a_class_that_validation_lacks_shifts_nothing(tmp_path):
    tree(tmp_path, "Train/ant/0.png", "Train/bee/0.png", "valid/bee/0.png", "test/ant/0.png")
    train, val, classes = open_labelled(tmp_path, tmp_path)
    assert (len(train), classes, contents(val)) == (2, 2, [(flat_png(52), 1)])


def test_one_folder_with_one_table_and_a_list_for_each_split(tmp_path):
    photos = tree(tmp_path / "photos", *(f"{n}.png" for n in range(5)))
    table = "file,kind\n" + "".join(f"photos/{n}.png,{'ab'[n % 2]}\n" for n in range(5))
    write_files(tmp_path, {"labels": table, "train_list": "0\n1\n\n2\n", "val_list": "3.png\r\n"})
    files = {name: tmp_path / name for name in ("labels", "train_list", "val_list")}
    train, val, _ = open_labelled(photos, photos, **files)
    assert named_contents(train) == [(flat_png(50 + n), "aba"[n]) for n in range(3)]
    assert named_contents(val) == [(flat_png(53), "b")]
    files["val_list"].write_text("3.png\n9.png\n")
    with pytest.raises(UserError, match=r"such as '9\.png'"):
        open_labelled(photos, photos, **files)


def test_images_that_are_trained_and_validated_on_are_refused(tmp_path):
    status, report = check(tree(tmp_path, "a/0.png", "b/0.png"), "--data.val", tmp_path)
    assert (status, "both trained and validated on" in remarks(report)) == (2, True)


def test_a_flat_folder_needs_a_table_unless_the_objective_needs_no_labels(tmp_path):
    status, report = check(tree(tmp_path, "0.png", "1.png"))
    assert (status, "--data.labels" in remarks(report)) == (2, True)
    assert check(tmp_path, "--recipe", "mae/b16", "--train.batch_size", 2)[0] == 0


def test_the_fingerprint_follows_the_images_and_not_the_folders_place(tmp_path):
    before = open_samples(tree(tmp_path / "a", "x/0.png", "y/0.png")).fingerprint
    (tmp_path / "a").rename(tmp_path / "b")
    assert open_samples(tmp_path / "b").fingerprint == before
    (tmp_path / "b/x/0.png").rename(tmp_path / "b/y/1.png")
    assert open_samples(tmp_path / "b").fingerprint != before


def test_a_file_that_changes_is_a_fault_and_a_fifo_or_a_dead_link_is_undecodable(tmp_path):
    tree(tmp_path, "x/0.png", "y/0.png")
    os.mkfifo(tmp_path / "y/1.png")
    (tmp_path / "y/2.png").symlink_to("nowhere")
    assert check(tmp_path)[1]["pictures"]["undecodable"] == 2
    samples = open_samples(tmp_path)
    assert samples.source.changes() == []
    (tmp_path / "x/0.png").write_bytes(b"shorter")
    assert [problem.key for problem in samples.source.changes()] == ["x/0.png"]
    with pytest.raises(Fault, match="has changed"):
        samples.read(0)


@pytest.mark.parametrize(
    "listing",
    [
        "red fox/2\nred fox/3\n",
        ",id,label\n0,2,cat\n1,3,cat\n",
        "label,image\ncat,2.png\ncat,3.png\n",
        "1 2.png\n2 3.png\n",
        "image\n2.png\n3.png",
        '["2.png", "3.png"]',
    ],
)
def test_a_list_as_people_save_it(listing, tmp_path):
    tree(tmp_path / "photos", *(f"red fox/{n}.png" for n in range(4)))
    (tmp_path / "list").write_text(listing)
    samples = open_samples(tmp_path / "photos", train_list=tmp_path / "list")
    assert list(map(samples.key, range(len(samples)))) == ["red fox/2.png", "red fox/3.png"]


def test_a_list_that_matches_nothing_is_named(tmp_path):
    photos = tree(tmp_path / "photos", "0.png")
    write_files(tmp_path, {"list": "9.png", "table": "0.png,cat"})
    flags = "--data.train_list", tmp_path / "list", "--data.labels", tmp_path / "table"
    status, report = check(photos, "--data.val", photos, *flags)
    assert (status, "such as '9.png'" in remarks(report)) == (2, True)


METADATA = {
    "metadata.jsonl": "".join(
        f'{{"file_name": "part{n // 2}/{n}.png", "label": "{name}"}}\n'
        for n, name in enumerate(["sick", "well"] * 2)
    ),
    "Metadata.csv": "file_name,label\npart0/0.png,sick\npart0/1.png,well\n"
    "part1/2.png,sick\npart1/3.png,well\n",
}


@pytest.fixture
def parts(tmp_path):
    return tree(tmp_path, *(f"part{n // 2}/{n}.png" for n in range(4)))


@pytest.mark.parametrize("name", METADATA)
def test_the_labels_of_a_metadata_file_win_over_the_folders(name, parts):
    write_files(parts, {name: METADATA[name]})
    assert [label for _, label in named_contents(open_labelled(parts)[0])] == ["sick", "well"] * 2
    assert open_labelled(parts, label_field="folder")[0].class_names == ["part0", "part1"]


@pytest.mark.parametrize("text", ["", "file_name,text\n" + "part0/0.png,a\npart0/1.png,b\n"])
def test_metadata_without_labels_leaves_them_to_the_folders(text, parts):
    write_files(parts, {"metadata.csv": text, "part1/metadata.jsonl": ""})
    assert open_labelled(parts)[0].class_names == ["part0", "part1"]


def test_a_column_of_metadata_that_may_hold_the_labels_must_be_named(parts):
    write_files(parts, {"metadata.jsonl": METADATA["metadata.jsonl"].replace("label", "finding")})
    with pytest.raises(UserError, match=r"'finding'.*data\.label_column"):
        open_labelled(parts)
    assert open_labelled(parts, label_column="finding")[0].class_names == ["sick", "well"]


def test_a_tables_rows_never_label_another_sets_images_of_the_same_names(tmp_path):
    flat, other = tree(tmp_path / "flat", "0.png", "1.png"), tmp_path / "other"
    tree(other, "dog/0.png", "cat/1.png")
    third = tree(tmp_path / "third", "cat/8.png", "dog/9.png")
    (tmp_path / "table").write_text("0.png,cat\n1.png,dog\n")
    labels, weights = ("--data.labels", tmp_path / "table"), ("--data.weights", 1, 1)
    for words in (flat, third, "--data.val", other), (flat, other):
        status, report = check(*words, *weights, *labels)
        assert (status, "2 rows of" in remarks(report)) == (2, True)
    assert "names none" in remarks(
        check(third, tree(tmp_path / "x", "cat/7.png"), *weights, *labels)[1]
    )

    flags = {"data.labels": str(tmp_path / "table"), "eval.sets": f"other={other}"}
    config = load_config([], flags | {"model.num_classes": 2})
    (samples,) = open_named_sets(config, ["cat", "dog"]).values()
    assert named_contents(samples) == [(flat_png(51), "cat"), (flat_png(50), "dog")]
    status, report = check(third, "--eval.sets", f"t={third}", "--train.batch_size", 2)
    assert (status, "both trained and validated on" in remarks(report)) == (2, True)
