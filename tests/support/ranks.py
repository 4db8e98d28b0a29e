"""Real ranks in fresh processes. They fork from a server that has imported everything."""

import multiprocessing
import os
import signal
import socket
import traceback
from contextlib import suppress
from itertools import cycle, islice
from multiprocessing.connection import wait

import cloudpickle
import torch

from vitscale.errors import Failure

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])

# Each process has its own, below those that the kernel may give to another socket at any time.
_PORTS = range(10_000 + os.getpid() % 100, 30_000, 100)
_IN_TURN = cycle(_PORTS)


def free_port():
    for port in islice(_IN_TURN, len(_PORTS)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")


def run_ranks(ranks, function, *args, accelerator="cpu"):
    """Each rank's `function(*args)`. The first rank to fail ends all, and its error is raised."""
    # The server's DeepSpeed has settled on the CPU.
    context = _CONTEXT if accelerator == "cpu" else multiprocessing.get_context("spawn")
    env = os.environ | {
        "DS_ACCELERATOR": accelerator,
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    env |= {"CUDA_VISIBLE_DEVICES": ""} if accelerator == "cpu" else {}
    call = cloudpickle.dumps((function, args))
    processes, waiting, results = [], {}, [None] * ranks
    try:
        for rank in range(ranks):
            receiver, sender = context.Pipe(duplex=False)
            rank_env = env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            if accelerator == "cuda" and ranks > torch.cuda.device_count():
                # NCCL lets ranks share a GPU if it takes them for different hosts.
                rank_env |= {"LOCAL_RANK": "0", "NCCL_HOSTID": f"host-{rank}"}
            processes.append(context.Process(target=_rank, args=(rank_env, call, sender)))
            processes[-1].start()
            sender.close()
            waiting[receiver] = rank
        while waiting:
            for receiver in wait(list(waiting)):
                error, results[waiting.pop(receiver)] = cloudpickle.loads(receiver.recv_bytes())
                if error:
                    raise error
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


def _rank(env, call, sender):
    os.environ.clear()
    os.environ.update(env)
    torch.set_num_threads(1)  # the same bits, whatever the machine
    function, args = cloudpickle.loads(call)
    try:
        outcome = None, function(*args)
    except Failure as failure:
        outcome = failure, None
    except BaseException:
        outcome = RuntimeError(f"Rank {env['RANK']}: {traceback.format_exc()}"), None
    sender.send_bytes(cloudpickle.dumps(outcome))
    signal.pause()  # its connections stay up until all ranks are done
