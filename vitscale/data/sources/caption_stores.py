"""Where a set's captions are: with each sample, or in a table that names the images."""

import posixpath
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vitscale.data.io.paths import LocalPath, StoragePath
from vitscale.data.labels.caption_tables import read_captions
from vitscale.data.labels.join import Lookup, NoLabel, NoRow
from vitscale.data.labels.tables import Table
from vitscale.data.problems import Problem
from vitscale.data.sources.base import DataSource
from vitscale.data.sources.field_stores import FieldStore
from vitscale.data.sources.folders import ImageFolders
from vitscale.data.sources.scan import FieldPlace
from vitscale.data.sources.shards import Shards
from vitscale.data.sources.spec import SetSpec
from vitscale.errors import UserError

# A table is read whole by every rank. Beyond this, captions belong in the shards.
MAX_SAMPLES_WITH_A_TABLE = 50_000_000


def find_captions(source: DataSource, spec: SetSpec) -> FieldStore:
    """Return the captions of the source's samples. A few samples may have none."""
    if not isinstance(source, Shards | ImageFolders):
        return OwnCaptions(source, spec.ending or "caption")
    if spec.annotations:
        store = CaptionTable(source, [spec.locate(spec.annotations)], spec)
        may_be_for_others = spec.is_table_shared and (spec.role == "val" or spec.data.weights)
        if store.rows_used.any() or not may_be_for_others:
            source.table_rows = store.place, store.rows_used
            return store
    own = OwnCaptions(source, spec.optional_field or "")
    if own.sizes_are_all_zero():
        if isinstance(source, ImageFolders) and source.metadata and not spec.ending:
            return CaptionTable(source, list(map(LocalPath, source.metadata)), spec, is_local=True)
        raise UserError(_no_captions(source, spec))
    return own


def _no_captions(source: DataSource, spec: SetSpec) -> str:
    found = ", ".join(sorted(source.survey().get("fields", ()), key=len)[:20])
    found = found and f", but these fields: {found}"
    suffix = FieldPlace.parse(spec.optional_field or "").suffix
    zero_shot = ' To classify them zero-shot, give --eval.prompts "a photo of a {}.".'
    return (
        f"The images at {source.file_of(0)} have no .{suffix} with a caption{found}. Name the "
        "captions' field as --data.label_field, or give a table or COCO's captions as "
        f"--{spec.labels_setting}." + zero_shot * (spec.role == "val")
    )


class OwnCaptions(FieldStore):
    """Captions that come with each sample: a .txt, a field of its JSON, or a dataset's item."""

    noun = "caption"

    def request(self, samples: Sequence[int]) -> list[Callable[[], Any]]:
        if not isinstance(self.source, Shards | ImageFolders):
            return super().request(samples)
        place = FieldPlace.parse(self.field)
        pending = self.source.request_field(samples, place.suffix)
        return [partial(_value_or_none, place, read) for read in pending]

    def sizes_are_all_zero(self) -> bool:
        sizes = self.sizes()
        return sizes is not None and not (sizes[:1000].any() or sizes.any())


def _value_or_none(place: FieldPlace, read: Callable[[], bytes]) -> Any:
    content = read()
    try:
        return place.value_in(content)
    except (ValueError, RecursionError):
        return None


class CaptionTable(FieldStore):
    """Captions from tables, joined to the images by name as labels are."""

    noun = "caption"

    def __init__(
        self, source: DataSource, files: list[StoragePath], spec: SetSpec, is_local: bool = False
    ) -> None:
        """If `is_local`, the names in each file are relative to its folder."""
        super().__init__(source, "")
        if len(source) > MAX_SAMPLES_WITH_A_TABLE:
            raise UserError(
                f"A table may caption {MAX_SAMPLES_WITH_A_TABLE:,} images, and there are "
                f"{len(source):,}. Put each caption in the shards, as a .txt beside its image."
            )
        by_name: dict[str, list[str]] = {}
        for file in files:
            folder = str(Path(str(file)).parent.absolute()) if is_local else ""
            for name, texts in read_captions(file, spec.columns).items():
                by_name.setdefault(posixpath.join(folder, name), []).extend(texts)
        if not by_name:
            raise UserError(f"{files[0]} has no captions.")
        self.place = str(files[0])
        # Each label is its row's number, so that no two rows count as one.
        lookup = Lookup(Table(list(by_name), list(map(str, range(len(by_name))))), self.place)
        rows = lookup.join(_names_of(source, n, is_local) for n in range(len(source)))
        by_row = list(by_name.values())
        joined = ["\n".join(by_row[int(r)] if isinstance(r, str) else ()).encode() for r in rows]
        # These are two flat buffers, which forked workers share without copying them.
        self._content, self._ends = b"".join(joined), np.cumsum([0, *map(len, joined)])
        self.checksum, self.rows_used = zlib.crc32(self._content).to_bytes(4), lookup.used
        self.problems = self._problems(rows, lookup, spec)
        unused, example = lookup.unused()
        rest = f" {unused:,} of its images, such as {example!r}, aren't there." if unused else ""
        self.notes = [f"The captions are from {self.place}.{rest}"]

    def request(self, samples: Sequence[int]) -> list[Callable[[], Any]]:
        return [partial(self._content.__getitem__, slice(*self._ends[n : n + 2])) for n in samples]

    def sizes(self) -> np.ndarray:
        return np.diff(self._ends).astype("<u4")

    def _problems(self, rows: list[str | NoLabel], lookup: Lookup, spec: SetSpec) -> list[Problem]:
        source = self.source
        if not lookup.used.any():
            message = (
                f"{self.place} captions none of the images at {source.file_of(0)}. It names images "
                f"such as {lookup.table.keys[0]!r} (data.key_column), and they have names such as "
                f"{source.key(0)!r}. Check --{spec.labels_setting}."
            )
            return [Problem(message)]
        message = (
            f"can't be told from another image by the names in {self.place}. Give the folders."
        )
        unclear = (n for n, row in enumerate(rows) if not isinstance(row, str | NoRow))
        return [Problem(message, source.file_of(n), source.key(n)) for n in unclear]


def _names_of(source: DataSource, sample: int, is_local: bool) -> tuple[str, str]:
    """Return an image's container and name, as `Lookup.join` takes them."""
    if is_local and isinstance(source, ImageFolders):
        return "", str(source.path_of(sample).absolute())
    return source.name_of(sample)
