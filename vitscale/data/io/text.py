"""Decode and normalise the Unicode in file names and in the text files that come with data."""

import re
import unicodedata

from vitscale.data.io.paths import StoragePath
from vitscale.errors import UserError


def composed(text: str) -> str:
    """Return the text in NFC. macOS writes a file name's é as two characters, editors as one."""
    return unicodedata.normalize("NFC", text)


def is_plain_text(text: str) -> bool:
    """Return whether the text is free of control characters and of bytes that were not UTF-8."""
    return not re.search("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text)


def as_text(path: StoragePath, content: bytes) -> str:
    """Decode the content of the file at `path` as UTF-8."""
    try:
        return composed(content.decode("utf-8-sig"))
    except UnicodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text ({error}). Save it as UTF-8; in a spreadsheet, CSV UTF-8."
        ) from error
