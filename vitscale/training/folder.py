"""The run folder: where each thing lies in it."""

import itertools
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from vitscale.errors import UserError


class Extent(BaseModel):
    """How long the run is, for tools that don't open its data."""

    format_version: Literal[1] = 1
    total_steps: int
    batch_size: int
    train_samples: int | None = None
    flops_per_image: dict[int, float] = {}  # by the steps done when each phase begins

    def flops_until(self, step: int) -> float:
        ends = [*self.flops_per_image, self.total_steps][1:]
        phases = zip(self.flops_per_image.items(), ends, strict=True)
        return self.batch_size * sum(max(0, min(step, end) - at) * f for (at, f), end in phases)

    def steps_left_like(self, step: int) -> float:
        """The work that is left, in steps that cost what this one did."""
        if len(self.flops_per_image) < 2:
            return self.total_steps - step
        done = self.flops_until(step)
        return (self.flops_until(self.total_steps) - done) / (done - self.flops_until(step - 1))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, output: str | None) -> "RunFolder":
        """The folder `output`, or else a fresh one under runs/."""
        try:
            path = Path(output).expanduser() if output else fresh_folder(Path("runs"))
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Can't make the run folder: {error}. Change --output.") from error
        return cls(path.absolute())

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def ds_config(self) -> Path:
        return self.path / "deepspeed.json"

    @property
    def extent(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def undecodable(self) -> Path:
        return self.path / "undecodable.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def profiles(self) -> Path:
        return self.path / "profiles"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def has_saved(self) -> Path:
        """It outlasts a `checkpoints` that is purged, or is a link to storage that is down."""
        return self.path / ".has_saved"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def ema_model(self) -> Path:
        return self.path / "model_ema"

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    @property
    def stop_file(self) -> Path:
        return self.path / "STOP"

    @property
    def slurm(self) -> Path:
        return self.path / "slurm"


def fresh_folder(parent: Path) -> Path:
    """A new folder, named by the time."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count():
        path = parent / (f"{stamp}-{attempt}" if attempt else stamp)
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
