"""The figures of `vitscale inspect` and `vitscale compare`."""

import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from vitscale.config.free import is_free
from vitscale.config.names import SET_BY_NAME
from vitscale.evaluation.comparison import Experiment, differences
from vitscale.store.atomic import staged

_FILTERS_IN_A_ROW, _IMAGES_IN_A_ROW = 7, 6


def save(figure: Figure, path: Path) -> None:
    with staged(path) as draft:
        figure.savefig(draft, format="png", dpi=110)


def draw_filters(components: np.ndarray) -> Figure:
    rows = math.ceil(len(components) / _FILTERS_IN_A_ROW)
    figure = _figure(f"First {len(components)} principal components of the filters", 7, rows + 0.4)
    for number, component in enumerate(components):
        axes = figure.add_subplot(rows, _FILTERS_IN_A_ROW, number + 1)
        axes.imshow(0.5 + component.transpose(1, 2, 0) / (2 * np.abs(component).max()))
        axes.set_axis_off()
    return figure


def draw_positions(similarity: np.ndarray) -> Figure:
    """Draw a tile at each patch's position, which shows its similarity to all the others."""
    rows, columns = similarity.shape[:2]
    figure = _figure("Similarity of the position embeddings", 7, 6)
    framed = np.pad(similarity, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
    tiles = framed.transpose(0, 2, 1, 3).reshape(rows * (rows + 1), -1)
    axes = figure.add_subplot(xlabel="Patch column", ylabel="Patch row")
    extent = 0.5, columns + 0.5, rows + 0.5, 0.5
    drawn = axes.imshow(tiles, vmin=-1, vmax=1, extent=extent, interpolation="nearest")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(drawn, label="Cosine")
    return figure


def draw_distances(distances: np.ndarray, images: int) -> Figure:
    figure = _figure(f"Mean attention distance of each head, over {images:,} images", 6, 4)
    axes = figure.add_subplot(xlabel="Block", ylabel="Pixels")
    axes.plot(distances, "o", alpha=0.7)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def draw_rollout(pixels: Sequence[np.ndarray], rollout: np.ndarray) -> Figure:
    """Draw each image, and under it a copy that is brighter where it gets more attention."""
    columns, rows = min(len(pixels), _IMAGES_IN_A_ROW), math.ceil(len(pixels) / _IMAGES_IN_A_ROW)
    figure = _figure("Attention rollout", max(3, 1.6 * columns), 3.2 * rows + 0.4)
    for number, (image, weights) in enumerate(zip(pixels, rollout, strict=True)):
        light = Image.fromarray((weights - weights.min()) / (np.ptp(weights) or 1))
        light = light.resize(image.shape[1::-1], Image.Resampling.BILINEAR)
        axes = figure.add_subplot(rows, columns, number + 1)
        axes.imshow(np.vstack([image, image * np.asarray(light)[..., None]]).astype(np.uint8))
        axes.set_axis_off()
    return figure


def _figure(title: str, width: float, height: float) -> Figure:
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(title)
    return figure


# Accuracy against compute and against data, as in the ViT paper's figures 3 to 5.

_SEEDS = ("train.seed", "data.subset_seed")
# A resumed run may change these, but between runs they tell results apart.
_NAMES = ("model.name", "data.train", "data.val", "fewshot.train", "fewshot.val", "fewshot.ridge")
_DATA = ("data.train", "data.subset", "data.images_per_class")

Points = Callable[[Experiment], dict[float, float]]


def against_compute(runs: Sequence[Experiment], metric: str) -> Figure:
    def points(run: Experiment) -> dict[float, float]:
        return {run.info.flops_until(step): y for step, y in run.curves[metric].items()}

    return _plot(runs, points, _SEEDS, "Training FLOPs", metric)


def against_data(runs: Sequence[Experiment], metric: str) -> Figure:
    def points(run: Experiment) -> dict[float, float]:
        return {run.samples: run.last[metric]} if run.samples else {}

    runs = [run for run in runs if run.is_finished]
    return _plot(runs, points, (*_SEEDS, *_DATA), "Training images", metric)


def _plot(
    runs: Sequence[Experiment], points: Points, pooled: Sequence[str], x_label: str, metric: str
) -> Figure:
    """Plot the runs. Those that differ only in `pooled` settings share a line, at their mean."""
    runs = [run for run in runs if metric in run.curves]
    varied = [n for n in differences(runs) if n not in pooled and (n in _NAMES or not is_free(n))]
    lines: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run, label in zip(runs, _labels(runs, varied), strict=True):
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
    """Label each run with as few of the settings as tell the runs apart."""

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
