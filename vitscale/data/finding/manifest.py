"""The side file that `vitscale pack` leaves beside its shards."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from vitscale.files import write_text

FILE_NAME = "vitscale.json"


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    classes: list[str] | None  # a label is an index into this list. None: they have no names
    shards: dict[str, int]  # file name -> samples


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_text(folder / FILE_NAME, manifest.model_dump_json(indent=2))
