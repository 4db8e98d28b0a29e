"""A set's boxes, which are read once into a table: from a COCO file, a folder, or its samples."""

import posixpath
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vitscale.data.io.cache import digest, make_once, version_of
from vitscale.data.io.images import Undecodable
from vitscale.data.io.paths import StoragePath
from vitscale.data.io.text import composed
from vitscale.data.labels.box_records import read_record
from vitscale.data.labels.box_tables import Annotation, BoxTable
from vitscale.data.labels.boxes import ImageBoxes
from vitscale.data.labels.coco_boxes import read_coco_boxes
from vitscale.data.labels.legends import UNKNOWN, Legend
from vitscale.data.labels.pairing import pair
from vitscale.data.problems import Problem, printable
from vitscale.data.sources.base import DataSource
from vitscale.data.sources.field_stores import FieldStore, PairedStore
from vitscale.data.sources.folders import read_stamped, stamp_of
from vitscale.data.sources.index import index_folder
from vitscale.errors import UserError

_VERSION = 1  # Raise this when the cached tables change. It is part of their names.
_MOST_FILE_BYTES = 16 * 2**20
_AT_A_TIME = 256


class BoxStore(FieldStore):
    """The boxes of a source's samples, in their order, on the upright images."""

    noun = "annotation"

    def __init__(self, source: DataSource, table: BoxTable, origins: Sequence[FieldStore]) -> None:
        """`origins` found the samples' annotations. A mixture has one for each of its sets."""
        super().__init__(source, "")
        self.table, self.legend, self._origins = table, table.legend, origins
        self.checksum = zlib.crc32(table.rows.tobytes() + table.sizes.tobytes()).to_bytes(4)

    def of(self, sample: int) -> ImageBoxes:
        rows, (height, width) = self.table.rows_of(sample), self.table.sizes[sample].tolist()
        return ImageBoxes(rows["corners"], rows["category"], rows["kind"], (height, width))

    def request(self, samples: Sequence[int]) -> list[Callable[[], Any]]:
        return [partial(self.of, sample) for sample in samples]

    def sizes(self) -> np.ndarray:
        return self.table.counts.astype("<u4")

    @property
    def parts(self) -> Sequence[FieldStore]:
        return self._origins


def join_boxes(source: DataSource, stores: Sequence[FieldStore]) -> BoxStore:
    """Join the boxes of a mixture's sets, and their classes by name."""
    tables = [store.table for store in stores if isinstance(store, BoxStore)]
    legends, problems = [table.legend for table in tables], []
    if all(each.names for each in legends):
        names = tuple(dict.fromkeys(name for each in legends for name in each.names))
        pairs = {pair for each in legends for pair in zip(each.names, each.ids, strict=False)}
        do_ids_agree = (
            len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values())) == len(names)
        )
        legend = Legend(tuple(map(dict(pairs).__getitem__, names)) if do_ids_agree else (), names)
        numbers = [list(map(names.index, each.names)) for each in legends]
    else:
        legend = Legend(tuple(sorted({each for legend in legends for each in legend.ids})))
        numbers = [[legend.ids.index(n) for n in e.ids] or [-1] * e.classes for e in legends]
        if any(each.names for each in legends):
            message = (
                "Some sets of data.train have only numbers for their classes, so they can't be "
                "joined to the others' names. Pack each with its own --data.classes."
            )
            problems.append(Problem(message))
    table = BoxTable.joined([t.renumbered(n, legend) for t, n in zip(tables, numbers, strict=True)])
    joined = BoxStore(source, table, [part for store in stores for part in store.parts])
    joined.problems = problems
    return joined


def _cached(key: str, read: Callable[[], tuple[BoxTable, list[str]]]) -> tuple[BoxTable, list[str]]:
    path = index_folder() / f"boxes-{digest(_VERSION, key)}.npz"

    def write() -> None:
        table, names = read()
        table.save(path, names)

    make_once([path], write)
    return BoxTable.load(path)


class CocoBoxes(PairedStore):
    """Pairs a source's images with those of a COCO file."""

    noun = BoxStore.noun

    def __init__(self, source: DataSource, file: StoragePath) -> None:
        self._whole, names = _cached(f"coco {version_of(file)}", partial(read_coco_boxes, file))
        super().__init__(source, str(file), names, None)

    def name(self, sample: int) -> str:
        return f"of {printable(self.stored_name(self.chosen[sample]))} in {self.place}"

    def read(self) -> BoxTable:
        """Return the boxes of the source's images, and let go of the others. Call it once."""
        table = self._whole.take(self.chosen)
        del self._whole
        return table

    def _pair(
        self, images: list[tuple[str, str]], names: list[str], ending: str | None
    ) -> list[list[int]]:
        """Skip the slow search for near matches if the file has every image's very name."""
        exact = {name: number for number, name in enumerate(names) if "/" not in name}
        if len(exact) == len(names) and all(key in exact for _, key in images):
            return [[exact[key]] for _, key in images]
        return pair(images, names)


