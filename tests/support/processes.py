"""Commands in processes of their own."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]
SCRIPT = REPOSITORY / "launch" / "pretrain.py"
TOOLS = Path(sys.executable).parent


def wait_for(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain."
        time.sleep(0.1)
    return result


def processes_with(variable, value):
    """The live processes whose environment has it."""
    found = psutil.process_iter(["environ"])
    return [p for p in found if (p.info["environ"] or {}).get(variable) == value]


def rank_process(processes, rank):
    """Loader workers have their rank's environment, but are younger."""
    ranks = [
        p for p in processes if str(rank) in map(p.info["environ"].get, ("RANK", "SLURM_PROCID"))
    ]
    return min((p for p in ranks if "python" in p.name()), key=lambda p: p.create_time())


def start(*words, log, env=None):
    """Start one of the environment's commands in a process group of its own."""
    with log.open("a") as output:
        return subprocess.Popen(
            [TOOLS / words[0], *map(str, words[1:])],
            env=os.environ | (env or {}),
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def command(*words, cwd=None, env=None, timeout=300):
    """Run one of the environment's commands. stderr is merged into stdout."""
    return subprocess.run(
        [TOOLS / words[0], *map(str, words[1:])],
        cwd=cwd,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )


def limit_file_size(most):
    """As `ulimit -f` does."""
    sys.dont_write_bytecode = True  # or an import would leave a .pyc that is cut short
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
