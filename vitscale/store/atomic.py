"""Atomic writes, the rule for replacing an output, and the cache folder."""

import errno
import glob
import logging
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vitscale.errors import UserError
from vitscale.runtime.processes import machine, started_at
from vitscale.store.access import PRIVATE_FILE, PRIVATE_FOLDER, copy_access, private_folder

log = logging.getLogger(__name__)


def cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("VITSCALE_CACHE") or home / "vitscale").absolute()


def cache_folder(name: str, may_be_shared: bool = True) -> Path:
    """Return a folder of the cache. A new one is private, and its owner may then share it."""
    folder = cache_root() / name
    try:
        is_usable = may_be_shared and os.access(folder, os.R_OK | os.X_OK)
        return folder if is_usable else private_folder(folder)
    except OSError as error:
        raise UserError(
            f"Can't create the cache {folder}: {error.strerror}. "
            "Set VITSCALE_CACHE to a folder that you can write."
        ) from error


Inputs = Iterable[str | Path | None]


def refuse_to_overwrite(path: Path, overwrite: bool, inputs: Inputs = ()) -> None:
    """Refuse an output path that must not be replaced. Call this before the work that makes it.

    An input is never replaced. Anything else that isn't empty is replaced only with `overwrite`.
    """
    if not path.exists():
        return
    for given in (Path(name).expanduser() for name in inputs if name):
        if os.path.exists(given) and (  # noqa: PTH110 (a URL may be long)
            path.samefile(given) or given.resolve().is_relative_to(path.resolve())
        ):
            raise UserError(f"{path} is an input of this command. Write to another place.")
    if not (overwrite or is_empty(path)):
        raise UserError(f"{path} already exists. Add --overwrite, or write to another place.")


def is_empty(path: Path) -> bool:
    return not (any(path.iterdir()) if path.is_dir() else path.stat().st_size)


def new_folder(path: Path, overwrite: bool = False, inputs: Inputs = ()) -> Path:
    """Return the resolved path of an output folder, if the rule for outputs allows it."""
    path = path.resolve()
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} already exists, and is no folder. Write to another place.")
    refuse_to_overwrite(path, overwrite, inputs)
    if Path.cwd().is_relative_to(path) or path.is_mount():
        raise UserError(
            f"{path} is a mount point or holds the working folder, so a finished folder can't take "
            "its place. Give a new folder inside it."
        )
    for draft in remove_abandoned_drafts(path.parent, path.name):
        log.warning("Another command began %s. If that has ended, delete it.", draft)
    return path


def set_aside(reason: str, paths: Iterable[Path]) -> list[Path]:
    """Rename the paths that exist, so that they are out of the way, and return the new paths."""
    return [
        path.rename(path.with_name(f"{reason}-{path.name}-{time.time_ns()}"))
        for path in filter(Path.exists, paths)
    ]


@contextmanager
def staged(target: Path, replace: bool = True) -> Iterator[Path]:
    """Yield a hidden path to write a file at. On success it becomes `target`.

    Without `replace` the first to finish wins: on NFS, replacing a file breaks its readers.
    """
    with _drafting(target) as draft:
        if replace and target.is_file():
            draft.touch(PRIVATE_FILE)
        yield draft
        if not replace:
            _publish_once(draft, target)
            return
        if target.is_file():
            copy_access(target, draft)
        draft.replace(target)


@contextmanager
def staged_folder(target: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a hidden, empty folder to fill. On success it becomes `target`.

    With `overwrite`, a folder that is in its place is renamed, and not deleted.
    """
    with _drafting(target) as draft:
        if target.is_dir():  # Copy the access first, so that new files inherit the group and ACL.
            draft.mkdir(PRIVATE_FOLDER)
            copy_access(target, draft)
        else:
            draft.mkdir(parents=True)
        yield draft
        if overwrite and target.is_dir() and not is_empty(target):
            log.info("What was in %s is now in %s.", target, *set_aside("replaced", [target]))
        draft.replace(target)


@contextmanager
def _drafting(target: Path) -> Iterator[Path]:
    owner = f"{_this_machine()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"
    draft = target.with_name(f".{target.name}.{owner}.partial")
    try:
        yield draft
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):  # A failed write names no file.
            error.filename = str(target)
        raise
    finally:
        _remove(draft)


def remove_abandoned_drafts(folder: Path, target: str | None = None) -> list[Path]:
    """Delete the drafts of this machine's killed commands. Return the rest, which may be in use."""
    others = []
    for draft in folder.glob(f".{glob.escape(target) if target else '*'}.*.partial*"):
        owner = draft.name.rpartition(".partial")[0].rpartition(".")[2].split("-")
        if owner[0] == _this_machine() and started_at(int(owner[1])) == "dead":
            _remove(draft)
        else:
            others.append(draft)
    return others


def _this_machine() -> str:
    return f"{zlib.crc32(machine().encode()):08x}"


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _publish_once(draft: Path, target: Path) -> None:
    make_durable(draft)
    try:
        os.link(draft, target)
    except OSError as error:
        if error.errno != errno.EEXIST:
            draft.rename(target)  # The file system has no hard links.


def write_text(target: Path, text: str) -> None:
    """Write a text file atomically and durably."""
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
