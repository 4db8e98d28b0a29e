"""Class lists: the files that name a set's classes in order."""

import re
from collections import Counter
from collections.abc import Iterable

from vitscale.data.io.paths import StoragePath
from vitscale.data.io.text import as_text, composed
from vitscale.data.labels.file_formats import format_of
from vitscale.errors import UserError
from vitscale.store.json_files import parse_json


def read_class_list(path: StoragePath) -> list[str]:
    """Read the class names from a text file or a JSON file."""
    content = path.content()
    try:
        if (kind := format_of(path, content)) not in (None, "JSON"):
            raise ValueError(f"it is {kind}")
        text = as_text(path, content)
        written = _names_in_json(text) if kind else _names_in_lines(text)
    except UserError:
        raise
    except ValueError as error:
        raise UserError(
            f"Can't read the class list {path}: {error}. Give a text file with a name on each "
            "line, or a JSON list of the names."
        ) from error
    if not written:
        raise UserError(f"The class list {path} is empty.")
    return told_apart(written)


def told_apart(written: Iterable[str]) -> list[str]:
    """Return the names with repeats numbered, as in "missile (2)"."""
    names, seen = [], Counter[str]()
    for name in written:
        seen[name] += 1  # ImageNet has two classes called missile.
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


# These match a line with a number and a name. True means that it can't be just a name.
_NUMBERED_NAMES = {
    r'(?P<number>\d{1,9})\s*[\t,;:]\s*"?(?P<name>.+?)"?': True,
    r"(?P<number>\d{1,9}) +(?P<name>.+)": False,
    r'"?(?P<name>.+?)"?\s*[\t,;:]\s*(?P<number>\d{1,9})': False,
}


def _names_in_lines(text: str) -> list[str]:
    lines = list(filter(None, map(str.strip, text.splitlines())))
    has_header = len(lines) > 2 and re.fullmatch(r"\D*[\t,;]\D*", lines[0])
    for pattern, is_sure in _NUMBERED_NAMES.items():
        found = [re.fullmatch(pattern, line) for line in lines[bool(has_header) :]]
        pairs = [(int(match["number"]), match["name"]) for match in found if match]
        numbers, names = (set(column) for column in zip(*pairs or [(0, "")], strict=True))
        # "1 star", "2 stars" and "3 stars" are names.
        are_numbered = len(names) == len(pairs) and max(numbers) <= len(pairs)
        if len(found) == len(pairs) > 1 and (is_sure or are_numbered):
            return _in_order(pairs, "a table")
    # ImageNet's LOC_synset_mapping.txt has a gloss after each id.
    return [line[:9] if re.match(r"n\d{8}\s", line) else line for line in lines]


def _names_in_json(text: str) -> list[str]:
    """Read a list, {name: number}, {number: name}, {number: [id, name]}, or an id2label."""
    try:
        content = parse_json(text.encode())
    except ValueError as error:
        raise ValueError(f"it is JSON that is damaged: {error}") from error
    content = content.get("id2label", content) if isinstance(content, dict) else content
    pairs = content.items() if isinstance(content, dict) else enumerate(content or ())
    found = [(v, k) if type(v) is int else (k, v) for k, v in pairs]
    found = [(n, name[0] if name and isinstance(name, list) else name) for n, name in found]
    if not all(str(n).isdecimal() and isinstance(name, str) for n, name in found):
        raise ValueError("it is JSON, but no list of names or mapping of names and numbers")
    return _in_order([(int(number), composed(str(name))) for number, name in found], "JSON")


def _in_order(numbered: list[tuple[int, str]], kind: str) -> list[str]:
    numbers = sorted(number for number, _ in numbered)
    if numbers == list(range(1, len(numbered) + 1)) != []:
        raise ValueError(
            f"it is {kind} that counts from 1. If the labels do too, add an unused class 0; if "
            "they don't, take the numbers out"
        )
    if numbers != list(range(len(numbered))):
        raise ValueError(f"it is {kind} whose classes aren't numbered 0, 1, 2 and so on")
    return [name for _, name in sorted(numbered)]
