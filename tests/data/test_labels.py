import json

import pytest

from tests.support.shards import contents, named_contents, open_labelled, write_labelled, write_tar
from vitscale import UserError
from vitscale.data.sources.side_files import Manifest, write_manifest


def with_labels(path, *labels, suffix="cls"):
    members = [(f"{n}.png", b".") for n in range(len(labels))]
    members += [
        (f"{n}.{suffix}", text.encode()) for n, text in enumerate(labels) if text is not None
    ]
    return write_tar(path, members)


def in_folders(path, *folders):
    return write_tar(path, [(f"{folder}/{n}.png", b".") for n, folder in enumerate(folders)])


def numbers(samples):
    return [label for _, label in contents(samples)]


def test_a_number_may_be_written_in_many_ways(tmp_path):
    written = ["3", "3\n", "3\r\n", " 3 ", "3.0", "\ufeff3", "003", "3.000000e+00"]
    train, _, classes = open_labelled(with_labels(tmp_path / "0.tar", *written))
    assert (numbers(train), classes, train.class_names) == ([3] * len(written), 4, None)


def test_names_are_numbered_in_sorted_order_and_validation_follows(tmp_path):
    train, val, classes = open_labelled(
        with_labels(tmp_path / "a.tar", "cat\n", "ant", "sea lion", "bee"),
        with_labels(tmp_path / "b.tar", "sea lion", "ant"),
    )
    assert (numbers(train), numbers(val), classes) == ([2, 0, 3, 1], [3, 0], 4)
    assert train.class_names == val.class_names == ["ant", "bee", "cat", "sea lion"]


@pytest.mark.parametrize(
    ("field", "expected"),
    [("json.id", ["7", "2"]), ("json.taxon.Name", ["owl", "elk"]), ("json.a.b", ["true", "false"])],
)
def test_a_json_field(field, expected, tmp_path):
    records = [
        {"id": 7, "taxon": {"Name": "owl"}, "a.b": True},
        {"id": "2", "taxon": {"Name": "elk"}, "a.b": False},
    ]
    shard = with_labels(tmp_path / "0.tar", *map(json.dumps, records), suffix="json")
    assert [
        name for _, name in named_contents(open_labelled(shard, label_field=field)[0])
    ] == expected


