"""A set of shards as one array of samples, any of which can be read with one request."""

import hashlib
import io
import os
import resource
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from vitscale.data.images import ChooseBox, decode
from vitscale.data.index import build_index
from vitscale.data.manifest import read_manifest
from vitscale.data.scan import member_name
from vitscale.data.shards import find_shards
from vitscale.errors import UserError

_FINGERPRINTED_IMAGES = 64


class Samples:
    def __init__(self, sources: Sequence[str]) -> None:
        self.shards = find_shards(sources)
        self.class_names = _class_names(self.shards)
        self.rows = np.asarray(np.load(build_index(self.shards), mmap_mode="r"))
        self._relabel: np.ndarray | None = None
        self._open_files: OrderedDict[int, io.FileIO] = OrderedDict()
        if not len(self):
            raise UserError(f"The shards at {', '.join(sources)} hold no images.")

    def __len__(self) -> int:
        return len(self.rows)

    def __del__(self) -> None:
        for file in vars(self).get("_open_files", {}).values():
            file.close()

    def labels(self, samples: np.ndarray) -> np.ndarray:
        labels = np.asarray(self.rows["label"][samples], dtype=np.int64)
        return labels if self._relabel is None else self._relabel[labels]

    def renumber_classes(self, class_names: list[str]) -> None:
        """Give labels as indices into `class_names`, which must include all of this set's."""
        numbers = {name: number for number, name in enumerate(class_names)}
        self._relabel = np.array([numbers[name] for name in self.class_names or ()])
        self.class_names = class_names

    def read(self, sample: int) -> bytes:
        offset, size, _, shard = self.rows[sample].item()
        # pread, because forked workers share an inherited file's position.
        return os.pread(self._open(shard).fileno(), size, offset)

    def image(self, sample: int, choose_box: ChooseBox | None = None) -> Image.Image:
        encoded = self.read(sample)
        try:
            return decode(encoded, choose_box)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UserError(
                f"Can't decode {self.describe(sample)}: {error}. Mend or remove that sample."
            ) from error

    @cached_property
    def fingerprint(self) -> str:
        """It follows the samples and their order, but not paths, times or how they are sharded."""
        digest = hashlib.sha256()
        for field in "size", "label":
            digest.update(self.rows[field].tobytes())
        for sample in np.linspace(0, len(self) - 1, _FINGERPRINTED_IMAGES, dtype=int):
            digest.update(self.read(sample))
        return f"{len(self):,} samples ({digest.hexdigest()[:16]})"

    def describe(self, sample: int) -> str:
        offset, _, _, shard = self.rows[sample].item()
        return f"{member_name(self.shards[shard], offset)} in {self.shards[shard]}"

    def _open(self, shard: int) -> io.FileIO:
        if shard in self._open_files:
            self._open_files.move_to_end(shard)
        else:
            # A quarter of the limit leaves room for validation shards, sockets and shared memory.
            if len(self._open_files) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
                self._open_files.popitem(last=False)[1].close()
            self._open_files[shard] = io.FileIO(self.shards[shard])
        return self._open_files[shard]


def _class_names(shards: Sequence[Path]) -> list[str] | None:
    first, *others = dict.fromkeys(shard.parent for shard in shards)
    names = _packed_classes(first)
    for folder in others:
        if _packed_classes(folder) != names:
            raise UserError(
                f"The shards in {first} and in {folder} have different class lists, so their "
                "labels don't mean the same. Pack the images together."
            )
    return names


def _packed_classes(folder: Path) -> list[str] | None:
    manifest = read_manifest(folder)
    return manifest.classes if manifest else None
