"""From the facts to what would stop or slow a run."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from vitscale.config import Config
from vitscale.doctor.facts import Facts
from vitscale.planning.memory import GIB

Effect = Literal["stops", "slows"]

_USUAL_MICRO_BATCH = 256
_BATCHES_IN_FLIGHT = 3  # for each worker: two made ahead, and one being read
_CPUS_FOR_A_GPU = 4
_SLOW_NETWORK = 5e9  # bytes a second; InfiniBand and NVLink lie above it, and most TCP below


class Finding(NamedTuple):
    effect: Effect
    message: str
    hosts: list[str]


def diagnose(config: Config, ranks: Sequence[Facts], speed: float | None) -> list[Finding]:
    """What several hosts share is told once. Those that stop a run come first."""
    hosts = defaultdict[tuple[Effect, str], dict[str, None]](dict)
    ranks_on = Counter(facts.host for facts in ranks)
    for facts in ranks:
        neighbours = ranks_on[facts.host]
        for found in (
            *(("stops", error) for error in facts.errors),
            *_of_device(facts, neighbours),
            *_of_loader(config, facts, neighbours, len(ranks)),
            *_of_difference(facts, ranks[0]),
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


def _of_device(facts: Facts, neighbours: int) -> Iterator[tuple[Effect, str]]:
    if not facts.on_gpu:
        hint = " There is one: check the driver, torch's build and CUDA_VISIBLE_DEVICES."
        yield (
            "slows",
            "torch sees no GPU, so it trains on the CPU." + hint * bool(facts.gpus_on_host),
        )
    elif neighbours < facts.gpus_on_host:
        yield (
            "slows",
            f"Only {neighbours} of {facts.gpus_on_host} GPUs have a rank. Use a launcher.",
        )
    if facts.precision != "fp32" and not facts.has_bf16:
        yield "slows", f"A {facts.device} only emulates bf16. Use an A100 or later, or fp32."
    if facts.free_bytes < 0.9 * facts.memory_bytes - 2 * GIB:
        yield "stops", "Another process holds GPU memory, and a run plans for all of it. End it."
    if facts.kernel == "math":
        yield "slows", "Attention takes the math kernel. Use bf16, and heads of a width 8n."
    if facts.compiler_lacks:
        yield "stops", f"Compiling needs {facts.compiler_lacks}. Or use --train.compile false."


def _of_loader(
    config: Config, facts: Facts, neighbours: int, ranks: int
) -> Iterator[tuple[Effect, str]]:
    train = config.train
    micro_batch = train.micro_batch_size or min(_USUAL_MICRO_BATCH, -(-train.batch_size // ranks))
    workers = facts.workers * (1 + bool(config.data.val))  # validation has as many again
    images = neighbours * workers * _BATCHES_IN_FLIGHT * micro_batch
    if (needed := images * 3 * math.prod(config.model.input_size)) > facts.free_shared_bytes:
        message = (
            f"The loaders need up to {needed / GIB:.1f} GiB of /dev/shm. Raise it, as Docker's "
            "--shm-size does, or lower data.workers."
        )
        yield "stops", message
    if facts.on_gpu and facts.cpus < _CPUS_FOR_A_GPU:
        yield "slows", f"A GPU has only {facts.cpus} CPUs to decode for it. Ask for 10 or more."


def _of_difference(facts: Facts, first: Facts) -> Iterator[tuple[Effect, str]]:
    for name, version in facts.versions.items():
        if version != first.versions.get(name):
            message = f"{name} is {version}, but {first.versions.get(name)} on {first.host}."
            yield "stops", f"{message} Use one environment on all nodes."
    if facts.device != first.device:
        yield "slows", f"A {facts.device} and a {first.device} go at the slower one's pace."
