"""Fine-tuning: the model that a run starts from, and what becomes of its head."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from vitscale.config import Config, dotted_settings
from vitscale.config.plugins import find
from vitscale.data.sets.matching import assumed_order
from vitscale.errors import UserError
from vitscale.objectives import Objective, create_objective
from vitscale.objectives.markers import frozen_modules
from vitscale.training.text_setup import keeps_text
from vitscale.weights.adapting import adapt, adapt_objective
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import Checkpoint, DamagedCheckpoint, run_checkpoints
from vitscale.weights.sources import Source, checkpoint_source, in_own_units, open_source


def open_initial_weights(
    init: str, ema: bool, output: str | None, hints: Mapping[str, Any]
) -> Source:
    """Open `init`, or the run's checkpoint once there is one, since `init` may be gone by then."""
    saved = run_checkpoints(output)
    for path in reversed(saved):
        with suppress(DamagedCheckpoint):
            checkpoint = Checkpoint.open(path)
            if checkpoint.header.settings.get("init") == init:
                return checkpoint_source(checkpoint)
    return open_source(init, ema, hints)


def with_head(
    config: Config, origin: ModelCard, class_names: list[str] | None
) -> tuple[Config, list[str] | None]:
    """If the old head is kept, adopt its pre-logits layer and, with `keep`, its class names."""
    if _kept_rows(config, origin, class_names) is None:
        return config, class_names
    is_unordered = not (origin.class_names or config.data.classes)
    if is_unordered and class_names and not all(map(str.isdecimal, class_names)):
        for problem in assumed_order(class_names, "the head that is kept"):
            raise UserError(f"{problem} Or start a new one, with --finetune.head new.")
    pre_logits = origin.model.pre_logits or config.model.pre_logits
    names = origin.class_names if config.finetune.head == "keep" else None
    return config.with_model(pre_logits=pre_logits), class_names or names


def objective_from_init(
    config: Config,
    class_names: list[str] | None,
    total_steps: int,
    class_frequencies: Callable[[], Tensor] | None = None,
    head: dict[str, Tensor] | None = None,
) -> Objective:
    """Build the objective on `init` and any `head`. A tensor that they lack stays new."""
    assert config.init
    source = open_source(config.init, config.init_ema, config.model.model_dump())
    rows = _kept_rows(config, source.card, class_names)
    keeps_norm, replaced = config.finetune.final_norm == "keep", _replaced(config, source.card)
    text = config.text_tower if keeps_text(config, source.card) else None
    tensors = adapt(source, config.model, rows, keeps_norm, replaced, text) | (head or {})
    tensors = in_own_units(tensors, dotted_settings(config), undo=True)
    objective = create_objective(
        config, total_steps, lambda model: model.load_state_dict(tensors, False), class_frequencies
    )
    # A frozen module, such as a teacher, is loaded by the objective and never from `init`.
    marked = frozen_modules(objective)
    frozen = {f"{name}." for name, module in objective.named_modules() if module in marked}
    without = "model.", f"{objective.result}.", *frozen
    shapes = {n: t.shape for n, t in objective.state_dict().items() if not n.startswith(without)}
    kept = adapt_objective(source, shapes, without, objective.optional)
    objective.load_state_dict(kept, strict=False)
    return objective


def _replaced(config: Config, origin: ModelCard) -> tuple[str, ...]:
    """Return the prefixes of the tensors that start afresh if the old head isn't kept whole."""
    new = config.model
    layers = find("model.head", new.head).class_layers if new.head else None
    old_with_new_classes = origin.model.model_copy(update={"num_classes": new.classes})
    if layers and config.finetune.head == "auto" and new.has_head_of(old_with_new_classes):
        return tuple(f"head.{layer}." for layer in layers)
    return ("head.",)


def _kept_rows(config: Config, origin: ModelCard, names: list[str] | None) -> list[int] | None:
    """Return the old head's row for each of the run's classes, or None if the head is replaced."""
    old, new, choice = origin.model, config.model, config.finetune.head
    if choice == "zero_shot":
        return None
    if old.head or new.head:  # Such a head has no rows to choose from.
        same_names = not (names and origin.class_names) or names == origin.class_names
        # Where names don't show that masks have the same classes, their ids must.
        ids = [each.plugin_settings.get("class_ids") or range(each.classes) for each in (old, new)]
        same_ids = (
            list(ids[0]) == list(ids[1]) or (names and origin.class_names) or choice == "keep"
        )
        if choice != "new" and new.has_head_of(old) and same_names and same_ids:
            return list(range(new.classes))
        if choice == "keep":
            raise UserError(
                f"finetune.head is keep, but {config.init} has another head or other classes. Use "
                "--finetune.head new."
            )
        return None
    if choice == "new" or not new.classes:
        return None
    rows = _matching_rows(origin, names, new.classes)
    if choice == "auto":
        same_features = all(
            getattr(old, f) == getattr(new, f) for f in ("pool", "fc_norm", "final_norm")
        )
        same_features &= config.finetune.final_norm == "keep"
        same_features &= (old.activation == "none") == (new.activation == "none")
        is_linear = not (old.pre_logits or new.pre_logits)
        return rows if same_features and is_linear and old.classes == new.classes else None
    # Wholly other names may be the same classes, as ImageNet's ids and its English labels are.
    shares_names = set(names or ()) & set(origin.class_names or ())
    if rows is None and old.classes == new.classes and not shares_names:
        return list(range(new.classes))
    if rows is None:
        raise UserError(
            f"finetune.head is keep, but the head of {config.init} has {old.classes:,} classes "
            f"and the run has {new.classes:,} that are not all among them. Use --finetune.head new."
        )
    return rows


def _matching_rows(origin: ModelCard, names: list[str] | None, classes: int) -> list[int] | None:
    in_order = list(range(classes)) if origin.model.classes == classes else None
    # Equal lists are not looked up, since a name may be there twice.
    if not names or names == origin.class_names or len(names) != classes:
        return in_order
    if not origin.class_names and not all(map(str.isdecimal, names)):
        return in_order
    # Folders that are named by numbers sort as 0, 1, 10, 11, 2.
    rows = {name: row for row, name in enumerate(origin.labels)}
    wanted = names if origin.class_names else [str(int(name)) for name in names]
    return [rows[name] for name in wanted] if rows.keys() >= set(wanted) else None
