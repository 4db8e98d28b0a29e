"""A run as the planner sees it: sizes, and how DeepSpeed holds them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from vitscale.config import Config, ModelConfig
from vitscale.config.layout import Fit, Layout, derive_layout
from vitscale.model.drop_path import padded_rows
from vitscale.objectives.spec import Spec, spec_of
from vitscale.optim.base import Optimizer, create_optimizer
from vitscale.planning.trace import Call, Numerics, Trace, trace_of

_BYTES = {"fp32": 4, "bf16": 2}


@dataclass(frozen=True)
class Workload:
    """A recipe in a layout, with the sizes that the memory and speed models need."""

    config: Config
    layout: Layout
    on_gpu: bool

    @classmethod
    def of(cls, config: Config, ranks: int, on_gpu: bool) -> Self:
        return cls(config, derive_layout(config, ranks, on_gpu), on_gpu)

    def fitted(self, fit: Fit) -> Self:
        layout = self.layout.with_micro_batch(fit.micro_batch_size)
        if layout.graphs_are_open:
            layout = replace(layout, cuda_graphs=fit.cuda_graphs)
        return replace(self, config=fit.applied_to(self.config), layout=layout)

    def under(self, ds_config: str) -> Self:
        """Return the same recipe and ranks, with another DeepSpeed JSON."""
        config = self.config.model_copy(update={"ds_config": ds_config})
        if ds_config == "zero3_offload":  # Offload doesn't work with graphs.
            config = config.with_train(cuda_graphs=False)
        return self.of(config, self.layout.ranks, self.on_gpu)

    @property
    def model(self) -> ModelConfig:
        return self.config.model

    @cached_property
    def trace(self) -> Trace:
        layout = self.layout
        return trace_of(
            self.config, Numerics(layout.precision, layout.has_bf16_linears, self.on_gpu)
        )

    @property
    def optimizer(self) -> Optimizer:
        return create_optimizer(self.config.optim)

    @cached_property
    def spec(self) -> Spec:
        return spec_of(self.config)

    @property
    def repeats_forward(self) -> bool:
        """Whether a pass without gradients comes before each step's micro-steps."""
        return self.layout.accumulation > 1 and self.spec.repeats_forward

    def samples_in(self, call: Call) -> tuple[float, float]:
        """Return a unit's rows, and the mean number that a branch computes, padding included."""
        layout = self.layout
        samples = max(1, round(call.passes * layout.micro_batch_size))
        padded = padded_rows(samples, call.keep, layout.compiles, layout.static_shapes)
        return samples, max(samples * call.keep, padded) if call.keep < 1 else samples

    @property
    def weight_bytes(self) -> int:
        """Return the bytes of a number in the residual stream, and in weights not held in bf16."""
        return 2 if self.layout.precision == "bf16" else 4

    def bytes_of_weights(self, count: float) -> int:
        """Return the bytes that `count` of the model's compute weights take, on average."""
        in_bf16 = self.layout.has_bf16_linears * self.trace.linear
        return round(count * (self.weight_bytes - 2 * in_bf16 / self.trace.parameters))

    @property
    def held_parameters(self) -> int:
        """Return the number of parameters that a rank's optimiser updates."""
        shards = self.layout.ranks if self.layout.stage else 1
        return -(-self.trace.trained // shards)

    @property
    def flat_size(self) -> int:
        """Return the parameters in one flat: a block's, or in stages 0 to 2 a bucket of blocks."""
        block = max((call.kernels for call in self.trace.calls), default=1)
        blocks = 1 if self.layout.stage == 3 else max(1, self.layout.bucket // block)
        return min(blocks * block, self.trace.trained)

    @property
    def matmul_bytes(self) -> int:
        """Return the bytes of a number that goes into a matmul or comes out."""
        return 4 if self.layout.precision == "fp32" else 2

    @property
    def gradient_bytes(self) -> int:
        return _BYTES[self.layout.gradient_type]

    @property
    def wire_bytes(self) -> int:
        """Return the bytes of a gradient's number on its way between ranks."""
        return _BYTES[self.layout.wire_type]

    @property
    def most_gathered(self) -> int:
        """Return the number of weights that stage 3 may hold whole at a time."""
        return sum(map(self.layout.stage3_size, ("max_live_parameters", "prefetch_bucket_size")))

    def offloads(self, what: str) -> bool:
        """Return whether `what`, which is "optimizer" or "param", is kept off the device."""
        return self.on_gpu and self.layout.offloads(what)

    @property
    def sharding(self) -> str:
        """Describe all of the layout that bears on memory. Checkpoints store this text."""
        layout = self.layout
        words = [f"stage {layout.stage}", layout.precision, f"{self.gradient_bytes}-byte gradients"]
        words += [f"{what} offloaded" for what in ("optimizer", "param") if self.offloads(what)]
        words += [f"bucket {layout.bucket}", f"gathers {self.most_gathered}"]
        features = {
            "overlapping": layout.zero.get("overlap_comm"),
            "CUDA graphs": layout.cuda_graphs,
            "FP8": layout.fp8,
        }
        words += [name for name, is_on in features.items() if is_on]
        return ", ".join([*words, "compiled" if layout.compiles else "eager"])
