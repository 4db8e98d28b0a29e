"""Decide when a run checks its kernels and weights, and keep a record of the checks."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from torch import Tensor

from vitscale.config.phases import last_phase
from vitscale.data.sample import Batch
from vitscale.engine.engine import Engine
from vitscale.errors import Failure, UserError, first_line, is_out_of_memory
from vitscale.model.sdpa import kernel_in_use
from vitscale.planning.fitting import usable_memory
from vitscale.planning.memory import predict_memory
from vitscale.planning.workload import Workload
from vitscale.rng import RandomKey
from vitscale.store.run_folder import Fallback, RunFolder, SelfCheckRecord, SelfChecks
from vitscale.training.devices import total_memory
from vitscale.training.spec import RunSpec
from vitscale.weights.sources import listed

log = logging.getLogger(__name__)

FIRST_STEPS = 2  # The second is the first to compute with weights that an update has sent.
# Rounding may differ by a level, which solarising turns into a large step for a few pixels.
_PIXEL_TOLERANCE, _MOST_PIXELS_OFF = 0.1, 0.01

Inputs = Iterable[tuple[Batch, RandomKey]]


class Prover:
    """Runs the self-checks when they are due. All ranks call each method together."""

    def __init__(self, spec: RunSpec, engine: Engine, folder: RunFolder, start: int) -> None:
        self._spec = spec
        self._engine = engine
        self._file = folder.self_checks
        self._start = start
        self._is_on = self._is_due = spec.config.train.self_check
        self._recorded = 0

    def expect_other_shapes(self) -> None:
        """Check and capture again at the next step, since new shapes get other kernels."""
        self._is_due = self._is_on
        if self._engine.graphs:
            self._engine.graphs.discard()

    def check_augmentation(
        self, plain: Callable[..., Any], compiled: Callable[..., Any]
    ) -> Callable[..., Any]:
        """Return `compiled`, checked at its first call for each view and image size."""
        seen, chosen = set(), compiled

        def checked(pixels: Tensor, *draws: Any) -> Any:
            nonlocal chosen
            if chosen is compiled and (kind := (pixels.shape[1:], draws[-1])) not in seen:
                seen.add(kind)
                compare = partial(_augmentation_fault, plain, compiled, pixels, *draws)
                if fault := self._engine.world.first_of(compare):
                    chosen, fallback = plain, Fallback(what="compiled augmentation", why=fault)
                    self._engine.self_check.fallbacks.append(fallback)
            return chosen(pixels, *draws)

        return checked if self._is_on else compiled

    def before_step(self, done: int, inputs: Inputs) -> Inputs:
        """Check the kernels if that is due, and return all of the step's micro-batches."""
        if not self._is_due:
            return inputs
        engine, inputs = self._engine, iter(inputs)
        first = list(islice(inputs, None if engine.prepares else 1))
        began, tuning = time.monotonic(), engine.self_check.tuning
        engine.check_weights(done)
        self._is_due = not engine.check_kernels(first)
        if not self._is_due:
            self._record(done, time.monotonic() - began)
        if engine.self_check.tuning != tuning:
            self._refuse_if_too_large()
        return chain(first, inputs)

    def after_step(self, step: int) -> None:
        if self._is_on and step <= self._start + FIRST_STEPS:
            self._check_state(step)
        # Graphs are checked even with self_check off.
        if len(self._engine.self_check.fallbacks) > self._recorded:
            self._record(step - 1, 0)

    def before_save(self, step: int) -> None:
        if self._is_on:
            self._check_state(step)

    def _check_state(self, step: int) -> None:
        self._engine.check_weights(step)
        if unequal := self._engine.state.unequal_among_ranks():
            raise UserError(
                f"After step {step:,}, {listed(unequal)} differs among the ranks, so the run would "
                "depend on its layout and not resume exactly. Change state only in after_step, "
                "from its sums, and use no BatchNorm. To go on regardless, set "
                "--train.self_check false."
            )

    def _record(self, done: int, seconds: float) -> None:
        def write() -> None:
            checks = SelfChecks.read_if_sound(self._file) or SelfChecks()
            checks.checks.append(record)
            checks.write(self._file)

        fallbacks = self._engine.self_check.fallbacks
        new, self._recorded = fallbacks[self._recorded :], len(fallbacks)
        path = describe_path(self._engine)
        record = SelfCheckRecord(step=done, seconds=round(seconds, 1), path=path, fallbacks=new)
        for fallback in new:
            log.warning("%s", fallback.in_words)
        log.info("Self-check passed in %.1f s, with any compiling: %s.", seconds, path)
        self._engine.world.on_first(write)

    def _refuse_if_too_large(self) -> None:
        """Stop if the fallback needs more memory than the micro-batch was chosen for."""
        spec, tuning, world = self._spec, self._engine.self_check.tuning, self._engine.world
        config, on_gpu = last_phase(spec.fitted_config), world.device.type == "cuda"
        planned = predict_memory(Workload(config, spec.layout, on_gpu)).total
        flags = ["--train.compile false"] if spec.layout.compiles and not tuning.compiled else []
        if "efficient" in tuning.failed_attention:
            config, flags = config.with_model(attention="math"), [*flags, "--model.attention math"]
        layout = replace(spec.layout, compiles=tuning.compiled)
        usable = usable_memory(min(world.on_all(lambda: total_memory(world.device))), on_gpu)
        if predict_memory(Workload(config, layout, on_gpu)).total > max(usable, planned):
            raise Failure(
                "The self-check has left the run on a plainer path, for which its micro-batch is "
                f"too large. Add {' '.join(flags)}, and it will choose one that fits."
            )


def _augmentation_fault(
    plain: Callable[..., Any], compiled: Callable[..., Any], *inputs: Any
) -> str | None:
    expected = plain(*inputs)[0]
    try:
        errors = (compiled(*inputs)[0] - expected).abs_().nan_to_num_(1)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it raised {type(error).__name__}: {first_line(error)}"
    share = (errors > _PIXEL_TOLERANCE).float().mean().item()
    return f"{share:.0%} of its pixels are wrong" if share > _MOST_PIXELS_OFF else None


def describe_path(engine: Engine) -> str:
    """Say how the blocks are computed, such as "compiled, fused kernels, cudnn attention"."""
    tuning, model = engine.self_check.tuning, engine.module.model.config
    device = engine.world.device
    if model.is_resnet:
        return "eager"
    kernel = kernel_in_use(model, device, engine.layout.precision, tuning.failed_attention)
    paths = {
        "compiled" if tuning.compiled else "eager": True,
        "fused kernels": tuning.fused_kernels,
        "FP8 matmuls": tuning.fp8,
        f"{kernel} attention": True,
        "CUDA graphs": bool(engine.graphs),
    }
    return ", ".join(name for name, is_on in paths.items() if is_on)
