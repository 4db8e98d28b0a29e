"""One set's labels."""

from collections.abc import Sequence

import numpy as np

from vitscale.data.labelling.numbering import Blame, Numbering, as_number, by_name, number_labels
from vitscale.data.problems import Problem


class Labels:
    """A sample's row points to one of the set's distinct labels, and that to a class."""

    numbers: np.ndarray
    problems: list[Problem]
    _numbering: Numbering

    def __init__(
        self,
        written: Sequence[str],
        are_names: bool,
        own_list: list[str] | None,
        given_list: list[str] | None,
        blame: Blame,
    ) -> None:
        """`own_list` came with the shards, and `given_list` is data.classes."""
        self.written = written
        self.blame = blame
        self._class_list = own_list or given_list
        # If data.classes holds numbers, a label could be a class's name or its place in the list.
        self._is_guess = bool(given_list and not own_list and not are_names)
        self._read(are_names or (self._is_guess and set(written) <= set(given_list or ())))
        if own_list and given_list:
            self.renumber(given_list, "data.classes")
            self.own_numbers = self.numbers

    @property
    def class_names(self) -> list[str] | None:
        return self._numbering.class_names

    def name(self, number: int) -> str:
        return self.class_names[number] if self.class_names else str(number)

    def read_like(self, other: "Labels") -> None:
        """So that the same number doesn't mean two classes in two sets."""
        are_numbers = all(as_number(label) is not None for label in (*self.written, *other.written))
        if self._is_guess and other._is_guess and are_numbers:
            self._read(other._are_names)

    def renumber(self, class_names: list[str], source: str) -> None:
        """Match the classes to `class_names` by name."""
        own = self.class_names
        if own and own != class_names and not self.problems:
            names = [own[number] for number in self._numbering.numbers]
            self._use(by_name(names, class_names, source, self.blame))

    def number_by_name(self) -> None:
        """For classes that are named by their numbers, as in folders 0 to 10."""
        numbers = np.array(list(map(int, self.class_names or ())))[self._numbering.numbers]
        self._use(Numbering(numbers, None))

    def _read(self, are_names: bool) -> None:
        self._are_names = are_names
        self._use(number_labels(self.written, are_names, self._class_list, self.blame))
        self.own_numbers = self.numbers

    def _use(self, numbering: Numbering) -> None:
        self._numbering, self.problems = numbering, list(numbering.problems)
        self.numbers = np.append(numbering.numbers, -1).astype(np.int64)  # NO_LABEL finds itself
