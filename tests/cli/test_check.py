import numpy as np
import pytest
from PIL import Image

from tests.support.commands import call, check, succeed
from tests.support.shards import encode, flat_png, write_labelled, write_tar


def places(report):
    return [(p["shard"] and p["shard"].rpartition("/")[2], p["key"]) for p in report["problems"]]


def test_a_sound_set_is_described(tmp_path):
    members = [
        ("owl/1.png", encode(Image.new("RGB", (10, 40), "red"))),
        ("owl/2.jpg", encode(Image.new("L", (20, 50)), "JPEG")),
        ("elk/3.jpg", encode(Image.new("RGB", (90, 60), "red"))),
    ]
    status, report = check(write_tar(tmp_path / "0.tar", members))
    assert (status, report["samples"], report["problems"]) == (0, 3, [])
    assert (report["class_counts"], report["fields"]) == (
        {"elk": 1, "owl": 2},
        {"png": 1, "jpg": 2},
    )
    assert report["pictures"] == {
        "tried": 3,
        "kinds": {"PNG RGB": 2, "JPEG L": 1},
        "width": {"min": 10, "median": 20, "max": 90},
        "height": {"min": 40, "median": 50, "max": 60},
        "undecodable": 0,
    }


def test_every_problem_is_listed_by_shard_and_key(tmp_path):
    write_labelled(tmp_path / "0.tar", [0, 1])
    (tmp_path / "1.tar").write_bytes((tmp_path / "0.tar").read_bytes()[:2048])
    members = [("a.png", flat_png(99)), ("b.cls", b"1"), ("c.png", flat_png(99)), ("c.cls", b"-4")]
    write_tar(tmp_path / "2.tar", [*members, ("d.png", b"<html>"), ("d.cls", b"0")])
    status, report = check(tmp_path)
    keys = "b.cls", "a.png", "c.png", "d.png"
    assert (status, report["training_would_start"], report["samples"]) == (2, False, 5)
    assert places(report) == [("1.tar", None), *(("2.tar", key) for key in keys)]


def test_decoding_everything_finds_what_a_sample_of_them_misses(tmp_path):
    members = [(f"{n % 2}/{n}.png", b"bad" if n == 1001 else flat_png(99)) for n in range(1002)]
    shard = write_tar(tmp_path / "0.tar", members)
    assert check(shard)[1]["problems"] == []
    status, report = check(shard, "--decode")
    assert (status, places(report)) == (0, [("0.tar", "1/1001.png")])
    assert check(shard, "--decode", "--data.max_undecodable", 0)[0] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train.batch_size", 4], "fewer than train.batch_size"),
        (["--model.num_classes", 2], "out of range"),
        (["--data.val", "nowhere"], "No such file"),
        (["--data.labels", "nowhere.csv"], "No such file"),
        (["--data.label_field", "json.label"], "The fields found are: cls, png"),
    ],
)
def test_it_fails_whenever_training_would(flags, message, tmp_path):
    status, report = check(write_labelled(tmp_path / "0.tar", [0, 1, 2]), *flags)
    assert status == 2
    assert message in report["problems"][0]["message"]


def test_unlabelled_shards_pass_only_as_such(tmp_path):
    shard = write_tar(tmp_path / "0.tar", [("a.png", flat_png())])
    assert check(shard)[0] == 2
    status, report = check(shard, "--unlabelled")
    assert (status, report["samples"], report["class_counts"]) == (0, 1, {})


def test_the_report_for_people_and_the_contact_sheet(tmp_path):
    train, val = (
        write_labelled(tmp_path / "a.tar", [200, 50, 50]),
        write_labelled(tmp_path / "b.tar", [50]),
    )
    sheet = tmp_path / "sheet.png"
    flags = "--data.val", val, "--eval.seen", "val", "--model.num_classes", 201
    flags += "--train.batch_size", 3
    report = succeed("check", train, *flags, "--contact_sheet", sheet)
    assert "1 samples (class 200) to 2 (class 50)" in report
    assert "199 of the 201 classes have no sample to train on." in report
    assert report.endswith("Training would start.\n")
    pixels = np.asarray(Image.open(sheet))
    assert pixels[86, [86, 252, 418], 0].tolist() == [50, 50, 200]
    assert pixels[168:186, 6:60].min() < 100  # the first label's ink


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ds_config", "fp16.json"], "fp16.enabled"),
        (["--ranks", 3], "doesn't divide among 3 ranks"),
        (["--init", "absent/"], "absent"),
        (["--eval.patience", 2], "data.val"),
        (["--output", "fp16.json"], "fp16.json"),
    ],
)
def test_it_passes_only_if_that_very_run_would_start(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fp16.json").write_text('{"fp16": {"enabled": true}}')
    run = write_labelled(tmp_path / "0.tar", [0, 1, 2, 2]), "--recipe", "demo"
    assert check(*run, "--train.batch_size", 4)[0] == 0
    status, out, err = call("check", *run, "--train.batch_size", 4, *flags)
    assert status == 2
    assert message in out + err
