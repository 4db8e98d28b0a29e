"""How long a step takes: the longest of its kernels, the host, the network and the loader."""

from dataclasses import dataclass
from typing import Literal, get_args

from vitscale.planning.flops import run_flops
from vitscale.planning.hardware import Cluster
from vitscale.planning.loader import images_per_core
from vitscale.planning.parameters import trained_parameters
from vitscale.planning.roofline import roofline_seconds
from vitscale.planning.traffic import collectives, exchanged_bytes
from vitscale.planning.workload import Workload

Limit = Literal["kernels", "host", "network", "loader"]

# Measured on the null GPU, in ms of one core of an AMD EPYC.
_HOST_PER_BLOCK = {"graphs": 0.3, "compiled": 1.15, "eager": 2.3}
_HOST_PER_GATHERED_BLOCK = 2.1
_HOST_PER_MICRO_STEP, _HOST_PER_UPDATE = 3, 3  # the engine's
_HOST_PER_BATCH = 7  # the loop's, with pinning, copying and mixing

# Estimates, which no GPU has confirmed.
_OF_THE_ROOFLINE = 0.8
_REAL_DRIVER = 1.12  # about 4 microseconds more for each launch
_OF_THE_LINK, _HOP_SECONDS = 0.7, 2e-6
_OFFLOADED_PARAMETERS_PER_SECOND = 1e9  # copied to the host, stepped there and copied back


@dataclass(frozen=True)
class StepTime:
    """In milliseconds."""

    kernels: float
    host: float
    network: float
    loader: float
    exposed: float  # of the network's time, during which no kernel can run

    @property
    def on_gpu(self) -> float:
        return self.kernels + self.exposed

    @property
    def step(self) -> float:
        return max(self.on_gpu, self.host, self.loader)

    @property
    def limit(self) -> Limit:
        if self.on_gpu < self.step:
            return "host" if self.host >= self.loader else "loader"
        return "kernels" if self.kernels >= self.network else "network"

    def __str__(self) -> str:
        parts = ", ".join(f"{n} {getattr(self, n):,.0f}" for n in get_args(Limit))
        return f"{self.step:,.0f} ms, limited by the {self.limit} ({parts})"


def predict_step(workload: Workload, cluster: Cluster, image_bytes: float) -> StepTime:
    layout, gpu = workload.layout, cluster.gpu
    if cluster.utilisation:
        kernels = layout.share * run_flops(workload.config) / gpu.bf16_peak / cluster.utilisation
    else:
        kernels = roofline_seconds(workload, gpu) / _OF_THE_ROOFLINE
    network = _network_seconds(workload, cluster)
    exposed = _exposed_seconds(workload, kernels, network)
    host = _REAL_DRIVER * (engine_host_ms(workload) + _HOST_PER_BATCH * layout.accumulation) / 1e3
    if workload.offloads("optimizer"):  # it begins once the GPU is done, and the GPU waits for it
        offloaded = workload.held_parameters / _OFFLOADED_PARAMETERS_PER_SECOND
        host = max(host, kernels + exposed) + offloaded
    workers = max(1, cluster.cpus_per_gpu - 1)  # one core drives the GPU
    workers = min(workers, workload.config.data.workers or workers)
    loader = layout.share / workers / images_per_core(workload, image_bytes)
    return StepTime(*(1e3 * seconds for seconds in (kernels, host, network, loader, exposed)))


def engine_host_ms(workload: Workload) -> float:
    """As the null GPU would measure it."""
    layout, model = workload.layout, workload.model
    mode = "graphs" if layout.cuda_graphs else "compiled" if layout.compiles else "eager"
    blocks = model.depth + (workload.decoder.model.depth if workload.decoder else 0)
    units = sum(model.resnet_stages)  # always eager
    micro_step = _HOST_PER_MICRO_STEP + units * _HOST_PER_BLOCK["eager"]
    micro_step += blocks * _HOST_PER_BLOCK[mode] * (1.4 if layout.fp8 and mode != "graphs" else 1)
    micro_step += (blocks + units) * _HOST_PER_GATHERED_BLOCK * (layout.stage == 3)
    return layout.accumulation * micro_step + _HOST_PER_UPDATE


def _network_seconds(workload: Workload, cluster: Cluster) -> float:
    """NCCL lays a ring through each adapter, so between nodes all of them carry a rank's bytes."""
    ranks, link = workload.layout.ranks, cluster.gpu.link
    if ranks > cluster.gpus_per_node:
        link = min(link, cluster.network_gbps * 1e9 / 8)
    hops = collectives(workload) * (ranks - 1)
    return exchanged_bytes(workload) / (link * _OF_THE_LINK) + hops * _HOP_SECONDS


def _exposed_seconds(workload: Workload, kernels: float, network: float) -> float:
    layout = workload.layout
    if not layout.overlaps:
        return network
    # The first flat is gathered before any kernel, and the last is reduced after all of them.
    at_the_ends = min(1, workload.flat_size / trained_parameters(workload.config))
    if layout.stage < 3 and not layout.scatters:  # DeepSpeed's own gather overlaps nothing
        at_the_ends = max(at_the_ends, 1 / 3)
    if layout.stage == 1:  # it reduces in the last micro-step alone
        return max(network * at_the_ends, network - kernels / layout.accumulation)
    return max(network * at_the_ends / layout.accumulation, network - kernels)
