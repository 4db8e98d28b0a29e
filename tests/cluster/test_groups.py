"""Tests sweeps and chains without Slurm."""

import json

import pytest

from tests.support.commands import call, refusal, succeed
from tests.support.runs import as_arguments, column, tiny_flags
from vitscale import load_model
from vitscale.cluster import after_attempt, submit
from vitscale.cluster.submission import Report, Submission
from vitscale.errors import UserError
from vitscale.store.run_folder import RunFolder

TUNING = "--then", "finetune", "--train.batch_size", 6, "--train.duration", 3


@pytest.fixture
def words(train_shards, few_val_shards, tmp_path):
    flags = {"data.val": few_val_shards, "train.duration": 4, "data.mean": "0.1,0.2,0.3"}
    return "submit", "pretrain", *as_arguments(tiny_flags(train_shards, tmp_path / "all", flags))


@pytest.fixture
def queued(monkeypatch):
    """Replace sbatch, and list the names of the runs that are queued. Their jobs end at once."""
    names = []

    def enqueue(submission, slurm):
        if slurm.partition == "closed":
            raise UserError("Slurm refused the job.")
        names.append(submission.run.path.name)
        submission.record_job_id(str(len(names)))
        return str(len(names))

    for module in submit, after_attempt:
        monkeypatch.setattr(module, "enqueue", enqueue)
    monkeypatch.setattr(submit.shutil, "which", lambda name: name == "sbatch")
    return names


def latest(tmp_path, name):
    return Submission.latest(RunFolder(tmp_path / "all" / name))


def test_a_later_part_takes_the_data_the_model_and_the_nodes(words, queued, val_shards, tmp_path):
    first = "--slurm.nodes", 2, "--slurm.account", "lab", "--sweep", "train.seed", 1, 2
    third = *TUNING, "--data.train", val_shards, "--slurm.nodes", 1
    succeed(*words, *first, *TUNING, "--sweep", "optim.betas", "0.8,0.9", *third)
    assert queued == ["1-train.seed=1", "1-train.seed=2"]

    one = latest(tmp_path, "1-train.seed=2")
    (two,) = one.followers
    (three,) = two.followers
    assert three.run.path.name == "3-train.seed=2,optim.betas=0.8,0.9"
    before, after, last = one.job.config, two.job.config, three.job.config
    assert (after.init, last.init) == (before.output, after.output)
    assert (after.data, after.model.width, after.train.seed) == (before.data, 20, 2)
    assert (after.optim.betas, after.optim.lr, last.optim.betas) == ([0.8, 0.9], 1e-3, [0.9, 0.999])
    assert (last.data.val, last.data.mean) == ((), (0.1, 0.2, 0.3))
    assert [(s.job.slurm.nodes, s.job.slurm.account) for s in (two, three)] == [
        (2, "lab"),
        (1, "lab"),
    ]
    assert (three.code / "vitscale" / "__init__.py").samefile(one.code / "vitscale" / "__init__.py")


@pytest.mark.parametrize("ending", ["finished", "stopped", "failed"])
def test_only_a_finished_run_queues_its_followers_and_only_once(ending, words, queued, tmp_path):
    succeed(*words, *TUNING, "--sweep", "slurm.partition", "gpu", "closed")
    (first := latest(tmp_path, "1")).record_report(Report(ending=ending))
    for _ in range(2):
        after_attempt.after_attempt(first, "1", 0)
    assert queued == (["1", "2-slurm.partition=gpu"] if ending == "finished" else ["1"])
    refused = json.loads(succeed("status", tmp_path / "all", "--json"))[2]
    assert refused["state"] == ("FAILED" if ending == "finished" else "WAITING")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--sweep", "optim.clip"), "its values"),
        (("--sweep", "optim.lr", 1, 2), "optim.lr is given twice"),
        (("--sweep", "optim.clp", 1), "Did you mean --optim.clip"),
        (("--sweep", "optim.clip", 1, 1), "Two runs would share"),
        (("--sweep", "optim.clip", 1, "x"), "In the run optim.clip=x: optim.clip"),
        (("--sweep", "train.seed", *range(40), "--sweep", "optim.clip", *range(40)), "1,600 runs"),
        ((*TUNING, "--model.width", 40), "In the run 2: model.width is 40"),
        ((*TUNING, "--slurm.nodes", 4), "doesn't divide among 4 ranks"),
        ((*TUNING, "--init_ema"), "needs an optim.ema"),
        ((*TUNING, "--output", "elsewhere"), "belongs before the first --then"),
        (("--then",), "required: job"),
    ],
    ids=str,
)
def test_a_mistake_in_any_run_queues_none(more, message, words, queued, tmp_path):
    assert message in refusal(*words, *more)
    assert not queued
    assert not (tmp_path / "all").exists()


def test_swept_text_stays_in_the_folder(words, queued, tmp_path):
    succeed(*words, "--sweep", "slurm.name", "../../$(x) y")
    assert queued == ["slurm.name=.._..___x__y"]
    assert "holds a sweep" in refusal(*words)


@pytest.mark.slow
def test_a_sweep_runs_locally_and_its_runs_are_ranked(words, tmp_path):
    local = "--slurm.local", "--slurm.gpus_per_node", 0, "--train.max_skipped", 1
    tuning = *TUNING, "--train.max_skipped", 1, "--log.every", 1, "--sweep", "optim.lr", 1e30, 1e-2
    status, _, err = call(*words, *local, *tuning)
    assert (status, "These runs failed: 2-optim.lr=1e+30." in err) == (1, True)

    folder = tmp_path / "all"
    assert load_model(folder / "2-optim.lr=0.01").card.preprocessing.mean == (0.1, 0.2, 0.3)
    best = sorted(column(folder / name, "val_top1")[-1] for name in ("1", "2-optim.lr=0.01"))
    rows = json.loads(succeed("status", folder, "--json"))
    assert rows[1]["best_top1"] >= best[0]
    assert [row["state"] for row in rows][-1] == "FAILED"
    losses = json.loads(succeed("compare", folder, "--json", "--metric", "val_loss"))
    assert losses[0]["best_val_loss"] <= losses[1]["best_val_loss"]
    assert "has diverged" in succeed("status", folder).splitlines()[3]
