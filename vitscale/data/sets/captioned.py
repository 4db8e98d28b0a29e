"""Sets with captions: giving them a tokenizer, reading all their captions, and counting them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from vitscale.config import Config
from vitscale.data.io.images import Undecodable
from vitscale.data.io.tokenizer import Tokenizer
from vitscale.data.labels.captions import Captions, captions_in
from vitscale.data.sets.dataset import Dataset

_AT_A_TIME = 1024


def with_tokenizer(samples: Dataset, config: Config, tokenizer: Tokenizer | None) -> Dataset:
    """Return the set with its captions tokenised for the run's text tower, if it has any."""
    if not (tokenizer and samples.spec.field_of(Captions)):
        return samples
    return samples.with_field(Captions(config.text.context, tokenizer))


def captions_of(samples: Dataset, chosen: Sequence[int]) -> Iterator[list[str]]:
    """Yield each chosen sample's captions, which may be none."""
    name = next(name for name, kind in samples.spec.fields.items() if isinstance(kind, Captions))
    for start in range(0, len(chosen), _AT_A_TIME):
        for read in samples.request_fields(chosen[start : start + _AT_A_TIME])[name]:
            captions = []
            with suppress(Undecodable):
                captions = captions_in(read())
            yield captions
    samples.source.cancel_requests()


@dataclass(frozen=True)
class CaptionReport:
    images: int  # The captions of this many images were read.
    captions: int
    empty: int  # These images have no caption that can be used.
    several: int
    overlong: int | None  # These captions are cut. It is None without a tokenizer.
    context: int
    example: str | None


def describe_captions(samples: Dataset, limit: int | None) -> CaptionReport:
    """Count the captions of all the samples, or of `limit` evenly spaced ones."""
    count, field = min(len(samples), limit or len(samples)), samples.spec.field_of(Captions)
    tokenizer, context = (field.tokenizer, field.context) if field else (None, 0)
    captions = empty = several = overlong = 0
    example = None
    for start in range(0, count, _AT_A_TIME):
        chosen = np.arange(start, min(count, start + _AT_A_TIME)) * len(samples) // count
        by_image = list(captions_of(samples, chosen.tolist()))
        texts = [text for own in by_image for text in own]
        captions, example = captions + len(texts), example or next(iter(texts), None)
        empty += sum(not own for own in by_image)
        several += sum(len(own) > 1 for own in by_image)
        overlong += tokenizer.count_overlong(texts, context) if tokenizer else 0
    cut = overlong if tokenizer else None
    return CaptionReport(count, captions, empty, several, cut, context, example and example[:200])
