"""The settings of a run. A field's docstring is its help text."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from vitscale.config.duration import Interval, Length, Period, StepRange, Time, Warmup
from vitscale.config.model import ImageSize, ModelConfig
from vitscale.config.section import (
    Commas,
    Counts,
    OpenSection,
    Origins,
    Probability,
    Section,
    Words,
)
from vitscale.config.text import TextConfig
from vitscale.credentials import redact_address


def _as_several(value: Any) -> Any:
    if value is None:
        return ()
    return (value,) if isinstance(value, str) else value


def _as_named(value: Any) -> Any:
    """Return NAME=PATH pairs, from a recipe's mapping or from flags, and check their form."""
    pairs = (
        [f"{k}={v}" for k, v in value.items()] if isinstance(value, dict) else _as_several(value)
    )
    for pair in pairs if isinstance(pairs, list | tuple) else ():
        if not re.match(r"(?!val=)[A-Za-z][\w-]*=.", str(pair), re.ASCII):
            raise ValueError(
                f"{redact_address(str(pair))!r} is not NAME=PATH, with any name but val."
            )
    return pairs


def _size_as_text(size: int | tuple[int, int]) -> int | str:
    return size if isinstance(size, int) else f"{size[0]}x{size[1]}"


# An address is saved without its credentials.
Address = Annotated[str, PlainSerializer(redact_address)]
Shards = Annotated[tuple[Address, ...], BeforeValidator(_as_several)]
Named = Annotated[tuple[Address, ...], BeforeValidator(_as_named)]
Task = Literal["single_label", "multi_label", "regression"]
Column = Annotated[str, Field(coerce_numbers_to_str=True)]
Fraction = Annotated[float, Field(gt=0, le=1)]
# A pair is saved as text, since in a list it would read as two sizes.
ListedSize = Annotated[ImageSize, PlainSerializer(_size_as_text)]
ShortSide = Annotated[int, Field(ge=1, le=2**14)] | Literal["native"]
Zoom = Annotated[float, Field(ge=1 / 16, le=8)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class ObjectiveConfig(OpenSection):
    name: str = "supervised"
    """The training objective, which defines the loss."""


class DataConfig(OpenSection):
    source: str = "auto"
    """What reads data.train and data.val. auto: folders if they hold loose images, else shards."""
    train: Shards = ()
    """A folder of images, or shards: folders, files, patterns or URLs. Unset: the demo set."""
    val: Shards = ()
    """The validation data: a folder of images, or shards, as for data.train."""
    labels: Address | None = None
    """A table of labels or captions (CSV, JSONL, Parquet), COCO's JSON, or masks or boxes."""
    val_labels: Address | None = None
    """A table, masks or boxes for the validation data alone. Unset: data.labels."""
    task: Task | None = None
    """Whether an image has one class, any number, or values. Unset: what the labels show."""
    train_list: Address | None = None
    """Take only the training images that this list or table names."""
    val_list: Address | None = None
    """Take only the validation images that this list or table names."""
    label_column: Column | None = None
    """The table's label column, by title or number from 1, or several: a,b,c. Unset: detected."""
    key_column: Column | None = None
    """The table's column of image names, by title or number from 1. Unset: detected."""
    label_field: str | None = None
    """Where a label or caption is (a suffix, json.NAME or folder), or how masks' names end."""
    image_field: str | None = None
    """The image's suffix, such as jpg or left.png, if a sample has several. Unset: any."""
    classes: Address | None = None
    """A file of class names: one a line, JSON, a table, or YOLO's YAML. Unset: from the data."""
    ignore_index: Annotated[tuple[int | Literal["unlisted"], ...], Words] = (255,)
    """The values of unlabelled pixels in masks, or none. unlisted: all that are of no class."""
    mask_format: Literal["auto", "ids", "colours", "binary", "cityscapes", "ade20k"] = "auto"
    """What tells a pixel's class in the masks, or the public set whose ids they have."""
    masks_drawn_on: Literal["auto", "stored", "upright"] = "auto"
    """Whether masks were drawn before or after their images' EXIF turn. auto: as sizes show."""
    boxes_drawn_on: Literal["auto", "stored", "upright"] = "auto"
    """Whether boxes were drawn before or after their images' EXIF turn. auto: as sizes show."""
    wrong_sizes: Literal["refuse", "rescale", "ignore"] = "refuse"
    """What to do if an image hasn't the size that is stated with its boxes."""
    weights: Annotated[tuple[PositiveFloat, ...], Words] = ()
    """Mix datasets: the share of every epoch that each entry of data.train gets."""
    balance: Probability = 0.0
    """Draw rare classes more often. 1: all classes equally; 0.5: by the root of their size."""
    target_mean: Annotated[tuple[float, ...], Words] = ()
    """The mean that standardises a regression's targets. Unset: the training data's."""
    target_std: Annotated[tuple[PositiveFloat, ...], Words] = ()
    """The standard deviation that scales a regression's targets. Unset: the training data's."""
    subset: Fraction | None = None
    """Train on this fraction of the samples, drawn by data.subset_seed. Unset: on all."""
    images_per_class: PositiveInt | None = None
    """Train on this many images of each class, drawn by data.subset_seed. Unset: on all."""
    subset_seed: Seed = 0
    """The seed that draws a training subset. With one seed, larger subsets contain smaller."""
    run_length: Annotated[int, Field(ge=1, le=4096)] = 1
    """Shuffle runs of this many neighbouring samples, so that one request serves many."""
    max_undecodable: Probability | None = None
    """The fraction of a set that may be undecodable. Unset: 0.01, or up to 10 of a small set."""
    white_level: PositiveFloat | None = None
    """The value of white in 16-bit or float images, such as 4095 for 12 bits."""
    check_manifest: bool = True
    """Refuse shards that contradict their vitscale.json. false: they were changed on purpose."""
    timeout: Time = "60s"
    """How long a request to remote storage may take, or a pipe: command may stay silent."""
    retries: Annotated[int, Field(ge=0, le=100)] = 10
    """How often a failed request to remote storage is sent again."""
    disk_cache: str | None = None
    """A folder on each node's own disk, for copies of remote shards. $NAME is filled in there."""
    disk_cache_gb: PositiveFloat = 200
    """The size limit of data.disk_cache, in GB."""
    decode_side: PositiveInt | None = None
    """In training, decode JPEGs at 1/2, 1/4 or 1/8 scale, down to this short side."""
    augment_on: Literal["auto", "device", "workers"] = "auto"
    """Where photometric augmentation runs. auto: on a GPU, if the run is compiled."""
    workers: NonNegativeInt | None = None
    """Loader processes for each rank. Unset: from the CPUs that the rank may use."""
    mean: Annotated[tuple[float, float, float], Commas] = (0.5, 0.5, 0.5)
    """The mean that is subtracted from each channel, with pixels from 0 to 1."""
    std: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], Commas] = (0.5, 0.5, 0.5)
    """The standard deviation that divides each channel, after data.mean is subtracted."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """The resizing filter, always antialiased."""
    center_crop: Fraction = 0.875
    """Fraction of the image's short side that evaluation keeps."""
    resize: Literal["crop", "squash", "pad"] = "crop"
    """Whether evaluation crops an image to the input's aspect, squashes it, or pads it."""
    short_side: ShortSide | None = None
    """Segment images at this short side, or unresized: native. Unset: at the input's."""

    @model_validator(mode="after")
    def _check_subset(self) -> Self:
        if self.subset and self.images_per_class:
            raise ValueError("Give either subset or images_per_class, not both.")
        if self.weights and len(self.weights) != len(self.train):
            raise ValueError(
                f"data.weights has {len(self.weights)} weights for the {len(self.train)} entries "
                "of data.train. Give one for each. To join shards into one entry, write A::B."
            )
        if (self.weights or self.balance) and self.run_length > 1:
            raise ValueError("With data.weights or data.balance, data.run_length must be 1.")
        if self.decode_side and self.short_side == "native":
            raise ValueError("decode_side would shrink what short_side keeps native. Unset one.")
        return self


