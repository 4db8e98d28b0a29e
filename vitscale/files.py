"""The cache folder, and writes that appear whole or not at all, and lose nothing."""

import errno
import glob
import logging
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vitscale.errors import UserError
from vitscale.processes import machine, started_at

log = logging.getLogger(__name__)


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
    for draft in remove_abandoned_drafts(path.parent, path.name):
        log.warning("Another command began %s. If that has ended, delete it.", draft)
    return path


def refuse_to_overwrite(
    path: Path, is_ours: Callable[[Path], bool], inputs: Iterable[str | Path | None] = ()
) -> None:
    """Before the work. An output may replace only an earlier one of its kind, or an empty file."""
    if not path.exists():
        return
    for given in (Path(each).expanduser() for each in inputs if each):
        if os.path.exists(given) and path.samefile(given):  # noqa: PTH110 (a URL may be long)
            raise UserError(f"{path} is an input of this command. Write to another place.")
    with suppress(OSError, ValueError):
        if path.is_file() and (not path.stat().st_size or is_ours(path)):
            return
    raise UserError(
        f"{path} is in the way: this command didn't write it. Move it, or write to another place."
    )


def starts_with(*beginnings: bytes) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(max(map(len, beginnings))).startswith(beginnings)

    return matches


def set_aside(reason: str, paths: Iterable[Path]) -> None:
    """Out of the way of what will replace each, but not deleted."""
    for path in filter(Path.exists, paths):
        path.rename(path.with_name(f"{reason}-{path.name}-{time.time_ns()}"))


@contextmanager
def staged(target: Path, replace: bool = True) -> Iterator[Path]:
    """Yield a hidden path to make a file or folder at. On success it becomes `target`.

    Without `replace` the first to finish wins: on NFS, replacing a file breaks its readers.
    """
    owner = f"{_this_machine()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"
    draft = target.with_name(f".{target.name}.{owner}.partial")
    try:
        yield draft
        if replace:
            draft.replace(target)
        else:
            _publish_once(draft, target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):  # a failed write names no file
            error.filename = str(target)
        raise
    finally:
        _remove(draft)


def remove_abandoned_drafts(folder: Path, target: str | None = None) -> list[Path]:
    """Those of this machine's killed commands. Returns the others, which may be in use."""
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
