"""Write docs/reference/settings.md from the settings' docstrings: python docs/settings.py"""

from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

from vitscale.config.plugins import described_settings
from vitscale.config.section import shown_default
from vitscale.config.slurm import SlurmConfig

PAGE = Path(__file__).parent / "reference" / "settings.md"
_OPENING = """\
# Settings

Every setting is both a flag, as in `--optim.lr 3e-4`, and a key in a recipe.
[Training](../guides/training.md#recipes-and-flags) explains how to write values, and which of
several wins. The `slurm.` settings are flags of `vitscale submit` only.

This page is generated from the code by `python docs/settings.py`."""


def choices(annotation: object) -> list[str]:
    """Return the values of a Literal or of a union of Literals, and none for any other type."""
    members = get_args(annotation)
    if get_origin(annotation) is Literal:
        return list(members)
    if all(get_origin(member) is Literal for member in members):
        return [choice for member in members for choice in get_args(member)]
    return []


def page() -> str:
    settings = described_settings() | {f"slurm.{name}": f for name, f in SlurmConfig.settings()}
    lines = [_OPENING]
    for section, names in groupby(settings, key=lambda name: name.rpartition(".")[0]):
        title = section.capitalize() or "Run"
        lines += ["", f"## {title}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        for name in names:
            field = settings[name]
            meaning = field.description
            if values := choices(field.annotation):
                meaning += " One of " + ", ".join(f"`{value}`" for value in values) + "."
            lines.append(f"| `{name}` | {shown_default(field)} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