@pytest.mark.parametrize(
    ("second", "field", "message"),
    [
        ("{}", "json.label", r"1\.png in .* has no label in its field json\.label"),
        ("{", "json.label", r"1\.json in .* is not JSON"),
        ('{"label": [[1]]}', "json.label", r"1\.json in .* holds '\[\[1\]\]'"),
        ('{"label": [1, 2]}', "json.label", r"1\.png in .* one class or several"),
        ("{}", "label", r"Did you mean json\.label\?"),
    ],
)
def test_bad_json_labels_are_named(second, field, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_labelled(
            with_labels(tmp_path / "0.tar", '{"label": 0}', second, suffix="json"),
            label_field=field,
        )


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["0", "-1"], "1.png in .* the label -1, which is out of range"),
        (["0", "3.5"], "3.5, which is out of range"),
        (["1440764000"], "out of range"),
        (["0", None], "1.png in .* has no label"),
        (["0", ""], "1.png in .* has no label"),
        (["0", "1\n2"], "1.cls in .* A label is one number or one name"),
        (["0", "x" * 2000], "1.cls in .* A label is one"),
        (["0", "1", "l", "l"], "2.png in .* 'l', .* mixed.* 1 more samples"),
        (["cat", "Cat"], "but others have 'cat'. Fix the typo"),
        (["cat", "cat."], "but others have 'cat'. Fix the typo"),
        (["cat", "#N/A"], "stands for a missing value"),
    ],
)
def test_bad_labels_are_named(labels, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_labelled(with_labels(tmp_path / "0.tar", *labels))


def test_a_label_without_an_image_is_named(tmp_path):
    members = [("a.png", b"."), ("a.cls", b"1"), ("b.cls", b"1")]
    with pytest.raises(UserError, match=r"b\.cls in .* is a label but no image"):
        open_labelled(write_tar(tmp_path / "0.tar", members))


def test_a_label_past_the_classes_is_named(tmp_path):
    train, val = (write_labelled(tmp_path / f"{n}.tar", [0, n]) for n in (2, 3))
    with pytest.raises(UserError, match=r"1\.png in .*3\.tar has the label 3, which is out of"):
        open_labelled(train, val)
    with pytest.raises(UserError, match=r"label 2, .* model\.num_classes gives 2"):
        open_labelled(train, **{"model.num_classes": 2})


def packed(folder, classes, labels):
    write_labelled(folder / "0.tar", labels)
    write_manifest(folder, Manifest(classes=classes, shards={"0.tar": len(labels)}))
    return folder


def test_a_class_missing_from_validation_shifts_no_label(tmp_path):
    train = packed(tmp_path / "a", ["ant", "bee", "cat"], [0, 1])
    for val in (
        packed(tmp_path / "b", ["ant", "cat"], [1, 0]),
        in_folders(tmp_path / "c.tar", "cat", "ant"),
    ):
        _, samples, classes = open_labelled(train, val)
        assert (numbers(samples), classes) == ([2, 0], 3)


def test_class_lists_that_disagree_are_refused(tmp_path):
    train, val = packed(tmp_path / "a", ["ant", "bee"], [0]), packed(tmp_path / "b", ["dog"], [0])
    with pytest.raises(UserError, match="class 'dog', which the training data lacks"):
        open_labelled(train, val)
    with pytest.raises(UserError, match=r"has 2 classes, but model\.num_classes is 1"):
        open_labelled(train, **{"model.num_classes": 1})
    with pytest.raises(UserError, match="different class lists"):
        open_labelled(tmp_path / "{a,b}")


def test_a_class_list_joins_numbers_with_names(tmp_path):
    train = with_labels(tmp_path / "a.tar", "0", "1", "2")
    val = in_folders(tmp_path / "b.tar", "n00000003", "n00000001")
    with pytest.raises(UserError, match=r"names 2 classes, .* data\.classes"):
        open_labelled(train, val)
    (tmp_path / "list").write_text("n00000003 tench, Tinca\nn00000002 owl\n\nn00000001 elk\n")
    train, val, classes = open_labelled(train, val, classes=tmp_path / "list")
    assert (numbers(train), numbers(val), classes) == ([0, 1, 2], [0, 2], 3)


def test_a_class_list_settles_names_that_look_like_slips(tmp_path):
    (tmp_path / "list").write_text("7\na\nA\nNA\n")
    shard = with_labels(tmp_path / "0.tar", "NA", "A", "a", "7")
    assert numbers(open_labelled(shard, classes=tmp_path / "list")[0]) == [3, 2, 1, 0]
    with pytest.raises(UserError, match="class 'b', which the class list lacks"):
        open_labelled(with_labels(tmp_path / "1.tar", "a", "b"), classes=tmp_path / "list")


def test_folders_named_by_numbers_are_never_taken_for_places(tmp_path):
    folders = in_folders(tmp_path / "a.tar", "10", "2", "1")
    numbered = with_labels(tmp_path / "b.tar", "2", "10")
    assert numbers(open_labelled(numbered, folders)[1]) == [10, 2, 1]
    with pytest.raises(UserError, match="could be a class's name or its place"):
        open_labelled(folders, numbered)
    (tmp_path / "list").write_text("1\n2\n10\n")
    train, val, _ = open_labelled(folders, numbered, classes=tmp_path / "list")
    assert (numbers(train), numbers(val)) == ([2, 1, 0], [1, 2])


@pytest.mark.parametrize(("train", "expected"), [("0123", [1, 2, 3]), ("1234", [0, 1, 2])])
def test_training_decides_whether_numbers_are_names_in_the_class_list(train, expected, tmp_path):
    (tmp_path / "classes.txt").write_text("1\n2\n3\n4\n")
    _, val, _ = open_labelled(
        with_labels(tmp_path / "a.tar", *train),
        with_labels(tmp_path / "b.tar", *"123"),
        classes=tmp_path / "classes.txt",
    )
    assert numbers(val) == expected


@pytest.mark.parametrize("odd", ["set/.thumbs", "set/cat/young", "other/cat"])
def test_folders_that_are_not_side_by_side_are_classes_only_if_the_user_says(odd, tmp_path):
    shard = in_folders(tmp_path / "0.tar", "set/cat", "set/dog", odd)
    with pytest.raises(UserError, match=f"{odd}/2.png in .* not beside"):
        open_labelled(shard)
    train, _, _ = open_labelled(shard, label_field="folder")
    assert named_contents(train)[2][1] == odd.rpartition("/")[2]


@pytest.mark.parametrize("splits", [("train", "val"), ("seg_train", "seg_test")])
def test_a_labelled_tar_of_several_splits_is_refused(splits, tmp_path):
    members = [(f"{split}/0.{field}", b"1") for split in splits for field in ("png", "cls")]
    with pytest.raises(UserError, match="holds several splits"):
        open_labelled(write_tar(tmp_path / "0.tar", members))


def test_classes_that_only_sound_like_splits(tmp_path):
    shard = in_folders(tmp_path / "0.tar", "train", "train_station", "test_tube")
    assert open_labelled(shard)[2] == 3
