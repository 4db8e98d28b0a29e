"""Packing Hugging Face's Parquet data sets."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.processes import command
from tests.support.shards import contents, flat_png, open_labelled, open_samples, write_files
from vitscale import UserError
from vitscale.config import DataConfig
from vitscale.data.sets.pack import pack

NAMES = ["owl", "elk", "yak"]
CLASS_LABEL = {"names": NAMES, "_type": "ClassLabel"}


def write(path, greys, features=None, **columns):
    """Write a Parquet file as the `datasets` library does."""
    images = [{"bytes": flat_png(grey), "path": f"{grey}.png"} for grey in greys]
    about = {"img": {"_type": "Image"}} | (features or dict.fromkeys(columns, CLASS_LABEL))
    metadata = {"huggingface": json.dumps({"info": {"features": about}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"img": images, **columns}, metadata=metadata), path, row_group_size=2)
    return path


def write_splits(folder):
    write(folder / "data/train-00000-of-00002.parquet", [50, 51, 52], kind=[0, 1, 2])
    write(folder / "data/train-00001-of-00002.parquet", [53], kind=[0])
    write(folder / "data/validation-00000-of-00001-3f9a.parquet", [60], kind=[2])
    write(folder / "data/test-00000-of-00001.parquet", [70], kind=[-1])
    return write_files(folder, {"README.md": "", "banner.png": flat_png()})


def test_splits_names_paths_and_bytes_are_kept(tmp_path):
    pack(write_splits(tmp_path / "in"), out := tmp_path / "out", 3, workers=2)
    train, val, _ = open_labelled(out, out)
    assert train.class_names == NAMES
    assert sorted(contents(train)) == sorted((flat_png(50 + n), n % 3) for n in range(4))
    assert (contents(val), val.key(0)) == ([(flat_png(60), 2)], "60.png")
    assert contents(open_samples(out / "test")) == [(flat_png(70), -1)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.slow
def test_a_set_on_the_hub_comes_through_its_cache(tmp_path):
    repository = write_files(
        tmp_path / "datasets--zoo--beasts", {"refs/refs/convert/parquet": "a" * 40}
    )
    write_splits(repository / "snapshots" / ("a" * 40))
    env = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    found, absent = (
        command(
            "vitscale",
            "pack",
            f"hf://datasets/zoo/{name}@refs/convert/parquet",
            tmp_path / name,
            env=env,
        )
        for name in ("beasts", "birds")
    )
    assert "Packed 4 images of 3 classes" in found.stdout
    assert (absent.returncode, "Can't get zoo/birds" in absent.stdout) == (2, True)


def test_lists_of_classes_and_values(tmp_path):
    features = {"tags": {"feature": CLASS_LABEL, "_type": "List"}}
    file = write(tmp_path / "a.parquet", [50, 51], features, tags=[[0, 2], []], age=[-1.0, 2.5])
    regression = DataConfig(task="regression", label_column="age")
    cases = (DataConfig(), NAMES, [[1, 0, 1], [0, 0, 0]]), (regression, ["age"], [[-1], [2.5]])
    for data, names, expected in cases:
        pack(file, tmp_path / names[0], 9, workers=1, data=data)
        samples, *_ = open_labelled(tmp_path / names[0])
        by_name = np.argsort([samples.key(0), samples.key(1)])
        assert (samples.class_names, samples.targets(by_name).tolist()) == (names, expected)


def test_a_choice_of_labels_or_of_subsets_is_left_to_the_user(tmp_path):
    for subset in "small", "large":
        write(tmp_path / "in" / subset / "train.parquet", [50, 51], fine=[0, 1], coarse=[2, 0])
    with pytest.raises(UserError, match="several subsets"):
        pack(tmp_path / "in", tmp_path / "out", 9)
    with pytest.raises(UserError, match=r"fine, coarse\. Name one as --data\.label_column"):
        pack(tmp_path / "in/small", tmp_path / "out", 9)
    pack(tmp_path / "in/small", tmp_path / "out", 9, data=DataConfig(label_column="coarse"))
    assert dict(contents(open_samples(tmp_path / "out"))) == {flat_png(50): 2, flat_png(51): 0}


def test_a_file_that_is_cut_short_or_missing_is_named_and_nothing_is_left(tmp_path):
    file = write_splits(tmp_path / "in") / "data/train-00001-of-00002.parquet"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"train-00001-of-00002\.parquet as Parquet"):
        pack(tmp_path / "in", tmp_path / "out", 9, workers=1)
    file.unlink()
    with pytest.raises(UserError, match="1 of the 2 files of the split train"):
        pack(tmp_path / "in", tmp_path / "out", 9, workers=1)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_damage_anywhere_in_a_file_is_named_or_harmless(tmp_path):
    file = write(tmp_path / "a.parquet", range(50, 56), kind=[0, 1, 2] * 2)
    whole, refused = file.read_bytes(), 0
    for start in range(0, len(whole), len(whole) // 40):
        file.write_bytes(whole[:start] + b"\xff" * 8 + whole[start + 8 :])
        try:
            pack(file, out := tmp_path / f"out{start}", 9, workers=1)
        except UserError as error:
            refused += "a.parquet" in str(error)
            assert not out.exists()
        else:
            assert len(open_samples(out)) == 6
    assert refused > 10


@pytest.mark.parametrize("name", ["a.PARQUET", "a.pq", "no suffix", "*.parquet"])
def test_a_file_is_read_however_it_is_named(name, tmp_path):
    write(tmp_path / name.replace("*", "a"), [50, 51], kind=[0, 1])
    pack(tmp_path / name, tmp_path / "out", 9, workers=1)
    assert sorted(contents(open_samples(tmp_path / "out"))) == [
        (flat_png(50), 0),
        (flat_png(51), 1),
    ]


def test_rows_may_name_their_images_and_training_says_to_pack_them(tmp_path):
    write_files(tmp_path, {f"images/{grey}.png": flat_png(grey) for grey in (50, 51)})
    cells = [{"bytes": None, "path": f"images/{grey}.png"} for grey in (50, 51)]
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    table = pa.table({"image": pa.array(cells, kind), "label": [0, 1]})
    pq.write_table(table, file := tmp_path / "a.parquet")
    with pytest.raises(UserError, match=f"vitscale pack {file} SHARDS"):
        open_samples(file)
    pack(file, tmp_path / "out", 9, workers=1)
    assert dict(contents(open_samples(tmp_path / "out"))) == {flat_png(50): 0, flat_png(51): 1}
