"""Derive a run's layout (stage, precision, micro-batch) from its DeepSpeed JSON and config."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import BaseModel

from vitscale.config.deepspeed_json import DsFile, check_sections, read_ds_file
from vitscale.config.model import Recompute
from vitscale.config.run import Config
from vitscale.errors import UserError, check_all

Precision = Literal["fp32", "bf16 autocast", "bf16"]
NumberType = Literal["fp32", "bf16"]

_BATCH_SIZES = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
# ZeRO++, which DeepSpeed implements inside its own reduction and step.
_ZERO_PLUS_PLUS = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
)


@dataclass(frozen=True)
class Layout:
    """How a run is computed. None of it changes what is learned."""

    ranks: int
    local_batch: int  # each rank's samples of a global batch
    micro_batch_size: int
    micro_batch_is_open: bool  # Nobody has set it, so it is the local batch until fitted.
    stage: int
    precision: Precision
    compiles: bool
    fused_kernels: bool
    cuda_graphs: bool
    graphs_are_open: bool  # The setting is auto and they could work, so they are off until fitted.
    fp8: bool
    augments_on_device: bool
    sections: dict[str, Any]  # DeepSpeed's settings, but for the micro-batch

    @property
    def accumulation(self) -> int:
        return self.local_batch // self.micro_batch_size

    @property
    def deepspeed(self) -> dict[str, Any]:
        """The config that is passed to deepspeed.initialize."""
        # Given a type for its sums, stage 1 would take an optimiser class that can't scatter.
        given = {k: v for k, v in self.sections.items() if k != "data_types" or not self.scatters}
        return given | {
            "train_micro_batch_size_per_gpu": self.micro_batch_size,
            "gradient_accumulation_steps": self.accumulation,
        }

    @property
    def zero(self) -> dict[str, Any]:
        return self.sections["zero_optimization"]

    @property
    def scatters(self) -> bool:
        """Whether gradients are reduce-scattered, and the step is made with no host sync.

        Otherwise DeepSpeed reduces in its own way, which some of its settings need.
        """
        zero = self.zero
        needs_deepspeeds = (
            self.offloads("optimizer")
            or self.offloads("param")
            or any(zero.get(key) for key in _ZERO_PLUS_PLUS)
            or zero.get("zero_hpz_partition_size", 1) != 1
            or self.sections.get("prescale_gradients")
            or self.sections.get("gradient_predivide_factor", 1) != 1
        )
        return self.stage > 0 and bool(zero.get("reduce_scatter", True)) and not needs_deepspeeds

    @property
    def weights_move(self) -> bool:
        """Whether DeepSpeed gathers the weights itself, each time to a new address."""
        return self.stage == 3 and not self.scatters

    def stage3_size(self, key: str) -> int:
        """Return a setting such as stage3_max_live_parameters, or DeepSpeed's default for it."""
        default = 5e7 if key == "prefetch_bucket_size" else 1e9
        return int(float(self.zero.get(f"stage3_{key}", default)))

    @property
    def has_bf16_linears(self) -> bool:
        """Whether, under autocast, Linear layers are held and gathered as the matmuls use them."""
        return self.scatters and self.precision == "bf16 autocast"

    @property
    def static_shapes(self) -> bool:
        return self.cuda_graphs or self.fp8

    @property
    def overlaps(self) -> bool:
        """Whether collectives run during the forward and backward passes."""
        return self.stage > 0 and bool(self.zero.get("overlap_comm", self.stage == 3))

    @property
    def bucket(self) -> int:
        """How many gradient elements are reduced at a time."""
        return int(float(self.zero["reduce_bucket_size"]))

    @property
    def gradient_type(self) -> NumberType:
        """The type in which a rank sums its micro-batches' gradients."""
        return self.sections.get("data_types", {}).get("grad_accum_dtype", self._weight_type)

    @property
    def wire_type(self) -> NumberType:
        """The type in which ranks sum their gradients."""
        return self.sections.get("communication_data_type", self._weight_type)

    @property
    def _weight_type(self) -> NumberType:
        return "bf16" if self.precision == "bf16" else "fp32"

    def offloads(self, what: str) -> bool:
        """Whether the `optimizer` or each `param` is kept in host memory."""
        return (self.zero.get(f"offload_{what}") or {}).get("device") == "cpu"

    def with_micro_batch(self, size: int) -> Self:
        return replace(self, micro_batch_size=size)


