"""Input past a limit, a failed write and a dead worker each give one message."""

import os
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.commands import call, succeed
from tests.support.models import save_small_model
from tests.support.processes import limit_file_size
from tests.support.ranks import run_ranks
from tests.support.runs import as_arguments, at_step, tiny_config, tiny_flags, train
from tests.support.shards import write_labelled
from vitscale.errors import Failure, Fault, explaining_failures
from vitscale.runtime.parallel import map_with_progress

DEEP = "[" * 100_000 + "]" * 100_000
ALIASES = "about:\n  a0: &a0 [1]\n" + "".join(
    f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 10)
)
MERGES = "about:\n  a0: &a0 {x: 1}\n" + "".join(
    f"  a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 15)
)
CHAIN = "about:\n  a0: &a0 [1]\n" + "".join(f"  a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
INFO = '{"splits": {"train": {"filenames": "%s"}}}' % ("{a,b}" * 30)


def under_limits(folder, cases, file_size=2**30):
    """In one process, with 1 GiB more than it has at first, and a minute of CPU time for all."""

    def each():
        os.chdir(folder)
        limit_file_size(file_size)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        results = []
        for words, file, text in cases:
            if file:
                Path(file).write_text(text)
            results.append(call(*words.split()))
            if file:
                Path(file).unlink()
        return results

    return run_ranks(1, each)[0]


def test_what_is_past_a_limit_is_refused_in_bounded_time_and_memory(tmp_path, photograph):
    save_small_model(tmp_path / "model")
    succeed("export", tmp_path / "model", tmp_path / "timm", "--format", "timm")
    write_labelled(tmp_path / "set" / "0.tar", [0, 1])
    (tmp_path / "step").mkdir()
    (tmp_path / "loop").mkdir()
    for name in "ab":
        (tmp_path / "loop" / name).symlink_to(".")
    shutil.copy(photograph, tmp_path / "cat.jpg")
    recipe = "plan --recipe r.yaml", "r.yaml"
    cases = {
        (*recipe, ALIASES + "data: {mean: *a9}"): "aliases expand past the limit",
        (*recipe, MERGES): "aliases expand past the limit",
        (*recipe, CHAIN): "nested deeper",
        (*recipe, "data: {mean: &a [*a]}"): "nested deeper",
        (*recipe, f"data: {{mean: {DEEP}}}"): "nested deeper",
        (*recipe, "train: {seed: 1" + ":1" * 200_000 + "}"): "number is over the limit",
        (*recipe, "#" * 2**23): "over the limit of 4 MiB",
        (*recipe, f"data: {{interpolation: {list(range(5000))}}}"): "data.interpolation",
        ("plan --ds_config d.json", "d.json", DEEP): "nested deeper",
        ("check " + "{a..z}" * 6, None, None): "more than 1,000,000 shards",
        ("check {x," + "{a..z}" * 6 + "}", None, None): "more than 1,000,000 shards",
        ("check " + "{a," * 5000 + "}" * 5000, None, None): "nested deeper",
        ("check " + "a/" * 1500, None, None): "folders deep",
        ("check loop/**/*.tar", None, None): "folders deep",
        ("check set", "set/info.json", INFO): "more than 1,000,000 shards",
        ("check set", "set/sizes.json", DEEP): "nested deeper",
        ("check set", "set/vitscale.json", DEEP): "nested deeper",
        ("predict timm cat.jpg", "timm/config.json", DEEP): "nested deeper",
        ("predict step cat.jpg", "step/checkpoint.json", DEEP): "nested deeper",
        ("predict model cat.jpg --model.image_size 80000", None, None): "over the limit",
        ("predict model cat.jpg --model.image_size 8000", None, None): "over the limit",
        ("plan --model.depth 1000000000", None, None): "over the limit",
        ("plan --model.num_classes 10000000000", None, None): "over the limit",
        ("plan --train.batch_size 10000000000", None, None): "less than or equal to",
        (
            "pretrain --output run --data.train set --train.batch_size 2 --model.width 49152",
            None,
            None,
        ): "Out of memory",
    }
    for expected, (status, out, err) in zip(
        cases.values(), under_limits(tmp_path, cases), strict=True
    ):
        assert expected in out + err
        assert len(out + err) < 2000
        assert status or "side file" in out


def test_a_failed_write_names_its_file_and_leaves_no_draft(
    train_shards, few_val_shards, tmp_path, capfd
):
    run = train(1, tiny_config(train_shards, tmp_path / "run", {"data.val": str(few_val_shards)}))
    flags = " ".join(as_arguments(tiny_flags(train_shards, "job", {"eval.every": 5})))
    evaluate = f"evaluate --init {run} --data.val {few_val_shards} --data.workers 0"
    cases = {
        f"{evaluate} --output out": "evaluation.json",
        f"{evaluate} --predictions p.csv": "p.csv",
        f"compare {run} --output plots": "compute.png",
        f"export {run} exported --format timm": "exported",
        f"submit pretrain --slurm.local --slurm.gpus_per_node 0 {flags}": "job/slurm",
    }
    results = under_limits(tmp_path, [(words, None, None) for words in cases], file_size=200)
    for name, (status, _, err) in zip(cases.values(), results, strict=True):
        assert status in (1, 2)
        assert name in err
        assert "File too large" in err
        assert len(err) < 600
    assert not list(tmp_path.rglob("*.partial"))
    assert not list(tmp_path.glob("job/slurm/*"))


def test_the_demo_and_tensorboard_without_room(train_shards, tmp_path, monkeypatch):
    def fill_up():
        os.dup2(os.open(tmp_path / "err", os.O_WRONLY | os.O_CREAT), 2)
        limit_file_size(8000)

    with pytest.raises(Failure, match="File too large"):
        train(1, tiny_config(train_shards, tmp_path / "run"), fill_up)
    assert "Traceback" not in (tmp_path / "err").read_text()

    monkeypatch.setenv("VITSCALE_CACHE", str(tmp_path / "cache"))
    ((status, _, err),) = under_limits(tmp_path, [("pretrain", None, None)], file_size=8000)
    assert status == 2
    assert "Set VITSCALE_CACHE" in err


def test_a_dead_worker(train_shards, tmp_path):
    def kill_the_worker():
        (worker,) = psutil.Process().children()
        worker.kill()

    config = tiny_config(train_shards, tmp_path, {"data.workers": 1})
    with pytest.raises(Fault, match="A worker process has died"):
        train(1, config, at_step(3, kill_the_worker))
    with pytest.raises(Fault, match="A worker process has died"), explaining_failures():
        map_with_progress(lambda _: os.kill(os.getpid(), signal.SIGKILL), [1], "Indexing")
