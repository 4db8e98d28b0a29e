"""One machine's speed results. Each group of cases is saved as soon as it is measured."""

import json
import re
from pathlib import Path
from typing import Any

from harness import OUT_OF_MEMORY, RESULTS, ROOT, environment

from vitscale.store.atomic import write_text

FORMAT_VERSION = 1


class ResultsFile:
    """It adds to a file from the same hardware, versions and size, and replaces any other."""

    def __init__(self, path: Path | None, size: str | None = None, **facts: Any) -> None:
        here = {"format_version": FORMAT_VERSION, **environment(), "size": size}
        self.path = path or _default_path(here["hardware"]["gpus"], size)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        earlier = json.loads(self.path.read_bytes()) if self.path.exists() else {}
        is_same = all(earlier.get(key) == value for key, value in here.items())
        self._content = here | facts | {"groups": [], **(earlier if is_same else {}), "notes": []}
        self.errors: list[str] = []  # of this run; running out of memory is a result

    def add(self, kind: str, subject: str, rows: list[dict[str, Any]]) -> None:
        """A group's rows were measured together, so only they may be compared."""
        name = {"kind": kind, "subject": subject}
        others = [g for g in self._content["groups"] if not name.items() <= g.items()]
        self._save(groups=[*others, {**name, "rows": rows}])
        failures = [row["failure"] for row in rows if "failure" in row]
        self.errors += [failure for failure in failures if failure != OUT_OF_MEMORY]
        print(f"Saved {kind}, {subject}: {len(rows)} cases", *failures, sep="; ", flush=True)

    def note(self, text: str) -> None:
        self._save(notes=[*self._content["notes"], text])
        print(text, flush=True)

    def _save(self, **changes: Any) -> None:
        self._content |= changes
        write_text(self.path, json.dumps(self._content, indent=1) + "\n")


def _default_path(gpus: list[str], size: str | None) -> Path:
    if size == "toy":  # not worth keeping
        return ROOT / "runs" / "speed-toy.json"
    name = re.sub(r"\W+", "-", gpus[0].lower()) if gpus else "cpu"
    return RESULTS / f"speed-{name}.json"
