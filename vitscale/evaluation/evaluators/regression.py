"""The mean error, the RMS error and R2 of a regression. Each is the mean over the outputs."""

import torch
from torch import Tensor

from vitscale.evaluation.evaluators.labelled import LabelEvaluator


class Regression(LabelEvaluator):
    names = "mean_error", "rms_error", "r2"

    def start(self) -> None:
        super().start()
        # One of the values is subtracted from all, so that a large mean doesn't swamp the variance.
        self._shift = torch.from_numpy(self.dataset.values(slice(1))).to(self.world.device)

    def compare(self, outputs: Tensor, labels: Tensor, is_valid: Tensor) -> None:
        errors, values = outputs.double() - labels, labels.double() - self._shift
        is_decoded = self.is_decoded[: len(outputs), None]
        self.sum_unmasked("absolute", errors.abs().where(is_decoded, 0))
        self.sum_unmasked("squared", errors.square().where(is_decoded, 0))
        self.sum_unmasked("values", values.where(is_decoded, 0))
        self.sum_unmasked("squares", values.square().where(is_decoded, 0))

    def scores(self) -> tuple[Tensor, ...]:
        squared_error = self.mean("squared")
        variance = self.mean("squares") - self.mean("values") ** 2
        by_output = self.mean("absolute"), squared_error.sqrt(), 1 - squared_error / variance
        self.by_class = {"samples": self.totals["decoded"].long().expand(self.classes)}
        self.by_class |= zip(self.names, by_output, strict=True)
        return tuple(score.mean() for score in by_output)
