"""Taking a micro-batch's fields from their raw values to tensors that match the first view."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from vitscale.config import AugmentConfig
from vitscale.config.plugins import where_raised
from vitscale.data.labels.mask_files import BadMask
from vitscale.data.problems import Problem
from vitscale.data.sample import Field, Geometry
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import Failure, UserError
from vitscale.rng import keyed_seed


def check_augmentation(fields: Mapping[str, Field], augment: AugmentConfig) -> None:
    """Refuse an augmentation that changes the image in a way that a field can't follow."""
    for name, kind in fields.items():
        if augment.mixup or augment.cutmix:
            cause, fix = "mixed images", "augment.mixup and augment.cutmix to 0"
        elif kind.follows_geometry and augment.rand_augment:
            cause, fix = "RandAugment's shears, shifts and turns", "augment.rand_augment to null"
        elif kind.follows_geometry and augment.transform:
            cause, fix = "a transform of your own", "augment.transform to null"
        else:
            continue
        raise UserError(f"The field {name} can't follow {cause}. Set {fix}.")


class FieldRows:
    """The fields of one micro-batch. Fetching their raw values starts at construction."""

    def __init__(self, dataset: Dataset, samples: Sequence[int]) -> None:
        self._dataset = dataset
        self._samples = dict(enumerate(samples)) if dataset.spec.fields else {}
        self._decoded: dict[tuple[str, int], Any] = {}  # These wait for `collate`.
        self._pending = {
            name: dict(enumerate(pending))
            for name, pending in dataset.request_fields(samples).items()
        }

    def replace(self, row: int, sample: int) -> None:
        """Give this row the fields of another sample."""
        self._samples[row] = sample
        for name, (read,) in self._dataset.request_fields([sample]).items():
            self._pending[name][row] = read
            self._decoded.pop((name, row), None)

    def require(self, row: int) -> None:
        """Raise Undecodable if the row lacks a field that a sample may lack."""
        for name, kind in self._dataset.spec.fields.items():
            if kind.may_be_missing:
                self._decoded[name, row] = self._take(name, row)

    def accept(self, row: int, geometry: Geometry) -> bool:
        """Return whether all of a row's fields accept this crop."""
        for name, kind in self._dataset.spec.fields.items():
            with _naming_the_sample(self._dataset, self._samples[row], kind):
                self._decoded[name, row] = value = self._take(name, row)
                if not kind.accepts(value, geometry):
                    return False
        return True

    def collate(
        self, geometries: Sequence[Geometry | None], seeds: Sequence[int] = ()
    ) -> dict[str, Any] | None:
        """Decode each row's fields, move them by the row's geometry, and stack them."""
        fields = {}
        for name, kind in self._dataset.spec.fields.items():
            values = []
            for row, geometry in enumerate(geometries):
                with _naming_the_sample(self._dataset, self._samples[row], kind):
                    seed = keyed_seed("field", name, seeds[row]) if seeds else None
                    value = kind.choose(self._take(name, row), seed)
                    values.append(value if geometry is None else kind.transform(value, geometry))
            fields[name] = kind.collate(values)
        return fields or None

    def _take(self, name: str, row: int) -> Any:
        if (name, row) in self._decoded:
            return self._decoded.pop((name, row))
        return self._dataset.spec.fields[name].decode(self._pending[name][row]())


@contextmanager
def _naming_the_sample(dataset: Dataset, sample: int, kind: Field) -> Iterator[None]:
    """Turn an error in a field's code into a message that says which sample is at fault."""
    try:
        yield
    except Failure:
        raise
    except BadMask as reason:
        raise UserError(str(dataset.bad_mask(sample, reason))) from reason
    except Exception as error:
        message = f"has a {kind.stored_as} that can't be used. {where_raised(error)}"
        raise UserError(
            str(Problem(message, dataset.file_of(sample), dataset.key(sample)))
        ) from error
