"""Time contenders in turns, each in its own process, so that a drifting machine favours none."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from benchmarks.harness import OUT_OF_MEMORY, Row, host_is_out_of_memory, kill_tree
from vitscale.errors import is_out_of_memory

Clock = Callable[[], float]  # It counts seconds, and stands still while its process is stopped.
Turn = Callable[[Clock], Row]  # It returns `images_per_s`, and anything else that it measures.
Prepare = Callable[[], Turn]  # It runs once, in the contender's process.

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["timm", "torch._inductor.compile_fx", "vitscale.model"])

_SLICE_SECONDS = 0.1
_MOST_AT_ONCE = 10  # Each contender takes up to 7 GiB of a GPU while it prepares.


def alternate(contenders: Sequence[Prepare], rounds: int, in_slices: bool = False) -> list[Row]:
    """Return each contender's row, from one warm-up turn and `rounds` timed ones.

    The order reverses each round. A shared machine's speed also changes within a long turn, so
    with `in_slices` the turns of a round are interleaved: one process runs briefly while the
    others are stopped.
    """
    running: list[_Contender] = []
    try:
        running.extend(map(_Contender, contenders))
        for contender in running:
            contender.await_answer()
        for number in range(1 + rounds):
            order = running[:: -1 if number % 2 else 1]
            if in_slices and number:
                _share_the_machine(order)
                continue
            for contender in order:
                contender.begin_turn()
                contender.await_answer()
        return [contender.row() for contender in running]
    finally:
        for contender in running:
            contender.end()


def one_at_a_time(contenders: Sequence[Prepare], rounds: int) -> Iterator[Row]:
    """Yield the row of each contender, which has the device to itself for all its turns.

    Use it when they don't fit on a GPU together. They still prepare together, on a core each.
    """
    at_once = min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)))
    for first in range(0, len(contenders), at_once):
        running: list[_Contender] = []
        try:
            running.extend(map(_Contender, contenders[first : first + at_once]))
            for contender in running:
                contender.await_answer()
            for contender in running:
                for _ in range(1 + rounds):
                    contender.begin_turn()
                    contender.await_answer()
                contender.end()
                yield contender.row()
        finally:
            for contender in running:
                contender.end()


def _share_the_machine(contenders: "list[_Contender]") -> None:
    """Run a round in slices, which are sized so that all turns end at about the same time."""
    unfinished = [contender for contender in contenders if contender.rate]
    slowest = min((contender.rate for contender in unfinished), default=0)
    slices = {contender: _SLICE_SECONDS * slowest / contender.rate for contender in unfinished}
    for contender in unfinished:
        contender.stop()
        contender.begin_turn()
    while unfinished:
        unfinished = [c for c in unfinished if not c.run_for(slices[c])]


class _Contender:
    """The parent's handle on one contender's process."""

    def __init__(self, prepare: Prepare) -> None:
        self._connection, child_end = PROCESSES.Pipe()
        self._seconds_stopped, self._stopped_at = PROCESSES.RawValue("d"), 0.0
        arguments = prepare, child_end, self._seconds_stopped
        process = PROCESSES.Process(target=_serve, args=arguments)
        process.start()
        child_end.close()
        self._process = psutil.Process(process.pid)
        self._turns: list[Row] = []
        self._failure: str | None = None

    @property
    def rate(self) -> float:
        return 0 if self._failure else self._turns[-1]["images_per_s"]

    def begin_turn(self) -> None:
        if not self._failure:
            self._connection.send(None)

    def await_answer(self) -> None:
        while not (self._failure or self._has_answered(within=0.2)):
            pass

    def stop(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.suspend()
        self._stopped_at = time.perf_counter()

    def run_for(self, seconds: float) -> bool:
        """Let the process run for one slice, and return whether its turn is over."""
        self._seconds_stopped.value += time.perf_counter() - self._stopped_at
        with suppress(psutil.NoSuchProcess):
            self._process.resume()
        is_over = self._has_answered(within=seconds)
        if not is_over:
            self.stop()
        return is_over

    def _has_answered(self, within: float) -> bool:
        try:
            if self._connection.poll(within):
                answer = self._connection.recv()
            elif host_is_out_of_memory():
                answer = {"failure": OUT_OF_MEMORY}
            else:
                return False
        except (EOFError, OSError):
            answer = {"failure": "its process died"}
        if "failure" in answer:
            self._failure = answer["failure"]
            self.end()
        elif answer:
            self._turns.append(answer)
        return True

    def row(self) -> Row:
        if self._failure:
            return {"failure": self._failure}
        return self._turns[-1] | {"images_per_s": [t["images_per_s"] for t in self._turns[1:]]}

    def end(self) -> None:
        kill_tree(self._process)


def _serve(prepare: Prepare, connection: Connection, seconds_stopped: Any) -> None:
    """In a contender's process: prepare, and then take a turn whenever the parent asks."""
    try:
        turn = prepare()
        connection.send({})
        while True:
            connection.recv()
            connection.send(turn(lambda: time.perf_counter() - seconds_stopped.value))
    except EOFError:
        pass
    except Exception as error:
        if is_out_of_memory(error):
            connection.send({"failure": OUT_OF_MEMORY})
        else:
            traceback.print_exc()
            connection.send({"failure": f"{type(error).__name__}: {error}".splitlines()[0]})
