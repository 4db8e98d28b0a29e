"""Sends metrics to MLflow. Its environment variables, such as MLFLOW_TRACKING_URI, apply."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vitscale.config import Config, dotted_settings
from vitscale.config.built_in import MlflowSettings
from vitscale.store.run_folder import RunFolder
from vitscale.training.sinks.base import require
from vitscale.training.sinks.tracker import Tracker


class MLflow(Tracker):
    name, run_variable = "mlflow", "MLFLOW_RUN_ID"

    Settings = MlflowSettings

    @classmethod
    def check(cls, config: Config) -> None:
        require("mlflow", "mlflow")

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        super().__init__(config, folder, step)
        self._client = MlflowClient()
        self._id = self.join_run(self._create_run)
        self._client.update_run(self._id, "RUNNING")
        # MLflow doesn't let a parameter change, so a resumed run adds only new ones.
        known = self._client.get_run(self._id).data.params
        new = [Param(n, str(v)) for n, v in dotted_settings(config).items() if n not in known]
        self._client.log_batch(self._id, params=new)

    def send_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        batch = [Metric(name, value, now, step) for name, value in metrics.items()]
        self._client.log_batch(self._id, batch)

    def send_image(self, step: int, title: str, pixels: np.ndarray) -> None:
        self._client.log_image(self._id, pixels, f"{title}/{step:08d}.png")

    def close(self) -> None:
        run = RunFolder(self.folder)
        unfinished = "FAILED" if run.divergence.exists() else "KILLED"
        self._client.set_terminated(self._id, "FINISHED" if run.model.exists() else unfinished)

    def _create_run(self) -> str:
        client, name = self._client, self.settings.mlflow_experiment
        if name or not (experiment := os.getenv("MLFLOW_EXPERIMENT_ID")):
            name = name or os.getenv("MLFLOW_EXPERIMENT_NAME", "vitscale")
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
        return client.create_run(str(experiment), run_name=self.folder.name).info.run_id
