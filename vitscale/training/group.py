"""The folder of a sweep or a chain: a run folder for each of its runs, and a list of them."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from vitscale.errors import UserError
from vitscale.files import write_text

_FILE = "runs.json"


class Group(BaseModel):
    format_version: Literal[1] = 1
    runs: dict[str, dict[str, str]] = {}  # by folder name, the values that were swept

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for any other folder."""
        if not (folder / _FILE).is_file():
            return None
        try:
            return cls.model_validate_json((folder / _FILE).read_bytes())
        except ValueError as error:
            raise UserError(
                f"{folder / _FILE} is no list of runs that this vitscale reads."
            ) from error

    def write(self, folder: Path) -> None:
        write_text(folder / _FILE, self.model_dump_json(indent=2))


def with_members(paths: list[Path]) -> dict[Path, dict[str, str] | None]:
    """Each group gives way to its runs, with their swept values. Any other run has None."""
    runs: dict[Path, dict[str, str] | None] = {}
    for path in paths:
        group = Group.read(path)
        runs |= (
            {path / name: swept for name, swept in group.runs.items()} if group else {path: None}
        )
    return runs
