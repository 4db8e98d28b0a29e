"""TensorBoard's event files, in the run folder."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from vitscale.config import Config
from vitscale.run_folder import RunFolder
from vitscale.training.sinks.base import Sink


class TensorBoard(Sink):
    def __init__(self, config: Config, folder: Path, step: int) -> None:
        super().__init__(config, folder, step)
        # TensorBoard hides what earlier attempts logged from `purge_step` on.
        self._writer = SummaryWriter(str(RunFolder(folder).tensorboard), purge_step=step + 1)

    def scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def image(self, step: int, title: str, pixels: np.ndarray) -> None:
        self._writer.add_image(title, pixels, step, dataformats="HWC")

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
