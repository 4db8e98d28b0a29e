"""Ranks on null GPUs. Starting one takes seconds, so they serve many tests."""

import gc
import os
import subprocess
import sys
import traceback
from contextlib import ExitStack
from multiprocessing.connection import Connection, Pipe, wait
from unittest.mock import patch

import cloudpickle

from benchmarks import null_gpu
from tests.support.processes import REPOSITORY
from tests.support.ranks import free_port
from tests.support.runs import randomise_heads
from vitscale.config.plugins import registered
from vitscale.errors import Failure
from vitscale.runtime.console import show_log
from vitscale.training.loop import pretrain


class Race(AssertionError):
    pass


class NullGpus:
    def __init__(self, ranks, only_counts=False):
        """They are real ranks that compute, or else rank 0 alone."""
        self._fake_ranks, ranks = (ranks, 1) if only_counts else (None, ranks)
        self._ranks, self._processes, self._connections = ranks, [], []

    def run(self, function, *args):
        """Return each rank's `function(*args)`. A race on any rank is an error."""
        if not self._processes:
            self._start()
        for connection in self._connections:
            connection.send_bytes(cloudpickle.dumps((function, args)))
        outcomes = {}
        while waiting := [each for each in self._connections if each not in outcomes]:
            for connection in wait(waiting):
                error, *outcomes[connection] = cloudpickle.loads(connection.recv_bytes())
                if error:  # The others may be waiting for this rank.
                    self.close()
                    raise error
        results, races = zip(*map(outcomes.get, self._connections), strict=True)
        if any(races):
            raise Race("\n".join(sorted(set().union(*races))))
        return list(results)

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        self._processes, self._connections = [], []

    def _start(self):
        env = os.environ | null_gpu.environment(self._fake_ranks) | {"WORLD_SIZE": str(self._ranks)}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        for rank in range(self._ranks):
            ours, theirs = Pipe()
            words = [sys.executable, "-m", __name__, str(theirs.fileno())]
            options = {"cwd": REPOSITORY, "pass_fds": [theirs.fileno()]}
            self._processes.append(
                subprocess.Popen(words, env=env | {"RANK": str(rank)}, **options)
            )
            self._connections.append(ours)
            theirs.close()


def train_on(gpus, config, *patches):
    """Return the run folder. Each of `patches` gives a context manager, which the ranks enter."""
    return gpus.run(_train, config, patches)[0]


def _train(config, patches):
    show_log()
    with ExitStack() as stack:
        stack.enter_context(patch.dict(registered["objective.name"]))
        randomise_heads()
        for each in patches:
            stack.enter_context(each())
        return pretrain(config).folder


def _serve(connection):
    from null_gpu.fakes import races

    gc.set_threshold(50_000)  # Compiling makes many objects, and little garbage.
    while True:
        function, args = cloudpickle.loads(connection.recv_bytes())
        try:
            outcome = None, function(*args)
        except Failure as failure:
            outcome = failure, None
        except Exception:
            outcome = RuntimeError(f"Rank {os.environ['RANK']}: {traceback.format_exc()}"), None
        connection.send_bytes(cloudpickle.dumps((*outcome, set(races))))
        races.clear()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
