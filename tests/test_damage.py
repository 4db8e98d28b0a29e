"""Each kind of stored file is cut, flipped, edited and deleted in turn.

Every outcome must be the right result, or one message that names the file and the fix.
"""

import gzip
import json
import os
import random
import re
import shutil
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.commands import call, refusal, succeed
from tests.support.models import images, save_small_model
from tests.support.runs import (
    assert_same_run,
    final_weights,
    saved_steps,
    tiny_config,
    train,
)
from tests.support.shards import contents, open_samples, read_with_tarfile
from vitscale import UserError, load_model
from vitscale.cluster.submission import Report, Submission
from vitscale.config.slurm import SlurmConfig
from vitscale.data.sources import demo
from vitscale.data.sources import index as indexing
from vitscale.data.sources.demo import demo_folders
from vitscale.store.run_folder import Group, RunFolder
from vitscale.training import lock

SEEDS = range(int(os.environ.get("DAMAGE_SEEDS", 8)))
A_FIX = r"Restore|Upgrade|[Dd]elete|Submit|pack the images|command (writes|again)|Give a"
FLAGS = {"checkpoint.every": 3, "checkpoint.keep": 9}


def cut(content, rng):
    return content[: rng.choice([0, rng.randrange(len(content)), len(content) // 40 * 20])]


def flip(content, rng):
    """Often near the start, where a header is."""
    at = rng.randrange(min(len(content), rng.choice([400, len(content)])))
    return content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]


def edit(content, rng):
    """It stays well-formed, if it is text: a digit or a type becomes another."""
    found = rng.choice(list(re.finditer(rb"(?<![\d.])[1-8]|F32", content)) or [None])
    if not found:
        return bytes(len(content))
    new = b"I32" if found[0] == b"F32" else b"%d" % (int(found[0]) + 1)
    return content[: found.start()] + new + content[found.end() :]


def delete(content, rng):
    return None


DAMAGES = cut, flip, edit, delete


def spoil(path, damage, seed):
    spoiled = damage(path.read_bytes(), random.Random(f"{path.suffix} {damage.__name__} {seed}"))
    path.unlink() if spoiled is None else path.write_bytes(spoiled)


def each_damage(path):
    """The file is as it was afterwards."""
    whole = path.read_bytes()
    for damage in DAMAGES:
        for seed in SEEDS[: 1 if damage is delete else None]:
            spoil(path, damage, seed)
            print(path.name, damage.__name__, seed)
            yield
            path.write_bytes(whole)


def assert_names(message, path):
    assert path.name in message
    assert re.search(A_FIX, message), message
    assert "\n" not in message.strip()


@contextmanager
def right_or_named(path):
    try:
        yield
    except UserError as error:
        assert_names(str(error), path)


@pytest.fixture(scope="module")
def finished(train_shards, tmp_path_factory):
    return train(1, tiny_config(train_shards, tmp_path_factory.mktemp("finished"), FLAGS))


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VITSCALE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["checkpoint.json", "part-00000.safetensors"])
def test_a_run_resumes_past_a_damaged_checkpoint(name, damage, run, finished, train_shards):
    shutil.rmtree(run / "model")
    for seed, step in enumerate([10, 9, 6]):
        spoil(run / "checkpoints" / f"step-{step:08d}" / name, damage, seed)
    config = tiny_config(train_shards, run, FLAGS)
    train(1, config, lambda: setattr(sys, "stdout", (run / "log").open("w")))
    assert_same_run(run, finished)
    told = [line for line in (run / "log").read_text().splitlines() if "passed over" in line]
    assert [name in line for line in told] == [True] * 3


def test_the_runs_other_files_never_block_a_resume(run, finished, train_shards):
    for seed, damage in enumerate(DAMAGES):
        shutil.rmtree(run / "checkpoints" / "step-00000010")
        for name in "run.json", "config.yaml", "deepspeed.json", "model/vitscale.json":
            spoil(run / name, damage, seed) if (run / name).exists() else None
        for claim in run.glob("lock/*"):
            claim.write_bytes(random.Random(seed).randbytes(512))
        with (run / "metrics.jsonl").open("a") as file:
            file.write('{"note": "x"}\n[1]\n{"step": "ten"}\n{"step": 11, "lo')
        train(1, tiny_config(train_shards, run, FLAGS), lambda: setattr(lock, "SILENCE_SECONDS", 0))
        torch.testing.assert_close(final_weights(run), final_weights(finished), rtol=0, atol=0)
        assert json.loads(succeed("compare", run, "--json"))[0]["step"] == 10
    assert (run / "metrics.jsonl").read_text().count('{"note": "x"}') == len(DAMAGES)


@pytest.mark.parametrize(
    "name",
    [
        *("model/vitscale.json", "model/model.safetensors"),
        *(
            "checkpoints/step-00000010/checkpoint.json",
            "checkpoints/step-00000010/part-00000.safetensors",
        ),
    ],
)
def test_a_damaged_model_is_refused(name, run):
    path = run / name
    expected = load_model(path.parent)
    for _ in each_damage(path):
        with right_or_named(path):
            model = load_model(path.parent)
            assert model.card == expected.card
            assert torch.equal(model(images(size=16)), expected(images(size=16)))


@pytest.mark.parametrize("command", ["status", "compare"])
@pytest.mark.parametrize(
    "name", ["run.json", "config.yaml", "checkpoints/step-00000010/checkpoint.json"]
)
def test_status_and_compare(command, name, run):
    expected = succeed(command, run, "--json")
    for _ in each_damage(run / name):
        status, out, err = call(command, run, "--json")
        if status:
            assert_names(err, run / name)
        elif out != expected and (run / name).exists():
            assert (run / name).name in err
            assert json.loads(out)["state"] == "FINISHED"


@pytest.mark.parametrize("name", ["job.json", "report.json", "crashes.json", "runs.json"])
def test_a_submissions_files(name, train_shards, tmp_path):
    run = RunFolder.create(str(tmp_path / "run"))
    submission = Submission.create(run, tiny_config(train_shards), SlurmConfig(), code=tmp_path)
    submission.record_report(report := Report(ending="failed", message="At step 12."))
    submission.count_crash(3)
    (group := Group(runs={"run": {"optim.lr": "0.1"}})).write(submission.path / "runs.json")
    job = submission.job
    for _ in each_damage(submission.path / name):
        with right_or_named(submission.path / name):
            assert submission.job == job
            assert submission.report in (report, None)
            assert Group.of(submission.path) in (group, None)
            assert name != "crashes.json" or submission.count_crash(3) in (1, 2)


@pytest.mark.parametrize(
    "pattern",
    [
        *("index*/*.npz", "index*/*.rows", "index*/*.json", "index*/*.used", "index*/*.checksums"),
        *("staged/*.tar", "staged/*.json"),
    ],
)
def test_a_damaged_cache_is_made_again(pattern, cache, train_shards, tmp_path):
    shard, table = tmp_path / "0.tar.gz", tmp_path / "labels.csv"
    shard.write_bytes(gzip.compress((train_shards / "part-00.tar").read_bytes()))
    table.write_text("".join(f"{n:04d}.jpg,{n % 5}\n" for n in range(37)))
    encoded = [image for image, _ in read_with_tarfile(train_shards)[:37]]

    def check():
        indexing.names_of_samples.cache_clear()
        samples = open_samples(shard, labels=table)
        assert contents(samples) == [(image, n % 5) for n, image in enumerate(encoded)]
        assert samples.key(36) == "0036.jpg"
        assert samples.source.index.rows_used.all()

    check()
    for damage in DAMAGES:
        for seed in SEEDS:
            (path,) = cache.glob(pattern)
            whole = path.read_bytes()
            time.sleep(0.005)  # a file's times move in ticks
            spoil(path, damage, seed)
            check()
            if path.suffix == ".npz":  # its parts are verified as they are needed
                path.write_bytes(whole)
    assert len(list(cache.glob("staged/*.tar"))) == 1


def test_a_damaged_demo_is_drawn_again(cache, monkeypatch):
    monkeypatch.setattr(demo, "_SAMPLES_PER_SHARD", 3)
    shard = demo_folders()[0] / "shard-000002.tar"
    whole = shard.read_bytes()
    for damage in DAMAGES:
        spoil(shard, damage, 0)
        assert (demo_folders()[0] / shard.name).read_bytes() == whole


@pytest.fixture
def packed(tmp_path):
    for number in range(9):
        (folder := tmp_path / "images" / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), number).save(folder / f"{number}.png")
    succeed("pack", tmp_path / "images", tmp_path / "packed", "--samples_per_shard", 4)
    return tmp_path / "packed"


