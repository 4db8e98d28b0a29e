"""Several classes for an image, and values to regress."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import MultiLabelBinarizer

from tests.support.commands import check, remarks
from tests.support.shards import flat_png, open_labelled, write_files
from vitscale import UserError
from vitscale.config import DataConfig
from vitscale.data.sets.pack import pack

SETS = [["ash", "elm"], ["ash"], ["elm", "fir"], ["fir"], ["ash", "elm", "fir"], ["elm"]]
MARKS = MultiLabelBinarizer().fit_transform(SETS).tolist()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    files = {f"{n}.png": flat_png(50 + n) for n in range(6)}
    return write_files(tmp_path_factory.mktemp("photos"), files)


def table(folder, cells, titles="label"):
    rows = (f"{n}.png\t{cell}\n" for n, cell in enumerate(cells))
    return write_files(folder, {"table.tsv": f"file\t{titles}\n" + "".join(rows)}) / "table.tsv"


def columns(rows):
    return ["\t".join(map(str, row)) for row in rows]


def targets(samples):
    """Return the labels in the order of the images' names."""
    return samples.targets(np.argsort([samples.key(n) for n in range(len(samples))])).tolist()


@pytest.mark.parametrize(
    ("cells", "titles"),
    [
        *((list(map(join, SETS)), "label") for join in ("|".join, "; ".join, ",".join, str)),
        (columns(MARKS), "ash\telm\tfir"),
        (columns(2 * np.array(MARKS) - 1), "ash\telm\tfir"),
        (columns(np.array(MARKS, bool)), "ash\telm\tfir"),
    ],
)
def test_every_spelling_gives_the_same_marks_and_packing_keeps_them(
    cells, titles, photos, tmp_path
):
    labels = table(tmp_path, cells, titles)
    pack(photos, tmp_path / "shards", 4, workers=1, data=DataConfig(labels=str(labels)))
    for samples, *_ in open_labelled(photos, labels=labels), open_labelled(tmp_path / "shards"):
        assert (samples.task, samples.class_names) == ("multi_label", ["ash", "elm", "fir"])
        assert targets(samples) == MARKS


@given(st.lists(st.sets(st.sampled_from(["a", "b c", "é"])), min_size=6, max_size=6).filter(any))
def test_any_sets_of_names_give_scikit_learns_marks(photos, tmp_path_factory, sets):
    lines = (json.dumps({"file": f"{n}.png", "label": sorted(s)}) for n, s in enumerate(sets))
    folder = write_files(tmp_path_factory.mktemp("table"), {"t.jsonl": "\n".join(lines)})
    samples, *_ = open_labelled(photos, labels=folder / "t.jsonl")
    assert targets(samples) == MultiLabelBinarizer().fit_transform(sets).tolist()


def test_names_with_spaces_are_refused_only_if_they_look_combined(photos, tmp_path):
    apples = table(tmp_path, ["red apple", "green apple"] * 3)
    assert open_labelled(photos, labels=apples)[2] == 2
    combined = table(tmp_path, map(" ".join, SETS))
    with pytest.raises(UserError, match="could be one class or several"):
        open_labelled(photos, labels=combined)
    assert targets(open_labelled(photos, labels=combined, task="multi_label")[0]) == MARKS
    assert open_labelled(photos, labels=combined, task="single_label")[2] == 6


@given(
    st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=3, max_size=3),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_blank_cells_are_zeros_wherever_the_rows_end(photos, more, separator, is_trimmed):
    marks = np.array([[1, 1, 0], [1, 0, 0], [0, 0, 1], *more], int)
    rows = [["file", "ash", "elm", "fir"]]
    rows += [[f"{n}.png", *np.where(row, "1", "")] for n, row in enumerate(marks)]
    lines = (separator.join(row).rstrip(separator * is_trimmed) + "\n" for row in rows)
    (path := photos.with_name("blanks.csv")).write_text("".join(lines))
    assert targets(open_labelled(photos, labels=path)[0]) == marks.tolist()


def test_the_advice_for_a_row_for_each_class(photos, tmp_path):
    rows = "".join(f"{n}.png,{name}\n" for n, names in enumerate(SETS) for name in names)
    (long := tmp_path / "long.csv").write_text(rows)
    with pytest.raises(UserError, match=r"set data\.task to multi_label"):
        open_labelled(photos, labels=long)
    assert targets(open_labelled(photos, labels=long, task="multi_label")[0]) == MARKS


def test_a_folders_name_is_one_class_in_a_mixture_with_several(photos, tmp_path):
    write_files(tmp_path / "more", {"red fox/a.png": flat_png(99), "ash/b.png": flat_png(99)})
    flags = "--data.weights", 1, 1, "--data.labels", table(tmp_path, map("|".join, SETS))
    counts = check(photos, tmp_path / "more", *flags)[1]["class_counts"]
    assert counts == {"ash": 4, "elm": 4, "fir": 3, "red fox": 1}


def test_a_one_hot_table_gives_its_classes(photos, tmp_path):
    labels = table(tmp_path, columns(np.eye(3, dtype=int)[[0, 1, 1, 2, 2, 2]]), "oak\telm\tfir")
    status, report = check(photos, "--data.labels", labels)
    assert (status, report["task"]) == (0, "single_label")
    assert report["class_counts"] == {"oak": 1, "elm": 2, "fir": 3}


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_advice_for_values_leads_to_a_regression(outputs, photos, tmp_path):
    values = np.float32(np.random.default_rng(0).normal(0, 1e3, (6, outputs)))
    labels = table(tmp_path, columns(values), "\t".join(["mass", "age"][:outputs]))
    settings = {"labels": str(labels), "label_column": ",".join(["mass", "age"][:outputs])}
    status, report = check(photos, *(w for k, v in settings.items() for w in (f"--data.{k}", v)))
    assert (status, "set data.task to regression" in remarks(report)) == (2, True)
    settings["task"] = "regression"
    pack(photos, tmp_path / "shards", 4, workers=1, data=DataConfig(**settings))
    for samples, *_ in open_labelled(photos, **settings), open_labelled(tmp_path / "shards"):
        assert (targets(samples), samples.class_names) == (
            values.tolist(),
            ["mass", "age"][:outputs],
        )


@pytest.mark.parametrize("cell", ["nan", "heavy", "1e30", "1,200"])
def test_what_is_no_value_is_named(cell, photos, tmp_path):
    labels = table(tmp_path, ["1,5", 2, 3, cell, 5, 6])
    with pytest.raises(UserError, match=rf"3\.png.* has the label '{cell}'"):
        open_labelled(photos, labels=labels, task="regression")
