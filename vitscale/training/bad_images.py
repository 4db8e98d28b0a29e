"""Naming and counting the samples that can't be decoded, and stopping when they are too many."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import torch
import torch.distributed as dist

from vitscale.data.problems import refuse
from vitscale.data.sample import BadImage
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.vetting import (
    class_without_images,
    too_many_undecodable,
    undecodable_allowed,
)
from vitscale.engine.world import World
from vitscale.errors import UserError
from vitscale.evaluation.evaluators.base import SetEvaluator
from vitscale.store.metrics_file import newest_first, rewind
from vitscale.training.spec import RunSpec

log = logging.getLogger(__name__)

_WARNINGS = 20

Found = tuple[int, int, str]  # It is the step, the sample and the reason.


class BadImages:
    """Counts undecodable samples. Rank 0 lists them in a file, which a resumed run reads."""

    def __init__(self, file: Path, spec: RunSpec, world: World, step: int) -> None:
        self._file = file
        self._spec = spec
        self._world = world
        self._unreported: list[Found] = []
        self._lost = defaultdict[int, set[int]](set)  # It has each class's undecodable samples.
        self._warned: set[tuple[str, int]] = set()
        self._epoch = self._epoch_of(step + 1)
        self._replaced = world.on_first(lambda: self._count_from_file(step))

    def add(self, step: int, bad: Iterable[BadImage]) -> None:
        self._unreported += [(step, image.sample, image.reason) for image in bad]

    def report(self, step: int) -> dict[str, float]:
        """Return this epoch's count as a metric, unless it is 0. All ranks call it."""
        if found := self._gather(self._unreported):
            self._epoch, self._replaced = self._world.on_first(lambda: self._count(found))
        self._unreported = []
        is_current = self._replaced and self._epoch == self._epoch_of(step)
        return {"replaced_samples": self._replaced} if is_current else {}

    def report_validation(self, step: int, evaluator: SetEvaluator) -> None:
        """Record what the evaluator's last pass couldn't decode. All ranks call it."""
        samples, name, bad = evaluator.dataset, evaluator.set_name, evaluator.bad
        split = name if name == "val" else f"val/{name}"
        outcome = f"It {evaluator.undecodable_outcome}."
        if found := self._gather([(step, image.sample, image.reason) for image in bad]):
            self._world.on_first(lambda: self._record(split, samples, found, outcome))
            failures = {sample: reason for _, sample, reason in found}
            self._world.on_first(lambda: refuse(too_many_undecodable(samples, failures)))

    def _gather(self, local: list[Found]) -> list[Found]:
        total = torch.tensor(len(local))
        dist.all_reduce(total, group=self._world.host_group)
        if not total:
            return []
        return sorted(found for ranks in self._world.on_all(lambda: local) for found in ranks)

    def _count(self, found: list[Found]) -> tuple[int, int]:
        train = self._spec.train
        allowed = undecodable_allowed(len(train), train.spec.max_undecodable)
        self._record("train", train, found, "Another sample takes its place.")
        for step, sample, reason in found:
            if self._epoch != self._epoch_of(step):
                self._epoch, self._replaced = self._epoch_of(step), 0
            self._replaced += 1
            if self._replaced > allowed:
                raise UserError(
                    f"{train.undecodable(sample, reason)} That makes {self._replaced:,} of the "
                    f"{len(train):,} samples in this epoch, and data.max_undecodable allows "
                    f"{allowed:,}. {self._file} names them. Fix the images, or raise "
                    "--data.max_undecodable."
                )
            self._refuse_if_last_of_class(sample)
        return self._epoch, self._replaced

    def _refuse_if_last_of_class(self, sample: int) -> None:
        train = self._spec.train
        if train.outputs and (label := train.label(sample)) >= 0:
            self._lost[label].add(sample)
            is_last = len(self._lost[label]) == self._class_sizes[label]
            if is_last and train.spec.max_undecodable != 1:
                refuse([class_without_images(train, label, sample)])

    @cached_property
    def _class_sizes(self) -> list[int]:
        return self._spec.train.class_counts().tolist()

    def _record(self, split: str, samples: Dataset, found: list[Found], outcome: str) -> None:
        with self._file.open("a") as file:
            for step, sample, reason in found:
                problem = samples.undecodable(sample, reason)
                where = {"split": split, "shard": problem.shard, "key": problem.key}
                file.write(json.dumps({"step": step, **where, "reason": reason}) + "\n")
                if len(self._warned) < _WARNINGS and (split, sample) not in self._warned:
                    self._warned.add((split, sample))
                    log.warning("%s %s %s lists them all.", problem, outcome, self._file.name)

    def _count_from_file(self, step: int) -> int:
        if self._file.exists():
            rewind(self._file, step, keep_evaluation=True)
        lines = (line for _, line in newest_first(self._file))
        of_this_epoch = takewhile(lambda line: self._epoch_of(line["step"]) == self._epoch, lines)
        return sum(line.get("split") == "train" for line in of_this_epoch)

    def _epoch_of(self, step: int) -> int:
        return (step - 1) // self._spec.schedule.steps_per_epoch
