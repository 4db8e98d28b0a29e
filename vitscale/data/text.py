"""The text files that come with data: label tables, class lists and side files."""

import re
import unicodedata

from vitscale.data.storage import Patience, Place, locate
from vitscale.errors import UserError

MAX_TEXT_BYTES = 2 * 2**30


def locate_file(name: str, patience: Patience) -> Place:
    place = locate(name, patience)
    if not isinstance(place, Place) or place.is_folder():
        raise UserError(f"There is no file at {place}.")
    if (place.status().size or 0) > MAX_TEXT_BYTES:
        raise UserError(f"{place} is over the limit of {MAX_TEXT_BYTES >> 30} GiB.")
    return place


def read_text(place: Place) -> str:
    try:
        return place.content().decode("utf-8-sig")
    except UnicodeError as error:
        raise UserError(
            f"{place} is not UTF-8 text ({error}). Save it as UTF-8; in a spreadsheet, CSV UTF-8."
        ) from error


def composed(text: str) -> str:
    """macOS writes é in a file's name as two characters, and editors write it as one."""
    return unicodedata.normalize("NFC", text)


def is_plain(text: str) -> bool:
    """Without control characters, or bytes that were not UTF-8."""
    return not re.search("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text)
