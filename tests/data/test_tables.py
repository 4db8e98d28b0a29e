import io
import tarfile

import numpy as np
import pytest
from scipy.io import savemat

from tests.support.shards import named_contents, open_labelled, write_labelled, write_tar
from vitscale import UserError

NAMES = ["img/007.JPEG", "img/b é.jpg", "img/c.v2.png"]
CLEAN = "file,label\nimg/007.JPEG,2\nimg/b é.jpg,0\nimg/c.v2.png,11\n"
ROWS = CLEAN.partition("\n")[2]


def labels_by(table, tmp_path, names=NAMES, **settings):
    (tmp_path / "table").write_bytes(table if isinstance(table, bytes) else table.encode())
    shard = write_tar(tmp_path / "0.tar", [(name, b".") for name in names])
    samples, _, _ = open_labelled(shard, labels=tmp_path / "table", **settings)
    return [name for _, name in named_contents(samples)]


def each_line(table, form):
    return "".join(
        form.format(*line.split(","), n=n) + "\n" for n, line in enumerate(table.splitlines())
    )


SAVED = {
    "clean": CLEAN,
    "no header": ROWS,
    "byte-order mark": "\ufeff" + ROWS,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line break": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "Excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "decimal commas": each_line(ROWS, "{0};{1},0"),
    "floats": each_line(ROWS, "{0},{1}.0"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": ROWS.replace(",", " "),
    "aligned": each_line(CLEAN, "{0:20} {1:>5}"),
    "R's write.table": each_line(CLEAN, '"{0}" {1}'),
    "padded": CLEAN.replace(",", " , "),
    "quoted": each_line(CLEAN, '"{0}","{1}"'),
    "empty rows": "\n,\n" + CLEAN.replace("\n", "\n\n,\n"),
    "empty columns": each_line(CLEAN, ",{0},{1},,"),
    "title": "Labels of the survey,\nmade in May, by hand, twice\n\n" + CLEAN,
    "title and no header": "Labels\n" + ROWS,
    "comments": "# made by a script, in May\n" + CLEAN + "# the end, at last, here\n",
    "footer": CLEAN + "Total,3\n",
    "other titles": "Photo,Species\n" + ROWS,
    "capital titles": "File Name,CLASS\n" + ROWS,
    "label first": each_line(CLEAN, "{1},{0}"),
    "label first and no header": each_line(ROWS, "{1} ,{0}"),
    "pandas' row numbers": ",photo,species\n" + each_line(ROWS, "{n},{0},{1}"),
    "more columns": "id,path,width,label,note\n" + each_line(ROWS, "{n},{0},640,{1},"),
    "a row twice": CLEAN + "img/b é.jpg,0\n",
    "no folder": CLEAN.replace("img/", ""),
    "longer paths": CLEAN.replace("img/", "/data/set/img/"),
    "Windows paths": CLEAN.replace("img/", "C:\\set\\img\\"),
    "no suffixes": "id,label\n007,2\nb é,0\nc.v2,11\n",
    "zeros dropped": "id,label\n7,2\nb é,0\nc.v2,11\n",
    "other letter case": CLEAN.upper(),
    "decomposed": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("table", SAVED.values(), ids=SAVED)
def test_a_table_as_people_save_it_gives_the_clean_ones_labels(table, tmp_path):
    assert labels_by(table, tmp_path) == ["2", "0", "11"]


@pytest.mark.parametrize("form", ['{},"{}"', "{}\t{}", "{};{}"])
def test_names_may_hold_commas_and_spaces(form, tmp_path):
    names = ["tench, Tinca tinca", "sea lion", "owl, grey"]
    assert labels_by("\n".join(map(form.format, NAMES, names)), tmp_path) == names


@pytest.mark.parametrize("column", ["Genus", "3"])
def test_the_label_column_may_be_chosen(column, tmp_path):
    table = "photo,species,genus\n" + each_line(ROWS, "{0},x,{1}")
    assert labels_by(table, tmp_path, label_column=column) == ["2", "0", "11"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN.encode("utf-16"), "is not UTF-8 text"),
        (CLEAN.encode("cp1252"), "is not UTF-8 text"),
        ("", "needs rows with two columns"),
        ("490\n361\n171\n", "give the whole devkit"),
        (each_line(ROWS, "{0},{1},5"), "which column .* holds the label"),
        (each_line(ROWS, "{0} {1} 5"), "which column .* holds the label"),
        ("file,class,category\n" + each_line(ROWS, "{0},{1},5"), "which column"),
        (CLEAN.replace(",11", ",11,12"), "line 4 has 3 columns"),
        (CLEAN.replace(",11", ","), r"c\.v2\.png in .* has an empty label"),
        (CLEAN.replace(",11", ",1e-3"), "1e-3, which is out of range"),
        (each_line(ROWS, "{0},cat\0"), "holds a control character"),
        (CLEAN.replace(",11", ",NaN"), "numbers and names are mixed"),
        (CLEAN.replace("c.v2", "d"), r"c\.v2\.png in .* has no row in"),
        (CLEAN + "img/c.v2.png,5\n", "has several rows .* with different labels"),
        (CLEAN.replace("img/", "other/"), "labels no image .* such as 'other/007.JPEG'"),
    ],
)
def test_an_ambiguous_or_wrong_table_is_named(table, message, tmp_path):
    with pytest.raises(UserError, match=message):
        labels_by(table, tmp_path)


