"""The interface of an objective, which turns a batch into a loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vitscale.config import Config
from vitscale.config.plugins import Plugin
from vitscale.data.sample import Batch
from vitscale.errors import UserError
from vitscale.model import Network, RandomKey
from vitscale.model.lora import TERMS
from vitscale.model.network import Output, Unit, is_kernel
from vitscale.objectives.markers import averaged_modules, frozen_modules
from vitscale.objectives.spec import Spec
from vitscale.optim.base import ParamOptions
from vitscale.rng import lending

MicroBatches = Sequence[tuple[Batch, RandomKey]]


class Scores(NamedTuple):
    """What an objective makes of a micro-batch."""

    losses: Tensor  # (batch,): a loss for each sample
    outputs: Any = None  # The evaluator gets these. Logits (batch, classes) give top-1 and top-5.
    metrics: Mapping[str, Tensor] = {}  # Each is (batch,), and its mean is logged.
    sums: Mapping[str, Tensor] = {}  # `after_step` gets each one's total over the global batch.
    # This draws normalised images (n, 3, height, width) for the sinks. Only one rank calls it, so
    # it must not call a module, which in ZeRO stage 3 would wait for the others.
    pictures: Callable[[], Tensor] | None = None
    # This draws such images too, but may call the model. All ranks call it, in evaluation mode.
    completions: Callable[[], Tensor] | None = None


class Ranks(NamedTuple):
    """Sums and gathers over the ranks. All of them must make the same calls, with equal shapes."""

    size: int = 1

    @property
    def rank(self) -> int:
        """This rank's number, which is where its rows come in `gather`."""
        return dist.get_rank() if self.size > 1 else 0

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values := values.clone())
        return values

    def gather(self, rows: Tensor) -> Tensor:
        """Join all ranks' rows. Rows of a rank's samples come out in the global batch's order."""
        if self.size == 1:
            return rows
        whole = rows.new_empty(self.size * len(rows), *rows.shape[1:])
        dist.all_gather_into_tensor(whole, rows.contiguous())
        return whole


