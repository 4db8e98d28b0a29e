"""`vitscale evaluate`: a run's evaluators on any source's model, with no training engine."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vitscale.config import AugmentConfig, Config, DataConfig, ObjectiveConfig
from vitscale.config.plugins import complete, objective_class
from vitscale.data.problems import log_remarks, refuse
from vitscale.data.sets.box_classes import seeing_whole_images
from vitscale.data.sets.captioned import with_tokenizer
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.field_classes import match_field
from vitscale.data.sets.matching import match_to_model
from vitscale.data.sets.opening import Fields, open_data, open_evaluation_data, open_named_sets
from vitscale.data.sets.vetting import too_many_undecodable, unfit_images, vet
from vitscale.engine.world import World, join_world
from vitscale.errors import UserError
from vitscale.evaluation.evaluators import open_probes, open_set_evaluators
from vitscale.evaluation.evaluators.base import Evaluation, Evaluator, Runner, SetEvaluator, WriteUp
from vitscale.evaluation.evaluators.knn import Neighbours
from vitscale.evaluation.inference import inference, open_loaders
from vitscale.evaluation.predicted_boxes import gives_boxes
from vitscale.objectives import Objective
from vitscale.objectives.spec import fitted_to_objective, spec_of
from vitscale.weights.card import tokenizer_for
from vitscale.weights.loading import build_model, build_pair
from vitscale.weights.sources import Source, Tensors, listed

log = logging.getLogger(__name__)


def score(
    config: Config, source: Source, predictions: Path | None, report: Path | None = None
) -> Evaluation:
    """Evaluate the model. All ranks call it together, and get the same result."""
    if not (config.model.pixel_head or config.text_tower):
        source.require_head()
        if config.eval.prompts:
            source.require_text()
    tokenizer = tokenizer_for(config, source.card) if config.text_tower else None
    config = _for_scoring(config)
    fields, names = spec_of(config).fields, source.card.class_names
    if spec_of(config).needs_labels:
        config, source, samples, names = _open_labelled(config, source)
    else:
        samples = open_evaluation_data(config.data, None if config.is_zero_shot("val") else fields)
    if samples.has_field_classes:
        samples = match_field(samples, config.model, names)
        names = samples.class_names
    config = fitted_to_objective(config)
    is_named = source.card.class_names or samples.class_names
    has_classes = samples.outputs or samples.has_field_classes
    matched_to = config if has_classes else config.with_model(num_classes=0)
    named = open_named_sets(matched_to, names if is_named else None, fields, samples)
    sets = {n: with_tokenizer(s, config, tokenizer) for n, s in ({"val": samples} | named).items()}
    set_evaluators, world = open_set_evaluators(config, sets), join_world()
    main = set_evaluators[0]
    main.keeps_predictions = main.writes_up
    if (predictions or report) and not main.writes_up:
        raise UserError(
            f"--predictions and --report are for labels, masks and boxes, not for "
            f"{type(main).__name__}."
        )

    world.on_first(lambda: refuse([p for each in sets.values() for p in unfit_images(each)]))
    metrics = _run([*set_evaluators, *_open_probes(config, world)], config, source, world)
    bad = {each.set_name: _undecodable(each, world) for each in set_evaluators}
    if config.is_zero_shot("val"):
        names = main.dataset.class_names or list(map(str, range(main.dataset.outputs)))
    names = names or source.card.labels
    return main.write_up(WriteUp(metrics, source.name, names, bad["val"], predictions, report))


def _for_scoring(config: Config) -> Config:
    """Drop a recipe's augmentation. A classifier is scored as one, whatever has trained it."""
    update: dict[str, Any] = {"augment": AugmentConfig()}
    config = seeing_whole_images(config) if gives_boxes(config.model) else config
    is_classifier = not (config.model.head or config.model.pixel_head or config.text_tower)
    if is_classifier and config.objective.name != ObjectiveConfig().name:
        return complete(config.model_copy(update=update | {"objective": ObjectiveConfig()}))
    return config.model_copy(update=update)


def _open_labelled(config: Config, source: Source) -> tuple[Config, Source, Dataset, list[str]]:
    """Open data.val for the task that the head has, and match it to the head's classes."""
    config = config.with_data(target_mean=(), target_std=())  # The source's head has them built in.
    if config.model.activation == "none":
        config = config.with_data(task="regression")
    elif config.data.task == "regression":
        raise UserError(f"{source.name} gives logits. For values, set model.head_activation none.")
    samples = _open_samples(config.data, source.card.class_names, spec_of(config).fields)
    if samples.task == "regression" and config.model.activation != "none":
        raise UserError(f"The labels are values, but {source.name} is a classifier.")
    if samples.task == "multi_label" and config.model.activation != "sigmoid":
        raise UserError(
            f"The images have several classes each, but the head of {source.name} is a softmax. To "
            "take each logit by itself, set model.head_activation to sigmoid."
        )
    if samples.task != "single_label":
        config = config.with_data(task=samples.task)
    elif config.model.classes == 1 and not config.model.head:
        config, source = _with_two_classes(config, source, samples)
    card = source.card
    samples, names = match_to_model(samples, card.class_names, card.model.classes, samples.task)
    return config, source, samples, names


