"""Settling a run's tokenizer, and the text tower's settings that follow from it."""

from vitscale.config import Config
from vitscale.data.io.tokenizer import Tokenizer
from vitscale.errors import UserError
from vitscale.weights.card import ModelCard, tokenizer_for


def keeps_text(config: Config, origin: ModelCard | None) -> bool:
    """Return whether the run goes on with the text tower of the weights that it starts from."""
    return bool(config.text_tower and origin and origin.text) and config.finetune.head != "new"


def settle_text(
    config: Config, origin: ModelCard | None, checkpoint: ModelCard | None
) -> tuple[Config, Tokenizer | None]:
    """Return the config with a new tower's vocabulary and end token, and the run's tokenizer."""
    if not config.text_tower:
        return config, None
    is_kept, model = keeps_text(config, origin), config.model
    if model.freeze == "all" and origin and model.projection != origin.model.projection:
        raise UserError(
            "model.freeze all would freeze a new model.projection too. Set that to null: the text "
            "tower then projects into the image tower's features."
        )
    tokenizer = tokenizer_for(config, checkpoint or (origin if is_kept else None))
    if not is_kept:
        stated, text = config.origins.by_user, config.text
        vocabulary = text.vocabulary if "text.vocabulary" in stated else tokenizer.vocabulary
        end = text.end_token if "text.end_token" in stated else None
        config = config.with_text(
            vocabulary=vocabulary, end_token=tokenizer.end_token if end is None else end
        )
    tokenizer.check_fit(config.text)
    assert tokenizer.files  # They are read now, since a checkpoint that has them may be pruned.
    return config, tokenizer
