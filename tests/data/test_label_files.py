"""A label or class file in another format is read, or refused as what it is."""

import gzip
import io
import json
import pickle
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.shards import flat_png, named_contents, open_labelled, write_tar
from vitscale import UserError

NAMES = ["heron", "otter", "newt"]
RECORDS = [{"file_name": f"{n}.png", "width": 8, "label": NAMES[n % 3]} for n in range(6)]


def written_by(write):
    write(file := io.BytesIO())
    return file.getvalue()


def as_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("xl/workbook.xml", "")


@pytest.fixture
def read(tmp_path):
    shard = write_tar(tmp_path / "0.tar", [(f"{n}.png", flat_png(n)) for n in range(6)])

    def with_files(**files):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_labelled(shard, **{name: tmp_path / name for name in files})[0]

    return with_files


@pytest.mark.parametrize(
    "table",
    [
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
        json.dumps(RECORDS, indent=2),
        json.dumps({record["file_name"]: record["label"] for record in RECORDS}),
        written_by(lambda file: pq.write_table(pa.Table.from_pylist(RECORDS), file)),
    ],
    ids=["JSON Lines", "a list", "a mapping", "Parquet"],
)
def test_a_table_in_another_format_gives_the_same_labels(table, read):
    assert named_contents(read(labels=table)) == [(flat_png(n), NAMES[n % 3]) for n in range(6)]


@pytest.mark.parametrize(
    "classes",
    [
        json.dumps(NAMES),
        json.dumps({"newt": 2, "heron": 0, "otter": 1}, indent=2),
        json.dumps({"id2label": dict(enumerate(NAMES)), "hidden_size": 8}),
        json.dumps({n: [name, "a gloss"] for n, name in enumerate(NAMES)}),
        "id,name\n2,newt\n0,heron\n1,otter\n",
        "name,id\nnewt,2\nheron,0\notter,1\n",
        "0 heron\n1 otter\n2 newt\n",
    ],
)
def test_a_class_list_in_another_format_gives_the_same_names(classes, read):
    table = "".join(f"{n}.png,{n % 3}\n" for n in range(6))
    assert read(labels=table, classes=classes).class_names == NAMES


def test_a_list_that_counts_from_1_is_refused_and_the_advice_mends_it(read):
    table, classes = "".join(f"{n}.png,{1 + n % 2}\n" for n in range(6)), "1 heron\n2 otter\n"
    with pytest.raises(UserError, match="add an unused class 0"):
        read(labels=table, classes=classes)
    assert named_contents(read(labels=table, classes=f"0 unused\n{classes}"))[0][1] == "heron"
    stars = ["1 star", "2 stars", "3 stars"]
    assert read(labels=table, classes="\n".join(stars)).class_names == stars


COCO = {"images": [{"id": n, "file_name": f"{n}.png"} for n in range(20_000)], "annotations": []}
OTHERS = {
    "JSON": json.dumps(COCO),
    "Parquet": b"PAR1\x15\x04" + bytes(range(120, 220)) + b"PAR1",
    "xlsx": written_by(as_zip),
    "NumPy": written_by(lambda file: np.save(file, np.arange(6))),
    "pickle": pickle.dumps(NAMES),
    "compressed": gzip.compress(b"0.png,heron"),
    "XML": "<?xml version='1.0'?>\n<annotation>\n<name>heron</name>\n</annotation>",
    "Python literal": "{0: 'heron',\n 1: 'otter'}",
}


@pytest.mark.parametrize("setting", ["labels", "classes"])
@pytest.mark.parametrize("kind", OTHERS)
def test_any_other_is_refused_in_a_few_lines_as_what_it_is(kind, setting, read):
    with pytest.raises(UserError, match=kind) as refused:
        read(**{setting: OTHERS[kind]})
    assert len(str(refused.value)) < 600
    assert "UTF-8" not in str(refused.value)
