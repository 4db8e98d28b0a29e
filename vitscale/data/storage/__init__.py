"""Where shards lie: on a file system, behind a URL, or at the end of a command."""

from pathlib import Path

from vitscale.credentials import MASK
from vitscale.data.storage.local import LocalPlace
from vitscale.data.storage.pipe import Pipe
from vitscale.data.storage.place import Missing, Place, Source, Status
from vitscale.data.storage.remote import remote_place
from vitscale.data.storage.retries import Patience
from vitscale.errors import UserError

__all__ = ["LocalPlace", "Missing", "Patience", "Pipe", "Place", "Source", "Status", "locate"]


def locate(text: str, patience: Patience) -> Source:
    """What a user's path, URL or `pipe:` command names."""
    is_command = text.startswith("pipe:")
    if not is_command and "://" not in text:
        return LocalPlace(Path(text).expanduser().absolute())
    if MASK in text:
        raise UserError(
            f"The credentials of {text} were left out when it was saved. Give it again as a flag."
        )
    if is_command:
        return Pipe(text.removeprefix("pipe:"), patience.seconds)
    if text.startswith("file://"):
        return locate(text.removeprefix("file://"), patience)
    return remote_place(text, patience)
