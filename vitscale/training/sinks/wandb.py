"""Sends metrics to Weights & Biases. Its variables, such as WANDB_API_KEY and WANDB_MODE, apply."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vitscale.config import Config, dotted_settings
from vitscale.config.built_in import WandbSettings
from vitscale.training.sinks.base import require
from vitscale.training.sinks.tracker import Tracker


class WeightsAndBiases(Tracker):
    name, run_variable = "wandb", "WANDB_RUN_ID"

    Settings = WandbSettings

    @classmethod
    def check(cls, config: Config) -> None:
        require("wandb", "wandb")

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        import wandb

        super().__init__(config, folder, step)
        self._run = wandb.init(
            project=self.settings.wandb_project or os.environ.get("WANDB_PROJECT", "vitscale"),
            name=os.environ.get("WANDB_NAME", folder.name),
            id=self.join_run(lambda: uuid.uuid4().hex),
            resume="allow",
            dir=os.environ.get("WANDB_DIR", folder),
            reinit="create_new",
            # The command line may hold credentials, and W&B must not capture the console.
            settings=wandb.Settings(console="off", x_disable_meta=True, quiet=True),
        )
        self._run.config.update(dotted_settings(config), allow_val_change=True)
        # W&B's own step can't go back to a checkpoint's, so ours is a metric.
        self._run.define_metric("*", step_metric="step")

    def send_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def send_image(self, step: int, title: str, pixels: np.ndarray) -> None:
        import wandb

        self._run.log({"step": step, title: wandb.Image(pixels)})

    def close(self) -> None:
        self._run.finish()
