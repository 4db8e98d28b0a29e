"""The run folder: its files, reading its metrics, and the folder of a sweep or a chain."""

import itertools
import json
import math
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from vitscale.errors import UserError
from vitscale.files import write_text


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


# Reading metrics.jsonl from its end, at a cost that doesn't grow with the run.


def is_loss(metric: str) -> bool:
    return metric.endswith(("loss", "error"))


def merit(metric: str, value: float) -> float:
    """The higher, the better."""
    return -value if is_loss(metric) else value


def without_nan(metrics: dict[str, float]) -> dict[str, float | None]:
    """JSON has none."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def newest_first(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole line, with the offset of its end. What a crash left torn is passed over."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1
            with suppress(ValueError):
                yield end, json.loads(content[start:end])
            end = start


def latest_metrics(path: Path) -> dict[str, Any]:
    """Those of the last training step and of the last evaluation."""
    trained = next((line for _, line in newest_first(path) if "loss" in line), {})
    evaluated = next((line for _, line in newest_first(path) if "loss" not in line), {})
    return evaluated | trained


def rewind(path: Path, step: int, keep_evaluation: bool) -> None:
    """Drop what follows `step`, which the run is about to write again."""

    def stays(line: dict[str, Any]) -> bool:
        return line["step"] < step or (line["step"] == step and (keep_evaluation or "loss" in line))

    path.touch()
    os.truncate(path, next((end for end, line in newest_first(path) if stays(line)), 0))


# The folder of a sweep or a chain: a run folder for each of its runs, and a list of them.

_FILE = "runs.json"


class Group(BaseModel):
    format_version: Literal[1] = 1
    runs: dict[str, dict[str, str]] = {}  # by folder name, the values that were swept

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for any other folder."""
        if not (folder / _FILE).is_file():
            return None
        try:
            return cls.model_validate_json((folder / _FILE).read_bytes())
        except ValueError as error:
            raise UserError(
                f"{folder / _FILE} is no list of runs that this vitscale reads."
            ) from error

    def write(self, folder: Path) -> None:
        write_text(folder / _FILE, self.model_dump_json(indent=2))


def with_members(paths: list[Path]) -> dict[Path, dict[str, str] | None]:
    """Each group gives way to its runs, with their swept values. Any other run has None."""
    runs: dict[Path, dict[str, str] | None] = {}
    for path in paths:
        group = Group.read(path)
        runs |= (
            {path / name: swept for name, swept in group.runs.items()} if group else {path: None}
        )
    return runs
