"""The report on a set with labels: its classes, calibration, confusions and worst mistakes."""

from collections import Counter
from html import escape
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vitscale.data.io.images import decode
from vitscale.data.sets.dataset import Dataset
from vitscale.evaluation.page import (
    ROWS_SHOWN,
    data_url,
    figure,
    long_table,
    table,
    table_cell,
    table_rows,
)

_BINS = 15
_CLASSES_IN_MATRIX, _MISTAKES_SHOWN, _MAP_SIDE = 20, 48, 1000


class Outcomes(NamedTuple):
    """The predictions and losses of all samples, in order."""

    classes: np.ndarray  # (samples, top): the likeliest first, or a regression's outputs
    values: np.ndarray  # their probabilities, or the predicted values
    losses: np.ndarray
    bad: dict[int, str]  # It has the reason for each sample that can't be decoded.

    @property
    def predicted(self) -> np.ndarray:
        """The samples that have a prediction."""
        return np.setdiff1d(np.flatnonzero(np.isfinite(self.values).all(axis=1)), list(self.bad))


def details_of(samples: Dataset, outcomes: Outcomes, names: list[str]) -> dict[str, Any]:
    """Return the top class's calibration and the confusions, for a single-label set."""
    predicted = outcomes.predicted
    labels, guesses = samples.classes_of(predicted), outcomes.classes[predicted, 0]
    confidences = outcomes.values[predicted, 0].astype(np.float64)
    bin_of = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], confidences)
    counts, right, sure = (np.bincount(bin_of, w) for w in (None, labels == guesses, confidences))
    bins = [
        {"confidence": 100 * s / count, "accuracy": 100 * r / count, "samples": count}
        for count, r, s in zip(counts.tolist(), right.tolist(), sure.tolist(), strict=True)
        if count
    ]
    pairs = Counter(zip(labels.tolist(), guesses.tolist(), strict=True))
    error = 100 * float(np.abs(right - sure).sum()) / max(1, len(predicted))
    return {
        "calibration": {"expected_error": error, "bins": bins},
        "confusions": [
            {"label": names[label], "guess": names[guess], "samples": count}
            for (label, guess), count in pairs.most_common()
            if label != guess
        ],
    }


def report_parts(
    samples: Dataset,
    names: list[str],
    outcomes: Outcomes,
    classes: list[dict[str, Any]],
    details: dict[str, Any],
) -> list[str]:
    page = [_classes(classes, samples.task == "regression")]
    if details:
        calibration = details["calibration"]
        page += [
            "<h2>Calibration</h2><p>The expected calibration error of the top class, in "
            f"{_BINS} bins, is {calibration['expected_error']:.2f}%.</p>",
            table(calibration["bins"]),
            _confusions(samples, names, outcomes, details["confusions"]),
        ]
    return [*page, _mistakes(samples, names, outcomes)]


def _classes(classes: list[dict[str, Any]], is_regression: bool) -> str:
    rows = [{title: v for title, v in row.items() if title != "top1"} for row in classes]
    if is_regression:
        return f"<h2>Outputs</h2>{table(rows)}"
    rows.sort(key=lambda row: row["f1"])
    start = "<h2>Classes</h2><p>In percent, with the lowest F1 first.</p>"
    return start + long_table(rows, "classes")


def _confusions(
    samples: Dataset, names: list[str], outcomes: Outcomes, commonest: list[dict[str, Any]]
) -> str:
    predicted = outcomes.predicted
    labels, guesses = samples.classes_of(predicted), outcomes.classes[predicted, 0]
    pairs = Counter(zip(labels.tolist(), guesses.tolist(), strict=True))
    totals, occurring = Counter(labels.tolist()), sorted({n for pair in pairs for n in pair})
    page, shown = ["<h2>Confusions</h2><p>A row is a label, and a column a guess.</p>"], occurring
    if len(occurring) > _CLASSES_IN_MATRIX:
        confused = (n for pair, _ in pairs.most_common() if pair[0] != pair[1] for n in pair)
        shown = list(dict.fromkeys(confused))[:_CLASSES_IN_MATRIX]
        page.append(_map(labels, guesses, len(names)))
        page.append(f"<p>The {len(shown)} classes that are confused most:</p>" if shown else "")

    def cell(label: int, guess: int) -> str:
        count, colour = pairs[label, guess], "30,140,70" if label == guess else "220,60,40"
        shade = 0.7 * (count / max(1, totals[label])) ** 0.5
        return f'<td style="background:rgba({colour},{shade:.2f})">{count or ""}</td>'

    head = "".join(f"<th>{escape(names[n][:40])}</th>" for n in shown)
    rows = (table_cell(names[n], "th") + "".join(cell(n, guess) for guess in shown) for n in shown)
    page.append(
        f'<table class="matrix"><thead><tr><th></th>{head}</tr></thead>{table_rows(rows)}</table>'
    )
    return "\n".join([*page, table(commonest[:ROWS_SHOWN])])


def _map(labels: np.ndarray, guesses: np.ndarray, classes: int) -> str:
    """Draw the whole confusion matrix. Past a thousand classes, neighbours share a pixel."""
    side = min(classes, _MAP_SIDE)
    counts = np.zeros((side, side))
    np.add.at(counts, (labels * side // classes, guesses * side // classes), 1)
    shades = (counts / counts.sum(axis=1, keepdims=True).clip(1)) ** 0.25  # A single sample shows.
    picture = Image.fromarray((255 * (1 - shades)).astype(np.uint8))
    return f'<img class="map" alt="The confusion matrix" src="{data_url(picture, "png")}">'


def _mistakes(samples: Dataset, names: list[str], outcomes: Outcomes) -> str:
    chosen, (classes, values, badness, _) = outcomes.predicted, outcomes
    order = "With the highest loss first."
    if samples.task == "single_label":
        chosen = chosen[classes[chosen, 0] != samples.classes_of(chosen)]
        badness, order = values[:, 0], "With the most confident first. Some may be wrong labels."
    worst = chosen[np.argsort(-badness[chosen], kind="stable")[:_MISTAKES_SHOWN]]

    def mistake(sample: int) -> str:
        pairs = list(zip(classes[sample], values[sample], strict=True))
        if samples.task == "regression":
            guess = "|".join(f"{value:.4g}" for _, value in pairs)
        else:
            likely = [p for p in pairs if p[1] > 0.5 and samples.task == "multi_label"]
            guess = ", ".join(f"{names[n]} {value:.0%}" for n, value in likely or pairs[:1])
        lines = f"Label: {samples.label_text(sample, names)}", f"Guess: {guess}"
        return figure(decode(samples.read(sample)), lines, samples.key(sample))

    figures = "".join(map(mistake, worst.tolist()))
    return f"<h2>The worst mistakes</h2><p>{order if figures else 'There are none.'}</p>{figures}"
