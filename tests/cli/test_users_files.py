"""No command replaces an input, and none replaces anything else without --overwrite."""

import csv
import json
import os
import shutil
import signal
import sys

import pytest
from PIL import Image

from tests.support.commands import call, refusal, succeed
from tests.support.models import save_small_model
from tests.support.processes import start, wait_for
from tests.support.runs import tiny_config, train
from tests.support.shards import flat_png, write_labelled, write_tar
from vitscale import UserError
from vitscale.store.json_files import as_json
from vitscale.store.metrics_file import rewind


@pytest.fixture
def work(tmp_path, photograph, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_small_model(tmp_path / "model", names=None)
    write_labelled(tmp_path / "0.tar", [0, 1, 2, 3, 4] * 2)
    shutil.copy(photograph, "cat.jpg")
    (tmp_path / "out").mkdir()
    return tmp_path


EVALUATE = "evaluate --init model --data.val 0.tar --data.workers 0"
FEWSHOT = "fewshot --init model --data.train 0.tar --data.val 0.tar --data.workers 0"
FEWSHOT += " --eval.seen val"


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (f"{EVALUATE} --predictions out/p.csv", "p.csv"),
        (f"{EVALUATE} --output out", "evaluation.json"),
        (f"{EVALUATE} --output out", "metrics.jsonl"),
        (f"{FEWSHOT} --features out/f.safetensors", "f.safetensors"),
        (f"{FEWSHOT} --output out", "fewshot.json"),
        ("inspect model cat.jpg --output out", "rollout.png"),
        ("check 0.tar --contact_sheet out/sheet.jpg", "sheet.jpg"),
        ("predict model cat.jpg --output out/p.csv", "p.csv"),
        ("embed model 0.tar --data.workers 0 --output out/f", "f"),
    ],
)
def test_an_output_is_replaced_only_when_that_is_asked_for(words, name, work):
    (path := work / "out" / name).write_text("path,shard,label,my notes\n")
    path.chmod(0o640)
    assert f"{name} already exists. Add --overwrite" in refusal(*words.split())
    assert "my notes" in path.read_text()
    succeed(*words.split(), "--overwrite")
    assert (b"my notes" in path.read_bytes()) == (name == "metrics.jsonl")  # It is added to.
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("words", ["pack 0.tar out --workers 1", "export model out --format timm"])
def test_a_folder_that_is_replaced_is_set_aside(words, work):
    (work / "out" / "notes").write_text("mine")
    assert "out already exists. Add --overwrite" in refusal(*words.split())
    succeed(*words.split(), "--overwrite")
    assert [path.parent.name[:12] for path in work.glob("*/notes")] == ["replaced-out"]


@pytest.mark.parametrize(
    "words",
    [
        f"{EVALUATE} --report model/model.safetensors",
        "predict model . --output cat.jpg",
        "embed model *.tar --output 0.tar",
        "export model model --format timm",
        "pack 0.tar .",
    ],
)
def test_overwrite_never_replaces_what_the_command_reads(words, work):
    assert "is an input" in refusal(*words.split(), "--overwrite")


def test_an_input_is_never_an_output(work):
    assert "is an input" in refusal(*EVALUATE.split(), "--predictions", "0.tar")
    succeed(*EVALUATE.split(), "--predictions", "p.csv")
    (work / "table.csv").symlink_to("p.csv")
    as_table = (
        "--data.labels",
        "table.csv",
        "--data.key_column",
        "key",
        "--data.label_column",
        "label",
    )
    assert "is an input" in refusal(*EVALUATE.split(), *as_table, "--predictions", "p.csv")


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "model_ema/notes.txt"])
def test_a_run_refuses_a_folder_that_has_its_names_in_use(name, train_shards, tmp_path):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text('{"total_steps": 1000, "batch_size": 256}\n')
    with pytest.raises(UserError, match=f"{name.partition('/')[0]} is in the way"):
        train(1, tiny_config(train_shards, tmp_path))
    assert [each.name for each in tmp_path.iterdir()] == [name.partition("/")[0]]


