"""All that a run would find in its data before the first step, and more."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from vitscale.config import Config
from vitscale.data import datasets
from vitscale.data.checking.pictures import Pictures, survey_pictures
from vitscale.data.classes import settle_classes
from vitscale.data.problems import Problem
from vitscale.data.samples import Samples
from vitscale.data.subsets import training_subset

IMAGES_TRIED = 1000


@dataclass(frozen=True)
class SetReport:
    samples: int = 0
    shards: int = 0
    image_bytes: int = 0
    labels_from: str | None = None
    class_counts: dict[str, int] = field(default_factory=dict)  # of the classes that occur
    fields: dict[str, int] = field(default_factory=dict)
    pictures: Pictures | None = None


@dataclass(frozen=True)
class Report:
    train: SetReport = field(default_factory=SetReport)
    val: SetReport | None = None
    classes: int = 0
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def training_would_start(self) -> bool:
        return not any(problem.stops_training for problem in self.problems)


def check(
    config: Config, train: Samples, val: Samples | None, decode_all: bool, labelled: bool
) -> Report:
    problems = train.problems + (val.problems if val is not None else [])
    classes, notes = 0, datasets.notes(train, val)
    if labelled:
        classes, of_labels = settle_classes(train, val, config.model.num_classes)
        problems += of_labels
    if len(train) and "batch_size" in config.train.model_fields_set:
        is_sound = not any(problem.stops_training for problem in problems)
        subset = training_subset(train, config.data) if is_sound else train
        problems += datasets.too_few(len(subset), config.train.batch_size)
    problems += datasets.doubts(train, val)

    limit = None if decode_all else IMAGES_TRIED
    of_train = _describe(train, labelled, limit)
    of_val = None if val is None else _describe(val, labelled, limit)
    for report in of_train, of_val:
        problems += report.pictures.undecodable if report and report.pictures else []
    if of_train.pictures:
        problems += _too_many_undecodable(train, of_train.pictures)
    if 0 < len(of_train.class_counts) < classes:
        empty = classes - len(of_train.class_counts)
        notes.append(f"{empty:,} of the {classes:,} classes have no sample to train on.")
    return Report(of_train, of_val, classes, problems, notes)


def _describe(samples: Samples, labelled: bool, limit: int | None) -> SetReport:
    summary, counts = samples.index.summary, Counter[int]()
    for number, count in zip(samples.classes.numbers.tolist(), summary.counts, strict=False):
        counts[number] += count
    known = sorted(number for number in counts if number >= 0) if labelled else []
    return SetReport(
        samples=len(samples),
        shards=len(samples.shards),
        image_bytes=int(samples.rows["size"].sum(dtype=np.int64)),
        labels_from=summary.source if labelled else None,
        class_counts={samples.classes.name(number): counts[number] for number in known},
        fields=summary.fields,
        pictures=survey_pictures(samples, limit) if len(samples) else None,
    )


def _too_many_undecodable(train: Samples, pictures: Pictures) -> list[Problem]:
    failed, allowed = len(pictures.undecodable), datasets.undecodable_allowed(train)
    if failed < pictures.tried and failed * len(train) / pictures.tried <= allowed:
        return []
    return [
        Problem(
            f"{failed:,} of the {pictures.tried:,} images tried can't be decoded. At that rate a "
            f"run stops: data.max_undecodable allows {allowed:,} of {len(train):,}."
        )
    ]
