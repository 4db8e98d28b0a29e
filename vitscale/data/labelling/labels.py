"""One set's labels."""

from collections.abc import Sequence

import numpy as np

from vitscale.data.labelling.numbering import Blame, Numbering, by_name, number_labels


class Labels:
    """A sample's row points to one of the set's distinct labels, and that to a class."""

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
        if given_list and not own_list:
            are_names = are_names or set(written) <= set(given_list)
        self._numbering = number_labels(written, are_names, own_list or given_list, blame)
        self.problems = list(self._numbering.problems)
        self.own_numbers = _with_no_label(self._numbering)
        self.numbers = self.own_numbers
        if own_list and given_list:
            self.renumber(given_list, "data.classes")
            self.own_numbers = self.numbers

    @property
    def class_names(self) -> list[str] | None:
        return self._numbering.class_names

    def name(self, number: int) -> str:
        return self.class_names[number] if self.class_names else str(number)

    def renumber(self, class_names: list[str], source: str) -> None:
        """Match the classes to `class_names` by name."""
        own = self.class_names
        if own and own != class_names and not self.problems:
            names = [own[number] for number in self._numbering.numbers]
            self._numbering = by_name(names, class_names, source, self.blame)
            self.problems = list(self._numbering.problems)
            self.numbers = _with_no_label(self._numbering)

    def number_by_name(self) -> None:
        """For classes that are named by their numbers, as in folders 0 to 10."""
        numbers = np.array(list(map(int, self.class_names or ())))[self._numbering.numbers]
        self._numbering = Numbering(numbers, None)
        self.numbers = _with_no_label(self._numbering)


def _with_no_label(numbering: Numbering) -> np.ndarray:
    """So that NO_LABEL, which is -1, looks up itself."""
    return np.append(numbering.numbers, -1).astype(np.int64)
