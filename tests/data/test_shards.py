import pytest

from vitscale import UserError
from vitscale.data.shards import find_shards


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my data"
    folder.mkdir()
    for name in "0.tar", "1.tar", "2.tar", "10.TAR", "._0.tar", "notes.txt":
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        ([""], ["0.tar", "1.tar", "2.tar", "10.TAR"]),
        (["/1.tar"], ["1.tar"]),
        (["/*.tar"], ["0.tar", "1.tar", "2.tar"]),
        (["/{1..2}.tar"], ["1.tar", "2.tar"]),
        (["/2.tar", "/{0,1}.t?r"], ["2.tar", "0.tar", "1.tar"]),
    ],
)
def test_folders_files_globs_and_braces(folder, sources, names):
    assert [p.name for p in find_shards([f"{folder}{source}" for source in sources])] == names


def test_a_real_name_is_not_a_pattern(tmp_path):
    (shard := tmp_path / "a[1]{2,3}.tar").touch()
    assert find_shards([str(shard)]) == [shard]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["/{0..3}.tar"], "No shard at .*/3.tar"),
        (["/val-*.tar"], "No shard at .*val-"),
        (["/{0..3.tar"], "braces"),
        (["/" + "x" * 300], "Can't look for shards .* too long"),
        (["", "/1.tar"], "1.tar is given 2 times"),
        (["/.."], "holds no .tar shards"),
        (["/{0..999999999999}.tar"], "more than 1,000,000"),
    ],
)
def test_mistakes_are_named(folder, sources, message):
    with pytest.raises(UserError, match=message):
        find_shards([f"{folder}{source}" for source in sources])
