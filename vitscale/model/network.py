"""The base classes of all models and their blocks, as runs, probes and exports use them."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, Literal, TypeVar

import torch
import torch._functorch.config
from torch import Tensor, nn

from vitscale.config import DataConfig, ModelConfig
from vitscale.config.model import Recompute, Size
from vitscale.data.pipeline.transforms import EvalTransform
from vitscale.errors import UserError
from vitscale.rng import RandomKey

T = TypeVar("T")
Tune = Callable[[Callable[..., Any]], Callable[..., Any]]  # It is a module's `tuned`.

# What a model returns. logits: (batch, classes). features: the head's input (batch, features).
# embedding: the features through any projection, such as CLIP's. tokens: (batch, tokens, width).
# A model with a palette has three more. colours: each pixel's number in it (batch, pixels).
# pixels: the logits of those (batch, pixels, colours). completed: images with a drawn lower half.
Output = Literal["logits", "features", "embedding", "tokens", "colours", "pixels", "completed"]


class Compilable(nn.Module):
    """A module that a run may compile: a block, or a head."""

    compiled = False
    any_batch_size = False  # Outside a run, one compiled graph must serve every batch size.
    teaches = False  # It is in evaluation mode but runs in training steps, as a teacher does.

    @property
    def runs_compiled(self) -> bool:
        """Evaluation stays eager, since its last batch has a new size and it takes little time."""
        return self.compiled and (self.training or self.teaches)

    def tuned(self, function: Callable[..., T]) -> Callable[..., T]:
        """Return a function in its compiled form if this module runs compiled, or else as it is."""
        if not self.runs_compiled:
            return function
        return _compiled(function, self.any_batch_size, isinstance(self, Unit))


class Unit(Compilable):
    """A residual block: ZeRO-3 gathers one at a time, and recomputation stays inside it."""

    recompute: Recompute = "none"
    static_shapes = False  # Its arguments must have the same shapes in every step.


@cache
def _compiled(function: Callable[..., T], any_batch_size: bool, is_unit: bool) -> Callable[..., T]:
    """Compile one function for all blocks. It runs inside `forward`, clear of ZeRO-3's hooks."""
    # The compiler warns of in-place operations in any region with a policy. Ours have none.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
    # Otherwise a user's recomputed dropout would draw from a GPU generator that no seed resets.
    torch._functorch.config.graphsafe_rng_functionalization = False
    # Each resolution has up to four graphs, and the compiler would fail at the ninth.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # Otherwise a block's GPU kernels are chosen by size thresholds, which drop path's counts cross.
    # A head keeps them: without them, a norm next to a convolution can get a wrong gradient.
    options: Any = {"triton.mix_order_reduction_non_strict_mode": is_unit}
    options |= getattr(function, "compiler_options", {})
    if any_batch_size:  # A separate function doesn't use up a run's limit on graphs.
        return torch.compile(lambda *args, **given: function(*args, **given), options=options)
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def stores_only_sums(function: Callable[..., T]) -> Callable[..., T]:
    """Have the compiler repeat a function's elementwise work, and never write it to memory.

    Left alone, it stores any long expression that is used twice, however large the tensor.
    """
    limits = "realize_opcount_threshold", "realize_reads_threshold", "realize_acc_reads_threshold"
    vars(function)["compiler_options"] = dict.fromkeys(limits, 1000)
    return function


def compile_blocks(module: nn.Module, any_batch_size: bool = False) -> None:
    """Train through torch.compile, block by block. Equal blocks share one graph.

    A ResNet's units stay eager: they have more shapes than the compiler keeps graphs.
    """
    for unit in module.modules():
        if isinstance(unit, Unit):
            unit.compiled, unit.any_batch_size = True, any_batch_size


