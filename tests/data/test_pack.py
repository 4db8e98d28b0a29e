import numpy as np
import pytest
import webdataset

from tests.support.shards import flat_png
from vitscale import UserError
from vitscale.data.packing.pack import pack
from vitscale.data.samples import Samples

CLASSES = ["ant", "bee & wasp", "chèvre"]


@pytest.fixture
def tree(tmp_path):
    """60 images. An image's grey level is 20 x its label, plus its number."""
    for label, name in enumerate(CLASSES):
        for i in range(20):
            path = tmp_path / "tree" / name / ("deeper" if i % 2 else "") / f"photo {i}.v2.PNG"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(flat_png(20 * label + i))
        (tmp_path / "tree" / name / "._photo.png").write_text("litter")
    (tmp_path / "tree" / "README.txt").write_text("notes")
    return tmp_path / "tree"


def test_plain_webdataset_reads_every_image_with_its_label(tree, tmp_path, caplog):
    pack(tree, tmp_path / "shards", samples_per_shard=25)
    assert "Left out 1 files" in caplog.text
    shards = sorted(map(str, (tmp_path / "shards").glob("*.tar")))
    read = list(webdataset.WebDataset(shards, shardshuffle=False).to_tuple("png", "cls"))
    assert len(shards) == 3
    assert sorted(read) == sorted((flat_png(grey), b"%d" % (grey // 20)) for grey in range(60))
    assert len({label for _, label in read[:10]}) == 3

    samples = Samples([str(tmp_path / "shards")])
    assert samples.class_names == CLASSES
    assert samples.labels(np.arange(60)).tolist() == [int(label) for _, label in read]


def test_the_shards_do_not_depend_on_the_workers(tree, tmp_path):
    for workers in 1, 2:
        pack(tree, tmp_path / str(workers), samples_per_shard=25, workers=workers)
    for path in (tmp_path / "1").iterdir():
        assert path.read_bytes() == (tmp_path / "2" / path.name).read_bytes()


def test_a_missing_shard_of_a_packed_folder_is_named(tree, tmp_path):
    pack(tree, tmp_path / "shards", samples_per_shard=25)
    (tmp_path / "shards" / "shard-000002.tar").unlink()
    with pytest.raises(UserError, match=r"shard-000002\.tar is missing"):
        Samples([str(tmp_path / "shards")])


def test_a_failed_pack_leaves_nothing(tree, tmp_path):
    (tree / "ant" / "broken.jpg").write_text("<html>")
    with pytest.raises(UserError, match=r"broken\.jpg"):
        pack(tree, tmp_path / "shards", samples_per_shard=25)
    assert list(tmp_path.iterdir()) == [tree]


@pytest.mark.parametrize(
    ("folder", "dest", "message"),
    [
        ("tree", "tree", "already exists"),
        ("tree/ant", "new", "is in no class folder"),
        ("nowhere", "new", "No such file"),
    ],
)
def test_mistakes_are_named(folder, dest, message, tree, tmp_path):
    with pytest.raises(UserError, match=message):
        pack(tmp_path / folder, tmp_path / dest, samples_per_shard=25)
