"""A remote file as a seekable one, fetched in large blocks."""

import io
from collections.abc import Callable

REQUEST_BYTES = 8 * 2**20


class RangeFile(io.RawIOBase):
    """It keeps the block from its last miss on. A tar's reader only ever steps a little back."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._position = 0
        self._start, self._block = 0, b""

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._size if size < 0 else min(self._size, start + size)
        if stop <= start:
            return b""
        if not self._start <= start <= stop <= self._start + len(self._block):
            wanted = min(max(REQUEST_BYTES, stop - start), self._size - start)
            self._start, self._block = start, self._fetch(start, wanted)
        self._position = stop
        return self._block[start - self._start : stop - self._start]
