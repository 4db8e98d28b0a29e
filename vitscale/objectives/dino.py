"""Self-distillation: DINO (Caron et al., arXiv 2104.14294), and with iBOT's patch loss, KoLeo and
Sinkhorn's targets, DINOv2 (Oquab et al., arXiv 2304.07193).

Crops are laid out sample by sample, so that each has a position in the global batch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import Config
from vitscale.config.built_in import DinoSettings
from vitscale.data.pipeline.views import View
from vitscale.data.sample import Batch
from vitscale.model import Network, RandomKey
from vitscale.model.network import initialise_layers
from vitscale.objectives.base import MicroBatches, Objective, Ranks, Scores
from vitscale.objectives.markers import ema
from vitscale.objectives.masking import block_masks
from vitscale.objectives.spec import Spec, refuse_obstacles
from vitscale.optim.base import ParamOptions
from vitscale.rng import upload

_GLOBAL_CROPS, _STUDENT_TEMPERATURE, _CENTRE_MOMENTUM, _SINKHORN_ROUNDS = 2, 0.1, 0.9, 3
_SMALLEST_PUBLISHED = 384  # A narrower model gets a smaller head.
_MAX_LOGIT = 60
# These are the thresholds of a collapse. Entropies and information are fractions of their maximum.
_LEAST_SPREAD, _LEAST_INFORMATION, _UNIFORM, _ONE_PROTOTYPE = 0.01, 0.05, 0.9995, 0.02
_ROWS_AT_A_TIME = 512  # The fp32 logits of all masked patches at once would take gigabytes.

Targets = Callable[[slice], Tensor]  # It returns the targets (rows, prototypes) of some rows.


class ProjectionHead(nn.Module):
    def __init__(
        self, width: int, hidden: int, bottleneck: int, prototypes: int, gain: bool
    ) -> None:
        super().__init__()
        layers = nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU()
        self.mlp = nn.Sequential(*layers, nn.Linear(hidden, bottleneck))
        self.last_layer = nn.Linear(bottleneck, prototypes, bias=False)
        self.last_gain = nn.Parameter(torch.ones(prototypes)) if gain else None
        initialise_layers(self, is_xavier=False)

    def forward(self, features: Tensor) -> Tensor:
        """Map features (rows, width) to unit vectors (rows, bottleneck)."""
        return F.normalize(self.mlp(features).float(), dim=1)

    def prototypes(self) -> Tensor:
        """Return the matrix (prototypes, bottleneck) that turns those vectors into logits."""
        directions = F.normalize(self.last_layer.weight.float(), dim=1)
        return directions if self.last_gain is None else directions * self.last_gain[:, None]


class Masks(NamedTuple):
    """The masked patches of a micro-batch's global crops. A padding row has a weight of 0."""

    is_masked: Tensor  # (crops, patches)
    crops: Tensor  # (rows,): the crop of each masked patch
    patches: Tensor  # (rows,): its number in that crop
    weights: Tensor  # (rows,): 1 over its crop's masked patches


class TeacherOutput(NamedTuple):
    """The teacher's output for a micro-batch. Logits are formed only when a loss needs them."""

    first: int  # This is the micro-batch's position in the global batch.
    step: int
    features: Tensor  # (crops, features)
    masks: Masks | None
    embeddings: list[Tensor]  # (rows, bottleneck): of the class tokens, then of masked patches
    biases: list[Tensor] | None = None  # (prototypes,): Sinkhorn's bias for each embedding
    students: Tensor | None = None  # (global batch, 2, features): the student's, for KoLeo


