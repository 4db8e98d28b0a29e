"""Inspects each rank's machine, and finds what would stop or slow a run."""

import math
import os
import platform
import re
import shutil
import socket
import statistics
import sysconfig
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

import vitscale
from vitscale.config import Config
from vitscale.config.layout import precision_of
from vitscale.data.pipeline.loader import default_workers
from vitscale.data.sources.index import index_folder
from vitscale.engine.world import World
from vitscale.errors import Failure, UserError
from vitscale.model.sdpa import kernel_in_use
from vitscale.planning.hardware import GIB
from vitscale.runtime.launcher import cpus_per_rank
from vitscale.training.devices import device_name, total_memory
from vitscale.training.trial import run_trial

_PACKAGES = ("torch", "deepspeed", "timm", "pillow", "submitit")


@dataclass(frozen=True)
class Facts:
    """The software and hardware that one rank sees."""

    host: str
    versions: dict[str, str]
    device: str
    on_gpu: bool
    gpus_on_host: int  # The driver's count, whether or not torch can use them.
    memory_bytes: int
    free_bytes: int
    precision: str
    has_bf16: bool
    kernel: str | None  # The attention kernel. None for a ResNet, or after an error.
    cpus: int
    workers: int
    free_shared_bytes: int
    compiler_lacks: str | None  # What torch.compile needs and doesn't find.
    errors: list[str]  # The errors that a run would meet.


def gather_facts(config: Config, device: torch.device) -> Facts:
    on_gpu, errors, kernel = device.type == "cuda", [], None
    precision = precision_of(config.ds_config, on_gpu)
    try:
        if not config.model.is_resnet:
            kernel = kernel_in_use(config.model, device, precision)
    except UserError as error:
        errors.append(str(error))
    try:
        tempfile.TemporaryFile(dir=index_folder()).close()
    except (UserError, OSError) as error:
        errors.append(f"The index can't be cached (see VITSCALE_CACHE): {error}")
    return Facts(
        host=socket.gethostname(),
        versions=_versions(on_gpu),
        device=device_name(device),
        on_gpu=on_gpu,
        gpus_on_host=torch.cuda.device_count() or len(list(Path("/dev").glob("nvidia[0-9]*"))),
        memory_bytes=total_memory(device),
        free_bytes=torch.cuda.mem_get_info(device)[0] if on_gpu else total_memory(device),
        precision=precision,
        has_bf16=not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False),
        kernel=kernel,
        cpus=cpus_per_rank(),
        workers=default_workers(device) if config.data.workers is None else config.data.workers,
        free_shared_bytes=shutil.disk_usage("/dev/shm").free,
        compiler_lacks=_compiler_lacks(on_gpu) if config.train.compiles(on_gpu) else None,
        errors=errors,
    )


def _versions(on_gpu: bool) -> dict[str, str]:
    versions = {"vitscale": vitscale.__version__, "python": platform.python_version()}
    versions |= {package: metadata.version(package) for package in _PACKAGES}
    if on_gpu:
        versions["cuda"] = str(torch.version.cuda)
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


def _compiler_lacks(on_gpu: bool) -> str | None:
    """Name what torch.compile lacks here, if anything. It needs C on a GPU, and C++ on a CPU."""
    variable, usual = ("CC", ["gcc", "clang"]) if on_gpu else ("CXX", ["g++"])
    names = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, names)):
        return f"the compiler {names[0]}"
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return None if headers.exists() else f"Python's headers ({headers})"


_ALL_REDUCE_ROUNDS = 5


