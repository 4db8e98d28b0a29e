"""Captions as a field: how a sample's are read, which one is drawn, and how it is tokenised."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from vitscale.config.model import Size
from vitscale.data.io.images import Undecodable
from vitscale.data.io.text import composed
from vitscale.data.io.tokenizer import Tokenizer
from vitscale.data.sample import Field

MAX_CAPTION_BYTES = 2**20  # for all of one sample's


class Captions(Field):
    """An image's captions. A batch has one for each image, as token ids (batch, context).

    A sample without a caption is treated like one whose image can't be decoded.
    """

    store = "captions"
    stored_as = "txt"
    may_be_missing = True

    def __init__(self, context: int = 0, tokenizer: Tokenizer | None = None) -> None:
        self.context = context
        self.tokenizer = tokenizer  # A run sets it, once it has opened the data.

    def decode(self, raw: Any) -> list[str]:
        if not (captions := captions_in(raw)):
            raise Undecodable("it has no caption")
        return captions

    def choose(self, value: list[str], seed: int | None) -> str:
        return value[0 if seed is None else seed % len(value)]

    def collate(self, values: Sequence[str]) -> Any:
        import torch

        if self.tokenizer is None:  # The planner's examples have no text.
            return torch.zeros(len(values), self.context, dtype=torch.long)
        return torch.from_numpy(self.tokenizer(values, self.context))

    def example(self, size: Size) -> str:
        return "a photo"


def captions_in(raw: Any) -> list[str]:
    """Return the captions that aren't empty: a file's lines, or a text or list of texts."""
    if isinstance(raw, bytes):
        if len(raw) > MAX_CAPTION_BYTES:
            raise Undecodable(f"its captions are over the limit of {MAX_CAPTION_BYTES >> 20} MiB")
        try:
            raw = raw.decode("utf-8-sig").split("\n")
        except UnicodeError as error:
            raise Undecodable("its caption is not UTF-8") from error
    texts = raw if isinstance(raw, list | tuple | np.ndarray) else [] if raw is None else [raw]
    if not all(isinstance(text, str | None) for text in texts):
        raise Undecodable(f"its caption is no text, but {json.dumps(raw, default=str)[:40]}")
    # JSON can hold half of a surrogate pair, which no tokenizer takes.
    whole = (text.encode(errors="replace").decode() for text in texts if text)
    return [caption for text in whole if (caption := composed(" ".join(text.split())))]