def derive_layout(config: Config, ranks: int, on_gpu: bool, any_batch: bool = False) -> Layout:
    """Return the layout on `ranks` devices. With `any_batch`, ignore the JSON's batch sizes."""
    file = read_ds_file(config.ds_config)
    if any_batch:
        file = replace(file, content=file.content | dict.fromkeys(_BATCH_SIZES, "auto"))
    local_batch = _local_batch(config.train.batch_size, ranks)
    check_all(
        [
            lambda: check_sections(file),
            lambda: file.must_agree(
                "train_batch_size", config.train.batch_size, "train.batch_size"
            ),
            lambda: _given_micro_batch(file, config, ranks),
        ]
    )
    micro_batch_size = _given_micro_batch(file, config, ranks)
    zero = _zero_section(file, on_gpu)
    precision = _precision(file, on_gpu, zero["stage"])

    given = file.without_auto()
    for section in ("optimizer", "scheduler", "fp16", "bfloat16"):
        given.pop(section, None)
    deepspeed = {
        # The timer would synchronise the GPU twice in each micro-step.
        "timers": {"throughput": {"enabled": False}},
        **given,
        "train_batch_size": config.train.batch_size,
        # Left out, this would clip at 1. Without a wrapping optimiser, the Engine clips.
        "gradient_clipping": config.optim.clip if zero["stage"] or precision == "bf16" else 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
        "bf16": {"enabled": precision == "bf16"},
        "torch_autocast": {
            "lower_precision_safe_modules": [],  # Otherwise Linear gradients are reduced in bf16.
            **given.get("torch_autocast", {}),
            "enabled": precision == "bf16 autocast",
            "dtype": "bfloat16",
        },
    }
    if precision == "bf16":
        deepspeed["bf16"] = given.get("bf16", {}) | deepspeed["bf16"]
    if precision == "bf16 autocast" and deepspeed["torch_autocast"]["lower_precision_safe_modules"]:
        deepspeed.setdefault("communication_data_type", "bf16")  # One flat buffer mixes all layers.
    layout = Layout(
        ranks=ranks,
        local_batch=local_batch,
        micro_batch_size=micro_batch_size or local_batch,
        micro_batch_is_open=micro_batch_size is None,
        stage=zero["stage"],
        precision=precision,
        compiles=config.train.compiles(on_gpu),
        fused_kernels=config.train.fused_kernels and config.train.compiles(on_gpu) and on_gpu,
        cuda_graphs=config.train.cuda_graphs is True,
        graphs_are_open=False,
        fp8=config.train.fp8,
        augments_on_device=_augments_on_device(config, on_gpu),
        sections=deepspeed,
    )
    _check_levers(config, file, layout)
    may_replay = on_gpu and not (layout.weights_move or config.model.is_resnet)
    return replace(layout, graphs_are_open=may_replay and config.train.cuda_graphs == "auto")


def precision_of(ds_config: str, on_gpu: bool) -> Precision:
    file = read_ds_file(ds_config)
    check_sections(file)
    return _precision(file, on_gpu, _zero_section(file, on_gpu)["stage"])


def _augments_on_device(config: Config, on_gpu: bool) -> bool:
    """Return whether the device does the photometric augmentation.

    Uncompiled, that takes hundreds of kernel launches. On a CPU, Pillow is faster.
    """
    by_default = on_gpu and config.train.compiles(on_gpu)
    return {"auto": by_default, "device": True, "workers": False}[config.data.augment_on]


def _check_levers(config: Config, file: DsFile, layout: Layout) -> None:
    train, model = config.train, config.model
    for name in ("cuda_graphs", "fp8"):
        if getattr(layout, name) and model.is_resnet:
            raise UserError(f"train.{name} is for a ViT's blocks, and {model.name} has none.")
    if layout.cuda_graphs and layout.weights_move:
        raise UserError(
            f"train.cuda_graphs needs weights that stay in place, but under {file.name} DeepSpeed "
            "gathers them anew in each pass. Use --ds_config zero3, or --train.cuda_graphs auto."
        )
    if train.fp8 and (odd := [size for size in (model.width, model.mlp_width) if size % 16]):
        raise UserError(f"train.fp8 needs widths that 16 divides, not {odd[0]}.")


