"""The cache folder, and writes that appear whole or not at all."""

import errno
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


def new_folder(path: Path) -> Path:
    """The resolved path, if writing a folder there would lose nothing."""
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Give a new or an empty folder.")
    return path


@contextmanager
def staged(target: Path, replace: bool = True) -> Iterator[Path]:
    """Yield a hidden path to make a file or folder at. On success it becomes `target`.

    Without `replace` the first to finish wins: on NFS, replacing a file breaks its readers.
    """
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        yield draft
        if replace:
            draft.replace(target)
        else:
            _publish_once(draft, target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def _publish_once(draft: Path, target: Path) -> None:
    make_durable(draft)
    try:
        (os.rename if draft.is_dir() else os.link)(draft, target)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            draft.rename(target)  # the file system has no hard links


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
