"""A set's stored embeddings, joined to its images, for the commands that look through a set."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from vitscale.config import Config, DataConfig
from vitscale.data.io.images import Undecodable, decode
from vitscale.data.problems import log_remarks
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.opening import open_dataset
from vitscale.data.sources.base import container_of
from vitscale.data.sources.spec import Role, SetSpec
from vitscale.errors import UserError, first_line
from vitscale.evaluation import page
from vitscale.evaluation.embeddings import Embeddings, embed_set
from vitscale.evaluation.predicting import open_whole
from vitscale.runtime.launcher import placement
from vitscale.store.atomic import new_folder, staged_folder
from vitscale.weights.sources import Source

_SUFFIX = ".safetensors"


class EmbeddedSet:
    def __init__(self, role: Role, file: Path, images: Dataset | None = None) -> None:
        """`images` are the rows' own, if they are open already."""
        self.role, self.stored = role, Embeddings.open(file, needs_labels=False)
        self.keys, self.files = self.stored.names()
        self.images, self._samples = images, np.arange(len(self.keys))
        self._containers = {name: container_of(name) for name in set(self.files) if name}

    def __len__(self) -> int:
        return len(self.keys)

    def find_images(self, data: DataConfig) -> None:
        """Open the folders or shards that the file names, if it names any."""
        places = [place for place, _ in groupby(self.files)]
        if self.images or not all(places):
            return
        try:
            # Braces could spell a pipe: too.
            if any(re.search("pipe:|{", place) and not Path(place).exists() for place in places):
                raise UserError("They come from a command, and one in a file is never run.")
            images = open_whole(places, data.model_copy(update={"labels": None, "val_list": None}))
            numbers = {(images.file_of(n), images.key(n)): n for n in range(len(images))}
            samples = [numbers.get(name, -1) for name in zip(self.files, self.keys, strict=True)]
            if -1 in samples:
                raise UserError(f"{self.keys[samples.index(-1)]} is gone.")
        except UserError as error:
            raise UserError(
                f"Can't find the images of {self.stored.path}. {first_line(error)} Work in the "
                "folder where it was made, embed the images again, or add --without_images."
            ) from error
        self.images, self._samples = images, np.array(samples)

    def name(self, row: int) -> str:
        """Return the name by which a label table or a list finds the image."""
        container = self._containers.get(self.files[row])
        return f"{container}/{self.keys[row]}" if container else self.keys[row]

    @cached_property
    def labels(self) -> list[str]:
        """Each row's class, or empty names if the file hasn't one class for each."""
        with suppress(UserError):
            stored = Embeddings.open(self.stored.path)
            return list(map(stored.label_names.__getitem__, stored.labels.tolist()))
        return [""] * len(self)

    def size_of(self, row: int) -> int:
        """Return the bytes of the image's file, or 0 if that isn't known."""
        return 0 if self._sizes is None else int(self._sizes[self._samples[row]])

    @cached_property
    def _sizes(self) -> np.ndarray | None:
        return self.images.sizes if self.images else None

    def pictures(self, rows: Sequence[int], least_side: int) -> Iterator[Image.Image | None]:
        """Yield the rows' images, or None for one that can't be had."""
        if not self.images:
            yield from (None for _ in rows)
            return
        for read in self.images.request(self._samples[list(rows)].tolist()):
            try:
                yield decode(read(), least_side)
            except Undecodable:
                yield None

    def figure(self, row: int, *lines: str) -> str:
        (picture,) = self.pictures([row], page.THUMBNAIL)
        return page.figure(picture, lines, self.name(row))


@contextmanager
def embedded_sets(
    config: Config,
    source: Source | None,
    output: Path,
    overwrite: bool,
    with_images: bool,
    check: Callable[[Dataset], object],
) -> Iterator[tuple[list[EmbeddedSet], Path]]:
    """Yield data.train and any data.val, and a folder to fill, which then becomes `output`.

    Each set is a file of embeddings, or else images that `source` embeds into the folder, once
    `check` has accepted them.
    """
    if placement().ranks > 1:
        raise UserError("This takes one process. To use several, give it what `embed` has written.")
    data, images = config.data, dict[Role, Dataset]()
    given: dict[Role, tuple[str, ...]] = {"train": data.train, "val": data.val}
    given = {role: paths for role, paths in given.items() if paths}
    tables = data.labels, data.val_labels, data.classes, data.train_list, data.val_list
    output = new_folder(output, overwrite, [*data.train, *data.val, *tables, config.init])
    for role, paths in given.items():
        if not any(path.endswith(_SUFFIX) for path in paths):
            images[role] = _open_images(SetSpec.of(data, role), source)
            check(images[role])
        elif paths[1:]:
            raise UserError("A set is one file of embeddings, or else folders or shards.")
    if not images and (source or any(tables)):
        raise UserError(
            "A file of embeddings has its own model, labels and images. Leave out --init and the "
            "tables, or give the images."
        )
    with staged_folder(output, overwrite) as draft:
        files = {role: Path(paths[0]).expanduser() for role, paths in given.items()}
        for role, samples in images.items():
            assert source
            files[role] = draft / f"{role}{_SUFFIX}"
            embed_set(config, source, samples, files[role])
        sets = [
            EmbeddedSet(role, file, images.get(role) if with_images else None)
            for role, file in files.items()
        ]
        for each in sets if with_images else ():
            each.find_images(data)
        yield sets, draft


def _open_images(spec: SetSpec, source: Source | None) -> Dataset:
    if not source:
        raise UserError("Give the model that embeds the images, as --init facebook/dinov2-small.")
    samples = open_dataset(replace(spec, weights=()))
    log_remarks(samples.notes, samples.problems)
    return samples
