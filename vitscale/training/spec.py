"""All that can be checked and settled before the ranks meet or the model is built."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

from vitscale.config import Config, dotted_settings
from vitscale.config.intent import with_fitting_warmup, without_idle_settings
from vitscale.config.layout import Fit, Layout
from vitscale.config.plugins import chosen
from vitscale.data.io.tokenizer import Tokenizer
from vitscale.data.problems import refuse
from vitscale.data.sets.captioned import with_tokenizer
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.label_checks import table_conflicts, too_few
from vitscale.data.sets.opening import open_data, open_named_sets
from vitscale.data.sets.sampling import quotas_of
from vitscale.data.sets.subsets import training_subset
from vitscale.data.sets.vetting import vet
from vitscale.engine.ds_config import resolve_layout
from vitscale.errors import UserError
from vitscale.evaluation.evaluators import open_probes, open_set_evaluators
from vitscale.evaluation.evaluators.base import Evaluator, SetEvaluator
from vitscale.objectives.spec import spec_of
from vitscale.optim.base import create_optimizer
from vitscale.training.best_by import settle_best_by
from vitscale.training.classes import matched_if_possible, settle_classes
from vitscale.training.initial_weights import open_initial_weights, with_head
from vitscale.training.lora_setup import describe_lora, settle_lora
from vitscale.training.plugin_code import code_fingerprints
from vitscale.training.schedule import Schedule
from vitscale.training.text_setup import settle_text
from vitscale.training.zero_shot_head import check_zero_shot_head
from vitscale.weights.best import Yardstick
from vitscale.weights.card import Lora, ModelCard, ScoredOn, describe_model
from vitscale.weights.checkpoint import PRECISION, Header, starting_checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSpec:
    config: Config  # The number of classes is filled in.
    train: Dataset
    val: Dataset | None
    class_names: list[str] | None
    evaluators: list[Evaluator]
    schedule: Schedule
    layout: Layout
    earlier: ModelCard | None  # It describes the weights that the run starts from.
    best_by: str = ""
    may_lack_best_by: bool = False
    tokenizer: Tokenizer | None = None
    lora: Lora | None = None
    fit: Fit | None = None  # It is set once the devices are known.

    @property
    def fitted_config(self) -> Config:
        """The config with the recomputation that was chosen in place of `auto`."""
        return self.fit.applied_to(self.config) if self.fit else self.config

    @property
    def fingerprints(self) -> dict[str, str]:
        return {split: samples.fingerprint for split, samples in self.sets.items()}

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The fingerprints of what affects the result, besides the settings and the data."""
        of_objective = spec_of(self.config).fingerprints()
        return {**of_objective, **code_fingerprints(self.config), PRECISION: self.layout.precision}

    @property
    def scored_sets(self) -> dict[str, str]:
        """The fingerprints of the sets that only score the run."""
        fingerprints = {name: s.fingerprint for name, s in self.scored.items() if name != "val"}
        for evaluator in self.evaluators:
            fingerprints |= evaluator.fingerprints
        return fingerprints

    @property
    def yardstick(self) -> Yardstick:
        fingerprints = self.fingerprints | self.scored_sets
        return Yardstick.of(self.best_by, dotted_settings(self.config), fingerprints)

    @property
    def scored_on(self) -> ScoredOn:
        if "val" in self.config.eval.seen:
            return "training"
        return "test" if self.val and self.val.source.is_test_split else "validation"

    @property
    def card(self) -> ModelCard:
        card = describe_model(self.config, self.class_names, self.earlier)
        teachers = spec_of(self.config).taught_by
        new = [origin for origin in teachers if origin not in card.origins]
        own = {"tokenizer": self.tokenizer, "lora": self.lora}
        return card.model_copy(update={"taught_by": [*card.taught_by, *new], **own})

    def check_data(self) -> None:
        """Refuse images or a teacher that would make the result wrong. One rank calls it."""
        refuse(vet(self.train, self.scored, self.config.eval.seen))
        for evaluator in self.evaluators:
            evaluator.check_images(self.config.eval.seen)
        log.debug("The run's other inputs are %s.", self.inputs)  # Reading them checks them.

    @cached_property
    def files(self) -> dict[str, list[tuple[str, int, str]]]:
        as_matched = bool(spec_of(self.config).needs_labels)
        return {split: samples.files(as_matched) for split, samples in self.sets.items()}

    @property
    def sets(self) -> dict[str, Dataset]:
        return {"train": self.train} | ({"val": self.val} if self.val else {})

    @property
    def set_evaluators(self) -> dict[str, SetEvaluator]:
        return {each.set_name: each for each in self.evaluators if isinstance(each, SetEvaluator)}

    @property
    def scored(self) -> dict[str, Dataset]:
        """The validation sets by name."""
        return {name: evaluator.dataset for name, evaluator in self.set_evaluators.items()}


