"""Take one measurement on the null GPU. `measure` starts a process that runs this file."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import nullcontext
from typing import Any

_RESULT = "null GPU result: "


def measure(kind: str, ranks: int, **arguments: Any) -> dict[str, Any]:
    """Run `of_KIND(**arguments)` as rank 0 of `ranks`, and return its figures and its log."""
    from . import environment

    done = subprocess.run(
        [sys.executable, "-P", __file__, kind, json.dumps(arguments)],
        env=os.environ | environment(ranks),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    log, found, result = done.stdout.rpartition(_RESULT)
    if not found:
        raise RuntimeError(f"The measurement ended with status {done.returncode}:\n{done.stdout}")
    return json.loads(result.splitlines()[0]) | {"log": log}


def of_engine(
    recipe: str, settings: dict[str, Any], library: str = "vitscale", steps: int = 20
) -> None:
    """Measure the host's time, the counts and the roofline of a step on ready batches."""
    import torch

    from benchmarks.internals import build_objective
    from benchmarks.speed.engine_step import STEPS, configure, idle_in_graphs
    from null_gpu import fakes, roofline
    from vitscale.engine.world import join_world

    config = configure(recipe, settings)
    if config.optim.name == "muon":
        fakes.give_others_their_shards()
    with torch.device("meta"):
        parameters = sum(p.numel() for p in build_objective(config).parameters())
    step = STEPS[library](config, join_world())
    if config.objective.name == "eomt":
        from benchmarks.cases.plain_eomt import matching_as_if
        from benchmarks.peers import CLASSES_IN_A_CROP

        step = matching_as_if(CLASSES_IN_A_CROP)(step)
    torch.autograd.set_multithreading_enabled(False)  # One thread's clock then sees all the work.
    first = 11 if library == "timm" else 4  # DDP times its first ten steps, and waits for that.
    with fakes.copying_small_tensors() if library == "timm" else nullcontext():
        for number in range(first):
            step(number)
    torch.cuda.reset_peak_memory_stats()
    before, seconds = fakes.counts(), []
    for number in range(first, first + steps):
        began = time.thread_time()
        step(number)
        seconds.append(time.thread_time() - began)
    result = _per_step(before, fakes.counts(), steps) | {
        "host_ms": 1e3 * statistics.median(seconds),
        "peak_bytes": torch.cuda.max_memory_allocated() + idle_in_graphs(),
        "parameters": parameters,
    }
    with roofline.recording() as kernels:
        step(first + steps)
    by_kind: Counter[str] = Counter()
    by_name: Counter[str] = Counter()
    for kernel in kernels:
        by_kind[kernel.kind] += 1e3 * kernel.seconds
        by_name[kernel.name] += 1e3 * kernel.seconds
    _finish(result | {"roofline_ms": by_kind.total(), "kinds_ms": by_kind, "kernels_ms": by_name})


def of_head(recipe: str, settings: dict[str, Any], library: str) -> None:
    """Measure the peak memory and the roofline of a segmentation head and its loss alone."""
    import torch

    from benchmarks.speed.engine_step import configure, head_pass
    from null_gpu import roofline

    run = head_pass(configure(recipe, settings), library, torch.device("cuda"))
    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with roofline.recording() as kernels:
        run()
    by_name: Counter[str] = Counter()
    for kernel in kernels:
        by_name[kernel.name] += 1e3 * kernel.seconds
    peak = torch.cuda.max_memory_allocated() - before
    _finish({"peak_bytes": peak, "roofline_ms": by_name.total(), "kernels_ms": by_name})


def of_run(flags: list[str], first: int = 20, last: int = 60) -> None:
    """Measure the CPU time and counts of `vitscale pretrain`, from update `first` to `last`."""
    from null_gpu import fakes
    from vitscale.cli import main
    from vitscale.engine.engine import Engine

    update, marks = Engine.update, []

    def marking(engine: Engine, lr: float) -> Any:
        marks.append((time.process_time(), fakes.counts() if len(marks) + 1 == first else None))
        if len(marks) == last:
            (began, before), steps = marks[first - 1], last - first
            host = {"host_ms": 1e3 * (marks[-1][0] - began) / steps}
            _finish(_per_step(before, fakes.counts(), steps) | host)
        return update(engine, lr)

    Engine.update = marking
    main(["pretrain", *flags, "--train.duration", "1000", "--eval.every", "null"])


def of_input(recipe: str, settings: dict[str, Any], steps: int = 20) -> None:
    """Measure the work that turns a worker's micro-batch into the model's input."""
    import torch
    from torch.utils.data._utils.pin_memory import pin_memory

    from benchmarks.internals import train_batches
    from benchmarks.speed.engine_step import configure
    from null_gpu import fakes, roofline
    from vitscale.config.layout import derive_layout
    from vitscale.data.pipeline.device import device_batches

    config = configure(recipe, settings)
    on_device = derive_layout(config, 1, on_gpu=True).augments_on_device
    batches = train_batches(config, on_device)
    made = itertools.cycle([pin_memory(batches[number]) for number in range(4)])
    inputs = device_batches(made, config.data, torch.device("cuda"), batches.stages, True)
    next(inputs)
    before, began = fakes.counts(), time.thread_time()
    for _ in range(steps):
        next(inputs)
    result = {"host_ms": 1e3 * (time.thread_time() - began) / steps}
    result |= _per_step(before, fakes.counts(), steps)
    with roofline.recording() as kernels:
        next(inputs)
    _finish(result | {"roofline_ms": 1e3 * sum(kernel.seconds for kernel in kernels)})


def _per_step(before: Counter[str], after: Counter[str], steps: int) -> dict[str, Any]:
    in_all = {f"{name}_in_all": after[name] for name in ("compiled_graphs", "captured", "escaped")}
    return {name: (after[name] - before[name]) / steps for name in after} | in_all


def _finish(result: dict[str, Any]) -> None:
    print(f"\n{_RESULT}{json.dumps(result)}", flush=True)
    os._exit(0)  # A normal exit would save a checkpoint, with ranks that aren't there.


if __name__ == "__main__":
    globals()[f"of_{sys.argv[1]}"](**json.loads(sys.argv[2]))
