"""What 4ba36d8 stored opens, and its runs go on as it continued them. record.py made the files."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

import vitscale
from tests.released.record import RUNS
from tests.support.commands import call, evaluate, succeed
from tests.support.marks import slow
from tests.support.ranks import run_ranks
from tests.support.runs import learning, self_checks
from tests.support.shards import contents, open_samples
from vitscale.cluster.submission import Submission
from vitscale.data.sources import index

RELEASED = Path(__file__).with_name("4ba36d8")
EXPECTED = json.loads((RELEASED / "expected.json").read_text())

# These relied on something that is now refused. The message must name the flag that continues them.
CONTINUED_BY = {
    "metadata": "--data.label_field folder",
    "overlap": "--eval.seen val",
    "unused_setting": "leave --optim.momentum out",
    "stray_label": "--model.num_classes 151",
    "stray_shard": "--data.check_manifest false",
    "deep_images": "--data.white_level 65535",
    "broken_val": "--data.max_undecodable 1",
    "few_shots": "--fewshot.shots 1",
    "bare_teacher": "--objective.teacher_normalisation inception",
    "unfinished_teacher": "--objective.teacher begun/lamb/checkpoints/step-00000005",
}


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(RELEASED, tmp_path / "copy"))
    monkeypatch.setenv("VITSCALE_CACHE", str(tmp_path / "cache"))
    return folder


@pytest.mark.parametrize(("name", "ranks"), [*((name, 1) for name in RUNS), slow("dino", 2)])
def test_a_run_resumes(name, ranks, copy):
    def pretrain(*flags):
        words = "pretrain", "--recipe", f"begun/{name}.yaml", "--output", f"begun/{name}", *flags
        return run_ranks(ranks, lambda: (os.chdir(copy), call(*words))[1])[0]

    result = pretrain()
    if advice := CONTINUED_BY.get(name):
        assert (result.status, re.search(r"--\S+", advice)[0] in result.err) == (2, True), result
        if advice.startswith("leave"):
            (copy / "begun" / f"{name}.yaml").write_text("extends: ../common.yaml")
        result = pretrain(*shlex.split(advice) * advice.startswith("--"))
    assert (result.status, "Resumed from" in result.out) == (0, True), result.err

    (then := copy / "then").mkdir()
    shutil.copy(f"begun/{name}-to-the-end.jsonl", then / "metrics.jsonl")
    for found, expected in zip(learning(copy / "begun" / name), learning(then), strict=True):
        if found["step"] > 5:
            expected.pop("fewshot_50", None)
        is_redrawn = name == "dropout" and found["step"] > 5  # Its masks are other draws now.
        tolerance = 0.5 if is_redrawn else 1e-4
        assert found == pytest.approx(expected, rel=tolerance, abs=1e-6)
    assert ("CUDA graphs" in self_checks(copy / "begun" / name)[0]["path"]) == (name == "muon")


def test_a_model_and_its_embeddings_give_what_they_gave(copy):
    scores = evaluate(1, "--init", copy / "model", "--data.val", copy / "shards" / "val")
    assert {name: scores[name] for name in EXPECTED["evaluate"]} == pytest.approx(
        EXPECTED["evaluate"]
    )
    (prediction,) = vitscale.predict("model", "photos/ash/0.png")
    assert {g.label: g.probability for g in prediction.top} == pytest.approx(EXPECTED["predict"])

    vitscale.embed("model", "shards/val", "new.safetensors")
    for val in "val.safetensors", "new.safetensors":
        assert vitscale.knn("train.safetensors", val, 3) == pytest.approx(EXPECTED["knn"])
        assert vitscale.linear_probe("train.safetensors", val) == pytest.approx(EXPECTED["probe"])


def test_a_manifest_and_an_index_open_without_a_scan(copy, tmp_path, monkeypatch):
    samples = open_samples("shards/val")
    assert (samples.class_names, samples.problems) == (["ash", "elm", "oak"], [])
    (scan,) = tmp_path.glob("cache/index-v4/shard-*.npz")
    for path in scan.parent.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    expected = contents(samples)
    shutil.copy("val-index.npz", scan)
    monkeypatch.setattr(index, "scan_shard", None)
    assert contents(open_samples("shards/val")) == expected


def test_a_chain_of_jobs_opens(copy):
    (path,) = copy.glob("chain/1/slurm/*")
    job = Submission(path).job
    assert (job.slurm.nodes, job.slurm.options, len(job.followers)) == (3, ("gres=gpu:2",), 2)
    assert (job.config.optim.lr, job.config.optim.ema_warmup) == (0.01, False)
    assert json.loads(succeed("status", "begun/supervised", "--json"))["best_step"] == 2
