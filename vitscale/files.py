"""The cache folder, and writes that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vitscale.errors import UserError


def cache_folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("VITSCALE_CACHE") or home / "vitscale").absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Can't create the cache {folder}: {error.strerror}. "
            "Set VITSCALE_CACHE to a folder that you can write."
        ) from error
    return folder


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden path to make a file or folder at. On success it becomes `target`."""
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        yield draft
        draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with staged(target) as draft:
        draft.write_text(text, encoding="utf-8")
        make_durable(draft)


def make_durable(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
