"""What ranks send each other."""

from vitscale.planning.parameters import run_parameters, trained_parameters
from vitscale.planning.workload import Workload


def exchanged_bytes(workload: Workload) -> int:
    """What each rank sends in one step, on a ring. It receives as much."""
    layout, config = workload.layout, workload.config
    gradients = trained_parameters(config) * workload.wire_bytes
    weights = workload.bytes_of_weights(trained_parameters(config))
    all_weights = workload.bytes_of_weights(run_parameters(config))
    reduced = gradients * (1 if layout.scatters else 2)  # an all-reduce is two rounds
    by_stage = (
        reduced,
        reduced + weights,
        reduced * layout.accumulation + weights,
        (gradients + weights + all_weights) * layout.accumulation,
    )
    return round(by_stage[layout.stage] * (layout.ranks - 1) / layout.ranks)


def collectives(workload: Workload) -> int:
    """Rounds of the ring in one step. Each waits for as many hops as there are ranks."""
    layout = workload.layout
    flats = 2 + -(-trained_parameters(workload.config) // workload.flat_size)
    by_stage = 2, 2 * flats, (layout.accumulation + 1) * flats, 3 * layout.accumulation * flats
    return by_stage[layout.stage] + 2 * (1 + (workload.config.optim.name == "lamb"))
