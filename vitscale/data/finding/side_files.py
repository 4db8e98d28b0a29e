"""What the files beside shards say of them: counts, splits and class names."""

import json
import posixpath
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from vitscale.data.finding import manifest
from vitscale.data.finding.patterns import expand_braces
from vitscale.data.finding.splits import split_in, split_of_folder
from vitscale.data.labelling.class_list import read_class_list
from vitscale.data.problems import Problem
from vitscale.data.storage import Missing, Place
from vitscale.errors import Unreachable, UserError

_COUNT = TypeAdapter(int)


class Claim(NamedTuple):
    """That a shard exists, and perhaps how many samples it has."""

    side_file: str
    samples: int | None = None
    split: str | None = None


class SideFiles:
    """Of one folder. Each is asked for by name, since a web server may list nothing."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self.problems: list[Problem] = []
        self.claims: dict[str, Claim] = {}  # by the shard's name
        self.shard_count: int | None = None
        self._manifest = self._read_manifest()
        self._has_stats: bool | None = None

        with self._reading("nshards.txt") as count:
            self.shard_count = None if count is None else _COUNT.validate_python(count)
        with self._reading("sizes.json") as sizes:
            for name, samples in (sizes or {}).items():
                self._claim(name, "sizes.json", samples)
        for side_file in "info.json", "_info.json":
            with self._reading(side_file) as info:
                self._claim_splits(side_file, (info or {}).get("splits", {}))
        for name, samples in self._manifest.shards.items() if self._manifest else ():
            self._claim(name, manifest.FILE_NAME, samples)

    def split(self, name: str) -> str | None:
        return (name in self.claims and self.claims[name].split) or split_in(name)

    def claim(self, name: str) -> Claim | None:
        if name in self.claims or self._has_stats is False:
            return self.claims.get(name)
        side_file = f"{name.partition('.')[0]}_stats.json"  # img2dataset's
        with self._reading(side_file) as stats:
            self._has_stats = self._has_stats or stats is not None
            if stats:
                return Claim(side_file, _COUNT.validate_python(stats["successes"]))
        return None

    @cached_property
    def class_names(self) -> list[str] | None:
        if self._manifest:
            return self._manifest.classes
        is_a_split = self.shard_count is not None or split_of_folder(self.folder.name)
        for folder in (self.folder, self.folder.parent) if is_a_split else (self.folder,):
            with suppress(Missing):
                _content(place := folder.child("classnames.txt"))
                return read_class_list(place)
        return None

    def _claim(self, path: str, side_file: str, samples: Any, split: str | None = None) -> None:
        # Only a name is taken, so a side file can't point to another place or to a command.
        count = None if samples is None else _COUNT.validate_python(samples)
        self.claims[posixpath.basename(path)] = Claim(side_file, count, split)

    def _claim_splits(self, side_file: str, splits: dict[str, Any]) -> None:
        for split, about in splits.items():
            names = about.get("filenames", ())
            names = expand_braces(names) if isinstance(names, str) else names
            lengths = about.get("shard_lengths") or [None] * len(names)
            for name, samples in zip(names, lengths, strict=True):
                self._claim(name, side_file, samples, split_of_folder(split) or split)

    def _read_manifest(self) -> manifest.Manifest | None:
        place = self.folder.child(manifest.FILE_NAME)
        try:
            return manifest.Manifest.model_validate_json(_content(place).removeprefix(BOM_UTF8))
        except Missing:
            return None
        except ValidationError as error:
            raise UserError(f"{place} is damaged, or from a newer vitscale: {error}") from error

    @contextmanager
    def _reading(self, name: str) -> Iterator[Any]:
        """Its JSON, or None. Another tool's file is only a check, so a bad one stops nothing."""
        place, content = self.folder.child(name), None
        with self._warning_of(place), suppress(Missing):
            content = json.loads(_content(place))
        with self._warning_of(place):
            yield content

    @contextmanager
    def _warning_of(self, place: Place) -> Iterator[None]:
        try:
            yield
        except Unreachable:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            reason = str(error).partition("\n")[0]
            message = f"The side file {place} can't be understood ({reason}), so it is not used."
            self.problems.append(Problem(message, stops_training=False))


def _content(place: Place) -> bytes:
    """Some servers answer any name that they lack with a web page."""
    content = place.content()
    if re.match(rb"\s*<(!doctype html|html)", content, re.IGNORECASE):
        raise Missing(f"{place} is a web page.")
    return content
