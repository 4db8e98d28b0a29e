"""The side file that `vitscale pack` leaves beside its shards."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from vitscale.errors import UserError

FILE_NAME = "vitscale.json"


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    classes: list[str]  # a label is an index into this list
    shards: dict[str, int]  # file name -> samples


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / FILE_NAME).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / FILE_NAME
    if not path.exists():
        return None
    try:
        return Manifest.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (ValidationError, UnicodeError, OSError) as error:
        raise UserError(f"{path} is damaged, or from a newer vitscale: {error}") from error
