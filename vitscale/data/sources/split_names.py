"""Telling a file's split (train, val or test) from its name."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from vitscale.data.sources.base import Role
from vitscale.errors import UserError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "holdout"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}
_SUITED: dict[Role, tuple[str, ...]] = {"train": ("train",), "val": ("val", "test")}


def split_in(name: str) -> str | None:
    """Return the last split named, as in imagenet1k-validation-00.tar or coco/Train2017/0.tar."""
    return next((_SPLITS[word] for word in reversed(_words(name)) if word in _SPLITS), None)


def split_of_folder(name: str) -> str | None:
    """Return the split that a folder's whole name gives. train_station is only a class."""
    return _SPLITS.get(name.lower().rstrip("0123456789-_/"))


def splits_among(folders: Iterable[str]) -> dict[str, list[str]]:
    """Group folders by split, if they differ in no other word, as seg_train and seg_test do.

    A class may be called train, but then no other is called val or test.
    """
    kinds = defaultdict[tuple[str, ...], dict[str, list[str]]](dict)
    for folder in sorted(folders):
        if split := split_in(folder):
            other_words = tuple(word for word in _words(folder) if word not in _SPLITS)
            kinds[other_words].setdefault(split, []).append(folder)
    return next((splits for splits in kinds.values() if len(splits) > 1), kinds.get((), {}))


def mixed_splits(paths: Iterable[str]) -> str:
    """List the splits that these files are in, or return "" if there is only one."""
    parents = {path.rpartition("/")[0] for path in paths}
    splits = splits_among({part for parent in parents for part in parent.split("/")})
    return ", ".join(folders[0] for folders in splits.values()) if len(splits) > 1 else ""


def are_several(splits: Collection[str | None]) -> bool:
    """Return whether there are several splits. Shards that name none count as training shards."""
    return len({split or "train" for split in splits}) > 1


def choose_split(examples: dict[str | None, str], role: Role, where: object) -> str:
    """Return the split that suits the role. `examples` has a file's name for each split."""
    suited = [split for split in _SUITED[role] if split in examples]
    if not suited or None in examples:
        raise several_splits(examples, where)
    return suited[0]


def choose_subfolder(by_split: dict[str, list[str]], role: Role, folder: object) -> str:
    examples: dict[str | None, str] = {split: names[0] for split, names in by_split.items()}
    name, *others = by_split[choose_split(examples, role, folder)]
    if others:
        raise UserError(
            f"{folder} holds both {name} and {others[0]}. Name the folders that are meant."
        )
    return name


def several_splits(examples: dict[str | None, str], where: object) -> UserError:
    return UserError(
        f"{where} holds several splits: {', '.join(examples.values())}. "
        "Name the shards of one, with a pattern such as 'FOLDER/*train*.tar'."
    )


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
