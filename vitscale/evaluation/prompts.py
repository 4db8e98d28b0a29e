"""Zero-shot classification: the names that go into the prompts, and the classes' embeddings."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from vitscale.config import Config
from vitscale.data.io.text import as_text
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import UserError
from vitscale.model import Network
from vitscale.model.text import TextTower, unit_length

DEFAULT_PROMPTS = ("a photo of a {}.",)
TEXTS_AT_A_TIME = 256
_MOST_TEXTS = 4_000_000  # ImageNet-21k with 80 prompts has 1.7 million.

Embed = Callable[[Tensor], Tensor]  # It maps token ids on the CPU to unit-length embeddings.


def names_for_prompts(samples: Dataset, classes: int, config: Config, set_name: str) -> list[str]:
    """Return what each of a set's classes is called in a prompt."""
    own = samples.class_names or list(map(str, range(classes)))
    flag = "--eval.class_names " + ("FILE" if set_name == "val" else f"{set_name}=FILE")
    if file := config.eval.class_name_files.get(set_name):
        path = samples.spec.locate(file)
        lines = list(filter(None, map(str.strip, as_text(path, path.content()).splitlines())))
        return _in_class_order(lines, own, str(path))
    if all(re.fullmatch(r"n?\d+", name) for name in own):
        raise UserError(
            f"The classes at {samples.file_of(0)} have only ids, such as {own[0]}, which say "
            f"nothing in a prompt. Give a name on each line, in their order, as {flag}."
        )
    return list(map(as_words, own))


def as_words(name: str) -> str:
    """Turn golden_retriever into golden retriever, and a class list's missile (2) into missile."""
    return re.sub(r" \(\d+\)$", "", name).replace("_", " ")


def _in_class_order(lines: list[str], own: list[str], file: str) -> list[str]:
    """Take the lines as they come or, if each starts with a class, look the classes up."""
    pairs = (re.split(r"\s*[\t,;: ]\s*", line, maxsplit=1) for line in lines)
    by_class = {pair[0]: pair[1].strip('"') for pair in pairs if pair[1:]}
    if by_class.keys() >= set(own):
        return [by_class[name] for name in own]
    if len(lines) != len(own):
        raise UserError(
            f"{file} has {len(lines):,} names for {len(own):,} classes. Give a line for each: "
            f"in their order, or starting with the class, as in '{own[0]},its name'."
        )
    return lines


def embed_here(tower: TextTower) -> Embed:
    """Return a function that runs a tower which has all its weights."""

    def embed(tokens: Tensor) -> Tensor:
        parts = tokens.to(tower.pos_embed.device).split(TEXTS_AT_A_TIME)
        return torch.cat([unit_length(tower(part)) for part in parts])

    return embed


def class_embeddings(
    tower: TextTower, names: Sequence[str], prompts: Sequence[str], embed: Embed | None = None
) -> Tensor:
    """Return each class's mean embedding over the prompts, at unit length (classes, size)."""
    if len(names) * len(prompts) > _MOST_TEXTS:
        raise UserError(f"The classes times the prompts are over the limit of {_MOST_TEXTS:,}.")
    embed, means = embed or embed_here(tower), []
    at_a_time = max(1, 2**16 // len(prompts))
    for start in range(0, len(names), at_a_time):
        texts = [p.replace("{}", name) for name in names[start:][:at_a_time] for p in prompts]
        means.append(embed(tower.tokenize(texts)).unflatten(0, (-1, len(prompts))).mean(dim=1))
    return unit_length(torch.cat(means))


class ZeroShotClassifier(nn.Module):
    """An image-text model as a function from normalised images to logits for these classes."""

    def __init__(self, model: Network, names: Sequence[str], prompts: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        with torch.no_grad():
            self.classes = class_embeddings(model.text, names, prompts or DEFAULT_PROMPTS)

    def forward(self, images: Tensor) -> Tensor:
        return self.model.text.logits(self.model(images, output="embedding"), self.classes)
