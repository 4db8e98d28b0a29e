"""The --output of the commands that measure a model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from vitscale.config import Config
from vitscale.errors import UserError
from vitscale.files import write_text
from vitscale.training.folder import RunFolder

if TYPE_CHECKING:
    from vitscale.weights.source import Source


def make_folders(config: Config, file: Path | None) -> None:
    """Before the work, so that a wrong path loses none of it."""
    if config.output:
        make_folder(Path(config.output).expanduser())
    if file:
        make_folder(file.parent)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Can't make the folder {folder}: {error.strerror}.") from error


def save_results(
    config: Config, source: "Source | None", name: str, report: str, metrics: Mapping[str, object]
) -> None:
    if not config.output:
        return
    output = RunFolder(Path(config.output).expanduser())
    write_text(output.path / name, report + "\n")
    if not output.config.exists():  # a run's own metrics stay as they are
        step = source.card.training.step if source and source.card.training else 0
        with output.metrics.open("a") as lines:
            lines.write(json.dumps({"step": step, **metrics}) + "\n")