class Objective(nn.Module, Plugin):
    """A module from a batch to a loss. A subclass must define `score`, and may define five more.

    DeepSpeed wraps it, so its parameters are trained with the model's. Its buffers, and the
    parameters that need no gradient, are its state: they are saved, and only `after_step` may
    change them.
    """

    seam = "objective.name"
    needs_labels: ClassVar[bool] = True
    mixes_labels: ClassVar[bool] = False  # It reads `batch.partner_labels` and `mix_weight`.
    best_by: ClassVar[str] = "top1"  # Any other value becomes the default of eval.best_by.
    result: ClassVar[str] = "model"  # This network is the run's result, and what probes judge.
    optional: ClassVar[tuple[str, ...]] = ()  # --init may lack the tensors with these prefixes.
    follows_length: ClassVar[bool] = False  # Its schedules depend on `total_steps`.
    loss_noise: ClassVar[float] = 0.0  # Rounding may tip a choice that moves a loss this much.
    untrained_loss: float | None = None  # A rising loss is judged against this.
    bounds: Mapping[str, tuple[float, float]] = {}  # Each update clamps these parameters, by name.

    # A run sets these two before `__init__`.
    total_steps = 1000
    _class_frequencies: Callable[[], Tensor] | None = None

    @classmethod
    def spec(cls, config: Config) -> Spec:
        """Say what the run must provide, or raise a UserError. It is called often, so be quick."""
        return Spec()

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__()
        self.model = model
        self.config = config
        self.settings = self.settings_in(config.objective)
        self._usual_options: dict[str, ParamOptions] = {}

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        """Compute each sample's loss. `images` are the first view, in the model's precision.

        A lone view stays in fp32 as `batch.images`, but several views are all cast like `images`.
        It is called in evaluation too. Whatever is random must be drawn from `key`.
        """
        raise NotImplementedError

    def prepare(self, micro_batches: MicroBatches, ranks: Ranks) -> Sequence[Any]:
        """Look at the whole global batch, with no gradient, before any of it is scored.

        It gets this rank's micro-batches with their keys, and returns each one's `batch.prepared`.
        """
        raise NotImplementedError

    def after_step(self, step: int, sums: Mapping[str, Tensor]) -> None:
        """Change the state in place, identically on all ranks. A skipped update undoes it."""

    def param_options(self, name: str, parameter: Tensor, step: int) -> ParamOptions:
        """Return a parameter's share of the learning rate, and its weight decay.

        They apply to update number `step`. `parameter` has the shape, but no values.
        """
        if name not in self._usual_options:
            optim, head_layer = self.config.optim, self.model.config.layers + 1
            module, _, rest = name.partition(".")
            layer = self.model.layer_of(rest) if module == "model" else head_layer
            is_head = name.startswith("model.head.")
            lr_scale = optim.head_lr_scale if is_head else optim.layer_decay ** (head_layer - layer)
            lr_scale *= optim.lora_lr_scale if name.endswith(TERMS) else 1
            decay = optim.weight_decay if is_kernel(name, parameter) else 0.0
            self._usual_options[name] = ParamOptions(lr_scale, decay)
        return self._usual_options[name]

    # The rest is not for overriding.

    def class_frequencies(self) -> Tensor:
        """Return each class's fraction of the sampled data. Without data, all are equal."""
        if self._class_frequencies:
            return self._class_frequencies()
        classes = self.config.model.classes
        return torch.ones(classes, device="cpu") / classes

    @classmethod
    def overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Objective, method)

    def prepares_at(self, micro_batch_size: int) -> bool:
        return self.overrides("prepare") and self.spec(self.config).needs_prepare(micro_batch_size)

    def forward(
        self,
        batch: Batch | MicroBatches | Callable[[], Tensor],
        using: RandomKey | Ranks | Output = "features",
        block: int | None = None,  # the block that the model's output is taken after
    ) -> Any:
        """Call `score` if given a key, `prepare` if given ranks, and else the model for an output.

        A function, such as `Scores.completions`, is simply called. All these go through here, since
        ZeRO-3 gathers weights only for a call of the whole module.
        """
        if callable(batch):
            return batch()
        if not isinstance(batch, Batch):
            assert isinstance(using, Ranks)
            with lending(None):
                return self.prepare([(self._cast(each), key) for each, key in batch], using)
        cast = self._cast(batch)
        if not isinstance(using, RandomKey):
            until = {} if block is None else {"block": block}
            return self.get_submodule(self.result)(cast.images, output=using, **until)
        rows = len(batch.images)
        with lending(using, rows):
            # A lone view stays in fp32 in the batch, where it may serve as a target.
            scores = self.score(cast.images, cast if len(batch.views) > 1 else batch, using)
        if not isinstance(scores, Scores) or scores.losses.shape != (rows,):
            raise UserError(
                f"{type(self).__name__}.score must return Scores with a loss for each sample, as "
                'reduction="none" gives them.'
            )
        for name, values in scores.metrics.items():
            if values.shape not in ((), (rows,)):
                raise UserError(f"The metric {name} must be one number, or one for each sample.")
        return scores

    def _cast(self, batch: Batch) -> Batch:
        """Give the views the weights' type, which is bf16 under DeepSpeed's bf16 section."""
        if torch.is_autocast_enabled(batch.images.device.type):
            return batch
        dtype = next(self.parameters()).dtype
        return replace(batch, views=[view.to(dtype) for view in batch.views])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in *frozen_modules(self), *averaged_modules(self):
            for inner in module.eval().modules():
                if isinstance(inner, Unit):
                    inner.teaches = mode
        return self

    def saved_parameters(self) -> dict[str, nn.Parameter]:
        unsaved = [module for module, mark in frozen_modules(self).items() if not mark.saved]
        left_out = {parameter for module in unsaved for parameter in module.parameters()}
        return {name: p for name, p in self.named_parameters() if p not in left_out}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, replacement in _REPLACED_HOOKS.items():
            if callable(getattr(cls, name, None)):
                raise UserError(
                    f"{cls.__name__}.{name} would never be called. Instead, {replacement}. If it "
                    "is only a helper of yours, rename it."
                )


# The hooks of release 0.1, with what replaces each. A class that defines one would train wrongly.
_REPLACED_HOOKS = {
    "check": "raise the UserError in spec(config)",
    "classes": 'return Spec(needs_labels=False, settings={"model.num_classes": N}) from spec',
    "for_task": "return Spec(tasks=..., settings=...) from spec",
    "fixed_head": "return Spec(classes=vitscale.FixedClasses(number, names)) from spec",
    "fingerprints": "return Spec(fingerprints=FUNCTION) from spec",
    "views": "return Spec(views=...) from spec",
    "initialise": "return Spec(initialise=FUNCTION) from spec",
    "collapse": "return Spec(collapse=FUNCTION) from spec",
    "see_classes": "call self.class_frequencies() in __init__",
    "illustrate": "return Scores(..., pictures=FUNCTION) from score",
    **dict.fromkeys(("previews", "preview", "couple"), "define prepare(micro_batches, ranks)"),
    **dict.fromkeys(("frozen", "unsaved"), "call vitscale.frozen(module, saved) in __init__"),
    **dict.fromkeys(("averaged", "momentum"), "call vitscale.ema(module, momentum) in __init__"),
    **dict.fromkeys(
        ("treatment", "treatment_schedule"), "define param_options(name, parameter, step)"
    ),
}
