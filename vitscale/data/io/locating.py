"""Find what a user's path, URL, command or pattern names, on any kind of storage."""

import fnmatch
import re
import string
from collections.abc import Iterable
from pathlib import Path

from braceexpand import braceexpand

from vitscale.credentials import MASK, redact_address
from vitscale.data.io.paths import MAX_TEXT_BYTES, ByteSource, LocalPath, Pipe, StoragePath
from vitscale.data.io.remote import remote_path
from vitscale.data.io.retries import RetryPolicy
from vitscale.errors import UserError
from vitscale.store.json_files import MAX_NESTING


def locate(text: str, retry_policy: RetryPolicy) -> ByteSource:
    """Return the source that a user's path, URL or `pipe:` command names."""
    is_command = text.startswith("pipe:")
    if not is_command and "://" not in text:
        return LocalPath(Path(text).expanduser().absolute())
    if MASK in text:
        raise UserError(
            f"The credentials of {text} were left out when it was saved. Give it again as a flag."
        )
    if is_command:
        return Pipe(text.removeprefix("pipe:"), retry_policy.seconds)
    if text.startswith("file://"):
        return locate(text.removeprefix("file://"), retry_policy)
    return remote_path(text, retry_policy)


def locate_file(name: str, retry_policy: RetryPolicy) -> StoragePath:
    """Locate a text file that comes with data, such as a label table, and limit its size."""
    file = locate(name, retry_policy)
    if not isinstance(file, StoragePath) or file.is_folder():
        raise UserError(f"There is no file at {file}.")
    if (file.status().size or 0) > MAX_TEXT_BYTES:
        raise UserError(f"{file} is over the limit of {MAX_TEXT_BYTES >> 30} GiB.")
    return file


MAX_SHARDS = 1_000_000
_MOST_CHARACTERS = 2**30
_DEEPEST_PATH = 256
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_RANGE = r"\{(-?\d+(?=\.\.-?\d)|[A-Za-z](?=\.\.[A-Za-z]))\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\n?}"


def split_sources(text: str) -> list[str]:
    """Split sources that are joined by ::, as in open_clip, but not within an IPv6 address."""
    return re.split(r"::(?![\da-fA-F:]*])", text)


def expand_braces(pattern: str, most: int = MAX_SHARDS) -> list[str]:
    """Expand a pattern such as {000..099}.tar, unless it gives more than `most` names."""
    shown = redact_address(pattern[:2000])[:200] + ("..." if len(pattern) > 200 else "")
    try:
        count = _count_expansions(pattern)
        if count > most or count * len(pattern) > _MOST_CHARACTERS:
            raise UserError(
                f"{shown} names more than {MAX_SHARDS:,} shards, or their names take over 1 GiB."
            )
        return list(braceexpand(pattern, escape=False))  # A command needs its backslashes.
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"The braces in {shown} don't pair up.") from error


def _count_expansions(pattern: str) -> int:
    """Count a pattern's names without making them. The count is capped just above the limit."""
    sums, products, past = [0], [1], MAX_SHARDS + 1  # for each open brace
    unopened = 0
    for token in re.finditer(rf"{_RANGE}|[{{}},]", pattern):
        if unopened or (token[0] == "}" and len(sums) == 1):  # Something like }{ is plain text.
            unopened += {"}": 1, "{": -1}.get(token[0], 0)
        elif token[0] == "{":
            sums.append(0)
            products.append(1)
            if len(sums) > MAX_NESTING:
                raise UserError(f"Braces are nested deeper than the limit of {MAX_NESTING} levels.")
        elif token[0] == "," and len(sums) > 1:
            sums[-1], products[-1] = sums[-1] + products[-1], 1
        elif token[0] == "}":
            inner = sums.pop() + products.pop()
            products[-1] = min(past, products[-1] * inner)
        elif token[1]:
            first, last = (_LETTERS.index(t) if t.isalpha() else int(t) for t in token.group(1, 2))
            inner = abs(last - first) // (int(token[3] or 1) or 1) + 1
            products[-1] = min(past, products[-1] * inner)
    if len(sums) > 1:
        raise ValueError
    return products[0]


def is_glob(name: str) -> bool:
    return any(character in name for character in "*?[")


def glob(pattern: StoragePath) -> dict[str, StoragePath] | None:
    """Return the matches by their path from the first wildcard on, or None if there is none."""
    above = None if pattern.parent == pattern else glob(pattern.parent)
    if above is None and (pattern.parent == pattern or not is_glob(pattern.name)):
        return None
    matches: dict[str, StoragePath] = {}
    for path, folder in ({"": pattern.parent} if above is None else above).items():
        if pattern.name == "**":
            matches |= _folders_from(path, folder)
            continue
        names = [name.rstrip("/") for name in folder.entries()]
        if pattern.name in names:  # A name that exists is never read as a pattern.
            names = [pattern.name]
        else:
            names = [n for n in fnmatch.filter(names, pattern.name) if not n.startswith(".")]
        matches |= {f"{path}/{n}".lstrip("/"): folder.child(n) for n in in_natural_order(names)}
    return matches


def _folders_from(path: str, folder: StoragePath) -> dict[str, StoragePath]:
    """Return the folder and all the visible folders below it."""
    if path.count("/") > MAX_NESTING:
        raise UserError(f"{folder} is over {MAX_NESTING} folders deep. Is a link going in circles?")
    folders = {path: folder}
    for name in in_natural_order(folder.entries()):
        if name.endswith("/") and not name.startswith("."):
            folders |= _folders_from(f"{path}/{name}".strip("/"), folder.child(name.rstrip("/")))
    return folders


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sort names by the numbers in them, so that 2.tar comes before 10.tar."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))
