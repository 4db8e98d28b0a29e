"""The GPU tests, then each lever and the other one-GPU benchmarks, beside compiled timm.

Each result is saved as it comes, and the time limit ends the rest. With no GPU, all of it runs at
toy size on the CPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
from cases import levers, passes
from cases.passes import Variant, Work
from cases.turns import PROCESSES
from harness import ROOT, kill_tree
from report import write_report
from sizes import Model
from speed import PAIR, Suite, open_suite, recomputing

_SECONDS_TO_REPORT = 15
_SHARE_FOR_TESTS = 0.45


class OutOfTime(BaseException):
    """No handler of ordinary errors may swallow it."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.01))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def test_and_compile(suite: Suite, seconds: float) -> bool:
    """Together, as both mostly wait for a compiler. Returns whether the tests passed."""
    log = suite.results.path.with_suffix(".tests.txt")
    workers = min(8, len(os.sched_getaffinity(0)) // 2) if suite.on_gpu else 0
    words = [sys.executable, "-m", "pytest", "tests/gpu", "-v", "-n", str(workers)]
    with log.open("w") as output:
        tests = psutil.Popen(
            [*words, *([] if suite.on_gpu else ["--rehearse"])],
            cwd=ROOT,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    compiling = [PROCESSES.Process(target=_compile, args=case) for case in _compiled_cases(suite)]
    for work in levers.ON_ONE_DEVICE.values() if suite.on_gpu else ():
        cases = ((name, work.settings, suite.scratch) for name in work.levers)
        compiling += [PROCESSES.Process(target=_compile_lever, args=case) for case in cases]
    try:
        with suppress(OutOfTime), within(seconds):
            for process in compiling:
                process.start()
            for model in suite.sizes.models:
                passes.write_weights(suite.work(model), suite.scratch)
            tests.wait()
            for process in compiling:
                process.join()
        passed, finished = tests.poll() == 0, tests.poll() is not None
    finally:
        for process in tests, *(psutil.Process(p.pid) for p in compiling if p.is_alive()):
            kill_tree(process)
    # Kernels that were tuned on a shared GPU are tuned again.
    for tuned in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"):
        tuned.unlink()
    summary = log.read_text().splitlines()[-1].strip("= ") if finished else "out of time"
    suite.results.note(f"The tests in `tests/gpu`: {summary}. `{log.name}` has their output.")
    return passed


def _compiled_cases(suite: Suite) -> Iterator[tuple[Work, Variant]]:
    for model in suite.sizes.models:
        for variant in PAIR:
            yield suite.work(model), variant
            yield suite.work(model, drop_path=True), variant


def _compile(work: Work, variant: Variant) -> None:
    """Two blocks fill the compiler's cache with the graphs that all the blocks share."""
    passes.prepare(replace(work, settings=work.settings | {"model.depth": 2}), variant, None)(
        time.perf_counter
    )


def _compile_lever(name: str, settings: dict[str, object], scratch: Path) -> None:
    levers.prepare(name, settings | {"model.depth": 2}, 1, scratch)(time.perf_counter)


def benchmarks(suite: Suite) -> dict[str, Callable[[], None]]:
    def beside_timm(models: Sequence[Model]) -> Iterator[tuple[str, Callable[[], None]]]:
        for model in models:
            yield model.name, partial(suite.passes, model, PAIR)
            yield f"{model.name} with drop path", partial(suite.drop_path, model, PAIR)

    first, rest = suite.sizes.models[:2], suite.sizes.models[2:]
    return {
        **{f"levers of {work}": partial(suite.levers, work) for work in levers.ON_ONE_DEVICE},
        **dict(beside_timm(first)),
        f"whole steps of {first[-1].name}": partial(suite.overhead, first[-1], rounds=1),
        **dict(beside_timm(rest)),
        "recomputation": partial(suite.passes, first[0], [*PAIR, *recomputing(PAIR)]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8, help="Default: 8.")
    parser.add_argument("--output", type=Path, help="Default: results/speed-DEVICE.json.")
    options = parser.parse_args()
    seconds = 60 * options.minutes
    deadline = psutil.Process().create_time() + seconds - _SECONDS_TO_REPORT

    with open_suite("gpu" if Suite.on_gpu else "toy", options.output) as suite:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(suite.scratch / "compiled")
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # many processes compile at once
        passed, left = test_and_compile(suite, _SHARE_FOR_TESTS * seconds), benchmarks(suite)
        with suppress(OutOfTime), within(deadline - time.time()):
            for name in list(left):
                left[name]()
                del left[name]
        if left:
            suite.results.note(f"Not reached in {options.minutes:g} minutes: {', '.join(left)}.")
        print(f"Wrote {write_report(suite.results.path)}")
    if not passed or suite.results.errors:
        sys.exit("A test or a case failed. The report says which.")


if __name__ == "__main__":
    main()
