"""The base of the W&B and MLflow sinks, whose services can't take back what they were sent."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from vitscale.config import Config
from vitscale.store.atomic import write_text
from vitscale.store.json_files import StoredFile
from vitscale.training.sinks.base import Sink

_SENT_SUFFIX = "_sent.json"


class _SentSteps(StoredFile):
    fix = "The steps since the last checkpoint are sent again."
    run: str
    steps: dict[str, int] = {}  # The last step sent for training, evaluation and each picture.


class Tracker(Sink):
    """A sink for an experiment tracker. Steps that a resumed run repeats are not sent twice."""

    name: ClassVar[str]
    run_variable: ClassVar[str]  # The environment variable that can give the tracker's run id.

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        super().__init__(config, folder, step)
        self._file = folder / f"{self.name}{_SENT_SUFFIX}"

    def join_run(self, create: Callable[[], str]) -> str:
        """Return the tracker's run id: from the environment, the run folder, or else `create`."""
        if given := os.environ.get(self.run_variable):
            write_text(self.folder / f"{self.name}_run_id", given)
        run, sent = self.run_id(self.name, create), _SentSteps.read_if_sound(self._file)
        self._sent = sent if sent and sent.run == run else _SentSteps(run=run)
        return run

    def scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        kind = "training" if "loss" in metrics else "evaluation"
        self._send_once(kind, step, lambda: self.send_scalars(step, metrics))

    def image(self, step: int, title: str, pixels: np.ndarray) -> None:
        if self.config.log.send_images:
            self._send_once(title, step, lambda: self.send_image(step, title, pixels))

    def send_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    def send_image(self, step: int, title: str, pixels: np.ndarray) -> None:
        raise NotImplementedError

    def _send_once(self, kind: str, step: int, send: Callable[[], None]) -> None:
        if step > self._sent.steps.get(kind, -1):
            send()
            self._sent.steps[kind] = step
            self._sent.write(self._file)


def forget_what_was_sent(folder: Path) -> None:
    """Let repeated steps be sent again, because changed settings give them other metrics."""
    for name in "wandb", "mlflow":
        (folder / f"{name}{_SENT_SUFFIX}").unlink(missing_ok=True)
