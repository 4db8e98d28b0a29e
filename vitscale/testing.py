"""A check for the authors of plug-ins: the same losses in other layouts, and across a resume."""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from vitscale.config.loading import dotted, last_values, read_layers
from vitscale.config.plugins import registered
from vitscale.runtime.processes import wait_for_ranks
from vitscale.store.run_folder import RunFolder
from vitscale.weights.checkpoint import Checkpoint, checkpoint_path
from vitscale.weights.tensor_files import read_mapped

_STEPS, _STOP = 8, 4
_SAMPLES, _VAL_SAMPLES, _CLASSES = 60, 11, 6
_ROUNDING = 2e-7
_SMALL = {
    "model": {"name": "Ti/8", "image_size": 32, "depth": 2, "width": 32, "heads": 2},
    "model.initialisation": "normal",  # With a zero head, the first gradients would be 0.
    "model.drop_path": 0.25,  # This exposes an objective that doesn't pass its key on.
    "train.batch_size": 12,
    "optim.lr": 3e-3,
}
_FIXED = {
    "train": {"duration": _STEPS, "warmup": 2, "cooldown": 0, "compile": False},
    "log": {"every": 1, "sinks": [], "diagnostics": None},
    "checkpoint": {"every": _STOP, "keep": 2},
    "eval.every": None,
    "data.workers": 0,
}
_TIMINGS = ("images_per_s", "mfu", "data_wait", "peak_memory_gib", "_ms")
_TIMEOUT, _LOG_SHOWN = timedelta(minutes=10), 4000
_LAYOUT_HINT = (
    "Look for a draw that isn't from the key, a term that couples a micro-batch's samples, or a "
    "shard that is taken for a whole tensor."
)
_RESUME_HINT = "Look for state that isn't saved, such as a plain attribute."


def check_plugin(
    recipe: Any = (),
    settings: Mapping[str, Any] | None = None,
    *,
    stages: Sequence[int] = (2, 3),
    tolerance: float = 1e-4,
    **objects: Any,
) -> float:
    """Raise an AssertionError unless a run keeps the promises. It takes what `train` does.

    A small model takes eight steps on one CPU rank. In each ZeRO stage, two ranks must then log the
    same metrics. So must a run that stops there halfway, and resumes on one rank in a new process.
    It returns the largest relative difference.
    """
    small = {} if recipe or objects.get("init") else dict(dotted(_SMALL))
    settings = small | dict(dotted(dict(settings or {}))) | dict(dotted(_FIXED))
    recipes = [recipe] if isinstance(recipe, str | os.PathLike) else recipe
    given = last_values(read_layers(list(map(str, recipes)), settings), "data").get("train")
    if not given and objects.get("dataset") is None:
        objects |= {"dataset": _noise(_SAMPLES), "val_dataset": _noise(_VAL_SAMPLES)}
    with tempfile.TemporaryDirectory(prefix="vitscale-check-") as temporary:
        folder = Path(temporary)

        def call(name: str, ranks: int, stage: int, stop_at: int | None = None) -> dict[str, Any]:
            zero = {"stage": stage}
            if stage == 3:  # Shard even the smallest parameters.
                zero["stage3_param_persistence_threshold"] = 0
            content = {"zero_optimization": zero, "gradient_accumulation_steps": ranks}
            (file := folder / f"{stage}-{ranks}.json").write_text(json.dumps(content))
            layout = {"ds_config": file, "train.micro_batch_size": None, "train.stop_at": stop_at}
            arguments = {"recipe": recipe, "settings": settings | layout, "output": folder / name}
            return arguments | objects

        whole = {stage: f"on 2 ranks in stage {stage}" for stage in stages}
        resumed = {stage: f"after a resume from stage {stage}" for stage in stages}
        first = [call(whole[stage], 2, stage) for stage in stages]
        _launch(2, first + [call(resumed[stage], 2, stage, _STOP) for stage in stages], folder)
        _launch(1, [call(name, 1, 0) for name in (*resumed.values(), "plain")], folder)
        names = *whole.values(), *resumed.values()
        return max(_compare(folder / name, folder / "plain", tolerance) for name in names)


def _noise(count: int) -> list[tuple[np.ndarray, int]]:
    pixels = np.random.default_rng(count).integers(256, size=(count, 40, 40, 3), dtype=np.uint8)
    return [(image, number % _CLASSES) for number, image in enumerate(pixels)]


def _compare(run: Path, plain: Path, tolerance: float) -> float:
    found, expected = (
        list(map(json.loads, RunFolder(each).metrics.read_text().splitlines()))
        for each in (run, plain)
    )
    worst = 0.0
    for line, wanted in zip(found, expected, strict=True):
        if line.get("skipped") or wanted.get("skipped"):
            raise AssertionError(f"The gradients of step {line['step']} are not finite.")
        # Accuracies move in whole samples, which rounding may flip.
        for name in (
            n for n in wanted if not n.endswith((*_TIMINGS, "_top1", "_top5", "_miou", "_accuracy"))
        ):
            value = math.nan if line.get(name) is None else line[name]
            difference = abs(value - (wanted[name] or 0)) / max(abs(wanted[name] or 0), 0.1)
            if not difference <= tolerance:
                raise AssertionError(
                    f"At step {line['step']}, {name} is {value} {run.name}, but {wanted[name]} on "
                    f"1 rank. {_hint(run)}"
                )
            worst = max(worst, difference)
    _compare_weights(run, plain, tolerance)
    return worst


def _compare_weights(run: Path, plain: Path, tolerance: float) -> None:
    """Compare the weights, relative to how far they moved. Losses may hardly show a fault."""

    def kernels(folder: Path, step: int) -> torch.Tensor:
        checkpoint = Checkpoint.open(checkpoint_path(RunFolder(folder).checkpoints, step))
        names = [name for name, shape in checkpoint.header.shapes.items() if len(shape) > 1]
        return torch.cat([read_mapped(checkpoint, "weights", name).flatten() for name in names])

    expected = kernels(plain, _STEPS)
    moved, off = ((expected - kernels(*at)).norm() for at in ((plain, _STOP), (run, _STEPS)))
    if not off <= 100 * tolerance * moved + _ROUNDING * expected.norm():
        raise AssertionError(
            f"The weights {run.name} differ from those on 1 rank, by {off / moved:.0%} of what the "
            f"last {_STEPS - _STOP} steps changed. {_hint(run)}"
        )


def _hint(run: Path) -> str:
    return _RESUME_HINT if "resume" in run.name else _LAYOUT_HINT


def _launch(ranks: int, calls: list[dict[str, Any]], folder: Path) -> None:
    (job := folder / f"{ranks}.pickle").write_bytes(cloudpickle.dumps((registered, calls)))
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), "LOCAL_RANK": "0"}
    with (folder / f"{ranks}.log").open("w+") as log:
        command = sys.executable, "-m", __name__, str(job), str(ranks)
        processes = [
            subprocess.Popen([*command, str(rank)], env=env, stdout=log, stderr=log)
            for rank in range(ranks)
        ]
        if wait_for_ranks(processes):
            log.seek(0)
            raise AssertionError(f"A run on {ranks} ranks has failed:\n{log.read()[-_LOG_SHOWN:]}")


def _run_rank(job: Path, ranks: int, rank: int) -> None:
    from vitscale.api import train

    # `_launch` wrote the file, in a private folder.
    plugins, calls = cloudpickle.loads(job.read_bytes())
    for seam, table in plugins.items():
        registered[seam] |= table
    store = dist.FileStore(str(job.with_suffix(".store")), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
    for call in calls:
        train(**call)
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]), *map(int, sys.argv[2:]))
