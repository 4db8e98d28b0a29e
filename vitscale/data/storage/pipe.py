"""A shard that a user's shell command writes to its standard output."""

import os
import re
import select
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, BinaryIO

from vitscale.credentials import redact
from vitscale.data.storage.local import LocalPlace
from vitscale.data.storage.place import Source, Status
from vitscale.errors import Unreachable

_SHARD_WORD = re.compile(r"""[^\s'"<>|;&=]+\.(?:tar(?:\.\w+)?|tgz)\b""", re.IGNORECASE)


@dataclass(frozen=True)
class Pipe(Source):
    command: str = field(repr=False)
    seconds: float  # for which it may stay silent

    def __str__(self) -> str:
        return redact(f"pipe:{self.command}")

    @property
    def name(self) -> str:
        named = _SHARD_WORD.search(str(self))
        return Path(named[0]).name if named else "pipe"

    def status(self) -> Status:
        """Only the local shards that the command names can be seen to change."""
        files = map(Path, filter(os.path.isfile, _SHARD_WORD.findall(self.command)))
        identities = [LocalPlace(file).status().identity for file in files]
        return Status(None, " ".join([self.command, *identities]))

    def download(self, target: Path, status: Status) -> None:
        with target.open("wb") as file, tempfile.TemporaryFile() as complaints:
            failure = self._run(file, complaints)
            complaints.seek(0)
            last_words = complaints.read().decode(errors="replace").strip().splitlines()[-1:]
        if failure:
            raise Unreachable(" ".join([f"The command {self} {failure}.", *last_words]))

    def _run(self, file: BinaryIO, complaints: IO[bytes]) -> str | None:
        with subprocess.Popen(
            self.command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=complaints,
            process_group=0,
        ) as process:
            assert process.stdout
            try:
                while select.select([process.stdout], [], [], self.seconds)[0]:
                    if not file.write(os.read(process.stdout.fileno(), 2**20)):
                        status = process.wait(self.seconds)
                        return f"ended with status {status}" if status else None
            except subprocess.TimeoutExpired:
                pass
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return f"gave nothing for {self.seconds:g} s (data.timeout)"
