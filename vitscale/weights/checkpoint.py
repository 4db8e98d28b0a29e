"""A checkpoint's folder and its JSON header. docs/checkpoints.md describes the format."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vitscale.config import Config, dotted_settings
from vitscale.config.layout import Fit
from vitscale.config.plugins import declared_settings
from vitscale.errors import UserError
from vitscale.files import make_durable, write_text
from vitscale.run_folder import merit
from vitscale.weights.card import ModelCard, Training

FORMAT_VERSION = 2  # it adds buffers. A checkpoint without any is still written as 1.
BUFFER = "buffer"
HEADER = "checkpoint.json"


class DamagedCheckpoint(UserError):
    """Missing or wrong content. A read that fails for another reason may work the next time."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, str(cause))

    def __str__(self) -> str:
        return "The checkpoint {} is damaged: {}.".format(*self.args)


class Stored(BaseModel):
    """Where one tensor is stored."""

    file: str
    crc32: int


class Header(BaseModel):
    format_version: int = 1
    step: int
    optimizer_steps: int  # fewer than `step` after skipped updates
    settings: dict[str, Any]  # the run's config, by dotted name
    data: dict[str, str]  # a fingerprint for each of train and val
    card: ModelCard
    score: float | None  # at this step, if it was evaluated
    score_name: str = "top1"
    evaluation: dict[str, float | None] = {}  # all its metrics
    branched_from: str | None
    fit: Fit | None = None  # the micro-batch and recomputation, for the same devices to reuse
    warmup: int | None = None  # in steps, which a percentage keeps when the run is made longer
    is_milestone: bool = False  # it is never pruned
    shapes: dict[str, tuple[int, ...]]  # by parameter name
    frozen: list[str] = []  # the parameters that have no optimiser state
    tensors: dict[str, Stored] = {}  # by "kind/parameter name"

    @property
    def all_settings(self) -> dict[str, Any]:
        """Under today's names. A setting that was added since had its default."""
        defaults = dotted_settings(Config())
        known = defaults.keys() | declared_settings()
        return defaults | {name: value for name, value in self.settings.items() if name in known}

    @property
    def train_samples(self) -> int:
        return int(self.data["train"].split()[0].replace(",", ""))

    def card_of(self, kind: str) -> ModelCard:
        """For the `weights` or the `ema`, with how they were trained."""
        training = Training(
            settings=self.settings, step=self.step, is_ema=kind == "ema", evaluation=self.evaluation
        )
        return self.card.model_copy(update={"training": training})


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    header: Header

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            content = json.loads((path / HEADER).read_bytes())
            header = Header(**content) if content["format_version"] <= FORMAT_VERSION else None
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            raise DamagedCheckpoint(path, f"{HEADER} can't be read ({error})") from error
        if header is None:
            raise UserError(f"The checkpoint {path} is from a newer vitscale. Upgrade to open it.")
        return cls(path, header)

    @cached_property
    def kinds(self) -> set[str]:
        return {key.partition("/")[0] for key in self.header.tensors} - {BUFFER}

    @property
    def buffers(self) -> list[str]:
        keys = (key.partition("/") for key in self.header.tensors)
        return [name for kind, _, name in keys if kind == BUFFER]

    def write_header(self) -> None:
        write_text(self.path / HEADER, self.header.model_dump_json(indent=1))


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def list_checkpoints(folder: Path) -> list[Path]:
    """The committed checkpoints, oldest first."""
    return sorted((p for p in folder.glob("*") if re.fullmatch(r"step-\d+", p.name)), key=step_of)


def newest_step(folder: Path) -> int | None:
    return max(map(step_of, list_checkpoints(folder)), default=None)


def read_scores(folder: Path, name: str) -> dict[int, float]:
    """By step, for the checkpoints that have one of that name."""
    headers = _headers(folder).items()
    return {step: h.score for step, h in headers if h.score is not None and h.score_name == name}


def read_best(folder: Path) -> Header | None:
    """By the metric of the newest checkpoint."""
    headers = list(_headers(folder).values())
    scored = [h for h in headers if h.score is not None and h.score_name == headers[-1].score_name]
    return max(scored, key=lambda h: merit(h.score_name, h.score or 0), default=None)


def read_milestones(folder: Path) -> list[int]:
    return [step for step, header in _headers(folder).items() if header.is_milestone]


def _headers(folder: Path) -> dict[int, Header]:
    headers = {}
    for path in list_checkpoints(folder):
        with suppress(DamagedCheckpoint):
            headers[step_of(path)] = Checkpoint.open(path).header
    return headers


def commit(draft: Checkpoint, path: Path) -> None:
    """Make a draft, whose tensors are on disk, the checkpoint `path` in one atomic step."""
    draft.write_header()
    make_durable(draft.path)
    draft.path.rename(path)
    make_durable(path.parent)