def count_hooks(module: nn.Module) -> int:
    """Count a module's hooks. A `forward` that is set on the instance counts as one."""
    forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    backward = len(module._backward_hooks) + len(module._backward_pre_hooks)
    return forward + backward + ("forward" in module.__dict__)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Return whether `module` is a `kind` that nobody has wrapped, hooked or quantised."""
    if type(module) is not kind or count_hooks(module) > getattr(module, "engine_hooks", 0):
        return False
    return kind not in (nn.Linear, nn.Conv2d) or not hasattr(module.weight, "__tensor_flatten__")


class Network(nn.Module):
    """A model. Call it with normalised images, a RandomKey or None, and `output`."""

    card: Any = None  # A loaded model's card holds its preprocessing and class names.
    projection: Any
    pixel_head: Any
    blocks_name: ClassVar[str]  # The name of the attribute that lists the blocks.
    after_blocks: ClassVar[tuple[str, ...]]  # The modules that come after the blocks.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.patch_dropout = config.patch_dropout  # A run may end patch dropout early.
        self.text: Any = None  # An image-text model has a TextTower here.

    @property
    def classifier(self) -> Any:
        """Return the layer that gives the logits."""
        return self.head

    @property
    def transform(self) -> EvalTransform:
        """Return the evaluation transform from a PIL image to the input (3, height, width)."""
        return EvalTransform(self.config.input_size, self._known_preprocessing())

    @property
    def preprocessing(self) -> DataConfig:
        return DataConfig(**dict(self.card.preprocessing) if self.card else {})

    def compile_blocks(self) -> None:
        compile_blocks(self, any_batch_size=True)

    def maps_for_head(self, images: Tensor, key: RandomKey | None = None) -> list[Tensor]:
        """Return the feature maps that a `Head` asks for."""
        raise NotImplementedError

    def layer_of(self, parameter: str) -> int:
        """Return a parameter's layer: 0 before the blocks, 1 to depth in them, depth + 1 after."""
        module, _, rest = parameter.partition(".")
        if module == "text":  # The two towers are lined up by their last layers.
            return max(0, self.text.layer_of(rest) + self.config.layers - self.text.config.depth)
        if module == self.blocks_name:
            return 1 + int(rest.partition(".")[0])
        return self.config.layers + 1 if module in self.after_blocks else 0

    # timm's helpers call the following methods.

    @property
    def num_features(self) -> int:
        return self.config.features

    head_hidden_size = embed_dim = num_features

    @property
    def num_classes(self) -> int:
        return self.config.classes

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        return timm_preprocessing(self.config.input_size, self._known_preprocessing())

    def get_classifier(self) -> nn.Module:
        return self.classifier if self.config.has_classifier else self.head

    def reset_classifier(self, num_classes: int) -> None:
        """Replace the head with a new one, which starts at zero."""
        update: dict[str, Any] = {"num_classes": num_classes, "head_activation": None}
        if self.config.projection:
            update["projection"] = self.projection = None
        if self.config.pixel_head:
            self.pixel_head = None
        self.text = None
        self.config = self.config.without_head(**update)
        self.head = self._new_head().to(next(self.parameters()))
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        if self.card:
            self.card = self.card.model_copy(update={"model": self.config, "class_names": None})
            self.card = self.card.without_text()

    def no_weight_decay(self) -> set[str]:
        return {name for name, p in self.named_parameters() if not is_kernel(name, p)}

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Map parameter names to layers as timm does, with the final norm in the last block."""
        return lambda name: self.layer_of(name) - name.startswith("norm.")

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for unit in self.modules():
            if isinstance(unit, Unit):
                unit.recompute = "full" if enable else "none"

    def _known_preprocessing(self) -> DataConfig:
        if self.card and not self.card.is_normalisation_known:
            raise UserError(
                "The model's file doesn't say how its images were normalised. Give load_model the "
                "mean= and std= that it was trained with."
            )
        return self.preprocessing

    def _refuse_pooled_logits(self, pre_logits: bool) -> None:
        if self.config.head and not pre_logits:
            raise UserError(
                f"The head {self.config.head} takes feature maps. Call the whole model."
            )

    def _new_head(self) -> nn.Module:
        raise NotImplementedError

    def _freeze(self) -> None:
        freeze = self.config.freeze
        if freeze is None:
            return
        for name, parameter in self.named_parameters():
            is_frozen = freeze == "all" or self.layer_of(name) <= int(freeze or 0)
            parameter.requires_grad = name.startswith("head.") or not is_frozen

    def config_for(self, images: Tensor) -> ModelConfig:
        """Check the images' shape, and return the settings at their size and patch dropout."""
        config, patch = self.config, 1 if self.config.is_resnet else self.config.patch_size
        # Don't read the batch's size, which an exported graph leaves free.
        shape = [int(n) for n in images.shape[1:]]
        size = shape[1:]
        fits = (side >= patch and (config.drop_remainder or not side % patch) for side in size)
        if len(shape) != 3 or shape[0] != 3 or not all(fits):
            raise UserError(
                f"Expected images (batch, 3, height, width) whose sides are multiples of {patch}, "
                f"but got {tuple(images.shape)}."
            )
        if (tuple(size), self.patch_dropout) == (config.input_size, config.patch_dropout):
            return config
        update = {"image_size": tuple(size), "patch_dropout": self.patch_dropout}
        return config.model_copy(update=update)

    def _layers_among(self, numbers: Sequence[int]) -> list[int]:
        """Check block numbers, and turn negative ones into those that they stand for."""
        count = self.config.layers
        if not numbers or not all(-count <= number < count for number in numbers):
            raise UserError(f"blocks must be numbers from 0 to {count - 1}, not {list(numbers)}.")
        return [number % count for number in numbers]


def new_norm(config: ModelConfig) -> Any:
    kind = nn.RMSNorm if config.norm == "rms" else nn.LayerNorm
    return kind(config.width, eps=config.norm_eps)


def networks_linears(root: nn.Module) -> set[nn.Module]:
    """Return the networks' Linear layers. An objective's own may run outside autocast."""
    owners = (module for module in root.modules() if isinstance(module, Network | Unit))
    return {layer for owner in owners for layer in owner.modules() if isinstance(layer, nn.Linear)}


def is_kernel(name: str, parameter: Tensor) -> bool:
    """Return whether a parameter is a weight matrix or filter. Only these get weight decay."""
    return name.endswith(".weight") and parameter.ndim > 1


def timm_preprocessing(size: Size, data: Any) -> dict[str, Any]:
    """Return timm's `pretrained_cfg` for a DataConfig or a card's preprocessing."""
    return {
        "input_size": [3, *size],
        "fixed_input_size": True,
        "interpolation": data.interpolation,
        "crop_pct": data.center_crop,
        "crop_mode": "squash" if data.resize == "squash" else "center",
        "mean": data.mean,
        "std": data.std,
    }


@torch.no_grad()
def initialise_layers(module: nn.Module, is_xavier: bool) -> None:
    """Initialise every Linear and, if `is_xavier`, the patch embedding. Skip a hybrid's ResNet."""
    kinds = (nn.Linear, nn.Conv2d) if is_xavier else nn.Linear
    for name, layer in module.named_modules():
        if not isinstance(layer, kinds) or "backbone" in name.split("."):
            continue
        if is_xavier:
            for kernel in layer.weight.flatten(1).chunk(3 if name.endswith("qkv") else 1):
                nn.init.xavier_uniform_(kernel)
        else:
            nn.init.normal_(layer.weight, std=0.02)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
