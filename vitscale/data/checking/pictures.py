"""Decoding a set's images, to learn their sizes and kinds and which of them fail."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from vitscale.data.decoding import Undecodable, decode, open_image
from vitscale.data.parallel import map_with_progress
from vitscale.data.problems import Problem
from vitscale.data.samples import Samples

_AT_A_TIME = 256


class Spread(NamedTuple):
    min: int
    median: int
    max: int


@dataclass(frozen=True)
class Pictures:
    tried: int
    kinds: dict[str, int]  # by format and mode, such as "JPEG RGB"
    width: Spread | None
    height: Spread | None
    undecodable: list[Problem]


def survey_pictures(samples: Samples, limit: int | None) -> Pictures:
    """All of them, or `limit` at even strides."""
    count = min(len(samples), limit or len(samples))
    chosen = np.arange(count) * len(samples) // max(1, count)
    jobs = [chosen[start : start + _AT_A_TIME] for start in range(0, count, _AT_A_TIME)]
    parts = map_with_progress(partial(_survey, samples), jobs, "Decoding images")
    sizes = np.concatenate([np.zeros((0, 2), np.int32), *(sizes for _, sizes, _ in parts)])
    return Pictures(
        tried=count,
        kinds=dict(sum((kinds for kinds, _, _ in parts), Counter[str]()).most_common()),
        width=_spread(sizes[:, 0]),
        height=_spread(sizes[:, 1]),
        undecodable=[problem for _, _, problems in parts for problem in problems],
    )


def _survey(samples: Samples, part: np.ndarray) -> tuple[Counter[str], np.ndarray, list[Problem]]:
    kinds, sizes, problems = Counter[str](), [], []
    for sample, pending in zip(part, samples.reader.request(part.tolist()), strict=True):
        encoded = pending()
        try:
            sizes.append(decode(encoded).size)
            header = open_image(encoded)
            kinds[f"{header.format} {header.mode}"] += 1
        except Undecodable as reason:
            problems.append(samples.undecodable(sample, str(reason)))
    return kinds, np.array(sizes, np.int32).reshape(-1, 2), problems


def _spread(values: np.ndarray) -> Spread | None:
    return Spread(*map(int, np.percentile(values, [0, 50, 100]))) if len(values) else None
