"""What W&B and MLflow share: they are outside the run's folder, and can take nothing back."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from vitscale.config import Config
from vitscale.store.atomic import write_text
from vitscale.store.json_files import StoredFile
from vitscale.training.sinks.base import Sink

_SENT = "_sent.json"


class Sent(StoredFile):
    fix = "The steps since the last checkpoint are sent again."
    run: str
    steps: dict[str, int] = {}  # The last step sent of training, of evaluation and of each picture.


class Tracker(Sink):
    """A resumed run takes some steps again, and those are not sent twice."""

    name: ClassVar[str]
    run_variable: ClassVar[str]  # With it, a platform or a job's script names the tracker's run.

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        super().__init__(config, folder, step)
        self._file = folder / f"{self.name}{_SENT}"

    def join_run(self, create: Callable[[], str]) -> str:
        """Return the id of the tracker's run: the environment's, this run's own, or a new one."""
        if given := os.environ.get(self.run_variable):
            write_text(self.folder / f"{self.name}_run_id", given)
        run, sent = self.run_id(self.name, create), Sent.read_if_sound(self._file)
        self._sent = sent if sent and sent.run == run else Sent(run=run)
        return run

    def scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        kind = "training" if "loss" in metrics else "evaluation"
        self._once(kind, step, lambda: self.send_scalars(step, metrics))

    def image(self, step: int, title: str, pixels: np.ndarray) -> None:
        if self.config.log.send_images:
            self._once(title, step, lambda: self.send_image(step, title, pixels))

    def send_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    def send_image(self, step: int, title: str, pixels: np.ndarray) -> None:
        raise NotImplementedError

    def _once(self, kind: str, step: int, send: Callable[[], None]) -> None:
        if step > self._sent.steps.get(kind, -1):
            send()
            self._sent.steps[kind] = step
            self._sent.write(self._file)


def forget_what_was_sent(folder: Path) -> None:
    """Have the steps that are taken again sent again, since a change has made them other steps."""
    for name in "wandb", "mlflow":
        (folder / f"{name}{_SENT}").unlink(missing_ok=True)
