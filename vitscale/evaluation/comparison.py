"""Reading runs' settings and validation curves from their folders, for `vitscale compare`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vitscale.config import dotted_settings
from vitscale.config.loading import read_saved_config
from vitscale.errors import Damaged, UserError, did_you_mean
from vitscale.store.metrics_file import is_loss, read_metrics
from vitscale.store.run_folder import RunFolder, RunInfo

_MEASURES = re.compile(r"(val|ema)_(?!(samples|undecodable)(/|$)).+|fewshot_\d+")
_USUAL = (
    "val_top1",
    "val_map",
    "val_miou",
    "val_ap",
    "val_mean_error",
    "val_knn_top1",
    "val_linear_top1",
)


@dataclass(frozen=True)
class Experiment:
    path: str
    settings: dict[str, Any]
    samples: int | None  # This is the size of the training set.
    step: int
    info: RunInfo
    curves: dict[str, dict[int, float]]  # The keys are the metric, and then the step.
    has_diverged: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        run = RunFolder(path)
        if not (run.info.exists() or run.holds_a_run):
            raise UserError(f"{path} is no run folder: it has no run.json.")
        info = RunInfo.read(run.info)
        if not (run.config.exists() and info.vouches_for(run.config.read_bytes())):
            raise Damaged(
                f"{run.config} is gone, or has changed since the run wrote it. "
                "The run's own command writes the settings again."
            )
        config = read_saved_config(run.config)
        if not info.flops_per_image:  # The first release's run.json lacks it.
            from vitscale.planning.trace import run_flops

            info.flops_per_image = {0: run_flops(config)}
        lines = list(read_metrics(run.metrics))[::-1]
        curves: dict[str, dict[int, float]] = {}
        for line in lines:
            for name in filter(_MEASURES.fullmatch, line):
                if line[name] is not None:
                    curves.setdefault(name, {})[line["step"]] = line[name]
        return cls(
            path=str(path),
            settings=dotted_settings(config),
            samples=info.train_samples,
            step=lines[-1]["step"] if lines else 0,
            info=info,
            curves=curves,
            has_diverged=run.divergence.exists(),
        )

    @property
    def is_finished(self) -> bool:
        return self.step >= self.info.total_steps and not self.has_diverged

    @property
    def last(self) -> dict[str, float]:
        return {name: curve[max(curve)] for name, curve in self.curves.items()}

    def best(self, metric: str) -> float:
        return (min if is_loss(metric) else max)(self.curves[metric].values())


def differences(runs: Sequence[Experiment]) -> list[str]:
    """Return the names of the settings in which the runs differ."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    values = {name: [r.settings[name] for r in runs if name in r.settings] for name in names}
    return [name for name, each in values.items() if any(value != each[0] for value in each)]


def choose_metric(runs: Sequence[Experiment], asked: str | None) -> str | None:
    """Return the metric that was asked for, or else the usual score that most runs have."""
    names = [name for run in runs for name in run.curves]
    if asked and asked not in names:
        raise UserError(f"No run has the metric {asked}.{did_you_mean(asked, names)}")

    def merit(name: str) -> tuple[bool, bool, int, int, int]:
        shots = int(name.removeprefix("fewshot_")) if name.startswith("fewshot_") else 0
        usual = len(_USUAL) - _USUAL.index(name) if name in _USUAL else 0
        return bool(usual or shots), not is_loss(name), names.count(name), usual, shots

    return asked or max(names, key=merit, default=None)
