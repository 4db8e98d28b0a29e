"""Pairing images with their masks by name, as train/a/1.jpg goes with A/1_mask.PNG."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from vitscale.data.io.images import has_image_suffix
from vitscale.data.io.text import composed

_OF_MASKS = (
    "masks?|seg|segs|segmentations?|segmentationclass(?:aug)?|labels?|lab|lbl|gt|ground_?truth|"
    "ann|anno|annot|annotations?|trimaps?|gtfine|gtcoarse|label(?:train)?ids|train_id"
)
_OF_IMAGES = "images?|imgs?|jpegimages|photos?|rgb|sat|leftimg8bit"
_WORD = f"(?:{_OF_MASKS}|{_OF_IMAGES})"
_AFFIXES = re.compile(rf"^(?:{_WORD}(?:[-_. ]+|(?=\d)|$))+|(?:[-_. ]+(?:{_WORD}|dir))+$")
_LETTER = re.compile(r"[-_][lmp]$")  # CamVid's masks end in _L, but so may an image's name.
_MARKED = re.compile(rf"^(?:{_OF_MASKS})(?:[-_. \d]|$)|[-_. ](?:{_OF_MASKS})$")
_SPLITS = {"training": "train", "validation": "val", "valid": "val", "testing": "test"}


def is_mask_name(name: str) -> bool:
    return has_image_suffix(name) or name.lower().endswith(".npy")


def is_named_like_masks(path: str) -> bool:
    """Return whether a word such as mask starts or ends a folder's name or a file's stem."""
    return any(map(_MARKED.search, path.lower().split("/")))


def images_and_masks(folders: Sequence[str]) -> tuple[str, str] | None:
    """Return the two folders that are named like images/ and masks/, if there are such."""
    images, masks = (
        next((name for name in folders if re.fullmatch(words, name.lower())), None)
        for words in (_OF_IMAGES, _OF_MASKS)
    )
    return (images, masks) if images and masks else None


def masks_among(names: Sequence[str], ending: str | None, are_expected: bool) -> set[str]:
    """Return the files that are masks, in a folder that holds their images too.

    They are known by `ending`, or by a word such as mask in their names or folders. If masks
    `are_expected` and none is named so, they are the PNGs that share their names with other files.
    """
    names = list(filter(is_mask_name, names))
    if ending:
        return {name for name in names if name.lower().endswith(ending.lower())}
    marked = {name for name in names if is_named_like_masks(_stem(name))}
    if 0 < len(marked) < len(names) or not are_expected:
        return marked if len(marked) < len(names) else set()
    others = {_stem(name) for name in names if not name.lower().endswith(".png")}
    return {name for name in names if name.lower().endswith(".png") and _stem(name) in others}


class _Name(NamedTuple):
    folders: tuple[str, ...]
    key: str


def _parsed(path: str) -> _Name:
    folder, stem = posixpath.split(_stem(path))
    return _Name(_folders(folder), _AFFIXES.sub("", composed(stem).lower()))


@lru_cache(maxsize=1024)
def _folders(path: str) -> tuple[str, ...]:
    """Return a path's folders, without the words that only say whether they hold masks."""
    names = (_AFFIXES.sub("", name) for name in composed(path).lower().split("/"))
    return tuple(_SPLITS.get(name, name) for name in names if name not in ("", "."))


def _stem(path: str) -> str:
    """Drop the suffix, or both of 1.jpg.png."""
    while is_mask_name(path) and "." in posixpath.basename(path)[1:]:
        path = path.rpartition(".")[0]
    return path


def _split_of(folders: Sequence[str]) -> str | None:
    return next((name for name in reversed(folders) if name in _SPLITS.values()), None)


def pair(
    images: Sequence[tuple[str, str]], masks: Sequence[str], ending: str | None = None
) -> list[list[int]]:
    """Return the masks that fit each image best. There should be exactly one.

    An image is given as the folder or shard that holds it, and its path in there. Folders must
    agree as far as both paths have any. `ending` is cut from the masks' names first.
    """
    cut = [mask[: -len(ending)].rstrip("-_. ") for mask in masks] if ending else masks
    keys = {_parsed(path).key for _, path in images}
    names = [
        n if n.key in keys else n._replace(key=_LETTER.sub("", n.key)) for n in map(_parsed, cut)
    ]
    whole, tails = defaultdict(list), defaultdict(list)
    for number, (folders, key) in enumerate(names):
        whole[folders, key].append(number)
        for start in range(1, len(folders) + 1):
            tails[folders[start:], key].append(number)
    stems = [posixpath.basename(_stem(mask)) for mask in cut]
    taken = {posixpath.basename(_stem(path)) for _, path in images}

    def fitting(container: str, path: str) -> list[int]:
        inner, key = _parsed(path)
        folders = _folders(container.removesuffix(".tar")) + inner
        endings = ((folders[start:], key) for start in range(len(folders) + 1))
        found = next((whole[each] for each in endings if each in whole), None)
        if found is None:  # The masks may be sorted into more folders than the images are.
            split, deeper = _split_of(folders), tails.get((inner, key), [])
            found = [n for n in deeper if not split or _split_of(names[n].folders) in (None, split)]
        # A mask with the very name of another image is that image's.
        stem = posixpath.basename(_stem(path))
        return [n for n in found if stems[n] == stem or stems[n] not in taken]

    return [fitting(*image) for image in images]