def test_a_damaged_manifest_is_refused(packed):
    expected = contents(open_samples(packed))
    for _ in each_damage(packed / "vitscale.json"):
        with right_or_named(packed / "vitscale.json"):
            samples = open_samples(packed)
            assert (contents(samples), samples.problems) == (expected, [])


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def without_checksum(path):
    path.write_text(re.sub(r' "checksum": .*\n', "", path.read_text()))


def test_what_people_edit_on_purpose_is_checked_for_sense(packed, tmp_path):
    replace_in(manifest := packed / "vitscale.json", '"a"', '"ant"')
    assert open_samples(packed).class_names == ["ant", "b", "c"]
    replace_in(manifest, '"b"', '"ant"')
    with pytest.raises(UserError, match="'ant' is there twice"):
        open_samples(packed)

    save_small_model(model := tmp_path / "model")
    replace_in(card := model / "vitscale.json", '"a"', '"ant"')
    assert load_model(model).card.class_names[0] == "ant"
    replace_in(card, "0.875", "0.9")
    with pytest.raises(UserError, match='delete its "checksum" line'):
        load_model(model)
    without_checksum(card)
    assert load_model(model).card.preprocessing.center_crop == 0.9
    replace_in(card, '"ant",', "")
    assert "4 names for 5 classes" in refusal("export", model, tmp_path / "out", "--format", "timm")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e30])
def test_weights_that_are_not_finite_are_refused_wherever_they_are_from(
    value, tmp_path, photograph
):
    save_small_model(tmp_path / "model")
    succeed("export", tmp_path / "model", tmp_path / "timm", "--format", "timm")
    weights = load_file(path := tmp_path / "timm" / "model.safetensors")
    weights["blocks.1.mlp.fc1.weight"][3, 4] = value
    save_file({name: tensor.clone() for name, tensor in weights.items()}, path)
    message = refusal("predict", tmp_path / "timm", photograph, "--json")
    assert "not finite: blocks.1.mlp.fc1.weight" in message


def test_a_checkpoint_that_cannot_be_read_is_never_pruned(run, train_shards):
    spoil(run / "checkpoints" / "step-00000006" / "checkpoint.json", cut, 0)
    longer = {"train.duration": 12, "checkpoint.allow_changes": True, "checkpoint.keep": 1}
    config = tiny_config(train_shards, run, longer)
    train(1, config, lambda: setattr(sys, "stdout", (run / "log").open("w")))
    assert saved_steps(run) == [6, 12]
    assert re.search("step-00000006 is damaged.* It is kept", (run / "log").read_text())
