"""Writes TensorBoard's event files in the run folder."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from vitscale.config import Config
from vitscale.store.run_folder import RunFolder
from vitscale.training.sinks.base import Sink


class TensorBoard(Sink):
    """Writes events directly, since SummaryWriter's thread dies noisily when a write fails."""

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        super().__init__(config, folder, step)
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        path = RunFolder(folder).tensorboard / name
        path.parent.mkdir(exist_ok=True)
        self._writer = RecordWriter(path.open("xb", buffering=0))
        self._write(step + 1, file_version="brain.Event:2")
        # TensorBoard hides what earlier attempts logged from this step on.
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._write(step, summary=summary.scalar(name, value))

    def image(self, step: int, title: str, pixels: np.ndarray) -> None:
        self._write(step, summary=summary.image(title, pixels, dataformats="HWC"))

    def close(self) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
