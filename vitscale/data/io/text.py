"""Unicode in names, and in the text files that come with data."""

import re
import unicodedata

from vitscale.data.io.paths import StoragePath
from vitscale.errors import UserError


def composed(text: str) -> str:
    """macOS writes é in a file's name as two characters, and editors write it as one."""
    return unicodedata.normalize("NFC", text)


def is_plain_text(text: str) -> bool:
    """Without control characters, or bytes that were not UTF-8."""
    return not re.search("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text)


def as_text(place: StoragePath, content: bytes) -> str:
    try:
        return composed(content.decode("utf-8-sig"))
    except UnicodeError as error:
        raise UserError(
            f"{place} is not UTF-8 text ({error}). Save it as UTF-8; in a spreadsheet, CSV UTF-8."
        ) from error