class BoxFolder(PairedStore):
    """Pairs a source's images with the files of the same names in a folder."""

    noun = BoxStore.noun

    def __init__(self, source: DataSource, folder: Path, names: list[str]) -> None:
        super().__init__(source, str(folder.resolve()), names, None)

    def name(self, sample: int) -> str:
        return printable(f"{self.place}/{self.stored_name(self.chosen[sample])}")

    def read(self, parse: Callable[[bytes], Annotation], format_name: str) -> BoxTable:
        """Return the boxes in the paired files. `format_name` also tells parsers apart."""
        paths = [Path(self.place, self.stored_name(n)) if n >= 0 else None for n in self.chosen]
        stamps = np.array([stamp_of(path) if path else (0, 0) for path in paths])

        def annotation(path: Path | None, stamp: np.ndarray) -> Annotation:
            try:
                if stamp[0] > _MOST_FILE_BYTES:
                    raise ValueError(f"it is over the limit of {_MOST_FILE_BYTES >> 20} MiB")
                return parse(read_stamped(path, stamp)) if path else Annotation()
            except (ValueError, Undecodable) as error:
                cause = f"as {format_name}: {str(error)[:300]}"
                raise UserError(f"Can't read {printable(str(path))} {cause}.") from error

        # A tool that keeps an edited file's mtime can't keep its ctime.
        changed = [path.stat().st_ctime_ns for path in paths if path and path.exists()]
        key = digest(format_name, paths, stamps.tobytes(), changed)
        return _cached(key, lambda: (BoxTable.of(map(annotation, paths, stamps)), []))[0]

    def _pair(
        self, images: list[tuple[str, str]], names: list[str], ending: str | None
    ) -> list[list[int]]:
        """Require the same stem. With YOLO, a near match may be another image's file."""
        stems = [posixpath.splitext(name)[0] for name in names]
        found = pair(images, stems)
        for (_, key), fitting in zip(images, found, strict=True):
            own = _plain_name(key), posixpath.splitext(_plain_name(key))[0]
            fitting[:] = [n for n in fitting if _plain_name(stems[n]) in own]
        return found


class YoloFolder(BoxFolder):
    """In YOLO's layout, an image with no file has no objects."""

    def _unpaired(self, found: list[list[int]], example: str) -> list[Problem]:
        self.missing = [sample for sample, fitting in enumerate(found) if not fitting]
        if 2 * len(self.missing) <= len(found):
            others = super()._unpaired(found, "")
            unpaired = np.flatnonzero(self.chosen < 0)
            return [each for n, each in zip(unpaired, others, strict=True) if found[n]]
        setting = "data.val_labels" if self.source.role == "val" else "data.labels"
        message = (
            f"has no .txt in {self.place}, as {len(self.missing):,} of the {len(found):,} images "
            f"have none. Check --{setting}. If they do have no objects, give each an empty file."
        )
        return [self._problem(self.missing[0], message)]


def _plain_name(path: str) -> str:
    return composed(posixpath.basename(path)).lower()


def read_records(origin: FieldStore, legend: Legend = UNKNOWN) -> BoxTable:
    """Read the boxes that each sample brings along. They are cached if the source allows it."""
    source = origin.source

    def annotations() -> Iterator[Annotation]:
        for start in range(0, len(source), _AT_A_TIME):
            samples = range(start, min(len(source), start + _AT_A_TIME))
            for sample, read in zip(samples, origin.request(samples), strict=True):
                try:
                    yield read_record(read())
                except Undecodable:  # The image is reported when it is needed.
                    yield Annotation()
                except UserError:
                    raise
                except (ValueError, TypeError, OverflowError) as error:
                    cause = str(error)[:300]
                    raise UserError(
                        f"Can't read the boxes {origin.name(sample)}: {cause}."
                    ) from error
        source.cancel_requests()

    def read() -> tuple[BoxTable, list[str]]:
        images = list(annotations())
        try:
            return BoxTable.of(images, Legend(legend.ids)), []
        except (KeyError, ValueError) as error:
            cause = f"the label {error} is not in their manifest" if legend.ids else error
            raise UserError(f"Can't read the boxes in {source.file_of(0)}: {cause}.") from error

    table, _ = _cached(f"{origin.identity} {legend.ids}", read) if origin.identity else read()
    return replace(table, legend=legend) if legend.ids else table
