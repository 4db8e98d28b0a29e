"""How commands give their results: in an --output, or as a table."""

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
    """Apply the rule for outputs before the work, so that a wrong path loses none of it.

    `report` is a file in the folder config.output, if there is one.
    """
    from vitscale.evaluation.outputs import claim_outputs

    outputs = list(filter(None, files))
    if config.output and report:
        folder = RunFolder(Path(config.output).expanduser())
        # Lines are added to the metrics that earlier reports have left there.
        has_ours = folder.holds_a_run or any((folder.path / name).exists() for name in _REPORTS)
        outputs += [folder.path / report, *[folder.metrics] * (not has_ours)]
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
    if not config.output:
        return
    output = RunFolder(Path(config.output).expanduser())
    write_text(output.path / name, report + "\n")
    if not output.holds_a_run:  # a run's own metrics stay as they are
        step = source.card.training.step if source and source.card.training else 0
        with output.metrics.open("a") as lines:
            lines.write(as_json({"step": step, **metrics}) + "\n")


def show_table(rows: list[dict[str, Any]]) -> None:
    def cell(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)

    titles = list(dict.fromkeys(title for row in rows for title in row))
    table = Table(*titles, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell(row.get(title)) for title in titles))
    Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)


def best_first(
    runs: Iterable[T], score: Callable[[T], float | None], lower_is_better: bool = False
) -> list[T]:
    """Those without a score come last."""
    sign = 1 if lower_is_better else -1
    return sorted(runs, key=lambda run: math.inf if (own := score(run)) is None else sign * own)