def test_keys_that_repeat_across_shards_need_the_shard_in_the_table(tmp_path):
    for number in 0, 1:
        write_labelled(tmp_path / "set" / f"{number}.tar", [9])
    table = tmp_path / "table.csv"
    table.write_text("0.png,3\n")
    with pytest.raises(UserError, match=r"shares the row '0\.png'"):
        open_labelled(tmp_path / "set", labels=table)
    table.write_text("0.tar/0.png,3\n1/0,4\n")
    samples, _, _ = open_labelled(tmp_path / "set", labels=table)
    assert [name for _, name in named_contents(samples)] == ["3", "4"]


def test_a_row_never_labels_both_a_training_and_a_validation_image(tmp_path):
    train, val = write_labelled(tmp_path / "a.tar", [9, 9]), write_labelled(tmp_path / "b.tar", [9])
    (tmp_path / "a.csv").write_text("0.png,1\n1.png,0\n")
    (tmp_path / "b.csv").write_text("0.png,0\n")
    with pytest.raises(UserError, match=r"name both .* data\.val_labels"):
        open_labelled(train, val, labels=tmp_path / "a.csv")
    sets = open_labelled(train, val, labels=tmp_path / "a.csv", val_labels=tmp_path / "b.csv")
    assert [samples.label(0) for samples in sets[:2]] == [1, 0]
    (tmp_path / "c.csv").write_text("other.png,0\n")
    with pytest.raises(UserError, match="names none of the images"):
        open_labelled(train, val, labels=tmp_path / "c.csv")


WNIDS = ["n01440764", "n02119789", "n03000134"]


def write_devkit(path):
    """Its ids follow meta.mat's order, which is not the sorted one."""
    synsets = [
        (1, WNIDS[1], "fox", "", 0),
        (2, WNIDS[2], "fence", "", 0),
        (3, WNIDS[0], "tench", "", 0),
    ]
    titles = "ILSVRC2012_ID", "WNID", "words", "gloss", "num_children"
    meta = io.BytesIO()
    savemat(meta, {"synsets": np.array(synsets, [(title, "O") for title in titles])[:, None]})
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"2\n3\n"}
    with tarfile.open(path, "w:gz") as tar:
        for name, content in files.items():
            info = tarfile.TarInfo(f"ILSVRC2012_devkit_t12/data/{name}")
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))


@pytest.mark.parametrize("flag", ["labels", "val_labels"])
@pytest.mark.parametrize(
    ("name", "table"),
    [
        (
            "LOC_val_solution.csv",
            "ImageId,PredictionString\n"
            "ILSVRC2012_val_00000002,n01440764 5 9 70 80 n01440764 1 2 3 4 \n"
            "ILSVRC2012_val_00000001,n03000134 1 2 3 4 \n",
        ),
        ("val.txt", "ILSVRC2012_val_00000001.JPEG 2\nILSVRC2012_val_00000002.JPEG 0\n"),
        ("ILSVRC2012_devkit_t12.tar.gz", None),
    ],
)
def test_imagenets_validation_labels(name, table, flag, tmp_path):
    train = write_tar(tmp_path / "a.tar", [(f"{wnid}/{wnid}_1.JPEG", b".") for wnid in WNIDS])
    images = [(f"ILSVRC2012_val_{n:08d}.JPEG", b"%d" % n) for n in (1, 2)]
    (tmp_path / name).write_text(table) if table else write_devkit(tmp_path / name)
    _, val, classes = open_labelled(
        train, write_tar(tmp_path / "b.tar", images), **{flag: tmp_path / name}
    )
    assert ([val.label(0), val.label(1)], classes) == ([2, 0], 3)


NUMBERED = ["0000.jpg", "0001.jpg", "0002.jpg"]


@pytest.mark.parametrize("header", ["id,shot,label", "index,photo_id,label"])
def test_row_numbers_are_not_taken_for_numbered_images(header, tmp_path):
    table = f"{header}\n0,0002,owl\n1,0000,elk\n2,0001,ant\n"
    with pytest.raises(UserError, match=r"not clear which column of .*data\.key_column"):
        labels_by(table, tmp_path, NUMBERED)
    for column in header.split(",")[1], 2:
        assert labels_by(table, tmp_path, NUMBERED, key_column=column) == ["elk", "ant", "owl"]


def test_an_index_beside_named_images_needs_no_setting(tmp_path):
    table = "index,shot,label\n0,b,owl\n1,a,elk\n"
    assert labels_by(table, tmp_path, ["a.jpg", "b.jpg"]) == ["elk", "owl"]


def test_a_table_without_keys(tmp_path):
    with pytest.raises(UserError, match="should name the images, is empty"):
        labels_by("file,note,label\n,a,1\n,b,2\n", tmp_path)


def test_an_exact_title_wins_and_two_loose_matches_are_refused(tmp_path):
    rows = "".join(f"{name},plus{n},minus{n}\n" for n, name in enumerate(NAMES))
    table = "file,CD4+,CD4-\n" + rows
    for asked, start in ("CD4-", "minus"), ("cd4-", "minus"), ("CD4+", "plus"):
        assert labels_by(table, tmp_path, label_column=asked) == [f"{start}{n}" for n in range(3)]
    with pytest.raises(UserError, match=r"could be 'CD4\+' .* or 'CD4-'"):
        labels_by(table, tmp_path, label_column="CD4")
