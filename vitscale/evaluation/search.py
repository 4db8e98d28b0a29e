"""Searching stored embeddings with sentences."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from vitscale.config import Config
from vitscale.data.pipeline.device import lone_device
from vitscale.errors import UserError
from vitscale.evaluation.embeddings import Embeddings, identity_of
from vitscale.evaluation.neighbours import nearest
from vitscale.evaluation.prompts import embed_here
from vitscale.weights.loading import build_pair
from vitscale.weights.sources import Source

_ROWS_AT_A_TIME = 16_384
_MOST_HITS = 10_000


class Hit(NamedTuple):
    key: str  # This is the image's name in its folder or shard, or the text.
    file: str
    cosine: float


@torch.no_grad()
def search(
    config: Config, source: Source, path: Path, sentences: Sequence[str], top: int
) -> list[list[Hit]]:
    """Return the rows of the file that are nearest to each sentence, nearest first."""
    if not 0 < top <= _MOST_HITS:
        raise UserError(f"top must be from 1 to {_MOST_HITS:,}.")
    if not sentences or not all(map(str.strip, sentences)):
        raise UserError("Give a sentence to search for.")
    stored, model = Embeddings.open(path, needs_labels=False), build_pair(source, config)
    is_same_model = stored.model in (None, identity_of(model, config))
    if not is_same_model or stored.width != model.config.embedding_size:
        raise UserError(
            f"{path} was made with another model, image size, normalisation or block than "
            f"{source.name} has here. Give the model and the flags that `vitscale embed` had."
        )
    queries = embed_here(model.text.to(lone_device()))(model.text.tokenize(sentences))
    cosines, rows = nearest(queries, stored.decoded_parts(_ROWS_AT_A_TIME, lone_device()), top)
    keys, files = stored.names()
    return [
        [Hit(keys[row], files[row], c) for c, row in zip(*found, strict=True) if c > -torch.inf]
        for found in zip(cosines.tolist(), rows.tolist(), strict=True)
    ]
