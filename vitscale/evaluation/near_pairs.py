"""Pairs each embedding with its nearest few, exactly or through faiss, in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.data.pipeline.device import lone_device
from vitscale.errors import missing_extra
from vitscale.evaluation.embeddings import Embeddings, decoded_rows
from vitscale.evaluation.neighbours import nearest
from vitscale.runtime.progress import Progress

MOST_EXACT = 50_000  # Comparing all pairs of more rows would take minutes on a CPU.
_NEIGHBOURS = 5
_QUERIES_AT_A_TIME, _ROWS_AT_A_TIME = 4096, 16_384
_CELLS_SEARCHED, _SAMPLES_PER_CELL = 4, 40


class Pairs(NamedTuple):
    """Rows are numbered through all the files, one after the other."""

    first: np.ndarray
    second: np.ndarray
    cosines: np.ndarray

    def where(self, chosen: np.ndarray) -> "Pairs":
        return Pairs(*(column[chosen] for column in self))


def require_faiss() -> Any:
    try:
        import faiss
    except ImportError as error:
        what = f"Searching over {MOST_EXACT:,} images"
        raise missing_extra(what, "duplicates", "faiss-cpu") from error
    return faiss


def near_pairs(files: Sequence[Embeddings], least_cosine: float = -1) -> Pairs:
    """Return each row with each of its nearest, if their cosine is at least `least_cosine`."""
    rows = _Rows(files)
    found = []
    with Progress("image", "indexing") as progress:
        progress.begin(0, rows.count, "Searching")
        for numbers, cosines, others in (_exactly if rows.count <= MOST_EXACT else _by_faiss)(rows):
            own = np.broadcast_to(numbers[:, None], others.shape)
            pairs = Pairs(own.astype(np.int32), others.astype(np.int32), cosines)
            found.append(pairs.where((cosines >= least_cosine) & (others >= 0) & (others != own)))
            progress.advance(int(numbers[-1]) + 1)
    return Pairs(*map(np.concatenate, zip(*found, strict=True)))


class _Rows:
    """The files' finite rows, less their mean, at unit length.

    With the mean left in, some models' cosines are near 1 for any two images.
    """

    def __init__(self, files: Sequence[Embeddings]) -> None:
        self._files, self.width = files, files[0].width
        self.count = sum(len(file.labels) for file in files)
        parts = decoded_rows(files, _ROWS_AT_A_TIME, torch.device("cpu"))
        sums = [(features.double().sum(dim=0), len(features)) for features, _ in parts]
        self._mean = (torch.stack([s for s, _ in sums]).sum(0) / sum(n for _, n in sums)).float()

    def parts(self, size: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        for features, numbers in decoded_rows(self._files, size, device):
            yield F.normalize(features - self._mean.to(device), dim=1), numbers


Found = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]  # queries, cosines and neighbours


def _exactly(rows: _Rows) -> Found:
    bank = list(rows.parts(_ROWS_AT_A_TIME, lone_device()))
    for queries, numbers in rows.parts(_QUERIES_AT_A_TIME, lone_device()):
        cosines, others = nearest(queries, bank, 1 + _NEIGHBOURS)
        yield numbers.cpu().numpy(), cosines.cpu().numpy(), others.cpu().numpy()


def _by_faiss(rows: _Rows) -> Found:
    """Sort the rows into cells by k-means, at a byte for each number, and search a few cells."""
    faiss, cells = require_faiss(), round(2 * math.sqrt(rows.count))

    def parts() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        cpu = torch.device("cpu")
        return ((x.numpy(), numbers.numpy()) for x, numbers in rows.parts(_ROWS_AT_A_TIME, cpu))

    index = faiss.index_factory(rows.width, f"IVF{cells},SQ8")
    index.nprobe, index.cp.min_points_per_centroid = _CELLS_SEARCHED, 1
    share, rng = _SAMPLES_PER_CELL * cells / rows.count, np.random.default_rng(0)
    index.train(np.concatenate([x[rng.random(len(x)) < share] for x, _ in parts()]))
    for features, numbers in parts():
        index.add_with_ids(features, numbers)
    for features, numbers in parts():
        squared_distances, others = index.search(features, 1 + _NEIGHBOURS)
        yield numbers, 1 - squared_distances / 2, others
