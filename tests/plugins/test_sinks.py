"""Tests metrics sinks across a requeue, offline, and when they fail."""

import os
import shutil
import threading

import vitscale
from tests.support.ranks import run_ranks
from tests.support.runs import column, tiny_flags
from vitscale.training.sinks import base


def test_wandb_and_mlflow_go_on_with_the_same_run_after_a_stop(train_shards, tmp_path):
    flags = tiny_flags(train_shards, tmp_path / "run", {"log.sinks": ["wandb", "mlflow"]})
    flags |= {"log.wandb_project": "mine", "log.mlflow_experiment": "ours"}

    def rank():
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=str(tmp_path))
        os.environ.update(MLFLOW_TRACKING_URI=(tmp_path / "mlruns").as_uri())
        os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
        base._SECONDS_TO_CLOSE = 200  # on a busy machine, the imports take longer than the run
        vitscale.train(settings=flags | {"train.stop_at": 7, "checkpoint.every": 4})
        shutil.rmtree(tmp_path / "run/checkpoints/step-00000007")  # It was killed before that save.
        vitscale.train(settings=flags)

        from mlflow import MlflowClient

        client = MlflowClient()
        (run,) = client.search_runs([client.get_experiment_by_name("ours").experiment_id])
        history = client.get_metric_history(run.info.run_id, "loss")
        assert not client.list_artifacts(run.info.run_id)

        os.environ["MLFLOW_RUN_ID"] = given = client.create_run(run.info.experiment_id).info.run_id
        sink_flags = {"log.sinks": "mlflow", "log.send_images": True}
        vitscale.train(settings=tiny_flags(train_shards, tmp_path / "other", sink_flags))
        assert len(client.get_metric_history(given, "loss")) == 10
        assert client.list_artifacts(given)
        return (
            run.info.status,
            run.data.params["optim.lr"],
            sorted((m.step, m.value) for m in history),
        )

    (status, lr, history), losses = run_ranks(1, rank)[0], column(tmp_path / "run", "loss")
    assert (status, lr, history) == ("FINISHED", "0.003", list(enumerate(losses, 1)))

    files = sorted((tmp_path / "run" / "wandb").glob("offline-run-*/run-*.wandb"))
    assert {file.name for file in files} == {
        f"run-{(tmp_path / 'run/wandb_run_id').read_text()}.wandb"
    }
    logged = b"".join(file.read_bytes() for file in files)
    assert b"mine" in logged
    assert not list((tmp_path / "run" / "wandb").rglob("*.png"))
    assert all(repr(loss)[:9].encode() in logged for loss in losses)


def test_a_sink_that_fails_or_hangs_stops_neither_training_nor_the_others(train_shards, tmp_path):
    def rank():
        steps, warnings = [], []

        @vitscale.register("unborn")
        class Unborn(vitscale.Sink):
            def __init__(self, *_):
                raise ConnectionError("no route")

        @vitscale.register("flaky")
        class Flaky(vitscale.Sink):
            def scalars(self, step, metrics):
                steps.append(step + 0 / (step % 2))

        @vitscale.register("hung")
        class Hung(vitscale.Sink):
            def scalars(self, step, metrics):
                threading.Event().wait()

        base._SECONDS_TO_CLOSE = 2
        base.log.warning = lambda text, *values: warnings.append(text % values)
        flags = tiny_flags(train_shards, tmp_path, {"log.sinks": "unborn,flaky,hung"})
        return vitscale.train(settings=flags).ending, steps, sorted(warnings)

    ending, steps, (flaky, hung, unborn) = run_ranks(1, rank)[0]
    assert (ending, steps) == ("finished", [1, 3, 5, 7, 9])
    assert "flaky has failed" in flaky
    assert "hung has not finished" in hung
    assert "ConnectionError: no route" in unborn
