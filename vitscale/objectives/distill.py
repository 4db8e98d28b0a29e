"""Distillation from a frozen teacher that sees the student's input (Beyer et al., 2106.05237)."""

import os
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import Config
from vitscale.config.built_in import DistillSettings
from vitscale.data.sample import Batch
from vitscale.errors import NeedsModelSetting, UserError
from vitscale.model import Network, RandomKey, new_network, plain_config
from vitscale.objectives.base import Objective, Scores
from vitscale.objectives.markers import frozen
from vitscale.objectives.spec import FixedClasses, Spec
from vitscale.objectives.supervised import mixed_targets
from vitscale.store.json_files import text_checksum
from vitscale.store.run_folder import BEST
from vitscale.weights.card import NORMALISATIONS, ModelCard
from vitscale.weights.loading import build_model
from vitscale.weights.sources import PROJECTION, Source, open_source
from vitscale.weights.tensor_files import checksum_of_all

_FOR_OTHER_CLASSES = (
    "For other classes, set --objective.match features, or --objective.label_weight 0, or "
    "fine-tune the teacher on them first."
)
_GIVING_SETTINGS = (
    "In this run, model. and data. settings are the student's. Give the teacher's to `vitscale "
    "export FILE DIR --format timm`, and use DIR."
)


class Distillation(Objective):
    Settings = DistillSettings

    mixes_labels = True

    gain: Tensor
    offset: Tensor

    @classmethod
    def spec(cls, config: Config) -> Spec:
        card, classes = cls._card(config), None
        if cls._match(config) != "features":
            if not card.model.has_classifier or card.model.activation == "none":
                raise UserError("The teacher has no classifier. Set objective.match to features.")
            classes = FixedClasses(
                card.model.classes, card.class_names, card.model.head_activation, _FOR_OTHER_CLASSES
            )
        return Spec(
            needs_labels=bool(cls.settings_in(config.objective).label_weight),
            classes=classes,
            metric_names=("teacher_agreement", "teacher_cosine", "teacher_loss"),
            fingerprints=partial(cls._fingerprints, config),
            taught_by=card.origins,
        )

    @classmethod
    def _fingerprints(cls, config: Config) -> Mapping[str, str]:
        source, card = cls._open(config), cls._card(config)
        source.require_finished("--objective.teacher")
        if not card.is_normalisation_known:
            raise UserError(
                f"The teacher {source.name} doesn't say how its images were normalised. Set "
                "--objective.teacher_normalisation to inception (0.5), imagenet or clip."
            )
        if source.unknown_gelu:
            raise UserError(f"{source.unknown_gelu} {_GIVING_SETTINGS}")
        # Defaults are left out, or adding a setting would change every teacher's fingerprint.
        unused = {"name", "dropout", "drop_path", "drop_path_by_depth", "patch_dropout"}
        unused |= {"projection"}
        settings = card.model.model_dump_json(exclude=unused, exclude_defaults=True)
        settings += f"{card.preprocessing.mean} {card.preprocessing.std}"
        weights = checksum_of_all({n: t for n, t in source.tensors().items() if n != PROJECTION})
        return {
            "objective.teacher": f"weights {weights}, settings {text_checksum(settings.encode())}"
        }

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model, config)
        card, self.match = self._card(config), self._match(config)
        self.is_sigmoid = self.match != "features" and card.model.activation == "sigmoid"
        arch = card.model.without_head(projection=None) if self.match == "features" else card.model
        is_planned = next(model.parameters()).is_meta  # The planner needs no weights.
        teacher = new_network(arch) if is_planned else build_model(self._open(config), arch)
        self.teacher = frozen(teacher, saved=False)
        widths = model.num_features, self.teacher.num_features
        projects = self.match == "features" and widths[0] != widths[1]
        self.projection = nn.Linear(*widths) if projects else nn.Identity()

        # `gain` and `offset` turn the student's normalisation into the teacher's.
        of_student = config.data.mean, config.data.std
        of_teacher = card.preprocessing.mean, card.preprocessing.std
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in of_student)
        teacher_mean, teacher_std = (torch.tensor(values).view(3, 1, 1) for values in of_teacher)
        self.renormalises = of_student != of_teacher
        self.register_buffer("gain", std / teacher_std, persistent=False)
        self.register_buffer("offset", (mean - teacher_mean) / teacher_std, persistent=False)

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        with torch.no_grad():
            teacher = self.teacher(self._for_teacher(batch.images).to(images.dtype)).float()
        if self.match == "features":
            features = self.model(images, key, output="features")
            predicted = self.projection(features).float()
            losses = (predicted - teacher).square().mean(dim=1)
            metrics = {"teacher_cosine": F.cosine_similarity(predicted.detach(), teacher)}
            logits = self._classify(features) if self.settings.label_weight else None
        else:
            logits = self.model(images, key).float()
            losses = self._from_logits(logits, teacher)
            metrics = {"teacher_agreement": 100.0 * self._agrees(logits, teacher)}
        if logits is not None and (weight := self.settings.label_weight):
            smoothing = self.settings.smoothing * self.training
            targets = mixed_targets(batch, logits) * (1 - smoothing) + smoothing / logits.shape[1]
            metrics["teacher_loss"] = losses.detach()
            losses = (1 - weight) * losses + weight * self._cross_entropy(logits, targets)
        return Scores(losses, None if logits is None else logits.detach(), metrics)

    def _for_teacher(self, images: Tensor) -> Tensor:
        if images.shape[2:] != (size := self.teacher.config.input_size):
            images = F.interpolate(images, size, mode="bicubic", antialias=True)
        return torch.addcmul(self.offset, images, self.gain) if self.renormalises else images

    def _classify(self, features: Tensor) -> Tensor:
        maps = features[..., None, None] if self.model.config.is_resnet else features
        return self.model.classifier(maps).flatten(1).float()

    def _from_logits(self, logits: Tensor, teacher: Tensor) -> Tensor:
        if self.match == "hard":
            top = torch.zeros_like(teacher).scatter_(1, teacher.argmax(dim=1, keepdim=True), 1.0)
            return self._cross_entropy(logits, (teacher > 0).float() if self.is_sigmoid else top)
        # The square keeps the gradient's size, whatever the temperature.
        temperature = self.settings.temperature
        logits, teacher = logits / temperature, teacher / temperature
        targets = teacher.sigmoid() if self.is_sigmoid else teacher.softmax(dim=1)
        divergence = self._cross_entropy(logits, targets) - self._cross_entropy(teacher, targets)
        return temperature**2 * divergence

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.is_sigmoid:
            return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(dim=1)
        return F.cross_entropy(logits, targets, reduction="none")

    @staticmethod
    def _agrees(logits: Tensor, teacher: Tensor) -> Tensor:
        if logits.shape[1] == 1:
            return (logits[:, 0] > 0) == (teacher[:, 0] > 0)
        return logits.argmax(dim=1) == teacher.argmax(dim=1)

    @classmethod
    def _match(cls, config: Config) -> str:
        model = cls._card(config).model
        usual = "soft" if model.has_classifier and model.activation != "none" else "features"
        return cls.settings_in(config.objective).match or usual

    @classmethod
    def _open(cls, config: Config) -> Source:
        settings = cls.settings_in(config.objective)
        return open_source(settings.teacher, settings.teacher_ema, {})

    @classmethod
    def _card(cls, config: Config) -> ModelCard:
        settings = cls.settings_in(config.objective)
        if not settings.teacher:
            raise UserError("Give the model to learn from, as --objective.teacher SOURCE.")
        card = _read_card(settings.teacher, settings.teacher_ema, _last_changed(settings.teacher))
        if card.is_normalisation_known or not settings.teacher_normalisation:
            return card
        return card.normalised_by(**NORMALISATIONS[settings.teacher_normalisation])


@lru_cache(maxsize=4)
def _read_card(name: str, ema: bool, _changed: object) -> ModelCard:
    """Read the teacher's card. It is cached, since set-up asks often and a file may be large."""
    try:
        source = open_source(name, ema, {})
    except NeedsModelSetting as error:
        raise UserError(f"{error} {_GIVING_SETTINGS}") from error
    model = plain_config(source.model_fields)
    return source.card.model_copy(update={"model": model})


def _last_changed(name: str) -> object:
    path = Path(name.removesuffix(BEST)).expanduser()
    files = [path, *path.glob("*")] if os.path.exists(path) else []  # noqa: PTH110 (a long name)
    return tuple((file.resolve(), file.lstat().st_mtime_ns) for file in files)
