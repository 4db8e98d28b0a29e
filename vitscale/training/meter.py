"""Measuring training steps. Results stay on the device until a report needs them."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.config.phases import Phase
from vitscale.engine.world import World
from vitscale.errors import Failure
from vitscale.planning.flops import run_flops
from vitscale.training.bad_images import BadImages
from vitscale.training.devices import peak_flops, peak_memory
from vitscale.training.plan import Plan
from vitscale.training.records import Records
from vitscale.training.time_split import TimeSplit

log = logging.getLogger(__name__)


class Meter:
    def __init__(
        self, plan: Plan, world: World, split: TimeSplit, records: Records, bad_images: BadImages
    ) -> None:
        self._config = plan.config
        self._world = world
        self.split = split
        self._records = records
        self._bad_images = bad_images
        peak = peak_flops(world.device, in_bf16=plan.layout.precision != "fp32")
        self._peak_flops = world.ranks * peak
        self._schedule = plan.schedule
        self._steps: list[tuple[int, float]] = []  # each with its learning rate
        self._results: list[Tensor] = []
        self._skipped_in_a_row = 0
        self._since = time.perf_counter()

    def add(self, step: int, lr: float, loss: Tensor, grad_norm: Tensor) -> None:
        self._steps.append((step, lr))
        self._results.append(torch.stack([loss, grad_norm]))
        self._records.advance(step)

    def report(self, only_skipped: bool = False) -> None:
        """Record the latest step, and any skipped since the last report. All ranks call it."""
        if not self._steps:
            return
        results = torch.stack(self._results)
        dist.all_reduce(results)
        means = (results / self._world.ranks).tolist()  # the host waits for the device here
        steps, self._steps, self._results = self._steps, [], []
        pace = self._pace(len(steps), self._schedule.phase(steps[-1][0] - 1))
        replaced = self._bad_images.report(steps[-1][0])

        for (step, lr), (loss, grad_norm) in zip(steps, means, strict=True):
            metrics = {"loss": loss, "lr": lr, "grad_norm": grad_norm, **pace}
            if not math.isfinite(grad_norm):
                self._records.write(step, {**metrics, "skipped": True})
                self._count_skip(step)
                continue
            self._skipped_in_a_row = 0
            if step == steps[-1][0] and not only_skipped:
                self._records.write(step, metrics | replaced)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep what is not training out of the speed."""
        if self._world.device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def _count_skip(self, step: int) -> None:
        log.warning("Step %d was skipped: its gradient is not finite.", step)
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= self._config.train.max_skipped:
            raise Failure(
                f"The run has diverged: {self._skipped_in_a_row} steps in a row, up to step "
                f"{step}, had non-finite gradients. Branch from an earlier checkpoint with a "
                "lower optim.lr, or start again with a longer train.warmup."
            )

    def _pace(self, steps: int, phase: Phase) -> dict[str, float]:
        """Each phase ends with a report, so all of these steps lie in one."""
        now = time.perf_counter()
        seconds, self._since = now - self._since, now
        step_ms = 1e3 * seconds / steps
        own = self.split.take(steps) | {"peak_memory_gib": peak_memory(self._world.device) / 2**30}
        highest = torch.tensor(list(own.values()), dtype=torch.float64)
        dist.all_reduce(highest, dist.ReduceOp.MAX, group=self._world.host_group)
        worst = dict(zip(own, highest.tolist(), strict=True))
        waited = worst["loader_wait_ms"] + worst.get("network_wait_ms", 0)
        images_per_s = steps * self._config.train.batch_size / seconds
        pace = {
            "images_per_s": images_per_s,
            "mfu": images_per_s * run_flops(phase.config) / self._peak_flops,
            "data_wait": worst["loader_wait_ms"] / step_ms,
            "step_ms": step_ms,
            "kernels_ms": max(0, step_ms - waited),
            **worst,
        }
        self.split.warn_of_limit(pace, steps)
        return pace
