"""A run as the planner sees it: sizes, and how DeepSpeed holds them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from vitscale.config import Config, ModelConfig
from vitscale.config.fit import Fit
from vitscale.config.layout import Layout, derive_layout
from vitscale.errors import UserError

_BYTES = {"fp32": 4, "bf16": 2}


@dataclass(frozen=True)
class Workload:
    config: Config
    layout: Layout
    on_gpu: bool

    @classmethod
    def of(cls, config: Config, ranks: int, on_gpu: bool) -> Self:
        return cls(config, derive_layout(config, ranks, on_gpu), on_gpu)

    def fitted(self, fit: Fit) -> Self:
        layout = self.layout.with_micro_batch(fit.micro_batch_size)
        return replace(self, config=fit.applied_to(self.config), layout=layout)

    def under(self, ds_config: str) -> Self:
        """The same recipe and ranks, with another DeepSpeed JSON."""
        config = self.config.model_copy(update={"ds_config": ds_config})
        return self.of(config, self.layout.ranks, self.on_gpu)

    @property
    def model(self) -> ModelConfig:
        """As the objective uses it."""
        return self.config.objective.encoder_for(self.config.model)

    @property
    def decoder(self) -> Self | None:
        """MAE's, as a workload of its own."""
        if self.config.objective.name != "mae":
            return None
        model = self.config.objective.decoder_for(self.config.model)
        return replace(self, config=Config().model_copy(update={"model": model}))

    @property
    def weight_bytes(self) -> int:
        """Of each number in the weights that the model computes with, and in its stream."""
        return 2 if self.layout.precision == "bf16" else 4

    @property
    def product_bytes(self) -> int:
        """Of each number that goes into a matrix product, or comes out."""
        return 4 if self.layout.precision == "fp32" else 2

    @property
    def gradient_bytes(self) -> int:
        dtype = self.layout.sections.get("data_types", {}).get("grad_accum_dtype")
        return _BYTES.get(dtype, self.weight_bytes)

    @property
    def wire_bytes(self) -> int:
        """Of each gradient on its way between ranks."""
        dtype = self.layout.sections.get("communication_data_type", "")
        return _BYTES.get(dtype, self.weight_bytes)

    @property
    def bucket(self) -> int:
        """The gradients that are reduced at a time."""
        return self._zero_size("reduce_bucket_size", 0)

    @property
    def most_gathered(self) -> int:
        """The weights that stage 3 may hold whole at a time. The defaults are DeepSpeed's."""
        live = self._zero_size("stage3_max_live_parameters", 1e9)
        return live + self._zero_size("stage3_prefetch_bucket_size", 5e7)

    @property
    def overlaps(self) -> bool:
        """Whether stages 1 and 2 reduce gradients during the backward pass."""
        return bool(self.layout.sections["zero_optimization"].get("overlap_comm"))

    def offloads(self, what: str) -> bool:
        """Whether the `optimizer` or each `param` lies off the device."""
        section = self.layout.sections["zero_optimization"].get(f"offload_{what}") or {}
        return self.on_gpu and section.get("device") == "cpu"

    @property
    def sharding(self) -> str:
        """In words, all of the DeepSpeed JSON that bears on memory."""
        layout = self.layout
        words = [f"stage {layout.stage}", layout.precision, f"{self.gradient_bytes}-byte gradients"]
        words += [f"{what} offloaded" for what in ("optimizer", "param") if self.offloads(what)]
        words += [f"bucket {self.bucket}", f"gathers {self.most_gathered}"]
        words += ["overlapping"] if self.overlaps else []
        return ", ".join([*words, "compiled" if layout.compiles else "eager"])

    def _zero_size(self, key: str, default: float) -> int:
        value = self.layout.sections["zero_optimization"].get(key, default)
        with suppress(TypeError, ValueError, OverflowError):
            if (size := int(float(value))) >= 0:
                return size
        raise UserError(f"{key} in {self.config.ds_config} must be a number, and not below 0.")