def _local_batch(batch: int, ranks: int) -> int:
    if batch % ranks:
        raise UserError(
            f"train.batch_size {batch} doesn't divide among {ranks} ranks. "
            f"Make it a multiple of {ranks}, or change the number of ranks."
        )
    return batch // ranks


def _given_micro_batch(file: DsFile, config: Config, ranks: int) -> int | None:
    """Return the micro-batch that the recipe or the JSON sets, or None if neither does."""
    batch, per_rank = config.train.batch_size, config.train.batch_size // ranks
    micro, source = config.train.micro_batch_size, "train.micro_batch_size"
    if micro:
        file.must_agree("train_micro_batch_size_per_gpu", micro, source)
    else:
        micro = file.count("train_micro_batch_size_per_gpu")
        source = f"train_micro_batch_size_per_gpu in {file.name}"
    if not micro:
        if not (accumulation := file.count("gradient_accumulation_steps")):
            return None
        micro = max(1, per_rank // accumulation)
        source = f"the micro-batch that gradient_accumulation_steps in {file.name} implies"
    if per_rank % micro:
        raise UserError(
            f"A micro-batch of {micro} ({source}) doesn't divide each rank's {per_rank} samples "
            f"(train.batch_size {batch} over {ranks} ranks). Choose a divisor of {per_rank}."
        )
    derivation = f"train.batch_size {batch} over {ranks} ranks and micro-batches of {micro}"
    file.must_agree("gradient_accumulation_steps", per_rank // micro, derivation)
    return micro


def _zero_section(file: DsFile, on_gpu: bool) -> dict[str, Any]:
    zero = file.without_auto().get("zero_optimization", {})
    zero["stage"] = int(zero.get("stage", 0))
    # DeepSpeed's default of 5e8 is most of a model, which leaves nothing to overlap.
    zero.setdefault("reduce_bucket_size", 50_000_000)
    of_stage_3 = "max_live_parameters", "max_reuse_distance", "prefetch_bucket_size"
    for key in "reduce_bucket_size", *(f"stage3_{key}" for key in of_stage_3):
        if not _is_size(zero.get(key, 0)):
            raise UserError(f"{key} in {file.name} must be a number, and not below 0.")
    if zero["stage"] == 3:
        # It would replace F.linear in the whole process with one that recomputation must redo.
        zero.setdefault("memory_efficient_linear", False)
    for offload in ("offload_optimizer", "offload_param"):
        if zero.get(offload):
            zero[offload].setdefault("pin_memory", on_gpu)
    return zero


def _is_size(value: Any) -> bool:
    try:
        return int(float(value)) >= 0
    except (TypeError, ValueError, OverflowError):
        return False


def _precision(file: DsFile, on_gpu: bool, stage: int) -> Precision:
    bf16, autocast = file.written("bf16.enabled"), file.written("torch_autocast.enabled")
    if bf16 is True and autocast is True:
        raise UserError(f"{file.name} enables both bf16 and torch_autocast. Keep one.")
    if bf16 is True:
        if stage == 0 and file.get("data_types.grad_accum_dtype") not in (None, "bf16"):
            raise file.refusal("data_types.grad_accum_dtype", "stage 0 accumulates bf16 in bf16")
        return "bf16"
    if autocast is True or (on_gpu and "auto" in (bf16, autocast)):
        return "bf16 autocast"
    return "fp32"


class Fit(BaseModel, frozen=True):
    """The values that were chosen to fit the devices, for the settings that a run left open."""

    micro_batch_size: int
    recompute: Recompute
    recompute_blocks: int | None
    cuda_graphs: bool = False  # What `auto` comes to.
    chosen_for: str = ""  # the devices, and how DeepSpeed shards the state among them

    def applied_to(self, config: Config) -> Config:
        return config.with_model(recompute=self.recompute, recompute_blocks=self.recompute_blocks)
