"""Writes docs/settings.md from the code: python docs/settings.py"""

from pathlib import Path
from typing import Literal, get_args, get_origin

from vitscale.config.plugins import described_settings
from vitscale.config.section import shown_default
from vitscale.config.slurm import SlurmConfig

PAGE = Path(__file__).with_suffix(".md")
_OPENING = """\
# Settings

Each is a flag and a key of a recipe: see [Configuration](configuration.md). Those under `slurm`
are flags of `vitscale submit` only. `python docs/settings.py` writes this page.
"""


def choices(kind: object) -> list[str]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    is_choice = all(get_origin(each) is Literal for each in get_args(kind))
    return [choice for each in get_args(kind) * is_choice for choice in choices(each)]


def page() -> str:
    settings = described_settings() | {f"slurm.{name}": f for name, f in SlurmConfig.settings()}
    lines, section = [_OPENING.rstrip()], None
    for name, field in settings.items():
        if section != (section := name.rpartition(".")[0]):
            title = section.capitalize() or "Run"
            lines += ["", f"## {title}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        one_of = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
        meaning = field.description + f" One of {one_of}." * bool(one_of)
        lines.append(f"| `{name}` | {shown_default(field)} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
