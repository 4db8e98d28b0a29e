"""Copying what can't seek into the cache, uncompressed."""

import lzma
import shutil
import tarfile
import zlib
from pathlib import Path
from typing import BinaryIO, cast

from vitscale.data.storage.local import LocalPlace
from vitscale.data.storage.place import Source, Status
from vitscale.files import staged


def stage(source: Source, status: Status, target: Path) -> None:
    """`target` appears once it is whole. Raises tarfile.ReadError if the stream is damaged."""
    with staged(target, replace=False) as draft:
        if isinstance(source, LocalPlace):
            return _uncompress(source.path, draft)
        download = draft.with_suffix(".download")
        try:
            source.download(download, status)
            return _uncompress(download, draft)
        finally:
            download.unlink(missing_ok=True)


def _uncompress(archive: Path, target: Path) -> None:
    try:
        with tarfile.open(archive) as tar, target.open("wb") as file:
            plain = cast(BinaryIO, tar.fileobj)  # tarfile has found the decompressor
            plain.seek(0)
            shutil.copyfileobj(plain, file)
    except tarfile.ReadError as error:
        raise tarfile.ReadError("it is no tar, plain or in gzip, bzip2 or xz") from error
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise tarfile.ReadError(f"its compression is cut short or damaged ({error})") from error
