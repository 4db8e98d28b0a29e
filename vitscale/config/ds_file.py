"""A DeepSpeed JSON as the user wrote it."""

import json
import math
from dataclasses import dataclass
from typing import Any

from vitscale.config.recipe_files import find_ds_config, without_repeats
from vitscale.errors import UserError


@dataclass(frozen=True)
class DsFile:
    name: str
    content: dict[str, Any]

    def written(self, dotted: str) -> Any:
        value: Any = self.content
        for key in dotted.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def get(self, dotted: str) -> Any:
        """The value, or None if it is absent or "auto"."""
        value = self.written(dotted)
        return None if value == "auto" else value

    def count(self, key: str) -> int | None:
        value = self.get(key)
        if value is not None and not (type(value) is int and value > 0):
            raise self.refusal(key, "it must be a whole number above 0")
        return value

    def without_auto(self) -> dict[str, Any]:
        def clean(section: dict[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in section.items() if value not in ("auto", None)}
            return {k: clean(v) if isinstance(v, dict) else v for k, v in kept.items()}

        return clean(self.content)

    def must_agree(self, dotted: str, expected: Any, owner: str) -> None:
        value = self.get(dotted)
        if value is not None and not _same(value, expected):
            raise UserError(
                f"{dotted} is {value} in {self.name}, but {owner} gives {expected}. "
                'The recipe decides it: change it there, and write "auto" in the JSON.'
            )

    def refusal(self, dotted: str, reason: str) -> UserError:
        return UserError(f"{dotted} in {self.name} is refused: {reason}.")


def read_ds_file(name_or_path: str) -> DsFile:
    path = find_ds_config(name_or_path)
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
        if not isinstance(content, dict):
            raise ValueError("it must hold one JSON object")
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read the DeepSpeed config {name_or_path}: {error}") from error
    if "bfloat16" in content:  # DeepSpeed's older name
        content.setdefault("bf16", content["bfloat16"])
    return DsFile(name_or_path, content)


def _same(value: Any, expected: Any) -> bool:
    if isinstance(expected, str):
        return str(value).lower() == expected.lower()
    if isinstance(expected, tuple):
        return isinstance(value, list) and tuple(value) == expected
    return isinstance(value, int | float) and math.isclose(value, expected)
