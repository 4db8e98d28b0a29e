"""The built-in plug-ins: where each one's code is, and its settings.

The settings stand here, and not beside the code, so that --help needs no import of torch.
"""

from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from vitscale.config.run import Fraction
from vitscale.config.section import Commas, Probability, Rate, Section, Words


class SupervisedSettings(Section):
    loss: Literal["cross_entropy", "sigmoid", "bce", "mse", "l1", "huber"] = "cross_entropy"
    """The loss. sigmoid sums over classes, bce is DeiT III's mean, the last three regress."""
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
    """Normalise each target patch by its own mean and standard deviation."""
    decoder_depth: PositiveInt | None = None
    """Blocks in the decoder. Unset: 8, or the encoder's if fewer."""
    decoder_width: PositiveInt | None = None
    """The decoder's width. Unset: 512, or the encoder's if less."""
    decoder_heads: PositiveInt | None = None
    """The decoder's attention heads. Unset: 16 at width 512, otherwise the encoder's."""

    inherited = "mask_ratio", "normalise_pixels", "decoder_depth", "decoder_width", "decoder_heads"


class DistillSettings(Section):
    teacher: str | None = None
    """The model to learn from: any source that --init takes."""
    teacher_ema: bool = False
    """Take the teacher's averaged (EMA) weights."""
    teacher_normalisation: Literal["inception", "imagenet", "clip"] | None = None
    """The mean and std that the teacher was trained with, if its files and family don't say."""
    match: Literal["soft", "hard", "features"] | None = None
    """Match the teacher's probabilities, top class or features. Unset: soft if it has a head."""
    temperature: PositiveFloat = 1.0
    """The temperature that divides both models' logits, for soft targets."""
    label_weight: Probability = 0.0
    """The labels' share of the loss. The teacher has the rest. At 0, no labels are needed."""
    smoothing: Rate = 0.0
    """Label smoothing."""

    free = "teacher", "teacher_normalisation"  # A resume compares the teacher's fingerprint.


class DinoSettings(Section):
    global_scale: Annotated[tuple[Fraction, Fraction], Commas] = (0.4, 1.0)
    """Range of the two global crops' fraction of the area."""
    local_scale: Annotated[tuple[Fraction, Fraction], Commas] = (0.05, 0.4)
    """Range of the local crops' fraction of the area."""
    local_crops: Annotated[int, Field(ge=0, le=64)] = 8
    """How many small local crops the student sees, besides the two global ones."""
    local_size: PositiveInt | None = None
    """The local crops' side in pixels. Unset: 3/7 of the model's, in whole patches."""
    distort: bool = True
    """Use DINO's colour jitter, grey, blur and solarising. false: use the augment settings."""
    prototypes: Annotated[int, Field(ge=2, le=2**20)] | None = None
    """Outputs of the projection head. Unset: 65,536, or under a width of 384, 16 x width."""
    head_width: PositiveInt | None = None
    """The projection head's hidden size. Unset: 2,048, or under a width of 384, 4 x width."""
    bottleneck: PositiveInt | None = None
    """Size of the class token's embedding. Unset: 256, or the width if less."""
    train_gain: bool = False
    """Learn each prototype's norm, as DINOv2 does."""
    teacher_temperature: Annotated[tuple[PositiveFloat, PositiveFloat], Commas] = (0.04, 0.04)
    """The teacher's temperature at the start and after its warm-up. The student's is 0.1."""
    temperature_warmup: Probability = 0.3
    """Length of the teacher temperature's warm-up, as a fraction of the run."""
    teacher_momentum: Probability | None = None
    """The teacher's first momentum, which rises to 1. Unset: 0.996, less under 5,000 steps."""
    final_weight_decay: NonNegativeFloat | None = 0.4
    """The value that a nonzero optim.weight_decay moves to, on a cosine. null: it is constant."""
    freeze_prototypes: Probability = 0.01
    """Fraction of the run, at its start, in which the head's last layer isn't trained."""
    freeze_backbone: Probability = 0.0
    """Fraction of the run, at its start, with the backbone frozen, so a new head can't spoil it."""
    patch_embedding_lr: Probability = 1.0
    """The patch embedding's fraction of the learning rate. DINOv2 has 0.2."""
    sinkhorn: bool = False
    """Balance the teacher's targets over the global batch, in place of centring them."""
    ibot: NonNegativeFloat = 0.0
    """Weight of iBOT's loss on masked patches. DINOv2 has 1."""
    ibot_head: bool = False
    """Give iBOT's masked patches a projection head of their own."""
    ibot_probability: Probability = 0.5
    """Probability that iBOT masks a global crop."""
    ibot_ratio: Annotated[tuple[Fraction, Fraction], Commas] = (0.1, 0.5)
    """Range of the fraction of a crop's patches that iBOT masks."""
    koleo: NonNegativeFloat = 0.0
    """Weight of KoLeo, which spreads the features apart. DINOv2 has 0.1."""
    koleo_group: Annotated[int, Field(ge=2, le=4096)] = 32
    """KoLeo seeks neighbours in groups: the largest up to this size that divide the batch."""

    inherited = ("prototypes", "head_width", "bottleneck", "train_gain", "ibot_head")


