"""The run folder: the names of its files, its small records, and groups of runs."""

import itertools
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from vitscale.errors import Damaged, UserError
from vitscale.store.atomic import is_empty, set_aside, write_text
from vitscale.store.json_files import StoredFile, text_checksum

log = logging.getLogger(__name__)

BEST = ":best"  # RUN:best names the weights that scored best.


class RunInfo(StoredFile):
    """A run's run.json, which gives its length to tools that don't open its data."""

    fix = "The run's own command writes it again."
    model_config = ConfigDict(extra="forbid")  # Other tools write a run.json too.
    format_version: int = 2
    total_steps: int
    batch_size: int
    train_samples: int | None = None
    flops_per_image: dict[int, float] = {}  # by the steps done when each phase begins
    written: dict[str, str] = {}  # the checksums of the settings' files, to tell a user's from ours

    def vouches_for(self, settings: bytes) -> bool:
        """Return whether the run wrote these bytes. With no checksums to tell by, return True."""
        return not self.written or text_checksum(settings) in self.written.values()

    def flops_until(self, step: int) -> float:
        """Return the FLOPs of the first `step` steps."""
        ends = [*self.flops_per_image, self.total_steps][1:]
        phases = zip(self.flops_per_image.items(), ends, strict=True)
        return self.batch_size * sum(max(0, min(step, end) - at) * f for (at, f), end in phases)

    def steps_left_like(self, step: int) -> float:
        """Return the work that is left, counted in steps that cost as much as this one."""
        if len(self.flops_per_image) < 2:
            return self.total_steps - step
        done = self.flops_until(step)
        return (self.flops_until(self.total_steps) - done) / (done - self.flops_until(step - 1))


class Divergence(StoredFile):
    """Why the last attempt failed, and where to go back to."""

    fix = "The run has diverged, and its own command says how."
    message: str


class Fallback(BaseModel):
    """A fast path that has failed a self-check, and that the run goes on without."""

    what: str
    why: str

    @property
    def in_words(self) -> str:
        return f"The self-check has switched off {self.what}, on all ranks. {self.why}."


class SelfCheckRecord(BaseModel):
    step: int  # The steps that were done before it.
    seconds: float  # They include compiling.
    path: str  # How the run computes from then on.
    fallbacks: list[Fallback]


class SelfChecks(StoredFile):
    """A run's self_check.json, with a record for each start and for each new image size."""

    fix = "It is only a record, and the run begins a new one."
    checks: list[SelfCheckRecord] = []


@dataclass(frozen=True)
class RunFolder:
    """The paths in a run's folder."""

    path: Path

    @classmethod
    def create(cls, output: str | None) -> "RunFolder":
        """Create the folder `output`, or else a fresh one under runs/."""
        try:
            path = Path(output).expanduser() if output else fresh_folder(Path("runs"))
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Can't make the run folder: {error}. Change --output.") from error
        return cls(path.absolute())

    @property
    def holds_a_run(self) -> bool:
        if self.has_saved.exists() or any(self.lock.glob("[0-9]*")):
            return True
        with suppress(Damaged):
            return "format_version" in RunInfo.read(self.info).model_fields_set
        return False

    def refuse_foreign_files(self) -> None:
        """Refuse to start a new run where it would overwrite files that no run wrote."""
        if self.holds_a_run:
            return
        records = self.info, self.metrics, self.undecodable, self.divergence, self.self_checks
        for path in (*records, self.ema_model):
            if path.exists() and not is_empty(path):
                raise UserError(f"{path} is in the way of a new run. Move it, or change --output.")

    @property
    def config(self) -> Path:
        return self._settings("config.yaml")

    @property
    def ds_config(self) -> Path:
        return self._settings("deepspeed.json")

    def _settings(self, name: str) -> Path:
        """Return a settings file's path. If the user has taken its name, it is NAME.used.SUFFIX."""
        beside = self.path / name.replace(".", ".used.")
        return beside if beside.exists() else self.path / name

    def write_settings(self, path: Path, text: str, is_ours: Callable[[bytes], bool]) -> Path:
        """Write `config` or `ds_config` without losing a user's file. Return the path written."""
        old = path.read_bytes() if path.exists() else b""
        if old not in (b"", text.encode()) and not is_ours(old):
            if ".used." in path.name:
                set_aside("edited", [path])
            else:
                path = path.with_name(path.name.replace(".", ".used."))
                log.info("The settings are in %s, since the usual name is taken.", path)
        write_text(path, text)
        return path

    @property
    def divergence(self) -> Path:
        return self.path / "diverged.json"

    @property
    def self_checks(self) -> Path:
        return self.path / "self_check.json"

    @property
    def info(self) -> Path:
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
        """A marker that remains if `checkpoints` is purged, or links to storage that is down."""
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


def fresh_folder(parent: Path, mode: int = 0o777) -> Path:
    """Create a new folder in `parent`, named by the time."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count():
        path = parent / (f"{stamp}-{attempt}" if attempt else stamp)
        with suppress(FileExistsError):
            path.mkdir(mode, parents=True)
            break
    return path


GROUP = "runs.json"


class Group(StoredFile):
    """The runs.json of a sweep or a chain, which lists the run folders beside it."""

    fix = "Delete it. The sweep's or the chain's own command writes it again."
    runs: dict[str, dict[str, str]]  # by folder name, the values that were swept

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """Read the folder's list of runs, or return None if it is no sweep or chain."""
        return cls.read(folder / GROUP) if (folder / GROUP).is_file() else None


def with_members(paths: list[Path]) -> dict[Path, dict[str, str] | None]:
    """Replace each group by its runs. Map each run to its swept values, or to None if alone."""
    runs: dict[Path, dict[str, str] | None] = {}
    for path in paths:
        group = Group.of(path)
        runs |= (
            {path / name: swept for name, swept in group.runs.items()} if group else {path: None}
        )
    return runs
