"""Reading metrics.jsonl from its end, at a cost that doesn't grow with the run."""

import json
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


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


def rewind(path: Path, step: int, keep_evaluation: bool) -> None:
    """Drop what follows `step`, which the run is about to write again."""

    def stays(line: dict[str, Any]) -> bool:
        return line["step"] < step or (line["step"] == step and (keep_evaluation or "loss" in line))

    path.touch()
    os.truncate(path, next((end for end, line in newest_first(path) if stays(line)), 0))