def _open_probes(config: Config, world: World) -> list[Evaluator]:
    """Open the probes that the settings ask for, which are fitted to data.train."""
    asked, headless = config.eval, config.with_model(num_classes=0)
    if not (asked.knn or asked.linear_probe or asked.knn_train or config.fewshot.every):
        return []
    if config.data.train:
        train, val = open_data(config.data)
        probes = open_probes(headless, train, val)
        world.on_first(lambda: refuse(vet(train, {"val": val} if val else {}, asked.seen)))
    elif asked.knn_train and not config.fewshot.every:
        probe = Neighbours.open(headless, None, open_evaluation_data(config.data))
        probes = [probe] if probe else []
    else:
        raise UserError(
            "eval.knn, eval.linear_probe and fewshot.every need a data.train to fit to."
        )
    for each in probes:
        world.on_first(partial(each.check_images, config.eval.seen))
    return probes


def _run(
    evaluators: list[Evaluator], config: Config, source: Source, world: World
) -> dict[str, float]:
    inputs = {samples: views for each in evaluators for samples, views in each.inputs.items()}
    with ExitStack() as stack:
        loaders = open_loaders(inputs, config, world, stack)
        model = (
            build_pair(source, config) if config.text_tower else build_model(source, config.model)
        )
        objective = objective_class(config)(model, config)
        _refuse_own_weights(objective, source)
        runner = Runner(
            objective.to(world.device).eval(), loaders.__getitem__, world, text=model.text
        )
        precision = stack.enter_context(inference(config, world.device))
        log.info("Evaluating %s images in %s.", f"{sum(map(len, inputs)):,}", precision)
        return {name: value for each in evaluators for name, value in each.run(runner).items()}


def _refuse_own_weights(objective: Objective, source: Source) -> None:
    if extra := [name for name in objective.state_dict() if not name.startswith("model.")]:
        raise UserError(
            f"{type(objective).__name__} has tensors of its own, such as {extra[0]}, which "
            f"{source.name} lacks. What is needed to predict must be in the head."
        )


def _undecodable(evaluator: SetEvaluator, world: World) -> dict[int, str]:
    """Return the reason for each undecodable image of a set. Raise if there are too many."""
    samples = evaluator.dataset
    bad = {image.sample: image.reason for rank in evaluator.gather(evaluator.bad) for image in rank}
    world.on_first(lambda: refuse(too_many_undecodable(samples, bad)))
    log_remarks([], [samples.undecodable(sample, why) for sample, why in bad.items()])
    return bad


def _open_samples(data: DataConfig, names: list[str] | None, fields: Fields) -> Dataset:
    """Open data.val. Of a table's columns of values, prefer those that the model predicts."""
    if data.task == "regression" and names and not (data.label_column or names[0].isdecimal()):
        with suppress(UserError):
            return open_evaluation_data(
                data.model_copy(update={"label_column": ",".join(names)}), fields
            )
    return open_evaluation_data(data, fields)


def _with_two_classes(config: Config, source: Source, samples: Dataset) -> tuple[Config, Source]:
    """Turn a head of one logit into a softmax over 0 and that logit, which has the same loss."""
    (name,), names = source.card.class_names or [""], samples.class_names
    if names and name in names and len(names) <= 2:
        names = [next((other for other in names if other != name), f"not {name}"), name]
    elif names and (len(names) > 2 or not (samples.spec.classes or all(map(str.isdecimal, names)))):
        raise UserError(
            f"{source.name} has one output{f', for {name!r}' if name else ''}, and the data has "
            f"the classes {listed(names)}. It needs two: list them as data.classes, with the one "
            "that a high output stands for last."
        )
    elif not samples.spec.classes:
        names = None

    def read() -> Tensors:
        tensors = source.tensors()
        head = {n: t for n, t in tensors.items() if n.startswith("head.")}
        return tensors | {n: torch.cat([torch.zeros_like(t), t]) for n, t in head.items()}

    two = {"num_classes": 2, "head_activation": "softmax"}
    card = source.card.model_copy(
        update={"model": source.card.model.model_copy(update=two), "class_names": names}
    )
    objective = config.objective.model_copy(update={"loss": "cross_entropy"})
    config = config.with_model(**two).model_copy(update={"objective": objective})
    return config, replace(source, card=card, read=read)
