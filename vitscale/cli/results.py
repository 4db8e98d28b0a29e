"""Writes a command's results to its --output, or shows them as a table."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rich.console import Console
from rich.table import Table

from vitscale.config import Config
from vitscale.errors import UserError
from vitscale.store.atomic import write_text
from vitscale.store.json_files import as_json
from vitscale.store.run_folder import RunFolder

if TYPE_CHECKING:
    from vitscale.weights.sources import Source

T = TypeVar("T")

_REPORTS = "evaluation.json", "fewshot.json"


def prepare_outputs(
    config: Config,
    overwrite: bool,
    *files: Path | None,
    given: Sequence[str | Path] = (),
    report: str = "",
) -> None:
    """Check the output paths and make their folders first, so that a wrong path wastes no work.

    `report` names a file to write in the folder config.output, if that is set.
    """
    from vitscale.evaluation.outputs import claim_outputs

    outputs = list(filter(None, files))
    if config.output and report:
        folder = RunFolder(Path(config.output).expanduser())
        # A metrics file that a run or an earlier report has left is no conflict.
        has_report = any((folder.path / name).exists() for name in _REPORTS)
        outputs.append(folder.path / report)
        if not (folder.holds_a_run or has_report):
            outputs.append(folder.metrics)
    claim_outputs(config, outputs, overwrite, given)
    for output in outputs:
        make_folder(output.parent)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Can't make the folder {folder}: {error.strerror}.") from error


def save_results(
    config: Config, source: "Source | None", name: str, report: str, metrics: Mapping[str, object]
) -> None:
    """Write the report as `name` in config.output, if that is set, and append to its metrics."""
    if not config.output:
        return
    output = RunFolder(Path(config.output).expanduser())
    write_text(output.path / name, report + "\n")
    if not output.holds_a_run:  # A run's own metrics stay as they are.
        step = source.card.training.step if source and source.card.training else 0
        with output.metrics.open("a") as lines:
            lines.write(as_json({"step": step, **metrics}) + "\n")


def show_table(rows: list[dict[str, Any]]) -> None:
    def cell(value: Any) -> str:
        if value is None:
            return ""
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    titles = list(dict.fromkeys(title for row in rows for title in row))
    table = Table(*titles, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell(row.get(title)) for title in titles))
    Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)


def best_first(
    runs: Iterable[T], score: Callable[[T], float | None], lower_is_better: bool = False
) -> list[T]:
    """Sort the runs from the best score to the worst. Runs without a score come last."""
    sign = 1 if lower_is_better else -1
    return sorted(runs, key=lambda run: math.inf if (value := score(run)) is None else sign * value)
