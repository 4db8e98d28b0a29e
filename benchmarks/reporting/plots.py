"""The report's pictures."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from reporting.rows import Row, groups, label, matching, rate
from reporting.targets import Ratio

_COLOURS = {"vitscale": "#1f6fb4", "timm": "#d9822b"}


def plot_ratios(ratios: list[Ratio], path: Path) -> None:
    speeds = [ratio for ratio in ratios if not ratio.at_most][::-1]
    figure = Figure((9, 1 + 0.3 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    for place, ratio in enumerate(speeds):
        middle = median(ratio.values)
        spread = [[middle - min(ratio.values)], [max(ratio.values) - middle]]
        axes.barh(place, middle, xerr=spread, color=_COLOURS["vitscale"], ecolor="grey")
        axes.plot(ratio.target or [], [place] * bool(ratio.target), "|", color="red", ms=14, mew=2)
    names = [f"{ratio.what.replace('`', '')}: {ratio.subject}" for ratio in speeds]
    axes.set_yticks(range(len(speeds)), names, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("vitscale / peer. Red marks the target, grey the range of the rounds.")
    figure.savefig(path, dpi=110)


def plot_trade_off(results: Row, path: Path) -> None:
    models = list(groups(results, "passes"))
    figure = Figure((1 + 4 * len(models), 4.2), layout="constrained")
    for axes, (model, rows) in zip(
        figure.subplots(1, len(models), squeeze=False)[0], models, strict=True
    ):
        cases = matching(rows, attention="auto")
        for row, marker in zip(cases, "osD^v<>PX*hp", strict=False):
            point = row["activation_bytes"] / 2**20 / row["micro_batch_size"], rate(row)
            axes.plot(*point, marker, color=_COLOURS[row["library"]], label=label(row))
        axes.set(title=model, xlabel="Activations, MiB an image", ylabel="Images/s")
        axes.set_xlim(left=0)
        axes.legend(fontsize=7, loc="lower right")
    figure.savefig(path, dpi=110)


def plot_scaling(results: Row, path: Path) -> None:
    figure = Figure((5.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for subject, rows in groups(results, "layouts", "scaling"):
        measured = [row for row in matching(rows) if row.get("ds_config", "zero2") == "zero2"]
        measured.sort(key=lambda row: row["ranks"])
        ranks = [row["ranks"] for row in measured]
        speed_ups = [ranks[0] * rate(row) / rate(measured[0]) for row in measured]
        axes.plot(ranks, speed_ups, "o-", label=subject)
    axes.axline((1, 1), slope=1, color="grey", linestyle=":", label="linear")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="Ranks", ylabel="Speed, in single ranks")
    axes.legend()
    figure.savefig(path, dpi=110)
