"""Where metrics go: metrics.jsonl, TensorBoard and the screen. Rank 0 alone writes."""

import json
import logging
from contextlib import ExitStack
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from vitscale.config import DataConfig
from vitscale.console import progress_bar
from vitscale.training.folder import RunFolder
from vitscale.training.metrics_file import rewind, without_nan
from vitscale.training.resuming import Start

log = logging.getLogger(__name__)

_SHOWN = {
    "loss": "loss {:.4f}",
    "lr": "lr {:.2e}",
    "grad_norm": "grad norm {:.2f}",
    "images_per_s": "{:,.2f} images/s",
    "mfu": "MFU {:.0%}",
    "data_wait": "data wait {:.0%}",
    "peak_memory_gib": "{:.1f} GiB",
    "replaced_samples": "{:,} replaced this epoch",
    "val_top1": "top-1 {:.2f}%",
    "val_top5": "top-5 {:.2f}%",
    "val_loss": "val loss {:.4f}",
    "ema_top1": "EMA top-1 {:.2f}%",
    "val_samples": "on {:,} images",
    "val_undecodable": "of which {:,} can't be decoded",
}
_SHOWN_ON_BAR = ("loss", "images_per_s")
_GRID_IMAGES = 32


class Records:
    def __init__(self, folder: RunFolder, start: Start, total: int, writes: bool) -> None:
        self._total = total
        self._writes = writes
        self._open = ExitStack()
        self._bar = self._open.enter_context(progress_bar())
        self._task = self._bar.add_task("Training", completed=start.step, total=total)
        if writes:
            rewind(folder.metrics, start.step, keep_evaluation=not start.may_owe_evaluation)
            self._lines = self._open.enter_context(folder.metrics.open("a", buffering=1))
            # TensorBoard hides what earlier attempts logged from `purge_step` on.
            board = SummaryWriter(str(folder.tensorboard), purge_step=start.step + 1)
            self._board = self._open.enter_context(board)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def advance(self, step: int) -> None:
        self._bar.update(self._task, completed=step)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if not self._writes:
            return
        self._lines.write(json.dumps({"step": step, **without_nan(metrics)}) + "\n")
        for name, value in metrics.items():
            self._board.add_scalar(name, float(value), step)

        if "loss" in metrics and not self._bar.disable:
            self._bar.update(self._task, description=_text(metrics, _SHOWN_ON_BAR))
        else:
            log.info("step %d/%d  %s", step, self._total, _text(metrics, tuple(_SHOWN)))

    def flush(self) -> None:
        """Before a checkpoint: a resumed run won't write its steps again."""
        if self._writes:
            self._board.flush()

    def show(self, title: str, step: int, images: Tensor, data: DataConfig) -> None:
        """A grid of normalised images (batch, 3, height, width), on rank 0."""
        mean, std = (torch.tensor(values)[:, None, None] for values in (data.mean, data.std))
        pictures = (images[:_GRID_IMAGES].cpu() * std + mean).clamp(0, 1)
        self._board.add_images(title, F.pad(pictures, (1, 1, 1, 1), value=1), step)


def _text(metrics: dict[str, float], names: tuple[str, ...]) -> str:
    parts = [_SHOWN[name].format(metrics[name]) for name in names if name in metrics]
    shots = (name.removeprefix("fewshot_") for name in metrics if name.startswith("fewshot_"))
    return "  ".join([*parts, *(f"{n}-shot {metrics[f'fewshot_{n}']:.2f}%" for n in shots)])