def test_a_users_recipe_and_json_may_be_in_the_run_folder(train_shards, few_val_shards, tmp_path):
    own = {"config.yaml": "optim:\n  lr: 0.5\n", "deepspeed.json": "{}", "compute.png": "mine"}
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    for stop_at in 4, None:
        flags = {"ds_config": str(tmp_path / "deepspeed.json"), "data.val": str(few_val_shards)}
        train(1, tiny_config(train_shards, tmp_path, flags | {"train.stop_at": stop_at}))
    assert "lr: 0.003" in (tmp_path / "config.used.yaml").read_text()
    assert "compute.png already exists" in refusal("compare", tmp_path, "--output", tmp_path)
    assert {name: (tmp_path / name).read_text() for name in own} == own
    for _ in range(2):
        succeed("compare", tmp_path, "--output", tmp_path / "plots", "--overwrite")


def test_text_stays_text_in_a_spreadsheet(work):
    keys = ["=1+1", "+a", "-b", "@c", " =d", "plain"]
    write_tar(
        work / "0.tar", [m for k in keys for m in [(f"{k}.png", flat_png()), (f"{k}.cls", b"0")]]
    )
    shutil.rmtree("model")
    save_small_model(work / "model", names=["=A1", "-1", "c", "d", "e"])
    succeed(*EVALUATE.split(), "--predictions", "p.csv")
    rows = list(csv.DictReader((work / "p.csv").read_text().splitlines()))
    assert [row["key"] for row in rows] == [f"'{key}.png" for key in keys[:-1]] + ["plain.png"]
    assert {rows[0][f"class_{n}"] for n in range(1, 6)} == {"'=A1", "-1", "c", "d", "e"}


def test_json_is_valid_whatever_the_model_gives(work):
    overflowing = "--data.mean", "1e39,0,0"
    printed = succeed(*EVALUATE.split(), *overflowing, "--json")
    assert json.loads(printed, parse_constant=pytest.fail)["val_loss"] is None
    status, out, err = call("predict", "model", "cat.jpg", "--json", *overflowing)
    assert (status, out) == (2, "")
    assert "is not finite" in err
    assert as_json({"a": [(float("inf"), 1.5)]}) == '{"a": [[null, 1.5]]}'


SLOW_PACK = """
import sys, time
from vitscale.cli import main
from vitscale.data.sets import pack
pack.write_shard = lambda path, _: (path.touch(), time.sleep(0.2))
main(sys.argv[1:])
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_pack_that_is_ended_leaves_nothing_for_good(number, tmp_path):
    (tmp_path / "images" / "a").mkdir(parents=True)
    for n in range(50):
        Image.new("L", (4, 4)).save(tmp_path / "images" / "a" / f"{n}.png")
    words = "pack", tmp_path / "images", tmp_path / "dest", "--samples_per_shard", 1, "--workers", 1
    job = start(sys.executable, "-c", SLOW_PACK, *words, log=tmp_path / "log")
    wait_for(lambda: list(tmp_path.glob(".dest.*/*.tar")))
    os.killpg(job.pid, number)
    assert job.wait() in (128 + number, -number)
    assert len(list(tmp_path.glob(".dest.*"))) == (number == signal.SIGKILL)
    assert "Traceback" not in (tmp_path / "log").read_text()

    (tmp_path / ".dest.0123abcd.partial").mkdir()
    assert "Another command began" in succeed(*words[:3])
    assert [path.name for path in tmp_path.glob(".dest.*")] == [".dest.0123abcd.partial"]


def test_notes_among_the_metrics_outlast_a_resume(tmp_path):
    kept, notes = '{"step": 1, "loss": 2}\n', '{"step": 2, "note": "x"}\nplain\n{"note": "y"}'
    (path := tmp_path / "metrics.jsonl").write_text(kept + '{"step": 2, "loss": 1}\n' + notes)
    rewind(path, 1, keep_evaluation=True)
    assert path.read_text() == kept + notes + "\n"
