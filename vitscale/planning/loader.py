"""How many images a loader worker makes in a second of its CPU time."""

import math

from vitscale.planning.workload import Workload

IMAGENET_BYTES = 110_000

# In microseconds, fitted to benchmarks/loader.py on JPEGs, with one core of an AMD EPYC.
_DECODE_PER_KB = 9.2
_PER_VIEW, _RESIZE_PER_KB = 190, 2.4
_PER_KILOPIXEL = {"output": 9, "three_augment": 32, "rand_augment": 10, "warps": 13}


def images_per_core(workload: Workload, image_bytes: float) -> float:
    augment, layout = workload.config.augment, workload.layout
    kb, kilopixels = image_bytes / 1e3, math.prod(workload.model.input_size) / 1e3
    # A micro-batch's edges cut through the repeats of up to four samples.
    decodes = min(1, 1 / augment.repeats + 2 * (1 - 1 / augment.repeats) / layout.micro_batch_size)
    in_workers = not layout.augments_on_device
    used = {
        "output": True,
        "three_augment": in_workers and (augment.three_augment or bool(augment.color_jitter)),
        "rand_augment": bool(augment.rand_augment),
        "warps": in_workers and bool(augment.rand_augment),
    }
    each_pixel = sum(cost for name, cost in _PER_KILOPIXEL.items() if used[name])
    return 1e6 / (
        (decodes * _DECODE_PER_KB + _RESIZE_PER_KB) * kb + _PER_VIEW + each_pixel * kilopixels
    )
