"""Putting boxes on the upright images, by comparing each annotation's size with its image's."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from vitscale.config.model import Size
from vitscale.data.io.cache import digest, make_once
from vitscale.data.io.images import Undecodable, size_and_orientation
from vitscale.data.labels.box_tables import BoxTable
from vitscale.data.labels.boxes import made_upright
from vitscale.data.problems import Problem
from vitscale.data.sources.base import DataSource, Pending
from vitscale.data.sources.folders import ImageFolders
from vitscale.data.sources.index import index_folder
from vitscale.runtime.parallel import map_with_progress
from vitscale.store.atomic import staged

_VERSION = 1  # Raise this when the cached sizes change. It is part of their names.
_AT_A_TIME = 1024
_JPEG_START, _JPEG_HEADER_BYTES = b"\xff\xd8", 2**16
_MOST_PROBLEMS = 1000


def on_upright_images(
    table: BoxTable, source: DataSource, are_fractions: bool = False
) -> tuple[BoxTable, list[Problem]]:
    """Return the boxes in pixels, upright, and with every image's size known."""
    data, headers = source.data, headers_of(source)
    upright, turns = headers[:, :2], headers[:, 2]
    stored = np.where(turns[:, None] >= 5, upright[:, ::-1], upright)
    fits_upright, fits_stored = ((table.sizes == each).all(axis=1) for each in (upright, stored))
    is_stated, is_decoded = table.sizes.all(axis=1), turns > 0
    is_misfit = is_stated & is_decoded & ~fits_upright & ~fits_stored
    has_boxes, problems = table.counts > 0, []
    if data.wrong_sizes == "refuse":
        for sample in np.flatnonzero(is_misfit & has_boxes)[:_MOST_PROBLEMS].tolist():
            (height, width), (stated_height, stated_width) = upright[sample], table.sizes[sample]
            message = (
                f"is {width}x{height}, but its annotation says {stated_width}x{stated_height}. If "
                "the image was resized after its boxes were drawn, set --data.wrong_sizes rescale. "
                "If only the stated size is wrong, set it to ignore."
            )
            problems.append(Problem(message, source.file_of(sample), source.key(sample)))

    # A size that fits only one way shows whether the boxes were drawn before the turn.
    is_clear = fits_upright != fits_stored
    shown = {"stored" if each else "upright" for each in set(fits_stored[is_clear].tolist())}
    choice: str = data.boxes_drawn_on
    if choice == "auto" and (are_fractions or len(shown) == 1):
        choice = "upright" if are_fractions else shown.pop()  # YOLO's tools turn an image first.
    if choice == "auto" and (unclear := np.flatnonzero((turns > 1) & ~is_clear & has_boxes)).size:
        message = (
            "is turned by its EXIF tag, and its annotation's size doesn't show whether its boxes "
            "must turn too. Set --data.boxes_drawn_on to stored if so, or to upright if they were "
            "drawn on the image as a viewer shows it."
        )
        problems.append(Problem(message, source.file_of(unclear[0]), source.key(unclear[0])))
    must_turn = (turns > 1) & np.where(is_clear, fits_stored, choice == "stored")

    keeps_size = ~is_decoded | (is_misfit & (data.wrong_sizes == "rescale"))
    drawn = np.where(must_turn[:, None], stored, upright)
    drawn = np.where(keeps_size[:, None], table.sizes.clip(min=1), drawn)
    table = replace(table, rows=table.rows.copy(), sizes=drawn)
    if are_fractions:
        table.rows["corners"] *= np.tile(drawn[table.owners, ::-1], 2)
    for sample in np.flatnonzero(must_turn).tolist():
        height, width = drawn[sample].tolist()[:: -1 if turns[sample] >= 5 else 1]
        rows, drawn[sample] = table.rows_of(sample), (height, width)
        rows["corners"] = made_upright(rows["corners"], (height, width), turns[sample])
    return table, problems


def headers_of(source: DataSource) -> np.ndarray:
    """Return each image's upright height and width and its EXIF tag, or zeros if it has none."""
    parts = [range(len(source))[n : n + _AT_A_TIME] for n in range(0, len(source), _AT_A_TIME)]

    def read_all() -> np.ndarray:
        read = partial(_read_headers, source)
        found = map_with_progress(read, parts, "Reading sizes") if parts[1:] else [read(parts[0])]
        source.cancel_requests()
        return np.concatenate(found)

    def write() -> None:
        headers = read_all()
        with staged(path) as draft, draft.open("wb") as file:
            np.save(file, headers)

    if not source.identity:
        return read_all()
    path = index_folder() / f"sizes-{digest(_VERSION, source.identity)}.npy"
    make_once([path], write)
    return np.load(path)


def _read_headers(source: DataSource, samples: range) -> np.ndarray:
    headers = np.zeros((len(samples), 3), np.int64)
    for row, (sample, read) in enumerate(zip(samples, source.request(samples), strict=True)):
        with suppress(Undecodable):
            size, turn = _header(source, sample, read)
            headers[row] = *size, turn if 1 <= turn <= 8 else 1
    return headers


def _header(source: DataSource, sample: int, read: Pending) -> tuple[Size, int]:
    """Read only the start of a JPEG file, unless its header is longer than that."""
    if isinstance(source, ImageFolders) and source.path_of(sample).is_file():
        with suppress(Undecodable, OSError), source.path_of(sample).open("rb") as file:
            if (start := file.read(_JPEG_HEADER_BYTES)).startswith(_JPEG_START):
                return size_and_orientation(start)
    return size_and_orientation(read())
