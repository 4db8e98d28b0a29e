"""Drawing the measures."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

_FILTERS_IN_A_ROW, _IMAGES_IN_A_ROW = 7, 6


def draw_filters(components: np.ndarray) -> Figure:
    rows = math.ceil(len(components) / _FILTERS_IN_A_ROW)
    figure = _figure(f"First {len(components)} principal components of the filters", 7, rows + 0.4)
    for number, component in enumerate(components):
        axes = figure.add_subplot(rows, _FILTERS_IN_A_ROW, number + 1)
        axes.imshow(0.5 + component.transpose(1, 2, 0) / (2 * np.abs(component).max()))
        axes.set_axis_off()
    return figure


def draw_positions(similarity: np.ndarray) -> Figure:
    """A tile for each patch, where that patch lies, which shows its likeness to all the others."""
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
    """Each image, and under it the same, lit from its least attended patch to its most."""
    columns, rows = min(len(pixels), _IMAGES_IN_A_ROW), math.ceil(len(pixels) / _IMAGES_IN_A_ROW)
    figure = _figure("Attention rollout", max(3, 1.6 * columns), 3.2 * rows + 0.4)
    for number, (image, shares) in enumerate(zip(pixels, rollout, strict=True)):
        light = Image.fromarray((shares - shares.min()) / (np.ptp(shares) or 1))
        light = light.resize(image.shape[1::-1], Image.Resampling.BILINEAR)
        axes = figure.add_subplot(rows, columns, number + 1)
        axes.imshow(np.vstack([image, image * np.asarray(light)[..., None]]).astype(np.uint8))
        axes.set_axis_off()
    return figure


def _figure(title: str, width: float, height: float) -> Figure:
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(title)
    return figure
