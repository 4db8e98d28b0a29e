"""What ranks send each other."""

from vitscale.planning.parameters import run_parameters, trained_parameters
from vitscale.planning.workload import Workload


def exchanged_bytes(workload: Workload) -> int:
    """What each rank sends in one step, on a ring. It receives as much."""
    layout = workload.layout
    sent = (layout.ranks - 1) / layout.ranks
    one_round = trained_parameters(workload.config) * sent
    gradients, weights = one_round * workload.wire_bytes, one_round * workload.weight_bytes
    all_weights = run_parameters(workload.config) * sent * workload.weight_bytes
    # An all-reduce is two rounds. DeepSpeed's stages 1 and 2 use it where one would do.
    by_stage = (
        2 * gradients,
        2 * gradients + weights,
        2 * gradients * layout.accumulation + weights,
        (gradients + weights + all_weights) * layout.accumulation,
    )
    return round(by_stage[layout.stage])
