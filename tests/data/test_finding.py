import json
import os

import pytest

from vitscale import UserError
from vitscale.data.io.retries import RetryPolicy
from vitscale.data.sources.discovery import find_shards


def found(*sources, role="train"):
    return [
        str(shard) for shard in find_shards(list(map(str, sources)), role, RetryPolicy(1, 0)).shards
    ]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture
def folder(tmp_path):
    return touch(tmp_path / "my data", "0.tar", "1.tar", "2.tar", "10.TAR", "._0.tar", "notes.txt")


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        ([""], ["0.tar", "1.tar", "2.tar", "10.TAR"]),
        (["/1.tar"], ["1.tar"]),
        (["/*.tar"], ["0.tar", "1.tar", "2.tar"]),
        (["/*"], ["0.tar", "1.tar", "2.tar", "10.TAR"]),
        (["/{1..2}.tar"], ["1.tar", "2.tar"]),
        (["/2.tar", "/{0,1}.t?r"], ["2.tar", "0.tar", "1.tar"]),
    ],
)
def test_folders_files_globs_and_braces(folder, sources, names):
    assert found(*(f"{folder}{s}" for s in sources)) == [f"{folder}/{name}" for name in names]


def test_a_glob_may_span_folders(tmp_path):
    touch(tmp_path, "part10/a.tar", "part2/a.tar", "part2/b.txt", "other/a.tar")
    assert found(tmp_path / "part*/*.tar") == [f"{tmp_path}/part{n}/a.tar" for n in (2, 10)]


def test_a_real_name_is_not_a_pattern(tmp_path):
    (shard := tmp_path / "a[1]{2,3}::.tar").touch()
    assert found(shard) == [str(shard)]
    touch(tmp_path, "set[1]/0.tar")
    assert found(tmp_path / "set[1]/*.tar") == [f"{tmp_path}/set[1]/0.tar"]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["/{0..3}.tar"], "/3.tar: No such file"),
        (["/val-*.tar"], "No shard at .*val-"),
        (["/{0..3.tar"], "braces"),
        (["/" + "x" * 300], "too long"),
        (["", "/1.tar"], "1.tar is given twice"),
        (["/.."], "No images or .tar shards are found"),
        (["/{0..999999999999}.tar"], "more than 1,000,000"),
        (["/1.tar::"], "is empty"),
    ],
)
def test_mistakes_are_named(folder, sources, message):
    with pytest.raises(UserError, match=message):
        found(*(f"{folder}{source}" for source in sources))


@pytest.mark.parametrize("twin", ["link.tar", "0.tar.gz"])
def test_a_shard_beside_its_link_or_compressed_copy_is_not_read_twice(twin, folder):
    (folder / twin).symlink_to("0.tar") if twin == "link.tar" else touch(folder, twin)
    with pytest.raises(UserError, match="is given twice, also as"):
        found(folder)


def test_a_fifo_is_refused_instead_of_waited_for(tmp_path):
    os.mkfifo(tmp_path / "0.tar")
    with pytest.raises(UserError, match="is not a file"):
        found(tmp_path)


@pytest.mark.parametrize(
    ("train", "val", "others"),
    [
        ("in1k-train-0.tar", "in1k-validation-0.tar", ["in1k-test-0.tar"]),
        ("Train_0.tar", "VAL_0.tar", []),
        ("cocoTrain2017.tar", "cocoTest2017.tar", []),
        ("train/0.tar", "test/0.tar", []),
        ("training_set/0.tar", "test_set/0.tar", []),
        ("train2017/0.tar", "val2017/0.tar", ["test2017/0.tar"]),
    ],
)
def test_a_folder_of_several_splits_gives_each_role_its_own(train, val, others, tmp_path):
    touch(tmp_path, train, val, *others)
    assert found(tmp_path, role="train") == [str(tmp_path / train)]
    assert found(tmp_path, role="val") == [str(tmp_path / val)]


@pytest.mark.parametrize(
    ("names", "source"),
    [
        (["train-0.tar", "val-0.tar"], "*.tar"),
        (["train/0.tar", "val/0.tar"], "*/*.tar"),
        (["train/0.tar", "val/0.tar"], "*"),
        (["shard-0.tar", "val-0.tar"], ""),
        (["val-0.tar", "test-0.tar"], ""),
    ],
)
def test_several_splits_are_never_read_as_one(names, source, tmp_path):
    with pytest.raises(UserError, match="holds several splits"):
        found(touch(tmp_path, *names) / source)


def test_splits_that_the_user_spells_out_are_joined(tmp_path):
    touch(tmp_path, "train-0.tar", "val-0.tar", "test-0.tar")
    assert len(found(tmp_path / "{train,val}-*.tar")) == 2


@pytest.mark.parametrize("pattern", ["**/*.tar", "**"])
def test_two_stars_reach_every_depth(pattern, tmp_path):
    names = ["0.tar", "a/1.tar", "a/b/c/2.tar"]
    touch(tmp_path, *names, ".cache/3.tar")
    assert found(tmp_path / pattern) == [str(tmp_path / name) for name in names]


def test_two_folders_of_one_split_must_be_named(tmp_path):
    with pytest.raises(UserError, match="holds both train_1/ and train_2/"):
        found(touch(tmp_path, "train_1/0.tar", "train_2/0.tar", "val/0.tar"))


def test_of_several_wids_lists_each_role_takes_its_own(tmp_path):
    touch(tmp_path, "0.tar", "1.tar")
    for name, url in ("train", "1.tar"), ("test", "0.tar"):
        content = {"wids_version": 1, "shardlist": [{"url": url}]}
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    assert found(tmp_path) + found(tmp_path, role="val") == [f"{tmp_path}/{n}.tar" for n in (1, 0)]
    (tmp_path / "test.json").rename(tmp_path / "other.json")
    with pytest.raises(UserError, match="several lists of shards"):
        found(tmp_path)


def missing(folder, role="train"):
    return [
        problem.shard for problem in find_shards([str(folder)], role, RetryPolicy(1, 0)).problems
    ]


def test_a_download_of_validation_alone_is_not_trained_on(tmp_path):
    splits = {name: {"filenames": [f"{name}-0.tar"]} for name in ("train", "validation")}
    (touch(tmp_path, "validation-0.tar") / "_info.json").write_text(json.dumps({"splits": splits}))
    assert (missing(tmp_path), missing(tmp_path, "val")) == ([f"{tmp_path}/train-0.tar"], [])


def test_statistics_whose_shard_is_missing(tmp_path):
    for number in range(2):
        (tmp_path / f"{number}_stats.json").write_text('{"successes": 1}')
    assert missing(touch(tmp_path, "0.tar")) == [f"{tmp_path}/1.tar"]


def test_a_web_page_in_place_of_a_side_file_is_none(tmp_path):
    for name in "vitscale.json", "classnames.txt", "sizes.json":
        (tmp_path / name).write_text("<!DOCTYPE html><title>Not found</title>")
    result = find_shards([str(touch(tmp_path, "0.tar"))], "train", RetryPolicy(1, 0))
    assert (result.class_names, result.problems) == (None, [])
