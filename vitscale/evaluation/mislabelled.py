"""Ranks a set's labels by their chance of being wrong, as a page and a table to correct."""

import math
from collections import Counter
from itertools import count
from pathlib import Path
from typing import Any

from vitscale.config import Config
from vitscale.data.labels.classes import as_number
from vitscale.data.problems import refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.evaluation import page
from vitscale.evaluation.embedded_sets import EmbeddedSet, embedded_sets
from vitscale.evaluation.embeddings import Embeddings
from vitscale.evaluation.label_noise import FOLDS, ROUNDS, Judgement, judge_labels
from vitscale.evaluation.predicting import csv_rows
from vitscale.runtime.progress import Progress
from vitscale.store.atomic import write_text
from vitscale.weights.sources import Source

_SUSPECT = 0.3  # It is under a half, since a look costs less than a wrong label.
_SHOWN = 300
_TABLES = {"train": "labels.csv", "val": "val_labels.csv"}
_CLASSES = "classes.txt"
_TITLES = {"train": "Training", "val": "Validation"}


def find_mislabelled(
    config: Config, source: Source | None, output: Path, overwrite: bool, with_images: bool = True
) -> dict[str, dict[str, Any]]:
    """Write the page and each set's table into the folder `output`. Return each set's counts."""
    with embedded_sets(config, source, output, overwrite, with_images, _check) as (sets, folder):
        files, fits = [Embeddings.open(each.stored.path) for each in sets], count(1)
        with Progress("probe") as progress:
            progress.begin(0, FOLDS * ROUNDS, "Fitting probes")
            classes, judgements = judge_labels(files, lambda: progress.advance(next(fits)))
        summary, parts = dict[str, dict[str, Any]](), []
        for each, judged in zip(sets, judgements, strict=True):
            suspects = _write_table(folder / _TABLES[each.role], each, judged, classes)
            summary[each.role] = {
                "images": len(each),
                "suspects": len(suspects),
                "unjudged": int(judged.chances.isnan().sum()),
                "agreement": 100 * judged.agreement,
                "table": str(output / _TABLES[each.role]),
            }
            parts += _page_parts(each, summary[each.role], suspects)
        if files[0].class_names and all(as_number(name) is not None for name in classes):
            # In a table, such a name would be read as a class's number.
            write_text(folder / _CLASSES, "".join(f"{name}\n" for name in files[0].class_names))
            summary["train"]["classes"] = str(output / _CLASSES)
        page.write_page(folder / page.REPORT, "Likely wrong labels", config.data.train, parts)
    return summary


def _check(samples: Dataset) -> None:
    refuse(samples.label_problems)
    samples.require_one_class("Judging labels")


def _write_table(
    path: Path, images: EmbeddedSet, judged: Judgement, classes: list[str]
) -> list[tuple[int, str, float]]:
    """Write a row for every image, the most suspect first. Return the suspects."""
    chances, likeliest, suspects = judged.chances.tolist(), judged.likeliest.tolist(), []
    with csv_rows(path, ["image", "label", "suggested", "chance_wrong"]) as write:
        for row in judged.chances.nan_to_num(-1).argsort(descending=True, stable=True).tolist():
            chance = chances[row]
            suggested = classes[likeliest[row]] if chance > _SUSPECT else ""
            shown = "" if math.isnan(chance) else f"{chance:.3f}"
            write([images.name(row), images.labels[row], suggested, shown])
            if suggested:
                suspects.append((row, suggested, chance))
    return suspects


def in_words(counts: dict[str, Any]) -> str:
    text = (
        "{suspects:,} of {images:,} labels are suspect. The probes agree with {agreement:.1f}% of "
        "the labels."
    )
    if counts["unjudged"]:
        text += " {unjudged:,} aren't judged: they can't be decoded, or their class has under "
        text += f"{FOLDS} images."
    return text.format(**counts)


def _page_parts(
    images: EmbeddedSet, counts: dict[str, Any], suspects: list[tuple[int, str, float]]
) -> list[str]:
    pairs = Counter((images.labels[row], suggested) for row, suggested, _ in suspects)
    rows = [{"label": a, "suggested": b, "images": n} for (a, b), n in pairs.most_common()]
    figures = (
        images.figure(row, f"Label: {images.labels[row]}", f"Suggested: {name}", f"{p:.0%} wrong")
        for row, name, p in suspects[:_SHOWN]
    )
    shown = f"the first {_SHOWN}" if len(suspects) > _SHOWN else "them"
    advice = f" Here are {shown}, in the order of {_TABLES[images.role]}." if suspects else ""
    return [
        f"<h2>{_TITLES[images.role]}</h2><p>{in_words(counts)}{advice}</p>",
        *figures,
        page.long_table(rows, "pairs of classes"),
    ]
