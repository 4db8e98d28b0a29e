"""What one shard holds, and its file in the cache."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from vitscale.files import staged

NO_LABEL = -1
ROW = np.dtype([("offset", "<i8"), ("size", "<u4"), ("label", "<i4"), ("shard", "<u4")])


@dataclass
class Findings:
    """A problem is a member's name (None for the shard), and a message that goes on from it."""

    labels: list[str] = field(default_factory=list)  # each distinct one, as it is written
    fields: dict[str, int] = field(default_factory=dict)  # samples with each
    problems: list[tuple[str | None, str]] = field(default_factory=list)
    label_problems: list[tuple[str, str]] = field(default_factory=list)
    strays: int = 0  # members that belong to no image
    first_stray: str | None = None
    folders: list[str] = field(default_factory=list)  # up to two that images lie in


@dataclass(frozen=True)
class Contents:
    rows: np.ndarray  # a ROW for each image, in the tar's order. `label` indexes findings.labels
    names: list[str]
    findings: Findings

    def save(self, path: Path) -> None:
        # As JSON, which keeps a name that is not UTF-8.
        parts = {"names": self.names, "findings": asdict(self.findings)}
        texts = {
            name: np.frombuffer(json.dumps(part).encode(), "u1") for name, part in parts.items()
        }
        with staged(path, replace=False) as draft, draft.open("wb") as file:
            np.savez_compressed(file, rows=self.rows, **texts)  # type: ignore[arg-type]


def load_rows(path: Path) -> np.ndarray:
    with np.load(path) as parts:
        return parts["rows"]


def load_names(path: Path) -> list[str]:
    with np.load(path) as parts:
        return json.loads(parts["names"].tobytes())


def load_findings(path: Path) -> Findings:
    with np.load(path) as parts:
        return Findings(**json.loads(parts["findings"].tobytes()))
