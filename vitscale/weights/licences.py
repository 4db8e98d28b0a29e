"""Reads the licence that a model's folder states, so that an export can pass it on."""

import re
from pathlib import Path

from vitscale.errors import UserError
from vitscale.store.json_files import read_limited
from vitscale.weights.card import Origin

README = "README.md"
LICENCE_FILES = [name + suffix for name in ("LICENSE", "NOTICE") for suffix in ("", ".md", ".txt")]
_MAX_BYTES = 4 * 2**20
# The Hub knows these licences. Any other must be written as "other", with a `license_name`.
_STANDARD = re.compile(r"mit|(apache|bsd|cc|cc0|[al]?gpl|mpl)-[\w.-]+")
_LICENCE_LINE = re.compile(
    r"^(license(?:_name|_link)?):\s*(?:-\s+)?[\"']?([^\s\"'][^\r\n\"']*)", re.M
)


def read_origin(folder: Path, name: str, family: str | None, tag: object = None) -> Origin:
    """Read the licence and its files from a model's folder.

    The README's licence wins over timm's `tag`, which is often a default or out of date.
    """
    front_matter = re.match(r"\s*---\s(.*?)^---", _read_text(folder / README), re.S | re.M)
    stated = dict(_LICENCE_LINE.findall(front_matter[1])) if front_matter else {}
    files = {file: text for file in LICENCE_FILES if (text := _read_text(folder / file))}
    licence = {key: value.strip() for key, value in stated.items()} or hub_licence_fields(tag)
    return Origin(name=name, family=family, licence=licence, licence_files=files)


def hub_licence_fields(tag: object) -> dict[str, str]:
    """Return a licence's name as the fields of a model card on the Hugging Face Hub."""
    if not tag:
        return {}
    is_standard = _STANDARD.fullmatch(str(tag))
    return {"license": str(tag)} if is_standard else {"license": "other", "license_name": str(tag)}


def licence_of(origin: Origin | None) -> str | None:
    return origin.licence.get("license_name", origin.licence.get("license")) if origin else None


def files_of(origin: Origin | None) -> dict[str, str]:
    """Return the licence texts by file name. Names outside LICENCE_FILES are ignored."""
    files = origin.licence_files if origin else {}
    return {name: text for name, text in files.items() if name in LICENCE_FILES}


def _read_text(path: Path) -> str:
    try:
        content = read_limited(path, _MAX_BYTES) if path.is_file() else b""
    except ValueError as error:
        raise UserError(f"Can't read {path}: {error}") from error
    return content.decode("utf-8-sig", "replace")
