"""Accuracy against compute and against data, as in the ViT paper's figures 3 to 5."""

import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence

from matplotlib.figure import Figure

from vitscale.comparison.runs import Experiment, differences
from vitscale.config.free import is_free
from vitscale.config.names import SET_BY_NAME

_SEEDS = ("train.seed", "data.subset_seed")
# A resumed run may change these, but between runs they tell results apart.
_NAMES = ("model.name", "data.train", "data.val", "fewshot.train", "fewshot.val", "fewshot.ridge")
_DATA = ("data.train", "data.subset", "data.images_per_class")

Points = Callable[[Experiment], dict[float, float]]


def against_compute(runs: Sequence[Experiment], metric: str) -> Figure:
    def points(run: Experiment) -> dict[float, float]:
        return {run.extent.flops_until(step): y for step, y in run.curves[metric].items()}

    return _plot(runs, points, _SEEDS, "Training FLOPs", metric)


def against_data(runs: Sequence[Experiment], metric: str) -> Figure:
    def points(run: Experiment) -> dict[float, float]:
        return {run.samples: run.last[metric]} if run.samples else {}

    runs = [run for run in runs if run.is_finished]
    return _plot(runs, points, (*_SEEDS, *_DATA), "Training images", metric)


def _plot(
    runs: Sequence[Experiment], points: Points, pooled: Sequence[str], x_label: str, metric: str
) -> Figure:
    """Runs that differ only in the `pooled` settings share a line, through their mean."""
    runs = [run for run in runs if metric in run.curves]
    telling = [n for n in differences(runs) if n not in pooled and (n in _NAMES or not is_free(n))]
    lines: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run, label in zip(runs, _labels(runs, telling), strict=True):
        for x, y in points(run).items():
            lines[label][x].append(y)

    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=metric, xscale="log")
    for label, line in lines.items():
        xs = sorted(line)
        (drawn,) = axes.plot(xs, [statistics.mean(line[x]) for x in xs], "o-", label=label or "all")
        lows, highs = ([end(line[x]) for x in xs] for end in (min, max))
        axes.vlines(xs, lows, highs, color=drawn.get_color())
    for text in figure.legend(loc="outside right upper", fontsize="small").get_texts():
        text.set_parse_math(False)  # a path may hold dollar signs
    return figure


def _labels(runs: Sequence[Experiment], settings: list[str]) -> list[str]:
    """From as few of the settings as tell the runs apart."""

    def kinds(names: list[str]) -> int:
        return len({str([run.settings[name] for name in names]) for run in runs})

    def merit(name: str) -> tuple[bool, bool, int]:
        is_a_size = name.removeprefix("model.") in SET_BY_NAME
        return (
            name.endswith(".name"),
            name.startswith("model.") and not is_a_size,
            -settings.index(name),
        )

    for name in sorted(settings, key=merit):
        if kinds(others := [other for other in settings if other != name]) == kinds(settings):
            settings = others
    pairs = (", ".join(f"{name} {run.settings[name]}" for name in settings) for run in runs)
    return [textwrap.fill(text, 40) for text in pairs]