def all_reduce_speed(world: World) -> float | None:
    """Measure the bytes a second that each rank sends, which nccl-tests calls bus bandwidth."""
    if world.ranks == 1:
        return None
    bucket = torch.zeros(2**26 if world.device.type == "cuda" else 2**22, device=world.device)
    seconds = []
    for _ in range(1 + _ALL_REDUCE_ROUNDS):  # The first round opens the connections.
        start = time.perf_counter()
        dist.all_reduce(bucket)
        bucket[0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * (world.ranks - 1) / world.ranks * bucket.nbytes / statistics.median(seconds[1:])


Effect = Literal["stops", "slows"]

_USUAL_MICRO_BATCH = 256
_BATCHES_IN_FLIGHT = 3  # Each worker has two prefetched, and one being read.
_CPUS_FOR_A_GPU = 4
_SLOW_NETWORK = 5e9  # Bytes a second. InfiniBand and NVLink are faster, and most TCP is slower.


class Finding(NamedTuple):
    """A problem that stops or slows a run, and the hosts that have it."""

    effect: Effect
    message: str
    hosts: list[str]


def diagnose(config: Config, ranks: Sequence[Facts], speed: float | None) -> list[Finding]:
    """Return each problem once, with all of its hosts. Problems that stop a run come first."""
    hosts = defaultdict[tuple[Effect, str], dict[str, None]](dict)
    ranks_on = Counter(facts.host for facts in ranks)
    for facts in ranks:
        local_ranks = ranks_on[facts.host]
        for found in (
            *(("stops", error) for error in facts.errors),
            *_device_findings(facts, local_ranks),
            *_loader_findings(config, facts, local_ranks, len(ranks)),
            *_mismatch_findings(facts, ranks[0]),
        ):
            hosts[found][facts.host] = None
    findings = [Finding(*found, list(names)) for found, names in hosts.items()]
    if speed and ranks[0].on_gpu and speed < _SLOW_NETWORK:
        message = (
            "The all-reduce is slow for GPUs, so NCCL may be using TCP. NCCL_DEBUG=INFO shows "
            "its transport, and `vitscale plan` the bytes of a step."
        )
        findings.append(Finding("slows", message, list(ranks_on)))
    return sorted(findings, key=lambda finding: finding.effect != "stops")


def try_training(
    config: Config, world: World, ranks: Sequence[Facts]
) -> tuple[str | None, list[Finding]]:
    """Run a trial on all ranks. Return the code path that passes the self-checks, and findings."""
    hosts = list(dict.fromkeys(facts.host for facts in ranks))

    def finding(effect: Effect, message: str) -> Finding:
        rank = re.search(r"On rank (\d+)", message)
        return Finding(effect, message, [ranks[int(rank[1])].host] if rank else hosts)

    try:
        path, fallbacks = run_trial(config, world)
    except Failure as failure:
        return None, [finding("stops", str(failure))]
    return path, [finding("slows", fallback.in_words) for fallback in fallbacks]


def _device_findings(facts: Facts, local_ranks: int) -> Iterator[tuple[Effect, str]]:
    if not facts.on_gpu:
        message = "torch sees no GPU, so it trains on the CPU."
        if facts.gpus_on_host:
            message += " There is one: check the driver, torch's build and CUDA_VISIBLE_DEVICES."
        yield "slows", message
    elif local_ranks < facts.gpus_on_host:
        message = f"Only {local_ranks} of {facts.gpus_on_host} GPUs have a rank. Use a launcher."
        yield "slows", message
    if facts.precision != "fp32" and not facts.has_bf16:
        yield "slows", f"A {facts.device} only emulates bf16. Use an A100 or later, or fp32."
    if facts.free_bytes < 0.9 * facts.memory_bytes - 2 * GIB:
        yield "stops", "Another process holds GPU memory, and a run plans for all of it. End it."
    if facts.kernel == "math":
        yield "slows", "Attention takes the math kernel. Use bf16, and a head width divisible by 8."
    if facts.compiler_lacks:
        yield "stops", f"Compiling needs {facts.compiler_lacks}. Or use --train.compile false."


def _loader_findings(
    config: Config, facts: Facts, local_ranks: int, ranks: int
) -> Iterator[tuple[Effect, str]]:
    train = config.train
    batch_per_rank = math.ceil(train.batch_size / ranks)
    micro_batch = train.micro_batch_size or min(_USUAL_MICRO_BATCH, batch_per_rank)
    workers = 2 * facts.workers if config.data.val else facts.workers  # Validation has its own.
    images = local_ranks * workers * _BATCHES_IN_FLIGHT * micro_batch
    if (needed := images * 3 * math.prod(config.model.input_size)) > facts.free_shared_bytes:
        message = (
            f"The loaders need up to {needed / GIB:.1f} GiB of /dev/shm. Raise it, as Docker's "
            "--shm-size does, or lower data.workers."
        )
        yield "stops", message
    if facts.on_gpu and facts.cpus < _CPUS_FOR_A_GPU:
        yield "slows", f"A GPU has only {facts.cpus} CPUs to decode for it. Ask for 10 or more."


def _mismatch_findings(facts: Facts, first: Facts) -> Iterator[tuple[Effect, str]]:
    for name, version in facts.versions.items():
        if version != first.versions.get(name):
            message = f"{name} is {version}, but {first.versions.get(name)} on {first.host}."
            yield "stops", f"{message} Use one environment on all nodes."
    if facts.device != first.device:
        yield "slows", f"A {facts.device} and a {first.device} go at the slower one's pace."