class AugmentConfig(Section):
    crop_scale: Annotated[tuple[Fraction, Fraction], Commas] | None = (0.08, 1.0)
    """Range of the random crop's fraction of the area. null: evaluation's centre crop."""
    crop_ratio: Annotated[tuple[PositiveFloat, PositiveFloat], Commas] = (0.75, 4 / 3)
    """Range of the random crop's width over its height, as a multiple of the input's."""
    crop_by: Literal["area", "height"] = "area"
    """Draw the crop's area uniformly, as in torchvision, or its height, as in TensorFlow."""
    crop_padding: Annotated[int, Field(ge=0, le=256)] | None = None
    """Replace the random resized crop: resize, pad by this many mirrored pixels, and crop."""
    scale_jitter: Annotated[tuple[Zoom, Zoom], Commas] | None = None
    """Replace the random resized crop: scale data.short_side within this range, crop and pad."""
    max_class_share: Fraction = 1.0
    """Move such a crop, up to 10 times, until no class has this fraction of its mask."""
    flip: Probability = 0.5
    """Probability of a left-right flip."""
    vertical_flip: Probability = 0.0
    """Probability of a top-bottom flip."""
    quarter_turns: bool = False
    """Turn the crop by 0, 90, 180 or 270 degrees. An input that isn't square gets 0 or 180."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    """Rotate the crop by up to this many degrees either way. The corners get the mean colour."""
    rand_augment: str | None = None
    """RandAugment in timm's notation, such as rand-m9-mstd0.5-inc1."""
    three_augment: bool = False
    """DeiT III's 3-Augment: one of grey, solarise and blur."""
    color_jitter: Probability = 0.0
    """Scale brightness, contrast and saturation, each by up to this much."""
    saturation_jitter: Probability | None = None
    """Scale the saturation by up to this much. Unset: by augment.color_jitter."""
    hue_jitter: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Shift the hue by up to this fraction of the colour circle."""
    jitter_probability: Probability = 1.0
    """Probability that a sample's colours are jittered at all."""
    grey: Probability = 0.0
    """Probability of converting to greyscale after the colour jitter, as in DINO."""
    blur: Probability = 0.0
    """Probability of a Gaussian blur."""
    blur_radius: Annotated[float, Field(ge=0.1, le=2)] = 2.0
    """The blur's largest standard deviation, in pixels. It is drawn uniformly from 0.1 up."""
    solarise: Probability = 0.0
    """Probability of solarising, which inverts the brighter half of the values."""
    erase: Probability = 0.0
    """Probability of filling a random rectangle with noise."""
    mixup: NonNegativeFloat = 0.0
    """Mixup's alpha. 0 turns it off."""
    cutmix: NonNegativeFloat = 0.0
    """CutMix's alpha. 0 turns it off. With both on, each pair takes one at even odds."""
    mix_probability: Probability = 1.0
    """Probability that a pair of samples is mixed at all."""
    repeats: Annotated[int, Field(ge=1, le=64)] = 1
    """Repeated augmentation: how often each sample appears in its batch."""
    transform: str | None = None
    """A plug-in's transform, in place of the crop, the flip and the photometric augmentation."""

    @property
    def is_photometric(self) -> bool:
        any_of = self.rand_augment or self.three_augment or self.jitters or self.erase
        return bool(any_of or self.distorts) and not self.transform

    @property
    def jitters(self) -> bool:
        return bool(self.color_jitter or self.saturation_jitter)

    @property
    def distorts(self) -> bool:
        return bool(self.hue_jitter or self.grey or self.blur or self.solarise)

    @field_validator("crop_scale", "crop_ratio", "scale_jitter")
    @classmethod
    def _check_range(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends and ends[0] > ends[1]:
            raise ValueError(f"Put the smaller end of {ends} first.")
        return ends

    @field_validator("rand_augment")
    @classmethod
    def _check_notation(cls, policy: str | None) -> str | None:
        # timm would silently ignore some parts that it can't read.
        notation = r"rand(-((m|n|mmax)\d+|inc[01]|(mstd|p)\d+(\.\d+)?))*"
        if policy is not None and not re.fullmatch(notation, policy):
            raise ValueError(
                f"{policy!r} is not like rand-m9-mstd0.5-inc1. "
                "The parts after rand are m, n, p, mstd, mmax and inc, each with a number."
            )
        return policy


class OptimConfig(OpenSection):
    name: str = "adamw"
    """The optimiser."""
    lr: NonNegativeFloat = 1e-3
    """Peak learning rate. It is not scaled by the batch size."""
    final_lr: NonNegativeFloat = 0.0
    """The learning rate that the decay, or the cool-down, ends at."""
    schedule: Literal["cosine", "linear", "poly", "step", "constant", "rsqrt"] = "cosine"
    """How the learning rate falls after the warm-up. poly is linear to the power of 0.9."""
    steps_at: Annotated[tuple[Interval, ...], Words, Field(min_length=1)] = ("67%", "92%")
    """When the step schedule falls to a tenth: 1000, 200ep or 89%."""
    timescale: Length | None = None
    """The time in which rsqrt halves the squared learning rate. Unset: the warm-up, or 10000."""
    weight_decay: NonNegativeFloat = 0.1
    """Weight decay, as in PyTorch. Biases, norms, LayerScale, positions, class token: none."""
    layer_decay: Fraction = 1.0
    """Each block's learning rate as a fraction of the next one's. The head has all of it."""
    head_lr_scale: PositiveFloat = 1.0
    """The head's learning rate, as a multiple of optim.lr. A new head needs more in short runs."""
    lora_lr_scale: PositiveFloat = 10.0
    """The learning rate of LoRA's terms, as a multiple of what their matrices would get."""
    clip: NonNegativeFloat = 1.0
    """Largest global gradient norm. 0 turns clipping off."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Decay of a moving average of the weights, which is evaluated and saved too. Unset: none."""
    ema_warmup: bool = True
    """Cap optim.ema at (1 + step) / (10 + step), so that the average forgets the first weights."""

    @property
    def is_open_ended(self) -> bool:
        """Whether the learning rate before the cool-down is independent of the run's length."""
        return self.schedule in ("constant", "rsqrt")


class TrainConfig(Section):
    batch_size: Annotated[int, Field(gt=0, le=2**24)] = 1024
    """The global batch: samples in one update, over all ranks."""
    micro_batch_size: PositiveInt | None = None
    """Samples in one forward pass on one rank. Unset: the most that fit."""
    duration: Length = "90ep"
    """Length of the run: 1000 (steps) or 90ep."""
    warmup: Warmup = "5%"
    """Length of the linear warm-up: 1000, 5ep or 5%."""
    cooldown: Warmup = 0
    """Length of a final phase in which the learning rate falls linearly to optim.final_lr."""
    early_sizes: Annotated[tuple[ListedSize, ...], Words, Field(max_length=4)] = ()
    """Progressive resolution: the image sizes to train at before model.image_size."""
    early_sizes_until: Annotated[tuple[Interval, ...], Words] = ()
    """When each of train.early_sizes ends: 1000, 30ep or 40%. Unset: all take equally long."""
    patch_dropout_until: Interval | None = None
    """When model.patch_dropout is turned off: 1000, 80ep or 90%. Unset: never."""
    seed: Seed = 0
    """The seed of the initial weights, the data order and all augmentation."""
    compile: bool | None = None
    """Compile each block with torch.compile. Unset: on CUDA only."""
    fused_kernels: bool = True
    """In compiled blocks on a GPU, use vitscale's Triton kernels for the norms, GELU and FP8."""
    cuda_graphs: bool | Literal["auto"] = "auto"
    """Replay the blocks from CUDA graphs. auto: if the host would limit the run, and they fit."""
    fp8: bool = False
    """Do the blocks' matmuls in FP8. It trades precision for speed."""
    self_check: bool = True
    """Compare tuned kernels with plain ones at the start, and weights with their fp32 masters."""
    max_skipped: PositiveInt = 20
    """Fail when this many updates in a row have non-finite gradients."""
    max_spike: Interval | None = "5%"
    """Fail when the loss stays high, or the features stay collapsed, this long. null: never."""
    deterministic: bool = False
    """Use only deterministic GPU kernels, so that a resumed run matches bit for bit."""
    stop_at: PositiveInt | None = None
    """Save and exit after this step, leaving the schedule as it is."""
    stall_timeout: Time = "15min"
    """End the job, with each rank's stacks, when a step takes this long."""

    def compiles(self, on_gpu: bool) -> bool:
        return on_gpu if self.compile is None else self.compile


class FinetuneConfig(Section):
    head: Literal["auto", "new", "keep", "zero_shot"] = "auto"
    """What becomes of init's head or text tower. auto: keep what fits. zero_shot: from prompts."""
    final_norm: Literal["keep", "new"] = "keep"
    """Whether the norm before the head carries over. MAE's fine-tuning starts a new one."""
    normalisation: Literal["inception", "imagenet", "clip"] | None = None
    """The mean and std that init was trained with, if its files and family don't say."""


class CheckpointConfig(Section):
    every: Period = "30min"
    """How often to save: 1000, 1ep, 5% or 30min."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints to keep, besides the best."""
    milestones: Annotated[tuple[Interval, ...], Words] = ()
    """Steps at which to save a checkpoint that is never deleted: 100000, 30ep or 25%."""
    allow_changes: bool = False
    """Resume although the recipe or the data differs from the checkpoint's."""
    branch_from: str | None = None
    """Another run's checkpoint to start from, while this run has none of its own."""


class EvalConfig(Section):
    every: Interval | None = "5%"
    """How often to evaluate: 1000, 1ep or 5%. null: only at the end."""
    knn: Annotated[int, Field(ge=0, le=1000)] | None = None
    """Also measure k-NN accuracy, with this k. Unset: 20 with dino or eval.knn_train."""
    knn_train: Shards = ()
    """The labelled images that k-NN searches and the probe is fitted to. Unset: data.train."""
    knn_labels: Address | None = None
    """A table of labels for eval.knn_train, if that has none of its own."""
    knn_bank: PositiveInt = 100_000
    """The most samples that k-NN searches, or that the linear probe is fitted to."""
    linear_probe: bool = False
    """Also score by a logistic regression on the frozen features."""
    block: int | None = None
    """The block whose features embed and the probes read, counted from 0. Unset: the last."""
    sets: Named = ()
    """More validation sets, each with scores of its own: NAME=PATH."""
    set_labels: Named = ()
    """Label tables or masks for the sets of eval.sets that need them: NAME=PATH."""
    own_classes: Annotated[tuple[str, ...], Words] = ()
    """The sets to score on the logits of their own classes alone. data.val is called val."""
    seen: Annotated[tuple[str, ...], Words] = ()
    """The sets that are known to hold training images: val, knn, fewshot, or names of eval.sets."""
    prompts: Annotated[tuple[str, ...], BeforeValidator(_as_several), Field(max_length=1000)] = ()
    """Classify zero-shot, with each class's name in these texts, such as "a photo of a {}."."""
    class_names: Shards = ()
    """A file of the names to put into the prompts: FILE for data.val, or NAME=FILE for a set."""
    retrieval: Annotated[tuple[str, ...], Words] = ()
    """With eval.prompts, the sets that are still scored by their captions. data.val is val."""
    best_by: str | None = None
    """The metric that chooses the best checkpoint, such as mean_class_top1. Unset: the task's."""
    patience: PositiveInt | None = None
    """End the run when this many evaluations in a row haven't improved on the best."""
    stride: Annotated[float, Field(ge=0.1, le=1)] = 2 / 3
    """In segmentation, the step between sliding windows, as a fraction of their side."""
    scales: Annotated[tuple[Zoom, ...], Words, Field(min_length=1, max_length=16)] = (1.0,)
    """In segmentation, average the predictions at these multiples of data.short_side."""
    flip: bool = False
    """In segmentation, average in the predictions for the mirrored image."""

    @field_validator("prompts")
    @classmethod
    def _check_prompts(cls, prompts: tuple[str, ...]) -> tuple[str, ...]:
        if lacking := [prompt for prompt in prompts if "{}" not in prompt]:
            raise ValueError(
                f"{lacking[0]!r} has no {{}} for the class's name. Put each prompt in quotes, as "
                'in "a photo of a {}.".'
            )
        return prompts

    @property
    def class_name_files(self) -> dict[str, str]:
        """The files of eval.class_names, by the name of their set."""
        named = (re.fullmatch(r"(?:([A-Za-z][\w-]*)=)?(.*)", each) for each in self.class_names)
        return {match[1] or "val": match[2] for match in named if match}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        named = {*by_name(self.set_labels), *self.own_classes, *set(self.seen) - {"fewshot", "knn"}}
        named |= {*self.retrieval, *self.class_name_files}
        if named := named - {"val", *by_name(self.sets)}:
            raise ValueError(f"eval.sets has no set that is called {min(named)}.")
        return self


MASK_SETTINGS = "data.ignore_index", "data.mask_format", "data.masks_drawn_on"
BOX_SETTINGS = "data.boxes_drawn_on", "data.wrong_sizes"
WINDOW_SETTINGS = "eval.stride", "eval.scales", "eval.flip"  # They decide what masks are predicted.


def by_name(pairs: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Group NAME=PATH pairs by name. A name may have several paths."""
    split = [pair.partition("=") for pair in pairs]
    return {name: tuple(path for n, _, path in split if n == name) for name, _, _ in split}


class FewshotConfig(Section):
    every: Interval | None = None
    """How often a run fits the few-shot probe: 1000, 1ep or 5%. Unset: never."""
    train: Shards = ()
    """Labelled shards to draw the few-shot examples from. Unset: data.train."""
    val: Shards = ()
    """Labelled shards to score the few-shot probe on. Unset: data.val."""
    shots: Annotated[Counts, Field(min_length=1)] = (1, 5, 10, 25)
    """How many examples of each class the probe is fitted to. Each number gets a score."""
    draws: Annotated[int, Field(ge=1, le=100)] = 3
    """How many draws of the examples are averaged."""
    ridge: PositiveFloat = 1024
    """The weight of the L2 penalty in the few-shot probe's ridge regression."""


class LogConfig(OpenSection):
    every: Interval | None = None
    """How often to record the metrics: 50, 1ep or 1%. Unset: 50, or 2% of a shorter run."""
    diagnostics: Interval | None = 500
    """How often to record attention logits and norms by block. null: only after a loss spike."""
    profile: StepRange | None = None
    """Record a torch.profiler trace of these steps on rank 0: 20 or 20-22."""
    sinks: Annotated[tuple[str, ...], Words] = ("tensorboard",)
    """Where the metrics go, besides metrics.jsonl and the screen."""
    send_images: bool = False
    """Send W&B and MLflow pictures of the training images too."""


class Config(Section):
    output: str | None = None
    """The run folder. The same command again resumes it. Unset: a fresh one under runs/."""
    ds_config: str = "zero2"
    """A DeepSpeed JSON file, or the name of a shipped one."""
    init: str | None = None
    """The weights to start from: a run, checkpoint, model folder, file or Hugging Face id."""
    init_ema: bool = False
    """Take the averaged (EMA) weights of the run or checkpoint that init names."""
    from_scratch: bool = False
    """Confirm that random weights are intended, where other settings suggest a missing init."""
    plugins: Annotated[tuple[str, ...], BeforeValidator(_as_several)] = ()
    """Python files or modules to import, for the plug-ins that they register."""
    model: ModelConfig = ModelConfig()
    text: TextConfig = TextConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    optim: OptimConfig = OptimConfig()
    train: TrainConfig = TrainConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    fewshot: FewshotConfig = FewshotConfig()
    log: LogConfig = LogConfig()

    _origins: Origins = PrivateAttr(default_factory=Origins)

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        train, model = self.train, self.model
        if train.patch_dropout_until and not model.patch_dropout:
            raise ValueError("train.patch_dropout_until needs a model.patch_dropout above 0.")
        if len(train.early_sizes_until) not in (0, len(train.early_sizes)):
            raise ValueError("Give train.early_sizes_until an end for each of train.early_sizes.")
        for size in train.early_sizes:
            early = model.model_copy(update={"image_size": size})
            sides = list(zip(early.input_size, model.input_size, strict=True))
            if any(side > final for side, final in sides):
                raise ValueError(
                    f"train.early_sizes has {early.pixels}, which exceeds the final size, "
                    f"model.image_size, of {model.pixels}."
                )
            if not model.is_resnet and any(side % model.patch_size for side, _ in sides):
                raise ValueError(
                    f"train.early_sizes has {early.pixels}, which is no multiple of the patch, "
                    f"{model.patch_size}."
                )
        return self

    @model_validator(mode="after")
    def _check_against_model(self) -> Self:
        model, block = self.model, self.eval.block
        if block is not None and not -model.depth <= block < model.depth:
            raise ValueError(f"eval.block is {block}, but the model has {model.depth} blocks.")
        if model.palette and {*self.data.mean, *self.data.std} != {0.5}:
            raise ValueError(
                "A model.palette's colours run from -1 to 1. Set data.mean and data.std to "
                "0.5,0.5,0.5."
            )
        return self

    @property
    def origins(self) -> Origins:
        """Where each setting was given. It is empty for a config read from a job's file."""
        return self._origins

    @property
    def text_tower(self) -> TextConfig | None:
        return self.text if self.text.depth else None

    def is_zero_shot(self, set_name: str) -> bool:
        """Return whether a validation set is classified by prompts, and not matched to captions."""
        return bool(self.text.depth and self.eval.prompts) and set_name not in self.eval.retrieval

    def with_origins(self, origins: Origins) -> Self:
        config = self.model_copy()
        config._origins = origins
        return config

    def with_model(self, **fields: Any) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update=fields)})

    def with_text(self, **fields: Any) -> Self:
        return self.model_copy(update={"text": self.text.model_copy(update=fields)})

    def with_data(self, **fields: Any) -> Self:
        return self.model_copy(update={"data": self.data.model_copy(update=fields)})

    def with_train(self, **fields: Any) -> Self:
        return self.model_copy(update={"train": self.train.model_copy(update=fields)})
