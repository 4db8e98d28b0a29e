"""MLflow. Its own variables, such as MLFLOW_TRACKING_URI, apply."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vitscale.config import Config, dotted_settings
from vitscale.config.section import Section
from vitscale.run_folder import RunFolder
from vitscale.training.sinks.base import Sink, require


class MLflow(Sink):
    class Settings(Section):
        mlflow_experiment: str | None = None
        """The experiment. Unset: MLFLOW_EXPERIMENT_NAME, or else vitscale."""

    @classmethod
    def check(cls, config: Config) -> None:
        require("mlflow", "mlflow")

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        from mlflow import MlflowClient

        super().__init__(config, folder, step)
        self._client = MlflowClient()
        self._id = self.run_id("mlflow", self._create_run)
        self._client.update_run(self._id, "RUNNING")

    def scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._client.log_batch(self._id, [Metric(*each, now, step) for each in metrics.items()])

    def image(self, step: int, title: str, pixels: np.ndarray) -> None:
        self._client.log_image(self._id, pixels, f"{title}/{step:08d}.png")

    def close(self) -> None:
        is_finished = RunFolder(self.folder).model.exists()
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "KILLED")

    def _create_run(self) -> str:
        """With the settings that it starts with: MLflow lets no parameter change."""
        from mlflow.entities import Param

        client = self._client
        name = self.settings.mlflow_experiment or os.getenv("MLFLOW_EXPERIMENT_NAME", "vitscale")
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        run = client.create_run(experiment, run_name=self.folder.name).info.run_id
        settings = dotted_settings(self.config).items()
        client.log_batch(run, params=[Param(name, str(value)) for name, value in settings])
        return run
