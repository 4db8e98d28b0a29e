"""Parsing JSON within limits, and the base class of vitscale's own versioned JSON files."""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from vitscale.errors import Damaged, UserError
from vitscale.store.atomic import write_text

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 256 * 2**20
MAX_NESTING = 32


def read_limited(path: Path, most: int = MAX_JSON_BYTES) -> bytes:
    """Return the file's bytes, or raise ValueError if it has more than `most`."""
    if path.stat().st_size > most:
        raise ValueError(f"it is over the limit of {most >> 20} MiB")
    return path.read_bytes()


def parse_json(text: bytes, pairs: Callable[[Any], Any] | None = None) -> Any:
    """Parse JSON, or raise ValueError if it is invalid or nested too deeply."""
    too_deep = ValueError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        content = json.loads(text, object_pairs_hook=pairs)
    except RecursionError:
        raise too_deep from None
    level = [content]
    for _ in range(MAX_NESTING + 1):
        inner = (v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list))
        level = [value for values in inner for value in values]
        if not level:
            return content
    raise too_deep


def as_json(content: Any) -> str:
    """Return valid JSON, in which NaN and infinity are null."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None))


class StoredFile(BaseModel):
    """A JSON file that vitscale writes, with a version and a checksum.

    The default of `format_version` is the newest version that can be read. A file without a
    checksum is older than checksums or was edited on purpose, so only its values are validated.
    """

    format_version: int = 1
    editable: ClassVar[tuple[str, ...]] = ()  # the fields that the checksum leaves out
    fix: ClassVar[str] = "Restore it from a backup."

    def write(self, path: Path) -> None:
        content = json.loads(self.model_dump_json()) | {"format_version": self._newest()}
        content["checksum"] = self._checksum(content)
        # The checksum goes near the top, where deleting its line leaves valid JSON.
        first = dict.fromkeys(("format_version", "checksum"))
        write_text(path, json.dumps(first | content, indent=1, ensure_ascii=False) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            text = read_limited(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise cls.damaged(path, "it is missing") from error
        except ValueError as error:
            raise cls.damaged(path, str(error)) from error
        return cls.parse(text, path)

    @classmethod
    def read_if_sound(cls, path: Path) -> Self | None:
        """Read an optional file. Return None if it is missing or, with a warning, damaged."""
        try:
            return cls.read(path) if path.exists() else None
        except Damaged as damage:
            log.warning("%s", damage)
            return None

    @classmethod
    def parse(cls, text: bytes, path: object) -> Self:
        """Verify, upgrade and validate the bytes of the file at `path`."""
        try:
            if not isinstance(content := parse_json(text), dict):
                raise ValueError("it is no JSON object")
            version, checksum = content.get("format_version", 1), content.pop("checksum", None)
            is_newer = isinstance(version, int) and version > cls._newest()
            if not is_newer:
                if checksum != cls._checksum(content) and (checksum or cls.needs_checksum(version)):
                    raise ValueError("it fails its checksum")
                # If the content has the wrong form, validation names the field at fault.
                with suppress(TypeError, LookupError, AttributeError):
                    cls.upgrade(content, path)
                return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            parts = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
            raise cls.damaged(path, ": ".join(filter(None, parts)).rstrip(".")) from error
        except ValueError as error:
            raise cls.damaged(path, str(error)) from error
        raise UserError(
            f"{path} is from a newer vitscale: its format_version is {version}. Upgrade to open "
            "it. If no newer one wrote it, it is damaged: restore it, or move it away."
        )

    @classmethod
    def upgrade(cls, content: dict[str, Any], path: Any) -> None:
        """Bring an earlier release's content up to date in place, with `store.upgrade`."""

    @classmethod
    def needs_checksum(cls, version: int) -> bool:
        """Return whether a file of this version counts as damaged without a checksum."""
        return False

    @classmethod
    def damaged(cls, path: Any, cause: str) -> Damaged:
        return Damaged(f"{path} is damaged: {cause}. {cls.fix}")

    @classmethod
    def _newest(cls) -> int:
        return cls.model_fields["format_version"].default

    @classmethod
    def _checksum(cls, content: dict[str, Any]) -> str:
        covered = {name: value for name, value in content.items() if name not in cls.editable}
        return text_checksum(json.dumps(covered, sort_keys=True).encode())


def text_checksum(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


EDITED_ON_PURPOSE = 'If you have changed it on purpose, delete its "checksum" line.'