class SegmentSettings(Section):
    aux_weight: PositiveFloat = 0.4
    """The weight of each auxiliary head's loss."""


class SegmentationHeadSettings(Section):
    class_ids: Annotated[tuple[Annotated[int, Field(ge=0, lt=2**16)], ...], Words] = ()
    """Each class's value in the masks, both labelled and predicted. Unset: from the masks."""
    class_colours: Annotated[tuple[Annotated[str, Field(pattern="^[0-9a-f]{6}$")], ...], Words] = ()
    """Each class's colour in the masks and overlays, such as ff8000. Unset: from the masks."""


class DetectionHeadSettings(Section):
    class_ids: Annotated[tuple[Annotated[int, Field(ge=0, le=2**53)], ...], Words] = ()
    """Each class's category id, which predictions carry. Unset: from the annotations."""

    # These settings limit the objects that are found in an image. A run raises them if need be.
    limited_by: ClassVar[tuple[str, ...]] = ()


class PyramidHeadSettings(DetectionHeadSettings):
    head_width: Annotated[int, Field(ge=2, le=4096)] = 256
    """The width of the head's convolutions or tokens."""
    nms_iou: Fraction = 0.5
    """Of two boxes of a class that overlap more than this, only the likelier is given."""
    max_detections: Annotated[int, Field(ge=1, le=10_000)] = 100
    """The most objects that are found in an image. Unless you set it, it grows to fit the data."""

    limited_by: ClassVar[tuple[str, ...]] = ("max_detections",)


class FasterRcnnHeadSettings(PyramidHeadSettings):
    proposals: Annotated[int, Field(ge=1, le=20_000)] = 1000
    """The regions of an image that go on to the second stage."""

    limited_by = "max_detections", "proposals"


class FasterRcnnSettings(Section):
    sampled_anchors: Annotated[int, Field(ge=2, le=8192)] = 256
    """The anchors of an image that the first stage learns from. At most half are objects."""
    sampled_proposals: Annotated[int, Field(ge=4, le=8192)] = 512
    """The proposals that the second stage learns from. At most a quarter are objects."""


class OneStageSettings(Section):
    points_per_object: Annotated[int, Field(ge=1, le=25)] = 9
    """The most points that learn to predict one object."""
    giou_weight: NonNegativeFloat = 2.0
    """Weight of the boxes' generalised IoU loss."""


class DetrHeadSettings(DetectionHeadSettings):
    queries: Annotated[int, Field(ge=1, le=4096)] = 100
    """Learned queries. Each finds one object, or in EoMT one class, at most."""
    head_width: Annotated[int, Field(ge=32, le=4096, multiple_of=32)] = 256
    """The width of the head's convolutions or tokens."""
    encoder_layers: Annotated[int, Field(ge=0, le=64)] = 6
    """The encoder layers that follow the backbone."""
    decoder_layers: Annotated[int, Field(ge=1, le=64)] = 6
    """The decoder layers. Each one's prediction is matched and scored."""
    head_dropout: Rate = 0.1
    """Dropout in those layers."""

    limited_by = ("queries",)


class DetrSettings(Section):
    l1_weight: NonNegativeFloat = 5.0
    """Weight of the boxes' L1 distance, in the matching and in the loss."""
    giou_weight: NonNegativeFloat = 2.0
    """Weight of the boxes' generalised IoU loss."""
    no_object_weight: Fraction = 0.1
    """An unmatched query's weight in the cross-entropy, where a matched one has 1."""


class SetrSettings(SegmentationHeadSettings):
    head_width: Annotated[int, Field(ge=2, le=4096)] = 256
    """The width of the head's convolutions or tokens."""
    aux_heads: bool = True
    """Train auxiliary heads on earlier blocks too."""


class EomtHeadSettings(SegmentationHeadSettings):
    queries: Annotated[int, Field(ge=1, le=4096)] = 100
    """Learned queries. Each finds one object, or in EoMT one class, at most."""
    query_blocks: PositiveInt | None = None
    """The last blocks, which the queries go through. Unset: 3 of 12, 4 of 24, 5 of 32 or 40."""
    upscalings: Annotated[int, Field(ge=1, le=5)] | None = None
    """How often the patches' grid is doubled. Unset: until a cell is about 4 pixels wide."""


