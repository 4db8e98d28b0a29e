"""Where a set keeps a field that data.labels gives, such as its masks."""

import os
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from vitscale.data.io.arrays import joined_if_known
from vitscale.data.io.cache import digest
from vitscale.data.labels.legends import Legend
from vitscale.data.labels.pairing import pair
from vitscale.data.problems import Problem, printable
from vitscale.data.sources.base import DataSource


class FieldStore:
    """One field's values for a source's samples, by number. This one asks the source for them."""

    noun = "mask"  # Messages call one sample's value this.
    checksum = b""  # A resumed run compares it, as it does the sizes.
    problems: Sequence[Problem] = ()
    notes: Sequence[str] = ()
    legend: Legend | None = None  # These classes are stored with the values.
    drawn_on = "auto"  # It takes the values of data.masks_drawn_on.

    def __init__(self, source: DataSource, field: str) -> None:
        self.source = source
        self.field = field

    def request(self, samples: Sequence[int]) -> list[Callable[[], Any]]:
        """Start fetching these values. Return a function for each, which waits for it."""
        return self.source.request_field(samples, self.field)

    def name(self, sample: int) -> str:
        """Return what follows "The mask", or another noun, in a message."""
        return f"of {printable(self.source.key(sample))} in {self.source.file_of(sample)}"

    def sizes(self) -> np.ndarray | None:
        return self.source.field_sizes(self.field)

    @property
    def identity(self) -> str | None:
        """A text that changes whenever a value or an image does, or None if there is none."""
        return self.source.identity and f"{self.source.identity} {self.field}"

    def changes(self) -> list[Problem]:
        """Return how values that are kept apart have changed since they were opened."""
        return []

    @property
    def parts(self) -> Sequence["FieldStore"]:
        return [self]


class PairedStore(FieldStore):
    """Values that are kept apart from the images, and found by their names."""

    def __init__(
        self, source: DataSource, place: str, names: list[str], ending: str | None, advice: str = ""
    ) -> None:
        """`place` is the folder or the file that holds values with these `names`."""
        super().__init__(source, "")
        self.place, self._advice = place, advice
        self._names = np.array(list(map(os.fsencode, names)))  # Forked workers share an array.
        images = [(source.file_of(n), source.key(n)) for n in range(len(source))]
        found = self._pair(images, names, ending)
        self.chosen = np.array([each[0] if len(each) == 1 else -1 for each in found], np.int64)
        self.unused = unused = sorted(set(range(len(names))).difference(*found))
        example = f"such as {printable(names[unused[0]])}" if unused else ""
        self.problems = self._unpaired(found, example) + self._shared()
        rest = f" {len(unused):,} of them, {example}, belong to none of these images."
        self.notes = [f"The {self.noun}s are from {place}.{rest if unused else ''}"]

    def stored_name(self, number: int) -> str:
        return os.fsdecode(self._names[number])

    def _pair(
        self, images: list[tuple[str, str]], names: list[str], ending: str | None
    ) -> list[list[int]]:
        return pair(images, names, ending)

    def _unpaired(self, found: list[list[int]], example: str) -> list[Problem]:
        problems, lists = list[Problem](), f"a list, as --data.{self.source.role}_list"
        fix = f" Add it, or name the images to use in {lists}."
        if self.source.role == "val" and not any(found):
            fix = f" If the validation {self.noun}s are elsewhere, give them as --data.val_labels."
        for sample in np.flatnonzero(self.chosen < 0).tolist():
            if found[sample]:
                first, second, *_ = (printable(self.stored_name(n)) for n in found[sample])
                message = f"has several {self.noun}s in {self.place}: {first} and {second}."
                message += " Remove one."
            else:
                message = f"has no {self.noun} in {self.place}."
                message += fix * (not problems)
            if not problems and (found[sample] or example):
                message += f" Some there, {example}, have no image." * (not found[sample])
                message += self._advice
            problems.append(self._problem(sample, message))
        return problems

    def _shared(self) -> list[Problem]:
        problems, owners = [], dict[int, int]()
        for sample, number in enumerate(self.chosen.tolist()):
            if number >= 0 and (first := owners.setdefault(number, sample)) != sample:
                message = (
                    f"and {printable(self.source.key(first))} would both have the {self.noun} "
                    f"{self.name(sample)}. Give the {self.noun}s the images' names and folders."
                )
                problems.append(self._problem(sample, message))
        return problems

    def _problem(self, sample: int, message: str) -> Problem:
        return Problem(message, self.source.file_of(sample), self.source.key(sample))


class JoinedStore(FieldStore):
    """The values of a mixture's parts, one after the other."""

    def __init__(self, source: DataSource, stores: Sequence[FieldStore]) -> None:
        super().__init__(source, "")
        self.noun, self._stores = stores[0].noun, stores
        self._starts = list(accumulate((len(store.source) for store in stores), initial=0))
        self.checksum = b"".join(store.checksum for store in stores)

    def request(self, samples: Sequence[int]) -> list[Callable[[], Any]]:
        located = list(map(self._locate, samples))
        pending = {
            store: iter(store.request([n for owner, n in located if owner is store]))
            for store in self._stores
        }
        return [next(pending[store]) for store, _ in located]

    def name(self, sample: int) -> str:
        store, index = self._locate(sample)
        return store.name(index)

    def sizes(self) -> np.ndarray | None:
        return joined_if_known([store.sizes() for store in self._stores])

    @property
    def identity(self) -> str | None:
        identities = [store.identity for store in self._stores]
        return digest(*identities) if all(identities) else None

    def changes(self) -> list[Problem]:
        return [problem for store in self._stores for problem in store.changes()]

    @property
    def parts(self) -> Sequence[FieldStore]:
        return self._stores

    def _locate(self, sample: int) -> tuple[FieldStore, int]:
        number = bisect_right(self._starts, sample) - 1
        return self._stores[number], sample - self._starts[number]
