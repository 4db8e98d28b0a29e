"""The built-in plug-ins: where each one's code is, and its settings.

The settings stand here, and not beside the code, so that --help needs no import of torch.
"""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from vitscale.config.run import Fraction
from vitscale.config.section import Commas, Probability, Rate, Section


class SupervisedSettings(Section):
    loss: Literal["cross_entropy", "sigmoid", "bce", "mse", "l1", "huber"] = "cross_entropy"
    """Softmax; sigmoid, summed over classes; DeiT III's mean of that; or a regression's."""
    smoothing: Rate = 0.0
    """Label smoothing."""
    class_weights: Probability = 0.0
    """Weigh rare classes up in the loss. 1: by their inverse frequency; 0.5: by its root."""


class MaskedPatchSettings(Section):
    mask_ratio: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Fraction of the patches that are predicted. Unset: 0.5 for masked_patch, 0.75 for mae."""

    inherited = ("mask_ratio",)


class MaeSettings(Section):
    mask_ratio: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Fraction of the patches that are predicted. Unset: 0.5 for masked_patch, 0.75 for mae."""
    normalise_pixels: bool = True
    """Predict each patch's pixels less their mean, over their deviation."""
    decoder_depth: PositiveInt | None = None
    """Blocks in the decoder. Unset: 8, or the encoder's if fewer."""
    decoder_width: PositiveInt | None = None
    """The decoder's width. Unset: 512, or the encoder's if less."""
    decoder_heads: PositiveInt | None = None
    """The decoder's attention heads. Unset: 16 at width 512, otherwise the encoder's."""

    inherited = (
        *("mask_ratio", "normalise_pixels", "decoder_depth", "decoder_width", "decoder_heads"),
    )


class DistillSettings(Section):
    teacher: str | None = None
    """The model to learn from: any source that --init takes."""
    teacher_ema: bool = False
    """Take its averaged weights."""
    teacher_normalisation: Literal["inception", "imagenet", "clip"] | None = None
    """Its mean and std, if its files and family don't tell them."""
    match: Literal["soft", "hard", "features"] | None = None
    """Its probabilities, its top class or its features. Unset: soft if it has a head."""
    temperature: PositiveFloat = 1.0
    """Divides both models' logits, for soft targets."""
    label_weight: Probability = 0.0
    """The labels' part of the loss. The teacher has the rest. At 0, no labels are needed."""
    smoothing: Rate = 0.0
    """Label smoothing."""

    free = "teacher", "teacher_normalisation"  # the fingerprint stands for them


class DinoSettings(Section):
    global_scale: Annotated[tuple[Fraction, Fraction], Commas] = (0.4, 1.0)
    """Range of the two global crops' fraction of the area."""
    local_scale: Annotated[tuple[Fraction, Fraction], Commas] = (0.05, 0.4)
    """The same for the local crops."""
    local_crops: Annotated[int, Field(ge=0, le=64)] = 8
    """How many small crops the student sees too."""
    local_size: PositiveInt | None = None
    """Their side in pixels. Unset: 3/7 of the model's, in whole patches."""
    distort: bool = True
    """DINO's colour jitter, grey, blur and solarising. false: the augment settings' own."""
    prototypes: Annotated[int, Field(ge=2, le=2**20)] | None = None
    """Outputs of the head. Unset: 65,536, or under a width of 384, 16 x width."""
    head_width: PositiveInt | None = None
    """Its hidden size. Unset: 2,048, or under a width of 384, 4 x width."""
    bottleneck: PositiveInt | None = None
    """Size of the class token's embedding. Unset: 256, or the width if less."""
    train_gain: bool = False
    """Learn each prototype's norm, as DINOv2 does."""
    teacher_temperature: Annotated[tuple[PositiveFloat, PositiveFloat], Commas] = (0.04, 0.04)
    """At first, and after its warm-up. The student's is 0.1."""
    temperature_warmup: Probability = 0.3
    """That warm-up, as a fraction of the run."""
    teacher_momentum: Probability | None = None
    """At first; a cosine takes it to 1. Unset: 0.996, or less in under 5,000 steps."""
    final_weight_decay: NonNegativeFloat | None = 0.4
    """A cosine takes optim.weight_decay to this, unless that is 0. null: it stays."""
    freeze_prototypes: Probability = 0.01
    """Fraction of the run, at its start, in which the head's last layer isn't trained."""
    freeze_backbone: Probability = 0.0
    """The same for the backbone, so that a new head can't spoil pre-trained weights."""
    patch_embedding_lr: Probability = 1.0
    """The patch embedding's fraction of the learning rate. DINOv2 has 0.2."""
    sinkhorn: bool = False
    """Balance the teacher's targets over the global batch, in place of centring them."""
    ibot: NonNegativeFloat = 0.0
    """Weight of iBOT's loss on masked patches. DINOv2 has 1."""
    ibot_head: bool = False
    """Give the patches a head of their own."""
    ibot_probability: Probability = 0.5
    """Probability that a global crop is masked."""
    ibot_ratio: Annotated[tuple[Fraction, Fraction], Commas] = (0.1, 0.5)
    """Range of the masked fraction of its patches."""
    koleo: NonNegativeFloat = 0.0
    """Weight of KoLeo, which spreads the features apart. DINOv2 has 0.1."""
    koleo_group: Annotated[int, Field(ge=2, le=4096)] = 32
    """Neighbours are sought in groups: the largest up to this size that divide the batch."""

    inherited = ("prototypes", "head_width", "bottleneck", "train_gain", "ibot_head")