def make_spec(
    config: Config,
    ranks: int,
    on_gpu: bool,
    origin: ModelCard | None = None,
    sets: tuple[Dataset, Dataset | None] | None = None,
) -> RunSpec:
    """Open the data, and check and settle all settings.

    `origin` stands for the weights of `init`, if they don't exist yet. `sets` are the training and
    validation sets, if they are open already.
    """
    checkpoint = starting_checkpoint(config.output, config.checkpoint.branch_from)
    begun = checkpoint.header.all_settings if checkpoint else {}
    config = without_idle_settings(config, begun)
    needs = spec_of(config)
    for size in config.train.early_sizes:
        spec_of(config.with_model(image_size=size))  # It raises if the objective can't take it.

    train, val = sets or open_data(config.data, needs.fields, config.is_zero_shot("val"))
    source, begun_card = None, checkpoint.header.card if checkpoint else None
    if config.init and not origin:
        hints = config.model.model_dump()
        source = open_initial_weights(config.init, config.init_ema, config.output, hints)
        source.require_finished("--init")
        origin = source.card
    earlier = begun_card or origin
    config, tokenizer = settle_text(config, origin, begun_card)
    train, val = (
        with_tokenizer(train, config, tokenizer),
        val and with_tokenizer(val, config, tokenizer),
    )
    refuse(table_conflicts(train, val) if tokenizer else [])
    config, train, val = settle_classes(config, train, val, origin)
    class_names = train.class_names if needs.data_has_classes else None
    class_names = class_names or (needs.classes.names if needs.classes else None)
    probes = open_probes(config, train, val)
    if needs.classes and val and not needs.needs_labels:
        val = matched_if_possible(val, needs.classes)
    train = training_subset(train, config.data)
    quotas_of(train, config.data)
    if origin and config.init and config.model.classes:
        config, class_names = with_head(config, origin, class_names)
    config = settle_lora(config, origin, begun_card)
    if config.finetune.head == "zero_shot" and not checkpoint:
        check_zero_shot_head(config, origin, train)
    if checkpoint and not class_names:
        class_names = _names_as_begun(checkpoint.header, config, train)
    has_classes = needs.needs_labels or needs.classes or train.has_field_classes
    matched_to = config if has_classes else config.with_model(num_classes=0)
    scored = {"val": val} if val else {}
    named = open_named_sets(matched_to, class_names, needs.fields, train)
    scored |= {name: with_tokenizer(each, config, tokenizer) for name, each in named.items()}

    create_optimizer(config.optim).check(config)
    for sink in chosen(config, "log.sinks").values():
        sink.check(config)
    refuse(too_few(len(train), config.train.batch_size))
    steps_per_epoch = len(train) // config.train.batch_size
    config = with_fitting_warmup(config, steps_per_epoch, begun)
    schedule = Schedule.of(config, steps_per_epoch)
    if schedule.cooldown and schedule.cooldown_start < schedule.warmup:
        raise UserError(
            f"The warm-up of {schedule.warmup:,} steps and the cool-down of {schedule.cooldown:,} "
            f"don't both fit in the run's {schedule.total:,}. Shorten train.cooldown."
        )
    layout = resolve_layout(config, ranks, on_gpu, schedule.warmup, schedule.total)
    evaluators = [*open_set_evaluators(config, scored), *probes]
    spec = RunSpec(config, train, val, class_names, evaluators, schedule, layout, earlier)
    best_by, may_lack_it = settle_best_by(config, evaluators, spec.scored_on == "test")
    lora = describe_lora(config, source, begun_card)
    return replace(
        spec, tokenizer=tokenizer, lora=lora, best_by=best_by, may_lack_best_by=may_lack_it
    )


def _names_as_begun(header: Header, config: Config, train: Dataset) -> list[str] | None:
    """Return the checkpoint's class names if the data is the same. Its class list may be gone."""
    card = header.card
    has_names = card.class_names and card.model.classes == config.model.classes
    return card.class_names if has_names and header.data["train"] == train.fingerprint else None
