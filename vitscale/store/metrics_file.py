"""Read and rewind metrics.jsonl from its end, at a cost that doesn't grow with the run."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitscale.store.json_files import parse_json


def is_loss(metric: str) -> bool:
    return metric.partition("/")[0].endswith(("loss", "error"))


def merit(metric: str, value: float) -> float:
    """Return the value, negated for a loss, so that higher is always better."""
    return -value if is_loss(metric) else value


def named_sets(metrics: dict[str, float]) -> dict[str, dict[str, float]]:
    """Return the metrics of each of eval.sets, without the /NAME that they are logged with."""
    sets = (name.partition("/")[2] for name in metrics if name.startswith("val_samples/"))
    split = [(*name.rpartition("/"), value) for name, value in metrics.items()]
    return {name: {metric: v for metric, _, suffix, v in split if suffix == name} for name in sets}


def newest_first(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each whole line that vitscale wrote, last first, with the offset of its end."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1
            if line := _our_line(content[start:end]):
                yield end, line
            end = start


def _our_line(text: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(line := parse_json(text), dict) and type(line.get("step")) is int:
            has_a_metric = sum(isinstance(v, int | float | None) for v in line.values()) > 1
            return line if has_a_metric or "split" in line else None
    return None


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each line's numbers, newest first. Any text that a user has added is left out."""
    for _, line in newest_first(path):
        yield {name: v for name, v in line.items() if isinstance(v, int | float | None)}


def latest_metrics(path: Path) -> dict[str, Any]:
    """Return the metrics of the last training step and of the last evaluation."""
    trained = next((line for line in read_metrics(path) if "loss" in line), {})
    evaluated = next((line for line in read_metrics(path) if "loss" not in line), {})
    return evaluated | trained


def rewind(path: Path, step: int, keep_evaluation: bool) -> None:
    """Drop what follows `step`, which the run is about to write again. A user's notes stay."""

    def stays(line: dict[str, Any]) -> bool:
        return line["step"] < step or (line["step"] == step and (keep_evaluation or "loss" in line))

    path.touch()
    end = next((end for end, line in newest_first(path) if stays(line)), 0)
    with path.open("r+b") as file:
        file.seek(end)
        notes = b"".join(text.rstrip(b"\n") + b"\n" for text in file if _is_a_note(text))
        file.seek(end)
        file.write(notes)
        file.truncate()


def _is_a_note(text: bytes) -> bool:
    """Return whether a user added this line. A crash leaves a cut-off line of ours, or zeros."""
    is_torn = not text.endswith((b"\n", b"}")) and text.startswith(b'{"step": '[: len(text)])
    return not (is_torn or b"\0" in text or _our_line(text))
