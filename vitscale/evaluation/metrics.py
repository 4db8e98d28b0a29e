"""Exact metrics over all ranks: for one class an image, for several, and for values."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import Config
from vitscale.data.pipeline.batches import BadImage
from vitscale.data.pipeline.device import Batch
from vitscale.data.sets.dataset import Dataset
from vitscale.objectives import Scores

TOP = 5
_SCORES_AT_A_TIME = 2**23  # that are sorted for their average precision


class Tally:
    """The loss and the objective's own metrics. An undecodable image has no part in them."""

    names: tuple[str, ...] = ()  # of the metrics that a subclass adds. The first is its usual one.

    def __init__(self, samples: Dataset, classes: int, device: torch.device) -> None:
        self.classes = classes
        self.bad: list[BadImage] = []  # this rank's
        self.by_class: dict[str, Tensor] = {}  # once it is finished
        self.present: Tensor | None = None  # the only classes whose logits count
        self._device = device
        self._has_outputs = False
        self._sums: dict[str, Tensor] = {}

    def add(self, batch: Batch, scores: Scores) -> None:
        rows, outputs = slice(batch.counted), scores.outputs
        decoded = torch.ones_like(scores.losses, dtype=torch.bool)
        decoded[[image.row for image in batch.bad]] = False
        self.bad += batch.bad
        for name, values in {"loss": scores.losses, **scores.metrics}.items():
            self._sum(f"val_{name}", values.detach().double().where(decoded, 0)[rows])
        self._sum("decoded", decoded[rows])
        self._sum("samples", torch.ones_like(decoded[rows]))
        if self.classes and outputs is not None and outputs.shape == (len(decoded), self.classes):
            self._has_outputs = True
            # topk and sort rank NaN highest, which would let a broken model score.
            is_sound = decoded & ~outputs.isnan().any(dim=1)
            self._add(self.masked(outputs)[rows], batch.labels[rows], decoded[rows], is_sound[rows])

    def masked(self, logits: Tensor) -> Tensor:
        return logits if self.present is None else logits.masked_fill(~self.present, -math.inf)

    def finish(self) -> dict[str, float]:
        """The metrics. All ranks call it together, once."""
        for sums in self._sums.values():
            dist.all_reduce(sums)
        decoded, samples = self._sums["decoded"], int(self._sums["samples"])
        means = {n: total / decoded for n, total in self._sums.items() if n.startswith("val_")}
        own = dict(zip(self.names, self._finish(), strict=True)) if self._has_outputs else {}
        metrics = {f"val_{name}": value for name, value in own.items()} | means
        lost = {"val_undecodable": samples - int(decoded)} if decoded < samples else {}
        return (
            {name: value.item() for name, value in metrics.items()}
            | {"val_samples": samples}
            | lost
        )

    def _sum(self, name: str, values: Tensor) -> None:
        self._sums[name] = values.sum(dim=0, dtype=torch.float64) + self._sums.get(name, 0)

    def _add(self, outputs: Tensor, labels: Tensor, decoded: Tensor, is_sound: Tensor) -> None:
        pass

    def _finish(self) -> tuple[Tensor, ...]:
        return ()

    def _rates(self) -> Tensor:
        """Fills `by_class` from the counts, and gives the F1 of the classes that occur."""
        hits, guessed, true = (self._sums[name] for name in ("hits", "guessed", "true"))
        self.by_class = {
            "samples": true.long(),
            "precision": 100 * hits / guessed.clamp(min=1),
            "recall": 100 * hits / true.clamp(min=1),
            "f1": 200 * hits / (guessed + true).clamp(min=1),
        }
        return self.by_class["f1"][true > 0]


class OneClass(Tally):
    """An undecodable image counts as a miss."""

    names = "top1", "top5", "mean_class_top1", "macro_f1"

    def _add(self, outputs: Tensor, labels: Tensor, decoded: Tensor, is_sound: Tensor) -> None:
        best = outputs.topk(min(TOP, self.classes)).indices
        hits = (best == labels[:, None]) & is_sound[:, None]
        self._sum("top5", hits.any(dim=1))
        counted = {"hits": hits[:, 0], "guessed": is_sound, "true": torch.ones_like(is_sound)}
        for name, counts in counted.items():
            zeros = outputs.new_zeros(1, self.classes, dtype=torch.float64)
            classes = best[:, 0] if name == "guessed" else labels
            self._sum(name, zeros.index_add_(1, classes, counts[None].double()))

    def _finish(self) -> tuple[Tensor, ...]:
        f1, sums = self._rates(), self._sums
        self.by_class["top1"] = recall = self.by_class["recall"]
        top1, top5 = (100 * sums[name].sum() / sums["samples"] for name in ("hits", "top5"))
        return top1, top5, recall[sums["true"] > 0].mean(), f1.mean()


