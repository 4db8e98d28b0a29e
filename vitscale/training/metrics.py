"""Measuring training steps, and recording the metrics."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import DataConfig
from vitscale.config.phases import Phase
from vitscale.config.plugins import chosen
from vitscale.engine.world import World
from vitscale.errors import UserError
from vitscale.evaluation.evaluators import BUILT_IN_METRICS
from vitscale.planning.trace import run_flops
from vitscale.runtime.progress import Progress
from vitscale.store.json_files import as_json
from vitscale.store.metrics_file import named_sets, rewind
from vitscale.store.run_folder import RunFolder
from vitscale.training.bad_images import BadImages
from vitscale.training.checkpointing import Start
from vitscale.training.devices import peak_flops, peak_memory
from vitscale.training.health import Monitor
from vitscale.training.sinks.base import GuardedSink
from vitscale.training.sinks.tracker import forget_what_was_sent
from vitscale.training.spec import RunSpec
from vitscale.training.time_split import TimeSplit

_SHOWN = {
    "loss": "loss {:.4f}",
    "lr": "lr {:.2e}",
    "grad_norm": "grad norm {:.2f}",
    "images_per_s": "{:,.2f} images/s",
    "mfu": "MFU {:.0%}",
    "data_wait": "data wait {:.0%}",
    "peak_memory_gib": "{:.1f} GiB",
    "replaced_samples": "{:,} replaced this epoch",
    "val_top1": "top-1 {:.2f}%",
    "val_miou": "mIoU {:.2f}%",
    "val_pixel_accuracy": "pixel accuracy {:.2f}%",
    "val_ap": "AP {:.2f}%",
    "val_ap50": "AP50 {:.2f}%",
    "val_ap75": "AP75 {:.2f}%",
    "val_mean_recall": "mean recall {:.2f}%",
    "val_image_to_text_r1": "image to text R@1 {:.2f}%",
    "val_text_to_image_r1": "text to image R@1 {:.2f}%",
    "val_knn_top1": "k-NN {:.2f}%",
    "val_linear_top1": "linear probe {:.2f}%",
    "val_top5": "top-5 {:.2f}%",
    "val_mean_class_top1": "mean of classes {:.2f}%",
    "val_map": "mAP {:.2f}%",
    "val_micro_f1": "F1 {:.2f}%",
    "val_mean_error": "mean error {:.4g}",
    "val_r2": "R2 {:.3f}",
    "val_loss": "val loss {:.4f}",
    "ema_top1": "EMA top-1 {:.2f}%",
    "ema_miou": "EMA mIoU {:.2f}%",
    "ema_ap": "EMA AP {:.2f}%",
    "ema_mean_recall": "EMA mean recall {:.2f}%",
    "ema_map": "EMA mAP {:.2f}%",
    "ema_mean_error": "EMA mean error {:.4g}",
    "val_samples": "on {:,} images",
    "val_undecodable": "of which {:,} can't be decoded",
}
_SHOWN_ON_BAR = ("loss", "images_per_s")
_USUAL_INTERVAL = _LEAST_POINTS = 50
_GRID_IMAGES, _GRID_COLUMNS = 32, 8
_RESERVED = re.compile(
    r"step|loss|lr|grad_norm|skipped|images_per_s|mfu|data_wait|peak_memory_gib|replaced_samples"
    r"|top[15]|knn_top1|samples|undecodable|.*_ms|(val|ema|fewshot)_.*"
    r"|(attention_logit|grad_norm|update_norm)(/.*)?"
)


def _is_built_in(name: str) -> bool:
    bare = name.removeprefix("val_")
    is_built_in_score = bare != name and ("/" in bare or bare in BUILT_IN_METRICS)
    return is_built_in_score or bool(_RESERVED.fullmatch(bare))


def checked_metric_name(name: str) -> str:
    """Return the name of an objective's metric, unless the run itself logs that name."""
    if _RESERVED.fullmatch(name):
        raise UserError(f"The objective has a metric {name}, which is the run's own. Rename it.")
    return name


