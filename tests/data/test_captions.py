"""Captions, in the forms that people have them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.captions import (
    CONTEXT,
    END,
    PAIR,
    draw_bars,
    save_tokenizer,
    tokens_of,
    write_captioned,
)
from tests.support.commands import check, refusal, remarks, succeed
from tests.support.runs import as_arguments
from tests.support.shards import encode, flat_png, write_files, write_tar
from vitscale import Captions, UserError
from vitscale.config import DataConfig, load_config
from vitscale.data.io.arrays import Joined
from vitscale.data.io.tokenizer import Tokenizer
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.sets import dataset
from vitscale.data.sets.captioned import captions_of
from vitscale.data.sets.opening import open_dataset
from vitscale.data.sources.spec import SetSpec
from vitscale.training.spec import make_spec

EXPECTED = {"a.png": ['A "red" bar, left', "Café"], "b.png": ["two"], "c.png": ["12"]}
IMAGES = {name: flat_png(number) for number, name in enumerate(EXPECTED)}
ROWS = [(name, text) for name, texts in EXPECTED.items() for text in texts]
COCO = {
    "images": [{"id": n, "file_name": name} for n, name in enumerate([*EXPECTED, "other.png"])],
    "annotations": [{"image_id": list(EXPECTED).index(n), "caption": f"{t} \n"} for n, t in ROWS],
}
TABLES = {
    "plain.csv": 'image,caption\na.png,"A ""red"" bar, left"\na.png,Café\nb.png,two\nc.png,12\n',
    "open_clip.tsv": "title\tfilepath\n" + "".join(f"{t}\t/data/x/{n}\n" for n, t in ROWS),
    "excel.csv": "\ufeffOur photos\r\n\r\nNo;File Name;CAPTION;Size\r\n"
    + "".join(f"{i};{n.upper()};{t};7\r\n;;;\r\n" for i, (n, t) in enumerate(ROWS)),
    "flickr8k.txt": "".join(f"{n}#{i}\t{t}\n" for i, (n, t) in enumerate(ROWS)),
    "flickr30k.csv": "image_name| comment_number| comment\n"
    + "".join(f"{n}| {i}| {t}\n" for i, (n, t) in enumerate(ROWS)),
    "rows.jsonl": "\n".join(json.dumps({"file_name": n, "text": t}) for n, t in EXPECTED.items()),
    "mapping.json": json.dumps(EXPECTED),
    "coco.json": json.dumps(COCO),
}


def opened(*paths, **settings):
    data = DataConfig(train=list(map(str, paths)), **settings)
    return open_dataset(SetSpec.of(data, fields={"captions": Captions()}))


def found_in(path, **settings):
    samples = opened(path, **{name: str(value) for name, value in settings.items()})
    keys = (samples.key(n).rpartition("/")[2] for n in range(len(samples)))
    return dict(zip(keys, captions_of(samples, range(len(samples))), strict=True))


@pytest.mark.parametrize("name", TABLES)
def test_a_table_captions_folders_and_shards_and_is_packed(name, tmp_path):
    table = write_files(tmp_path, {name: TABLES[name]}) / name
    photos, shard = (
        write_files(tmp_path / "x", IMAGES),
        write_tar(tmp_path / "x.tar", IMAGES.items()),
    )
    assert found_in(photos, labels=table) == found_in(shard, labels=table) == EXPECTED
    only = [] if name in ("plain.csv", "coco.json") else ["--only", "captions"]
    succeed("pack", photos, tmp_path / "packed", "--data.labels", table, "--workers", 1, *only)
    assert found_in(tmp_path / "packed") == EXPECTED


def test_captions_beside_the_images_in_a_json_field_or_in_metadata(tmp_path):
    texts = {
        name.replace("png", "txt"): "\r\n".join(own).encode() for name, own in EXPECTED.items()
    }
    notes = {name[0] + ".json": json.dumps({"alt": own}).encode() for name, own in EXPECTED.items()}
    members = sorted((IMAGES | texts | notes).items())
    for path in write_tar(tmp_path / "x.tar", members), write_files(tmp_path / "x", dict(members)):
        assert found_in(path) == found_in(path, label_field="json.alt") == EXPECTED
    photos = write_files(tmp_path / "hub", IMAGES | {"metadata.jsonl": TABLES["rows.jsonl"]})
    assert found_in(photos) == EXPECTED


def test_parquet_as_a_table_and_with_its_images(tmp_path):
    columns = {"file_name": list(EXPECTED), "caption": list(EXPECTED.values())}
    pq.write_table(pa.table(columns), tmp_path / "table.parquet")
    photos = write_files(tmp_path / "x", IMAGES)
    assert found_in(photos, labels=tmp_path / "table.parquet") == EXPECTED
    images = [{"bytes": content, "path": name} for name, content in IMAGES.items()]
    pq.write_table(
        pa.table({"image": images, "caption": columns["caption"]}), tmp_path / "all.parquet"
    )
    succeed("pack", tmp_path / "all.parquet", tmp_path / "packed", "--workers", 1)
    assert found_in(tmp_path / "packed") == EXPECTED
    succeed("pack", tmp_path / "packed", tmp_path / "again", "--workers", 1)
    assert found_in(tmp_path / "again") == EXPECTED


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("image,caption\na.png,one\nb.png,one, two\nc.png,three\n", "Put quotes round a caption"),
        ("image,short,long\na.png,x,y\nb.png,x,y\n", "data.label_column"),
        ("image,caption\nz.png,one\n", "captions none of the images"),
        (json.dumps(COCO).replace("caption", "bbox"), "COCO's captions"),
    ],
)
def test_a_table_that_is_unclear_is_refused(table, words, tmp_path):
    write_files(tmp_path, {"table": table})
    with pytest.raises(UserError, match=words):
        found_in(write_files(tmp_path / "x", IMAGES), labels=tmp_path / "table")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def test_a_long_text_keeps_its_end_and_a_special_token_stays_text(tokenizer):
    tokens = Tokenizer(tokenizer)(["a bar " * 10**6, "red </s> bar"], CONTEXT)
    assert tokens[0].tolist() == tokens_of(["a bar " * 4])[0].tolist()
    assert (tokens[1] == END).sum() == 1


def test_check_counts_the_empty_and_the_overlong(tokenizer, tmp_path):
    pixels, _, captions = draw_bars(24)
    captions[:4] = None, ["", " "], ["a bar " * 5], ["a bar " * 4]
    shard = write_captioned(tmp_path / "x.tar", pixels, captions)
    status, report = check(shard)
    counts = [report["captions"][name] for name in ("captions", "empty", "several", "overlong")]
    assert (status, counts) == (0, [42, 2, 20, None])
    assert "0000.png" in remarks(report)
    flags = "--recipe", "clip/b16", *as_arguments(PAIR | {"text.tokenizer": tokenizer})
    assert (
        check(shard, *flags, "--contact_sheet", tmp_path / "sheet.png")[1]["captions"]["overlong"]
        == 1
    )
    assert "1 captions are cut to 9 tokens" in succeed("check", shard, *flags)
    assert "it has no caption" in refusal(
        "pretrain",
        *flags,
        "--data.train",
        shard,
        "--data.max_undecodable",
        0,
        "--output",
        tmp_path / "run",
    )


def test_the_draw_of_a_caption_and_of_a_replacement_is_free_of_the_layout(tokenizer, tmp_path):
    pixels, _, captions = draw_bars(12)
    captions[3] = None
    shard = write_captioned(tmp_path / "x.tar", pixels, captions)
    flags = PAIR | {"data.train": str(shard), "text.tokenizer": tokenizer}
    spec = make_spec(load_config(["clip/b16"], flags), 1, False)
    whole = TrainBatches(spec.train, spec.config, BatchShard(0, 1, 12, 1))
    parts = [TrainBatches(spec.train, spec.config, BatchShard(rank, 2, 3, 2)) for rank in (0, 1)]
    seen = set()
    for step in range(10):
        batch = whole[step]
        rows = batch.fields["captions"].tolist()
        split = (part[2 * step + n].fields["captions"].tolist() for part in parts for n in (0, 1))
        assert [row for part in split for row in part] == rows
        assert [bad.sample for bad in batch.rows.bad] == [3]
        for sample, row in zip(batch.rows.samples, rows, strict=True):
            seen.add((sample, tokens_of(captions[sample]).tolist().index(row)))
    assert len(seen) == 2 * 11


def test_one_table_for_two_sets_with_the_same_names_is_refused(tokenizer, tmp_path):
    other = {name: encode(draw_bars(3)[0][n]) for n, name in enumerate(IMAGES)}
    write_files(tmp_path, {"table.csv": TABLES["plain.csv"]})
    flags = {"data.train": write_files(tmp_path / "a", IMAGES), "text.tokenizer": tokenizer}
    flags |= {"data.val": write_files(tmp_path / "b", other), "data.labels": tmp_path / "table.csv"}
    config = load_config(["clip/b16"], PAIR | {name: str(value) for name, value in flags.items()})
    with pytest.raises(UserError, match=r"data\.val_labels"):
        make_spec(config, 1, False)


def test_a_mixture_keeps_each_sets_captions_and_a_large_sets_fingerprint_is_cached(
    tmp_path, monkeypatch
):
    pixels, _, captions = draw_bars(9)
    shards = [write_captioned(tmp_path / f"{n}.tar", pixels[n::2], captions[n::2]) for n in (0, 1)]
    mixed = opened(*shards, weights=[1, 2])
    assert list(captions_of(mixed, range(9))) == captions[::2] + captions[1::2]
    expected = mixed.fingerprint, mixed.files(False)
    monkeypatch.setattr(dataset, "_LARGE", 1)
    for _ in "computed", "cached":
        again = opened(*shards, weights=[1, 2])
        assert (again.fingerprint, again.files(False)) == expected
        monkeypatch.setattr(dataset, "in_parts", None)
    monkeypatch.undo()
    monkeypatch.setattr(dataset, "_LARGE", 1)
    write_captioned(shards[0], pixels[::2], [["another"], *captions[2::2]])
    assert opened(*shards, weights=[1, 2]).fingerprint != expected[0]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=4), st.data())
def test_joined_arrays_read_like_their_concatenation(sizes, data):
    whole = 3 * np.arange(sum(sizes))
    joined, rows = Joined(np.split(whole, np.cumsum(sizes)[:-1])), data.draw(st.slices(len(whole)))
    assert (
        joined[rows].tolist()
        == joined[np.arange(len(whole))[rows]].tolist()
        == whole[rows].tolist()
    )