class SeveralClasses(Tally):
    """A class is guessed where its logit is positive. An undecodable image ranks last in all."""

    names = "map", "micro_f1", "macro_f1"

    def __init__(self, samples: Dataset, classes: int, device: torch.device) -> None:
        super().__init__(samples, classes, device)
        self._kept: list[tuple[Tensor, Tensor]] = []  # on the host

    def _add(self, outputs: Tensor, labels: Tensor, decoded: Tensor, is_sound: Tensor) -> None:
        logits, true = outputs.float().where(is_sound[:, None], -math.inf), labels > 0
        for name, counts in {
            "hits": (logits > 0) & true,
            "guessed": logits > 0,
            "true": true,
        }.items():
            self._sum(name, counts)
        self._kept.append((logits.cpu(), true.cpu()))

    def _finish(self) -> tuple[Tensor, ...]:
        f1, sums = self._rates(), self._sums
        precisions = torch.cat([average_precision(*part) for part in self._by_classes()])
        self.by_class["average_precision"] = 100 * precisions
        micro = 200 * sums["hits"].sum() / (sums["guessed"].sum() + sums["true"].sum())
        return 100 * precisions[sums["true"] > 0].mean(), micro, f1.mean()

    def _by_classes(self) -> Iterator[list[Tensor]]:
        """All ranks' logits and labels, for a few classes at a time."""
        lengths = torch.zeros(dist.get_world_size(), dtype=torch.long, device=self._device)
        lengths[dist.get_rank()] = own = sum(len(logits) for logits, _ in self._kept)
        dist.all_reduce(lengths)
        start, total = int(lengths[: dist.get_rank()].sum()), int(lengths.sum())
        width = max(1, _SCORES_AT_A_TIME // total)
        for first in range(0, self.classes, width):
            parts = (
                torch.stack([t[:, first : first + width].float() for t in p]) for p in self._kept
            )
            whole = F.pad(
                torch.cat(list(parts), 1).to(self._device), (0, 0, start, total - start - own)
            )
            dist.all_reduce(whole)
            yield list(whole)


def average_precision(scores: Tensor, true: Tensor) -> Tensor:
    """(samples, classes) each -> (classes,). Equal scores are one threshold, as in scikit-learn."""
    falling, order = (-scores.T).contiguous().sort()
    true = true.T.gather(1, order).double()
    ends = torch.searchsorted(falling, falling, right=True)
    precision = true.cumsum(dim=1).gather(1, ends - 1) / ends
    return (precision * true).sum(dim=1) / true.sum(dim=1).clamp(min=1)


class Values(Tally):
    """Each is the mean over the outputs. An undecodable image is left out."""

    names = "mean_error", "rms_error", "r2"

    def __init__(self, samples: Dataset, classes: int, device: torch.device) -> None:
        super().__init__(samples, classes, device)
        # Any one of the values, so that a large mean doesn't swamp their variance.
        self._shift = torch.from_numpy(samples.values(slice(1))).to(device)

    def _add(self, outputs: Tensor, labels: Tensor, decoded: Tensor, is_sound: Tensor) -> None:
        errors, values = outputs.double() - labels, labels.double() - self._shift
        terms = {
            "absolute": errors.abs(),
            "squared": errors**2,
            "values": values,
            "squares": values**2,
        }
        for name, each in terms.items():
            self._sum(name, each.where(decoded[:, None], 0))

    def _finish(self) -> tuple[Tensor, ...]:
        means = {name: total / self._sums["decoded"] for name, total in self._sums.items()}
        r2 = 1 - means["squared"] / (means["squares"] - means["values"] ** 2)
        own = dict(zip(self.names, (means["absolute"], means["squared"].sqrt(), r2), strict=True))
        self.by_class = {"samples": self._sums["decoded"].long().expand(self.classes)} | own
        return tuple(each.mean() for each in own.values())


TALLIES: dict[str, type[Tally]] = {
    "single_label": OneClass,
    "multi_label": SeveralClasses,
    "regression": Values,
}
OURS = tuple(dict.fromkeys(name for tally in TALLIES.values() for name in tally.names))


def tally_for(name: str, samples: Dataset, config: Config, device: torch.device) -> Tally:
    """For the set of that name. Unless its labels were matched to the head, for the loss alone."""
    classes = config.model.classes
    tally = (TALLIES[samples.task] if samples.outputs == classes > 0 else Tally)(
        samples, classes, device
    )
    if name in config.eval.own_classes and tally.names and samples.task != "regression":
        counts = torch.from_numpy(samples.class_counts())
        tally.present = F.pad(counts > 0, (0, classes - len(counts))).to(device)
    return tally


def of_set(name: str, metrics: dict[str, float]) -> dict[str, float]:
    """As they are logged: val_top1 for data.val, and val_top1/NAME for the others."""
    return metrics if name == "val" else {f"{key}/{name}": value for key, value in metrics.items()}
