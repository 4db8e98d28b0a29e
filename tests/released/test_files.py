"""Files that a84cd1c wrote, which have no checksums.

There, `vitscale pack` made packed/ of six images, whose index was packed-index.npz. A run on them
with four classes left model/, and job.json is of a submission.
"""

import gzip
import hashlib
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

import vitscale
from tests.support.commands import succeed
from tests.support.runs import column, train
from tests.support.shards import contents, open_samples, write_labelled
from vitscale.cluster.submission import Submission
from vitscale.config import load_config
from vitscale.data.io import cache
from vitscale.data.io.images import decode
from vitscale.data.sources import index

RELEASED = Path(__file__).with_name("a84cd1c")


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.setenv("VITSCALE_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(RELEASED, tmp_path / "copy")


def test_a_model_folder_and_a_manifest_give_what_they_gave(copy):
    samples = open_samples(copy / "packed")
    assert (samples.class_names, samples.problems) == (["ant", "bee", "cat"], [])
    (first,) = (n for n in range(6) if samples.key(n).endswith("_0.png"))
    (prediction,) = vitscale.predict(copy / "model", decode(samples.read(first)), top=4)
    assert prediction.top[0].probability == pytest.approx(0.4126070439815521, rel=1e-5)
    assert sorted(guess.label for guess in prediction.top) == ["ant", "bee", "cat", "unused 3"]


def test_a_job_and_a_run_folder_open(copy):
    job = Submission(copy).job
    assert (job.config.optim.lr, job.slurm.nodes) == (0.25, 3)
    status = json.loads(succeed("status", copy / "lamb", "--json"))
    assert (status["step"], status["total_steps"]) == (5, 10)
    assert json.loads(succeed("compare", copy / "lamb", "--json"))[0]["step"] == 5


def with_tarfile(path):
    with tarfile.open(path) as tar:
        parts = [tar.extractfile(member).read() for member in tar]
    return list(zip(parts[1::2], map(int, parts[::2]), strict=True))


def named_in_v2(path, *more):
    identity = f"{path.resolve()} {path.stat().st_size} {path.stat().st_mtime_ns}"
    return hashlib.sha256("\0".join([identity, *more]).encode()).hexdigest()[:32]


def index_as_v2(shard):
    name = f"shard-{named_in_v2(shard, 'None', 'cls', 'None')}.npz"
    (folder := Path(os.environ["VITSCALE_CACHE"], "index-v2")).mkdir(parents=True)
    stored = shutil.copyfile(RELEASED / "packed-index.npz", folder / name)
    os.utime(stored, ns=(shard.stat().st_ctime_ns,) * 2)


def test_an_index_is_migrated_without_a_scan(copy, monkeypatch):
    index_as_v2(copy / "packed" / "shard-000000.tar")
    monkeypatch.setattr(index, "scan_shard", None)
    assert contents(open_samples(copy / "packed")) == with_tarfile(
        copy / "packed" / "shard-000000.tar"
    )


def test_an_uncompressed_copy_is_adopted(copy, tmp_path, monkeypatch):
    plain, archive = copy / "packed" / "shard-000000.tar", tmp_path / "0.tar.gz"
    archive.write_bytes(gzip.compress(plain.read_bytes()))
    (tmp_path / "cache" / "staged").mkdir(parents=True)
    index_as_v2(shutil.copyfile(plain, tmp_path / "cache/staged" / f"{named_in_v2(archive)}.tar"))
    monkeypatch.setattr(cache, "_uncompress", None)
    monkeypatch.setattr(index, "scan_shard", None)
    assert contents(open_samples(archive)) == with_tarfile(copy / "packed" / "shard-000000.tar")


def test_an_index_of_a_shard_that_has_changed_since_is_not_migrated(copy):
    index_as_v2(shard := copy / "packed" / "shard-000000.tar")
    before = shard.stat()
    while shard.stat().st_ctime_ns == before.st_ctime_ns:
        write_labelled(shard, [2] * 6)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shard.stat().st_size == before.st_size
    assert [label for _, label in contents(open_samples(shard))] == [2] * 6


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("checkpoint.json", b'"step": 5', b'"step": 6'),
        ("checkpoint.json", b'"exp_avg/', b'"exp_avh/'),
        ("part-00000.safetensors", b'"F32"', b'"I32"'),
    ],
)
def test_a_checkpoint_without_checksums_is_checked_for_sense(name, old, new, copy):
    path = copy / "adamw" / "checkpoints" / "step-00000005" / name
    path.write_bytes(path.read_bytes().replace(old, new))
    flags = {"output": "adamw", "optim.ema_warmup": False}
    with pytest.raises(vitscale.UserError, match=r"All 1 checkpoints .* are damaged"):
        train(1, load_config([str(copy / "adamw.yaml")], flags), lambda: os.chdir(copy))


@pytest.mark.parametrize("edit", [("keep: 2", "keep: 3  # My note."), ("", "")])
def test_a_run_whose_recipe_is_its_own_config_keeps_the_users_edits(edit, copy):
    recipe = copy / "lamb" / "config.yaml"
    recipe.write_text(text := recipe.read_text().replace(*edit, 1))
    config = load_config([str(recipe)], {"output": "lamb"})
    train(1, config, lambda: os.chdir(copy), random_head=False)
    assert recipe.read_text() == text
    assert len(column(copy / "lamb", "loss")) == 10
    assert "momentum" not in (copy / "lamb" / "config.used.yaml").read_text()
