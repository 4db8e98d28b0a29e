"""Run the GPU tests, time the step with each lever beside compiled timm, then time whole runs.

Each result is saved as it comes, and the time limit ends the rest. With no GPU, all of it runs at
toy size on the CPU.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.harness import ROOT, kill_tree
from benchmarks.report import write_report
from benchmarks.speed.levers import WORKS
from benchmarks.speed.suite import Suite, open_suite

_SECONDS_TO_REPORT = 10
_WHOLE_RUNS = "deit3/h14, 256", "vit/b16, no dropout, 256"


class OutOfTime(BaseException):
    """The time limit has passed. It is no Exception, so no handler of errors swallows it."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Raise OutOfTime in the body once `seconds` have passed."""

    def give_up(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.01))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run_tests(suite: Suite) -> None:
    """Run tests/gpu, and save pytest's summary. The log is kept only if a test failed."""
    log = suite.results.path.with_suffix(".tests.txt")
    words = [sys.executable, "-m", "pytest", "tests/gpu", "-v"]
    workers = min(16, len(os.sched_getaffinity(0)))
    words += ["-n", str(workers), "--dist", "worksteal"] if suite.on_gpu else ["--rehearse"]
    with log.open("w") as output:
        tests = psutil.Popen(words, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
    try:
        has_failed = tests.wait()
    finally:
        kill_tree(tests)
    summary = log.read_text().splitlines()[-1].strip("= ")
    outcome = {"summary": summary} | ({"failure": f"See {log}."} if has_failed else {})
    suite.results.add("tests", "tests/gpu", [outcome])
    if not has_failed:
        log.unlink()


def measure(suite: Suite, parts: list[str]) -> Iterator[str]:
    """Measure the parts, and yield each one's name once it is saved."""
    # Tests and levers compile in many processes at once. A whole run has the machine to itself.
    with patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1"):
        if "tests" in parts:
            run_tests(suite)
            yield "tests"
        for work in suite.levers([work for work in WORKS if f"steps of {work}" in parts]):
            yield f"steps of {work}"
    for work in _WHOLE_RUNS:
        if f"run of {work}" in parts:
            suite.whole_run(work)
            yield f"run of {work}"


def gpu_report(minutes: float, only: str, output: Path | None) -> None:
    deadline = psutil.Process().create_time() + 60 * minutes - _SECONDS_TO_REPORT
    parts = ["tests", *(f"steps of {w}" for w in WORKS), *(f"run of {w}" for w in _WHOLE_RUNS)]
    left = [part for part in parts if re.search(only, part)]

    with open_suite("gpu" if Suite.on_gpu else "toy", output) as suite:
        with suppress(OutOfTime), within(deadline - time.time()):
            for part in measure(suite, list(left)):
                left.remove(part)
        for process in psutil.Process().children():
            kill_tree(process)
        if left:
            suite.results.note(f"Not reached in {minutes:g} minutes: {'; '.join(left)}.")
        print(f"Wrote {write_report(suite.results.path)}")
    if suite.results.errors:
        sys.exit("A test or a case failed. The report says which.")
