"""A source's licence, as its folder states it and as an export passes it on."""

import re
from pathlib import Path

from vitscale.errors import UserError
from vitscale.store.json_files import read_limited
from vitscale.weights.card import Origin

README = "README.md"
LICENCE_FILES = [name + suffix for name in ("LICENSE", "NOTICE") for suffix in ("", ".md", ".txt")]
_LONGEST = 4 * 2**20
# The Hub takes any other only as the `license_name` of an "other".
_STANDARD = re.compile(r"mit|(apache|bsd|cc|cc0|[al]?gpl|mpl)-[\w.-]+")
_STATED = re.compile(r"^(license(?:_name|_link)?):\s*(?:-\s+)?[\"']?([^\s\"'][^\r\n\"']*)", re.M)


def origin_in(folder: Path, name: str, family: str | None, tag: object = None) -> Origin:
    """The README's licence wins over timm's `tag`, which is often its default or out of date."""
    front_matter = re.match(r"\s*---\s(.*?)^---", _text(folder / README), re.S | re.M)
    stated = dict(_STATED.findall(front_matter[1])) if front_matter else {}
    files = {file: text for file in LICENCE_FILES if (text := _text(folder / file))}
    licence = {key: value.strip() for key, value in stated.items()} or as_metadata(tag)
    return Origin(name=name, family=family, licence=licence, licence_files=files)


def as_metadata(tag: object) -> dict[str, str]:
    if not tag:
        return {}
    is_standard = _STANDARD.fullmatch(str(tag))
    return {"license": str(tag)} if is_standard else {"license": "other", "license_name": str(tag)}


def licence_of(origin: Origin | None) -> str | None:
    return origin.licence.get("license_name", origin.licence.get("license")) if origin else None


def files_of(origin: Origin | None) -> dict[str, str]:
    """Under these names alone, whatever a card says."""
    files = origin.licence_files if origin else {}
    return {name: text for name, text in files.items() if name in LICENCE_FILES}


def _text(path: Path) -> str:
    try:
        content = read_limited(path, _LONGEST) if path.is_file() else b""
    except ValueError as error:
        raise UserError(f"Can't read {path}: {error}") from error
    return content.decode("utf-8-sig", "replace")
