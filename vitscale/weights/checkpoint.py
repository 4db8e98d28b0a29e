"""A checkpoint's folder and its JSON header. docs/reference/formats.md describes them."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, model_validator

from vitscale.config import Config
from vitscale.config.layout import Fit
from vitscale.config.plugins import declared_settings
from vitscale.config.section import Presets
from vitscale.errors import Damaged, UserError
from vitscale.store import upgrade
from vitscale.store.atomic import make_durable
from vitscale.store.json_files import StoredFile
from vitscale.store.run_folder import RunFolder
from vitscale.weights.card import Change, ModelCard, ScoredOn, Training

log = logging.getLogger(__name__)

BUFFER = "buffer"
HEADER = "checkpoint.json"
SHARED = "../frozen.safetensors"  # All checkpoints of a LoRA run have their frozen weights here.
PRECISION = "precision"  # a key of `Header.inputs`
_NAME = r"step-\d+"


class DamagedCheckpoint(Damaged):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, str(cause))

    def __str__(self) -> str:
        return f"{self.what} Restore it from a backup, or use an earlier one."

    @property
    def what(self) -> str:
        return "The checkpoint {} is damaged: {}.".format(*self.args)


class Stored(BaseModel):
    """Where one tensor is stored."""

    file: str
    crc32: int
    dtype: str = "float32"
    shape: tuple[int, ...] | None = None  # Only for buffers. Others have their parameter's shape.


class Health(BaseModel):
    """The statistics that show whether a run is diverging, saved so that they survive restarts."""

    skipped_steps: int = 0
    recent_skips: list[int] = []
    losses_seen: int = 0
    loss_mean: float = 0.0
    loss_variance: float = 0.0
    spike_since: int | None = None  # the step at which the loss rose, until it has come back
    recent_losses: list[float] = []
    first_loss: float | None = None  # this and the next are medians of the recent losses
    lowest_loss: float | None = None
    spread_at_lowest: float = 0.0  # between their quartiles
    is_high: bool = False  # the loss has given back a part of its gain
    high_since: int | None = None  # the step since which it has given back half
    collapsed_steps: int = 0
    collapse: str = ""  # its latest sign


class Header(StoredFile):
    """A checkpoint's checkpoint.json, which holds everything but the tensors."""

    format_version: int = 3
    step: int
    optimizer_steps: int  # fewer than `step` after skipped updates
    settings: dict[str, Any]  # the run's config, by dotted name
    presets: Presets = Presets()
    data: dict[str, str]  # a fingerprint for each of train and val
    scored_sets: dict[str, str] = {}  # and for each of eval.sets, and the few-shot probe's
    inputs: dict[str, str] = {}  # the precision, and fingerprints of plug-ins and of what they read
    scored_on: ScoredOn = "validation"
    card: ModelCard
    result: str = "model"  # the module that the card describes
    score: float | None  # at this step, if it was evaluated
    score_name: str = "top1"
    evaluation: dict[str, float | None] = {}  # all its metrics
    since_best: int = 0  # evaluations in a row, up to this step, that were no better
    branched_from: str | None
    fit: Fit | None = None  # the micro-batch and recomputation, for the same devices to reuse
    warmup: int | None = None  # in steps, which a percentage keeps when the run is made longer
    is_milestone: bool = False  # it is never pruned
    shapes: dict[str, tuple[int, ...]]  # by parameter name
    frozen: list[str] = []  # the parameters that have no optimiser state
    tensors: dict[str, Stored] = {}  # by "kind/parameter name"
    health: Health = Health()
    changes: list[Change] = []
    files: dict[str, list[tuple[str, int, str]]] = {}  # of each set: name, samples and checksum

    @classmethod
    def upgrade(cls, content: dict[str, Any], path: Path) -> None:
        upgrade.header(content, path)

    @classmethod
    def needs_checksum(cls, version: int) -> bool:
        return version != 1

    @classmethod
    def damaged(cls, path: Path, cause: str) -> Damaged:
        return DamagedCheckpoint(path.parent, f"{HEADER} can't be used ({cause})")

    @model_validator(mode="after")
    def _check_sense(self) -> Self:
        """Catch some of the damage to a header that has no checksum."""
        if not 0 <= self.optimizer_steps <= self.step:
            raise ValueError(f"it has {self.optimizer_steps} updates in {self.step} steps")
        if not re.match(r"[\d,]+ samples", self.data.get("train", "")):
            raise ValueError("it has no fingerprint of the training data")
        return self

    @property
    def is_healthy(self) -> bool:
        """Whether a run that diverges later can go back to it."""
        health = self.health
        is_in_trouble = health.spike_since or health.is_high or health.collapsed_steps > 1
        return not is_in_trouble and self.step not in health.recent_skips

    @property
    def score_is_ema(self) -> bool:
        """Whether the score is that of the averaged weights."""
        plain = self.evaluation.get(f"val_{self.score_name}")
        averaged = self.evaluation.get(f"ema_{self.score_name}")
        return self.score is not None and self.score == averaged != plain

    @property
    def all_settings(self) -> dict[str, Any]:
        """The stored settings, except those of plug-ins that aren't loaded."""
        known = dict(Config.settings()).keys() | declared_settings()
        return {name: value for name, value in self.settings.items() if name in known}

    @property
    def train_samples(self) -> int:
        return int(self.data["train"].split()[0].replace(",", ""))

    def card_of(self, kind: str) -> ModelCard:
        """Return the card of the `weights` or the `ema`, with how they were trained."""
        training = Training(
            settings=self.settings,
            step=self.step,
            is_ema=kind == "ema",
            evaluation=self.evaluation,
            scored_on=self.scored_on,
            precision=self.inputs.get(PRECISION),
            changes=self.changes,
            skipped_steps=self.health.skipped_steps,
        )
        return self.card.model_copy(update={"training": training})


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder with its header. `tensor_files` reads the tensors."""

    path: Path
    header: Header

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        header = Header.read(path / HEADER)
        if re.fullmatch(_NAME, path.name) and header.step != step_of(path):
            raise DamagedCheckpoint(path, f"{HEADER} is of step {header.step}")
        header.card = header.card.with_tokenizer_in(path)
        return cls(path, header)

    @cached_property
    def kinds(self) -> set[str]:
        return {key.partition("/")[0] for key in self.header.tensors} - {BUFFER}

    @cached_property
    def shared(self) -> dict[str, Stored]:
        """The tensors that the run's checkpoints have in common, by key."""
        return {key: at for key, at in self.header.tensors.items() if at.file == SHARED}

    @cached_property
    def open_parts(self) -> dict[str, Any]:
        """The open tensor files by name, since opening one takes longer than reading a tensor."""
        return {}

    @property
    def buffers(self) -> list[str]:
        keys = (key.partition("/") for key in self.header.tensors)
        return [name for kind, _, name in keys if kind == BUFFER]

    def write_header(self) -> None:
        self.header.write(self.path / HEADER)


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the committed checkpoints, oldest first."""
    return sorted((p for p in folder.glob("*") if re.fullmatch(_NAME, p.name)), key=step_of)


def run_checkpoints(output: str | None) -> list[Path]:
    """Return the checkpoints of the run in the folder `output`, if there is one."""
    return list_checkpoints(RunFolder(Path(output).expanduser()).checkpoints) if output else []


def starting_checkpoint(output: str | None, branch_from: str | None = None) -> Checkpoint | None:
    """Return the checkpoint that a run would start from, judging by the headers alone."""
    branched = [Path(branch_from).expanduser()] if branch_from else []
    for path in run_checkpoints(output)[::-1] or branched:
        with suppress(DamagedCheckpoint, NotADirectoryError):
            return Checkpoint.open(path)
    return None


def newest_step(folder: Path) -> int | None:
    return max(map(step_of, list_checkpoints(folder)), default=None)


def read_headers(folder: Path, aloud: bool = True) -> dict[int, Header]:
    """Return the readable headers by step, oldest first. With `aloud`, warn of the others."""
    headers = {}
    for path in list_checkpoints(folder):
        try:
            headers[step_of(path)] = Checkpoint.open(path).header
        except (UserError, OSError) as error:
            if aloud and path.exists():  # A live run may have pruned it.
                log.warning("%s It is kept, and not counted.", getattr(error, "what", error))
    return headers


def commit(draft: Checkpoint, path: Path) -> None:
    """Make a draft, whose tensors are on disk, the checkpoint `path` in one atomic step."""
    if tokenizer := draft.header.card.tokenizer:
        tokenizer.store_in(draft.path)
    draft.write_header()
    make_durable(draft.path)
    draft.path.rename(path)
    make_durable(path.parent)