class EomtSettings(Section):
    mask_fading: Annotated[tuple[Probability, Probability], Commas] = (1 / 6, 5 / 6)
    """When masked attention starts to fade and is gone, as fractions of the run. 0,0: no masks."""
    backbone_warmup: Annotated[tuple[Probability, Probability], Commas] = (0.0128, 0.0383)
    """When the backbone's learning rate leaves 0 and is full, as fractions of the run."""
    points_across: Annotated[int, Field(ge=2, le=512)] | None = None
    """Masks are compared at this many points squared. Unset: 112, or the image's side if less."""
    class_weight: NonNegativeFloat = 2.0
    """Weight of the queries' cross-entropy, in the matching and in the loss."""
    mask_weight: NonNegativeFloat = 5.0
    """Weight of the masks' binary cross-entropy."""
    dice_weight: NonNegativeFloat = 5.0
    """Weight of the masks' Dice loss."""
    no_object_weight: Fraction = 0.1
    """An unmatched query's weight in the cross-entropy, where a matched one has 1."""


class AdamWSettings(Section):
    betas: Annotated[tuple[Rate, Rate], Commas] = (0.9, 0.999)
    """The decays of the gradients' first and second moments."""
    eps: PositiveFloat = 1e-8
    """The epsilon that is added to the root of the second moment."""


class SgdSettings(Section):
    momentum: Rate = 0.9
    """The decay of the gradients' running sum."""


class MuonSettings(AdamWSettings):
    muon_momentum: Rate = 0.95
    """The Nesterov momentum of the weight matrices."""
    muon_scale: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """Scale a matrix's step by 0.2 sqrt(its longer side), or by sqrt(max(1, rows / columns))."""
    muon_lr: PositiveFloat = 1.0
    """The weight matrices' learning rate, as a multiple of optim.lr."""
    muon_split_qkv: bool = False
    """Orthogonalise the query, key and value matrices separately."""


class WandbSettings(Section):
    wandb_project: str | None = None
    """The W&B project. Unset: WANDB_PROJECT, or else vitscale."""


class MlflowSettings(Section):
    mlflow_experiment: str | None = None
    """The MLflow experiment. Unset: MLFLOW_EXPERIMENT_ID, MLFLOW_EXPERIMENT_NAME, or vitscale."""


class BuiltIn(NamedTuple):
    target: str  # The form is module:class, relative to the package.
    settings: type[Section] = Section


# A seam is a point where plug-ins fit. It is named after the setting or flag that chooses one.
BUILT_IN: dict[str, dict[str, BuiltIn]] = {
    "objective.name": {
        "supervised": BuiltIn("objectives.supervised:Supervised", SupervisedSettings),
        "masked_patch": BuiltIn("objectives.masked_patch:MaskedPatch", MaskedPatchSettings),
        "mae": BuiltIn("objectives.mae:MaskedAutoencoder", MaeSettings),
        "distill": BuiltIn("objectives.distill:Distillation", DistillSettings),
        "dino": BuiltIn("objectives.dino:Dino", DinoSettings),
        "next_pixel": BuiltIn("objectives.next_pixel:NextPixel"),
        "contrastive": BuiltIn("objectives.contrastive:Contrastive"),
        "segment": BuiltIn("objectives.segment:Segment", SegmentSettings),
        "eomt": BuiltIn("objectives.eomt:Eomt", EomtSettings),
        "one_stage": BuiltIn("objectives.one_stage:OneStage", OneStageSettings),
        "faster_rcnn": BuiltIn("objectives.faster_rcnn:FasterRcnn", FasterRcnnSettings),
        "detr": BuiltIn("objectives.detr:Detr", DetrSettings),
    },
    "model.head": {
        "segment_linear": BuiltIn("model.heads.segmentation:LinearHead", SegmentationHeadSettings),
        "setr_naive": BuiltIn("model.heads.setr:Naive", SetrSettings),
        "setr_pup": BuiltIn("model.heads.setr:ProgressiveUpsampling", SetrSettings),
        "setr_mla": BuiltIn("model.heads.setr:MultiLevelAggregation", SetrSettings),
        "eomt": BuiltIn("model.heads.eomt:EomtHead", EomtHeadSettings),
        "one_stage": BuiltIn("model.heads.one_stage:OneStageHead", PyramidHeadSettings),
        "vit_frcnn": BuiltIn("model.heads.faster_rcnn:VitFrcnn", FasterRcnnHeadSettings),
        "vitdet": BuiltIn("model.heads.faster_rcnn:VitDet", FasterRcnnHeadSettings),
        "detr": BuiltIn("model.heads.detr:DetrHead", DetrHeadSettings),
    },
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
        "peft": BuiltIn("weights.peft:Peft"),
        "npz": BuiltIn("weights.npz:Npz"),
        "transformers": BuiltIn("weights.transformers:Transformers"),
        "timm": BuiltIn("weights.timm:Timm"),
        "bare": BuiltIn("weights.bare:Bare"),
        "onnx": BuiltIn("weights.onnx:Onnx"),  # It is only written.
    },
}
