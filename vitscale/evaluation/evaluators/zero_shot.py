"""Zero-shot classification of a labelled set, by an image-text model and eval.prompts."""

from functools import partial

import torch.nn.functional as F

from vitscale.config import Config
from vitscale.data.problems import refuse
from vitscale.data.sample import Batch
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.matching import match_sets
from vitscale.errors import UserError
from vitscale.evaluation.evaluators.base import Runner
from vitscale.evaluation.evaluators.single_label import SingleLabel
from vitscale.evaluation.prompts import class_embeddings, names_for_prompts
from vitscale.objectives import Scores


class ZeroShot(SingleLabel):
    """The classes are the set's own. The loss is the cross-entropy of their logits."""

    def __init__(self, set_name: str, dataset: Dataset, config: Config) -> None:
        try:
            dataset, _, classes, problems = match_sets(dataset, None)
            refuse(problems)
            dataset.require_one_class("Zero-shot classification")
            self._names = names_for_prompts(dataset, classes, config, set_name)
            if classes < 2:
                raise UserError(f"{dataset.file_of(0)} has only one class.")
        except UserError as error:
            other = f"To score the set by its captions instead, add --eval.retrieval {set_name}."
            raise type(error)(f"{error} {other}") from error
        as_classifier = config.with_model(num_classes=classes, head_activation="softmax")
        super().__init__(set_name, dataset, as_classifier)

    def run(self, runner: Runner) -> dict[str, float]:
        prompts = self.config.eval.prompts
        self._texts = class_embeddings(runner.text, self._names, prompts, runner.embed_texts)
        return super().run(runner)

    def score(self, runner: Runner, batch: Batch) -> Scores:
        images = runner.objective(batch, "embedding")
        logits = runner.objective(partial(runner.text.logits, images, self._texts))
        return Scores(F.cross_entropy(logits, batch.labels, reduction="none"), logits)