class Dino(Objective):
    Settings = DinoSettings

    needs_labels, follows_length = False, True
    best_by, result = "knn_top1", "teacher"
    optional = "mask_token", "centres", "heads.1.", "teacher_heads.1."  # They depend on iBOT.
    heads: Any  # The first is the class token's and the last the patches'. They may be the same.
    teacher_heads: Any
    centres: Tensor  # (kinds, prototypes): of the class tokens' logits, and any patches'
    signs: Tensor  # The last step's prototype entropy and feature spread, which show a collapse.

    @classmethod
    def spec(cls, config: Config) -> Spec:
        cls._check(config)
        return Spec(
            views=cls._views(config),
            metric_names=("dino_loss", "ibot_loss", "teacher_entropy"),
            collapse=_collapse,
            needs_prepare=partial(cls._needs_prepare, config),
        )

    @classmethod
    def _check(cls, config: Config) -> None:
        model, settings = config.model, cls.settings_in(config.objective)
        patch = 1 if model.is_resnet or model.drop_remainder else model.patch_size
        ibot, local_size = settings.ibot, settings.local_size or 0
        obstacles = {
            "optim.ema: its teacher is the average": config.optim.ema,
            "model.freeze all, which leaves the backbone as it is": model.freeze == "all",
            f"a local_size that the patch, {patch}, doesn't divide": local_size % patch,
            "objective.ibot and convolutions, which would see the masked pixels": (
                ibot and model.resnet_stages
            ),
            "objective.ibot and model.patch_dropout": ibot and model.patch_dropout,
            "objective.ibot and model.fc_norm, which skips the patches": ibot and model.fc_norm,
            "augment.crop_padding or augment.transform, which would replace its crops": (
                config.augment.crop_padding is not None or config.augment.transform
            ),
            **{
                f"an objective.{name} whose larger end is first": ends[0] > ends[1]
                for name in ("global_scale", "local_scale", "ibot_ratio")
                if (ends := getattr(settings, name))
            },
            "objective.koleo and a batch of 1": settings.koleo and config.train.batch_size == 1,
        }
        refuse_obstacles("dino", obstacles)

    @classmethod
    def _views(cls, config: Config) -> Sequence[View]:
        model, settings = config.model, cls.settings_in(config.objective)
        side, patch = min(model.input_size), model.patch_size
        local = settings.local_size or patch * max(1, round(3 / 7 * side / patch))

        def view(size: int | None, scale: Any, blur: float, solarise: float = 0) -> View:
            colours = {"color_jitter": 0.4, "saturation_jitter": 0.2, "hue_jitter": 0.1}
            colours |= {"jitter_probability": 0.8, "grey": 0.2, "solarise": solarise, "blur": blur}
            colours["blur_radius"] = min(2, max(0.1, side / 112))  # It is 2 at 224 pixels.
            return View.of(config, size, crop_scale=scale, **colours if settings.distort else {})

        wide = view(None, settings.global_scale, 1), view(None, settings.global_scale, 0.1, 0.2)
        return [*wide, *[view(local, settings.local_scale, 0.5)] * settings.local_crops]

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model, config)
        settings, width = self.settings, model.num_features
        is_small = width < _SMALLEST_PUBLISHED
        prototypes = settings.prototypes or (16 * width if is_small else 65_536)
        hidden, usual = settings.head_width or (4 * width if is_small else 2048), min(256, width)
        sizes = [(width, hidden, settings.bottleneck or usual)]
        if settings.ibot and (settings.ibot_head or width != model.config.width):
            sizes.append((model.config.width, hidden, usual))
        self.heads = nn.ModuleList(
            ProjectionHead(*s, prototypes, settings.train_gain) for s in sizes
        )
        self.mask_token = nn.Parameter(torch.zeros(model.config.width)) if settings.ibot else None
        self.teacher = ema(model, self._momentum)
        self.teacher_heads = ema(self.heads, self._momentum)
        self.register_buffer("centres", torch.zeros(1 + bool(settings.ibot), prototypes))
        self.register_buffer("signs", torch.ones(2))
        self.group = _koleo_group(settings, config.train.batch_size)

    # The schedules.

    def _momentum(self, step: int) -> float:
        first = self.settings.teacher_momentum
        if first is None:
            first = min(0.996, max(0.9, 1 - 20 / self.total_steps))
        return self._cosine(first, 1, step - 1)

    def param_options(self, name: str, parameter: Tensor, step: int) -> ParamOptions:
        settings = self.settings
        lr_scale, decay = super().param_options(name, parameter, step)
        if name.startswith("model.patch_embed."):
            lr_scale *= settings.patch_embedding_lr
        elif name == "mask_token":  # It is an embedding, as the class token is.
            lr_scale = super().param_options("model.cls_token", parameter, step).lr_scale

        frozen_until = settings.freeze_prototypes if ".last_" in name else 0
        if name.startswith("model."):
            frozen_until = settings.freeze_backbone
        if (step - 1) / self.total_steps < frozen_until:
            lr_scale = 0.0
        if decay and (last := settings.final_weight_decay) is not None:
            decay *= self._cosine(1, last / decay, step - 1)
        return ParamOptions(lr_scale, decay)

    def _temperature(self, done: int) -> float:
        """Return the teacher's temperature. Evaluation uses the last, so that losses compare."""
        first, last = self.settings.teacher_temperature
        warmup = self.settings.temperature_warmup * self.total_steps
        return first + (last - first) * done / warmup if self.training and done < warmup else last

    def _cosine(self, first: float, last: float, done: int) -> float:
        return last + (first - last) * (1 + math.cos(math.pi * done / self.total_steps)) / 2

    # What needs the whole global batch.

    @classmethod
    def _needs_prepare(cls, config: Config, micro_batch_size: int) -> bool:
        settings = cls.settings_in(config.objective)
        group = _koleo_group(settings, config.train.batch_size)
        return bool(settings.sinkhorn or (settings.koleo and micro_batch_size % group))

    def prepare(self, micro_batches: MicroBatches, ranks: Ranks) -> list[TeacherOutput]:
        """Run the teacher ahead for Sinkhorn, and the student too if KoLeo's groups are split."""
        outputs, students = [], []
        for batch, key in micro_batches:
            crops = _by_sample(batch.views[:_GLOBAL_CROPS])
            outputs.append(teacher := self._teach(crops, key))
            if self.settings.koleo and len(batch.images) % self.group:
                crop_key = _of_crops(key, "global", _GLOBAL_CROPS)
                features, _ = self._encode(self.model, crops, crop_key, teacher.masks)
                students.append(features.float().unflatten(0, (-1, _GLOBAL_CROPS)))
        biases = None
        if self.settings.sinkhorn:
            biases = [self._sinkhorn(outputs, kind, ranks) for kind in range(len(self.centres))]
        all_students = ranks.gather(torch.cat(students)) if students else None
        return [output._replace(biases=biases, students=all_students) for output in outputs]

    def _sinkhorn(self, outputs: list[TeacherOutput], kind: int, ranks: Ranks) -> Tensor:
        """Return Sinkhorn's balancing as a bias for each prototype, so that no logits are kept.

        The rounds scale each prototype and then each sample, which is what a softmax does.
        """
        temperature = self._temperature(outputs[0].step)
        scaled = torch.cat([each.embeddings[kind] for each in outputs]) / temperature
        counts = torch.cat([_counts(each, kind) for each in outputs])
        prototypes = self.teacher_heads[-kind].prototypes()
        # The first round cancels this start, which only keeps exp() finite.
        bias = (_MAX_LOGIT - prototypes.norm(dim=1) / temperature).clamp(max=0)
        parts = list(zip(scaled.split(_ROWS_AT_A_TIME), counts.split(_ROWS_AT_A_TIME), strict=True))
        for number in range(_SINKHORN_ROUNDS):
            mass = torch.zeros_like(bias)
            for rows, count in parts:
                logits = F.linear(rows, prototypes) + bias
                mass += _weighted_sum(logits.softmax(dim=1) if number else logits.exp(), count)
            bias -= ranks.sum(mass).clamp(min=torch.finfo(mass.dtype).tiny).log()
            bias -= bias.mean()
        return bias

    # The loss.

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        settings, count, views = self.settings, len(images), batch.views
        crops = _by_sample(views[:_GLOBAL_CROPS])
        with torch.no_grad():
            teacher = batch.prepared or self._teach(crops, key)
            targets = self._targets(teacher, 0)(slice(None))
            sums = self._sums(teacher) | {"targets": targets.sum(dim=0)}
        wide, patches = self._encode(self.model, crops, _of_crops(key, "global", 2), teacher.masks)
        features = wide.unflatten(0, (count, -1))  # (samples, crops, features)
        if local := views[_GLOBAL_CROPS:]:
            crop_key = _of_crops(key, "local", len(local))
            small, _ = self._encode(self.model, _by_sample(local), crop_key)
            features = torch.cat([features, small.unflatten(0, (count, -1))], dim=1)

        prototypes = [head.prototypes() for head in self.heads]
        terms = {"dino": self._class_loss(features, prototypes[0], targets)}
        if masks := teacher.masks:
            embeddings, patch_targets = self.heads[-1](patches), self._targets(teacher, 1)
            by_patch = _cross_entropy(embeddings, prototypes[-1], patch_targets) * masks.weights
            by_crop = by_patch.new_zeros(len(crops)).index_add(0, masks.crops, by_patch)
            terms["ibot"] = by_crop.view(count, -1).mean(dim=1)
        if settings.koleo and self.training:
            terms["koleo"] = self._koleo(features[:, :_GLOBAL_CROPS].float(), teacher)
        weights = {"dino": 1, "ibot": settings.ibot, "koleo": settings.koleo}
        losses = torch.stack([weights[name] * term for name, term in terms.items()]).sum(dim=0)

        metrics = {f"{name}_loss": term.detach() for name, term in terms.items()}
        metrics["teacher_entropy"] = _entropy(targets).view(count, -1).mean(dim=1)
        if self.training:
            metrics["prototype_entropy"], metrics["feature_spread"] = self.signs.clone()
        return Scores(losses, metrics=metrics, sums=sums)

    def _class_loss(self, features: Tensor, prototypes: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss over pairs of crops. Each matches the other global crops."""
        count, crops, _ = features.shape
        of_global = targets.unflatten(0, (count, _GLOBAL_CROPS))
        both = of_global.sum(dim=1, keepdim=True).expand(-1, crops - _GLOBAL_CROPS, -1)
        summed = torch.cat([of_global.flip(1), both], dim=1).flatten(0, 1)
        embeddings = self.heads[0](features.flatten(0, 1))
        by_crop = _cross_entropy(embeddings, prototypes, summed.__getitem__)
        return by_crop.view(count, crops).sum(dim=1) / (_GLOBAL_CROPS * (crops - 1))

    def after_step(self, step: int, sums: Mapping[str, Tensor]) -> None:
        counts = sums["counts"][:, None]
        means = torch.where(counts > 0, sums["logits"] / counts, self.centres)
        self.centres.lerp_(means, 1 - _CENTRE_MOMENTUM)
        usage, direction = sums["targets"] / counts[0], sums["directions"] / counts[0]
        self.signs[0] = _entropy(usage)
        self.signs[1] = 1 - direction.square().sum()

    def _teach(self, crops: Tensor, key: RandomKey) -> TeacherOutput:
        masks = self._masks(crops, key) if self.settings.ibot else None
        features, patches = self._encode(self.teacher, crops, None, masks)
        embeddings = [self.teacher_heads[0](features)]
        if masks:
            embeddings.append(self.teacher_heads[-1](patches))
        return TeacherOutput(key.first, key.step, features.float(), masks, embeddings)

    def _targets(self, teacher: TeacherOutput, kind: int) -> Targets:
        """Return the targets of the class tokens (`kind` 0) or of the masked patches (1)."""
        temperature = self._temperature(teacher.step)
        scaled = teacher.embeddings[kind] / temperature
        prototypes = self.teacher_heads[-kind].prototypes()
        bias = teacher.biases[kind] if teacher.biases else -self.centres[kind] / temperature
        return lambda rows: (F.linear(scaled[rows], prototypes) + bias).softmax(dim=1)

    def _sums(self, teacher: TeacherOutput) -> dict[str, Tensor]:
        """Return the sums from which `after_step` updates the centres and the features' spread."""
        counts = [_counts(teacher, kind) for kind in range(len(teacher.embeddings))]
        logits = [
            _weighted_sum(
                self.teacher_heads[-kind].prototypes().T, _weighted_sum(each, counts[kind])
            )
            for kind, each in enumerate(teacher.embeddings)
        ]
        return {
            "logits": torch.stack(logits),
            "counts": torch.stack([count.sum() for count in counts]),
            "directions": F.normalize(teacher.features, dim=1).sum(dim=0),
        }

    def _encode(
        self, network: Any, crops: Tensor, key: RandomKey | None, masks: Masks | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the features and the masked patches' tokens. Only the student's are hidden."""
        if masks is None:
            return network(crops, key, output="features"), None

        def corrupt(patches: Tensor) -> Tensor:
            assert self.mask_token is not None
            return torch.where(masks.is_masked[..., None], self.mask_token, patches)

        tokens = network(crops, key, output="tokens", corrupt=corrupt if key else None)
        rows = masks.crops * tokens.shape[1] + network.num_prefix_tokens + masks.patches
        masked = tokens.flatten(0, 1).index_select(0, rows)
        return network.forward_head(tokens, pre_logits=True), masked

    def _masks(self, crops: Tensor, key: RandomKey) -> Masks:
        settings, grid = self.settings, self.model.config_for(crops).grid
        mask_key = _of_crops(key, "masks", _GLOBAL_CROPS)
        is_masked = block_masks(
            mask_key, len(crops), grid, settings.ibot_probability, settings.ibot_ratio
        )
        rows, patches = is_masked.nonzero()
        weights = (1 / is_masked.sum(axis=1)[rows]).astype(np.float32)
        # Pad to a multiple of the samples, so the head always runs and the planner sees it grow.
        samples = len(crops) // _GLOBAL_CROPS
        padding = 0, -len(rows) % samples if len(rows) else samples
        padded = (np.pad(each, padding) for each in (rows, patches, weights))
        return Masks(*(upload(each, crops.device) for each in (is_masked, *padded)))

    def _koleo(self, features: Tensor, teacher: TeacherOutput) -> Tensor:
        """Map (samples, 2, features) to losses (samples,), with their whole groups' gradient."""
        start, end = teacher.first % self.group, teacher.first + len(features)
        whole = features
        if (others := teacher.students) is not None:  # Complete the groups that are split.
            before, after = others[: teacher.first], others[end : end + -end % self.group]
            whole = torch.cat([before[len(before) - start :], features, after])
        with torch.autocast(features.device.type, enabled=False):
            groups = F.normalize(whole, dim=2, eps=1e-8).unflatten(0, (-1, self.group))
            points = groups.transpose(1, 2)  # (groups, 2, members, features)
            cosines = points.detach() @ points.detach().mT
            cosines.diagonal(dim1=2, dim2=3).fill_(-2)
            nearest = points.take_along_dim(cosines.argmax(dim=3, keepdim=True), dim=2)
            distances = F.pairwise_distance(points, nearest, eps=1e-8)
        terms = -(distances + 1e-8).log().sum(dim=1).flatten()
        losses, summed = terms[start : start + len(features)].detach(), terms.sum()
        return losses + (summed - summed.detach()) / len(features)


def _collapse(metrics: Mapping[str, float]) -> str | None:
    """Say which kind of collapse a step's metrics show, if any."""
    of_sample, of_batch = metrics["teacher_entropy"], metrics["prototype_entropy"]
    if metrics["feature_spread"] < _LEAST_SPREAD and of_batch - of_sample < _LEAST_INFORMATION:
        return "all images have had the same features"
    if of_sample > _UNIFORM:
        return "the teacher's targets have been uniform"
    return "one prototype has taken all targets" if of_batch < _ONE_PROTOTYPE else None


def _koleo_group(settings: DinoSettings, batch_size: int) -> int:
    """Return the largest group that the setting allows and that divides the batch."""
    return next((n for n in range(settings.koleo_group, 1, -1) if not batch_size % n), batch_size)


def _by_sample(views: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(views), dim=1).flatten(0, 1)


def _of_crops(key: RandomKey, name: str, crops: int) -> RandomKey:
    return key.fork(name)._replace(first=key.first * crops)


def _counts(teacher: TeacherOutput, kind: int) -> Tensor:
    """Return 1 for each row, but 0 for padding."""
    if kind and teacher.masks:
        return (teacher.masks.weights > 0).float()
    return teacher.features.new_ones(len(teacher.features))


def _entropy(probabilities: Tensor) -> Tensor:
    """Return the entropy as a fraction of its maximum."""
    return torch.special.entr(probabilities).sum(dim=-1) / math.log(probabilities.shape[-1])


def _weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        return weights @ rows


def _cross_entropy(embeddings: Tensor, prototypes: Tensor, targets: Targets) -> Tensor:
    return _CrossEntropy.apply(F.linear(embeddings / _STUDENT_TEMPERATURE, prototypes), targets)


class _CrossEntropy(torch.autograd.Function):
    """A cross-entropy that writes its gradient over the logits, to spare two fp32 tensors."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets_of: Targets) -> Tensor:
        gradient, losses = logits.detach(), []
        for start in range(0, len(logits), _ROWS_AT_A_TIME):
            targets = targets_of(rows := slice(start, start + _ROWS_AT_A_TIME))
            logs = gradient[rows].log_softmax(dim=1, dtype=torch.float32)
            losses.append((targets * logs).sum(dim=1))
            probabilities = logs.exp_().mul_(targets.sum(dim=1, keepdim=True))
            torch.sub(probabilities, targets, out=gradient[rows])
        ctx.save_for_backward(gradient)
        return -torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, of_losses: Tensor) -> tuple[Tensor, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * of_losses[:, None].to(gradient.dtype), None
