"""What the loop, the loader, the planner and the checkpoint know of an objective."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from vitscale.config import Config
from vitscale.config.plugins import Plugin
from vitscale.data.pipeline.device import Batch
from vitscale.data.pipeline.views import View
from vitscale.errors import UserError
from vitscale.model import Network, RandomKey
from vitscale.model.network import Unit, is_kernel
from vitscale.optim.base import ParamOptions
from vitscale.rng import lending
from vitscale.weights.card import Origin


class Scores(NamedTuple):
    losses: Tensor  # (batch,)
    outputs: Tensor | None = None  # detached. Logits (batch, classes) give top-1 and top-5.
    metrics: Mapping[str, Tensor] = {}  # (batch,) each. Their means are logged.
    sums: Mapping[str, Tensor] = {}  # `after_step` gets each one's total over the global batch


class Head(NamedTuple):
    """Classes that an objective fixes, as a teacher does."""

    classes: int
    names: list[str] | None
    activation: str | None = None  # as model.head_activation


class Objective(nn.Module, Plugin):
    """A module from a batch to a loss. Define `score`. It is what DeepSpeed wraps.

    Its parameters are trained with the model's. Its buffers, and the parameters that need no
    gradient, are its state: they are saved, and only `after_step` may change them.
    """

    seam = "objective.name"
    needs_labels: ClassVar[bool] = True
    best_by: ClassVar[str] = "top1"  # the validation metric that chooses the best checkpoint
    mixes_labels: ClassVar[bool] = False  # it reads `batch.partner_labels` and `mix_weight`
    result: ClassVar[str] = "model"  # the network that the run gives, and that probes judge
    optional: ClassVar[tuple[str, ...]] = ()  # prefixes of its tensors that `init` may lack
    follows_length: ClassVar[bool] = False  # its schedules are laid out over `total_steps`
    metric_names: ClassVar[tuple[str, ...]] = ()  # those that a built-in's `score` may give
    total_steps: int  # of the run
    untrained_loss: float | None = None  # that of a model which knows nothing, to judge a rise by

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__()
        self.model = model
        self.config = config
        self.settings = self.settings_in(config.objective)

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise a UserError if it can't train this model."""

    @classmethod
    def classes(cls, config: Config) -> int | None:
        """The size of the model's head. None: the data's, and every sample needs a label."""
        return None if cls.needs_labels else 0

    @classmethod
    def for_task(cls, config: Config) -> Config:
        """With the settings that data.task calls for. Override it to take rows as labels."""
        if config.data.task not in (None, "single_label"):
            raise UserError(
                f"The objective {config.objective.name} needs one class for each image, but "
                f"data.task is {config.data.task}."
            )
        return config

    @classmethod
    def fixed_head(cls, config: Config) -> Head | None:
        """The model's classes, if they aren't the data's. Any labels are matched to them."""
        return None

    @classmethod
    def fingerprints(cls, config: Config) -> Mapping[str, str]:
        """Of what it reads from files, by setting. A resumed run refuses a change to one."""
        return {}

    @classmethod
    def taught_by(cls, config: Config) -> Sequence[Origin]:
        """Return the origins of the models that it learns from, for the trained model's card."""
        return ()

    @classmethod
    def views(cls, config: Config) -> Sequence[View]:
        """What the loader makes of each sample. They arrive as `batch.views`."""
        return [View.of(config)]

    @classmethod
    def initialise(cls, model: Network, config: Config) -> None:
        """Alter a new model's first weights. Those of `init` or a checkpoint come after."""

    def see_classes(self, frequencies: Callable[[], Tensor]) -> None:
        """Before training. They are the fraction of the drawn samples that have each class."""

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        """`images` are the first view. Whatever is random must be drawn from `key`."""
        raise NotImplementedError

    def previews(self, micro_batch_size: int) -> bool:
        """Whether a loss needs the whole global batch, so that `preview` must see it first."""
        return False

    def preview(self, images: Tensor, batch: Batch, key: RandomKey) -> Any:
        """With no gradient, on each of a step's micro-batches, before any is scored."""
        raise NotImplementedError

    def couple(self, previews: list[Any], total: Callable[[Tensor], Tensor]) -> list[Any]:
        """From this rank's previews, each one's `batch.coupled`. `total` sums over the ranks."""
        raise NotImplementedError

    def frozen(self) -> Sequence[nn.Module]:
        """Modules that never change. They stay in eval mode, and ZeRO-3 shards them."""
        return ()

    def unsaved(self) -> Sequence[nn.Module]:
        """Those of `frozen` that `__init__` always loads, and checkpoints therefore leave out."""
        return ()

    def averaged(self) -> Mapping[nn.Module, nn.Module]:
        """Copies that follow a trained module, as in {self.teacher: self.model}."""
        return {}

    def momentum(self, step: int) -> float:
        """How much of themselves the averaged modules keep, in the update that makes `step`."""
        return 0.996

    def after_step(self, step: int, sums: Mapping[str, Tensor]) -> None:
        """Change the state in place, alike on all ranks. A skipped update undoes the change."""

    def treatment(self, name: str, parameter: Tensor) -> ParamOptions:
        """A parameter's fraction of the learning rate, and its weight decay."""
        optim, top = self.config.optim, self.model.config.layers + 1
        module, _, rest = name.partition(".")
        layer = self.model.layer_of(rest) if module == "model" else top
        is_head = name.startswith("model.head.")
        lr_scale = optim.head_lr_scale if is_head else optim.layer_decay ** (top - layer)
        return ParamOptions(lr_scale, optim.weight_decay * is_kernel(name, parameter))

    def treatment_schedule(self, step: int) -> Callable[[str], ParamOptions] | None:
        """By a parameter's name, the factors on its treatment in the update that makes `step`."""
        return None

    def collapse(self, metrics: Mapping[str, float]) -> str | None:
        """Say what in a step's metrics shows a collapse, if any. A lasting one ends the run."""
        return None

    def illustrate(self, batch: Batch, key: RandomKey, scores: Scores) -> Tensor | None:
        """Normalised pictures (batch, 3, height, width) of what the model made of the batch.

        One rank calls it, so it may call no module.
        """
        return None

    # Not for overriding.

    def forward(self, batch: Batch, key: RandomKey | None = None, previewing: bool = False) -> Any:
        """With no key, the features alone: ZeRO-3 gathers weights only for a call of the whole."""
        images = batch.images
        if not torch.is_autocast_enabled(images.device.type):
            dtype = next(self.parameters()).dtype  # bf16, under that DeepSpeed section
            images = images.to(dtype)
            if batch.other_views:
                others = [view.to(dtype) for view in batch.other_views]
                batch = replace(batch, images=images, other_views=others)
        if key is None:
            return self.get_submodule(self.result)(images, output="features")
        with lending(key, len(images)):
            if previewing:
                return self.preview(images, batch, key)
            scores = self.score(images, batch, key)
        if not isinstance(scores, Scores) or scores.losses.shape != (len(images),):
            raise UserError(
                f"{type(self).__name__}.score must return Scores with a loss for each sample, as "
                'reduction="none" gives them.'
            )
        if odd := [
            n for n, each in scores.metrics.items() if each.shape not in ((), (len(images),))
        ]:
            raise UserError(f"The metric {odd[0]} must be one number, or one for each sample.")
        return scores

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in *self.frozen(), *self.averaged():
            for inner in module.eval().modules():
                if isinstance(inner, Unit):
                    inner.teaches = mode
        return self

    def saved_parameters(self) -> dict[str, nn.Parameter]:
        unsaved = {parameter for module in self.unsaved() for parameter in module.parameters()}
        return {name: p for name, p in self.named_parameters() if p not in unsaved}

    def start_averages(self) -> None:
        """From the weights that the modules which they follow have now."""
        for average, source in self.averaged().items():
            shapes = [{n: p.shape for n, p in m.named_parameters()} for m in (average, source)]
            if shapes[0] != shapes[1] or average is source:
                raise UserError(
                    f"{type(self).__name__}.averaged must map each copy.deepcopy of a module to it."
                )
            if len(source.state_dict()) > len(shapes[1]):
                raise UserError(
                    f"{type(self).__name__}.averaged has a module with buffers, as BatchNorm is, "
                    "and only parameters are averaged."
                )
            average.load_state_dict(source.state_dict())