class Records:
    """Writes the metrics to metrics.jsonl, the sinks and the screen, on the rank that `writes`."""

    def __init__(
        self, folder: RunFolder, spec: RunSpec, start: Start, progress: Progress, writes: bool
    ) -> None:
        self.progress = progress
        self._writes = writes
        self._open = ExitStack()
        progress.begin(start.step, spec.schedule.total, "Training")
        if writes:
            rewind(folder.metrics, start.step, keep_evaluation=not start.may_owe_evaluation)
            if start.changes:
                forget_what_was_sent(folder.path)
            self._lines = self._open.enter_context(folder.metrics.open("a", buffering=1))
        self._sinks = [
            self._open.enter_context(
                closing(GuardedSink(name, sink, spec.config, folder, start.step))
            )
            for name, sink in chosen(spec.config, "log.sinks").items()
            if writes
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def write(self, step: int, metrics: dict[str, float], is_shown: bool = True) -> None:
        if not self._writes:
            return
        self._lines.write(as_json({"step": step, **metrics}) + "\n")
        for sink in self._sinks:
            sink.send("scalars", step, {name: float(value) for name, value in metrics.items()})

        if "loss" in metrics and self.progress.has_bar:
            self.progress.describe(_text(metrics, _SHOWN_ON_BAR))
        elif is_shown:
            self.progress.say(step, _text(metrics, tuple(_SHOWN)), with_time_left="loss" in metrics)

    def flush(self) -> None:
        """Flush the sinks before a checkpoint, since a resumed run won't write its steps again."""
        for sink in self._sinks:
            sink.flush()

    def show(self, title: str, step: int, images: Tensor, data: DataConfig) -> None:
        """Send normalised images (batch, 3, height, width) to the sinks, as a grid."""
        mean, std = (torch.tensor(values)[:, None, None] for values in (data.mean, data.std))
        pictures = (images[:_GRID_IMAGES].cpu() * std + mean).clamp(0, 1)
        rows = F.pad(pictures, (1, 1, 1, 1), value=1).split(_GRID_COLUMNS)
        width = len(rows[0]) * rows[0].shape[3]
        lines = (torch.cat(list(row), dim=2) for row in rows)
        grid = torch.cat([F.pad(line, (0, width - line.shape[2])) for line in lines], dim=1)
        for sink in self._sinks:
            sink.send("image", step, title, (255 * grid).byte().permute(1, 2, 0).numpy())


def _text(metrics: dict[str, float], names: tuple[str, ...]) -> str:
    parts = [_SHOWN[name].format(metrics[name]) for name in names if name in metrics]
    parts += [
        f"{name} {value:.4g}"
        for name, value in metrics.items()
        if not _is_built_in(name) and names != _SHOWN_ON_BAR
    ]
    parts += [f"[{name}: {_text(of_set, names)}]" for name, of_set in named_sets(metrics).items()]
    shots = (name.removeprefix("fewshot_") for name in metrics if name.startswith("fewshot_"))
    return "  ".join([*parts, *(f"{n}-shot {metrics[f'fewshot_{n}']:.2f}%" for n in shots)])


class Meter:
    """Measures training steps. Their results stay on the device until a report needs them."""

    def __init__(
        self,
        spec: RunSpec,
        world: World,
        split: TimeSplit,
        records: Records,
        bad_images: BadImages,
        monitor: Monitor,
    ) -> None:
        self._config = spec.config
        self._world = world
        self.split = split
        self._records = records
        self._bad_images = bad_images
        peak = peak_flops(world.device, in_bf16=spec.layout.precision != "fp32")
        self._peak_flops = world.ranks * peak
        self._schedule = spec.schedule
        self._steps: list[tuple[int, float]] = []  # Each is a step and its learning rate.
        self._results: list[Tensor] = []
        self._names: list[str] = []
        self._flops = {phase.steps: run_flops(phase.config) for phase in spec.schedule.phases}
        self._monitor = monitor
        self._since = time.perf_counter()
        # A short run's curve needs close points. A GPU keeps them until the host reads a loss
        # anyway, and on a CPU nothing has to be waited for.
        every, short = spec.config.log.every, max(1, spec.schedule.total // _LEAST_POINTS)
        self._point_every = every or min(short, _USUAL_INTERVAL)
        self.every = every or (
            _USUAL_INTERVAL if world.device.type == "cuda" else self._point_every
        )

    def add(self, step: int, lr: float, results: dict[str, Tensor]) -> None:
        self._steps.append((step, lr))
        self._names = list(results)
        self._results.append(torch.stack(list(results.values())))
        self._records.progress.advance(step)

    def report(self, only_skipped: bool = False, diagnosis: Mapping[str, float] = {}) -> None:
        """Record the latest step, and any earlier point, skip or spike. All ranks call it."""
        if not self._steps:
            return
        results = torch.stack(self._results)
        dist.all_reduce(results)
        means = (results / self._world.ranks).tolist()  # The host waits for the device here.
        steps, self._steps, self._results = self._steps, [], []
        pace = self._pace(len(steps), self._schedule.phase(steps[-1][0] - 1))
        replaced = self._bad_images.report(steps[-1][0])

        for (step, lr), values in zip(steps, means, strict=True):
            of_step = dict(zip(self._names, values, strict=True))
            is_latest = step == steps[-1][0]
            metrics = {"loss": of_step["loss"], "lr": lr, **of_step, **pace}
            if is_latest:
                metrics.update(diagnosis)
            if not math.isfinite(of_step["grad_norm"]):
                self._records.write(step, {**metrics, "skipped": True})
                self._monitor.note_skip(step)
                continue
            is_spike = self._monitor.note_loss(step, of_step["loss"])
            if is_spike or (is_latest and not only_skipped):
                self._records.write(step, metrics | (replaced if is_latest else {}))
            elif self._schedule.recurs_at(self._point_every, step):
                self._records.write(step, metrics, is_shown=is_latest)
            self._monitor.note_step(step, of_step)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time of a `with` block out of the measured speed."""
        if self._world.device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def _pace(self, steps: int, phase: Phase) -> dict[str, float]:
        """Return the speed of the last `steps`. They are in one phase, as each ends in a report."""
        now = time.perf_counter()
        seconds, self._since = now - self._since, now
        step_ms = 1e3 * seconds / steps
        peak_gib = peak_memory(self._world.device) / 2**30
        local = self.split.take(steps) | {"peak_memory_gib": peak_gib}
        highest = torch.tensor(list(local.values()), dtype=torch.float64)
        dist.all_reduce(highest, dist.ReduceOp.MAX, group=self._world.host_group)
        worst = dict(zip(local, highest.tolist(), strict=True))
        waited = worst["loader_wait_ms"] + worst.get("network_wait_ms", 0)
        images_per_s = steps * self._config.train.batch_size / seconds
        pace = {
            "images_per_s": images_per_s,
            "mfu": images_per_s * self._flops[phase.steps] / self._peak_flops,
            "data_wait": worst["loader_wait_ms"] / step_ms,
            "step_ms": step_ms,
            "kernels_ms": max(0, step_ms - waited),
            **worst,
        }
        self.split.warn_of_limit(pace, steps)
        return pace