class AdamWSettings(Section):
    betas: Annotated[tuple[Rate, Rate], Commas] = (0.9, 0.999)
    """The decays of the gradients' first and second moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""


class SgdSettings(Section):
    momentum: Rate = 0.9
    """The decay of the gradients' running sum."""


class MuonSettings(AdamWSettings):
    muon_momentum: Rate = 0.95
    """The matrices' Nesterov momentum."""
    muon_scale: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """A matrix's step is times 0.2 sqrt(its longer side), or sqrt(max(1, rows / columns))."""
    muon_lr: PositiveFloat = 1.0
    """The matrices' learning rate, as a multiple of optim.lr."""
    muon_split_qkv: bool = False
    """Orthogonalise the queries', keys' and values' matrices apart."""


class WandbSettings(Section):
    wandb_project: str | None = None
    """The project. Unset: WANDB_PROJECT, or else vitscale."""


class MlflowSettings(Section):
    mlflow_experiment: str | None = None
    """The experiment. Unset: MLFLOW_EXPERIMENT_ID or MLFLOW_EXPERIMENT_NAME, or vitscale."""


class BuiltIn(NamedTuple):
    target: str  # It reads module:class, within the package.
    settings: type[Section] = Section


# Each seam is named after the setting or flag that chooses among its plug-ins.
BUILT_IN: dict[str, dict[str, BuiltIn]] = {
    "objective.name": {
        "supervised": BuiltIn("objectives.supervised:Supervised", SupervisedSettings),
        "masked_patch": BuiltIn("objectives.masked_patch:MaskedPatch", MaskedPatchSettings),
        "mae": BuiltIn("objectives.mae:MaskedAutoencoder", MaeSettings),
        "distill": BuiltIn("objectives.distill:Distillation", DistillSettings),
        "dino": BuiltIn("objectives.dino:Dino", DinoSettings),
    },
    "model.head": {},
    "optim.name": {
        "adamw": BuiltIn("optim.adamw:AdamW", AdamWSettings),
        "sgd": BuiltIn("optim.sgd:SGD", SgdSettings),
        "lamb": BuiltIn("optim.lamb:Lamb", AdamWSettings),
        "muon": BuiltIn("optim.muon:Muon", MuonSettings),
    },
    "data.source": {
        "auto": BuiltIn("data.sources.base:DataSource"),  # The files decide between the next two.
        "shards": BuiltIn("data.sources.shards:Shards"),
        "folders": BuiltIn("data.sources.folders:ImageFolders"),
    },
    "augment.transform": {},
    "log.sinks": {
        "tensorboard": BuiltIn("training.sinks.tensorboard:TensorBoard"),
        "wandb": BuiltIn("training.sinks.wandb:WeightsAndBiases", WandbSettings),
        "mlflow": BuiltIn("training.sinks.mlflow:MLflow", MlflowSettings),
    },
    "format": {  # They are asked in this order whether they recognise a file.
        "npz": BuiltIn("weights.npz:Npz"),
        "transformers": BuiltIn("weights.transformers:Transformers"),
        "timm": BuiltIn("weights.timm:Timm"),
        "bare": BuiltIn("weights.bare:Bare"),
    },
}
