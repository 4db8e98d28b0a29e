"""Contenders, each in its own process, that take turns so that a drifting machine favours none."""

import multiprocessing
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch
from harness import OUT_OF_MEMORY, host_is_out_of_memory, kill_tree

Row = dict[str, Any]
Turn = Callable[[], Row]  # it gives `images_per_s`, and anything else that it measures
Prepare = Callable[[], Turn]

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["timm", "torch._inductor.compile_fx", "vitscale.model"])


def alternate(contenders: Sequence[Prepare], rounds: int) -> list[Row]:
    """One warm-up turn each, then `rounds` timed ones, in an order that reverses each round."""
    running: list[_Contender] = []
    try:
        running.extend(map(_Contender, contenders))
        for contender in running:
            contender.await_answer()
        for number in range(1 + rounds):
            for contender in running[:: -1 if number % 2 else 1]:
                contender.take_turn()
        return [contender.row() for contender in running]
    finally:
        for contender in running:
            contender.end()


class _Contender:
    def __init__(self, prepare: Prepare) -> None:
        self._connection, theirs = PROCESSES.Pipe()
        process = PROCESSES.Process(target=_serve, args=(prepare, theirs))
        process.start()
        theirs.close()
        self._process = psutil.Process(process.pid)
        self._turns: list[Row] = []
        self._failure: str | None = None

    def take_turn(self) -> None:
        if not self._failure:
            self._connection.send(None)
            self._turns.append(self.await_answer())

    def await_answer(self) -> Row:
        try:
            while not self._connection.poll(0.2):
                if host_is_out_of_memory():
                    raise MemoryError
            answer = self._connection.recv()
        except MemoryError:
            answer = {"failure": OUT_OF_MEMORY}
        except (EOFError, OSError):
            answer = {"failure": "its process died"}
        if "failure" in answer:
            self._failure = answer["failure"]
            self.end()
        return answer

    def row(self) -> Row:
        if self._failure:
            return {"failure": self._failure}
        return self._turns[-1] | {"images_per_s": [t["images_per_s"] for t in self._turns[1:]]}

    def end(self) -> None:
        kill_tree(self._process)


def _serve(prepare: Prepare, connection: Connection) -> None:
    try:
        turn = prepare()
        connection.send({})
        while True:
            connection.recv()
            connection.send(turn())
    except EOFError:
        pass
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            connection.send({"failure": OUT_OF_MEMORY})
        else:
            traceback.print_exc()
            connection.send({"failure": f"{type(error).__name__}: {error}".splitlines()[0]})
