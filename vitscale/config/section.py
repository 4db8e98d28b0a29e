"""The base class of all config sections, with shared field types and error messages."""

import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
)
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from vitscale.credentials import redact_address
from vitscale.errors import UserError, did_you_mean

_LONGEST_CAUSE = 500


def _split_commas(value: Any) -> Any:
    """Split a tuple that a flag gives as `0.9,0.95` or `[0.9, 0.95]`."""
    return value.strip("[]() ").split(",") if isinstance(value, str) else value


def _as_words(value: Any) -> Any:
    """Split a list that a flag gives as `1 5 10` or `1,5,10`."""
    parts = value if isinstance(value, list | tuple) else [value]
    words = (word for part in parts for word in re.findall(r"[^\s,\[\]()]+", str(part)))
    return [word for word in words if word.lower() not in ("null", "none")]


Commas = BeforeValidator(_split_commas)
Words = BeforeValidator(_as_words)
Counts = Annotated[tuple[PositiveInt, ...], Words]
Probability = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]


def shown_default(setting: FieldInfo) -> str:
    """Return a setting's default as a flag would give it, or an empty string if it is unset."""
    parts = setting.default if isinstance(setting.default, tuple | list) else [setting.default]
    given = (part for part in parts if part is not None and part is not PydanticUndefined)
    return ",".join(map(_as_in_a_flag, given))


def _as_in_a_flag(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.4g}" if isinstance(value, float) else str(value)


class Presets(BaseModel):
    """The values that the user left to shipped recipes and defaults. A resumed run keeps them."""

    recipes: list[str] | None = None  # The shipped recipes that were used. None means unknown.
    values: dict[str, Any] = {}  # by dotted name, as loaded and before the data fills any in


@dataclass(frozen=True)
class Origins:
    """Who wrote each setting. Origins are ignored when two configs are compared."""

    layer: Mapping[str, int] = field(default_factory=dict, compare=False)  # A later one wins.
    by_user: frozenset[str] = field(default=frozenset(), compare=False)
    presets: Presets = field(default_factory=Presets, compare=False)

    def shows_intent(self, name: str, cause: str) -> bool:
        """Whether the user wrote `name`, and no later layer overruled it by setting `cause`."""
        return name in self.by_user and self.layer.get(cause, -1) <= self.layer[name]


class Section(BaseModel):
    """A frozen group of settings, which refuses unknown names."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    free: ClassVar[tuple[str, ...]] = ()  # a plug-in's settings that don't change what is learned
    inherited: ClassVar[tuple[str, ...]] = ()  # an objective's that come with the weights of `init`

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_true_as_1(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a boolean for a number, or `flip: true` would flip every image."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError(f"It takes a number or a name, not {str(value).lower()}.")
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _split_a_pair(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        is_pair = get_origin(kind) is tuple and Ellipsis not in get_args(kind)
        return _split_commas(value) if is_pair else value

    @classmethod
    def settings(cls) -> Iterator[tuple[str, FieldInfo]]:
        """Yield every setting under this section, with its dotted name."""
        for name, setting in cls.model_fields.items():
            if isinstance(setting.default, Section):
                for inner_name, inner in setting.default.settings():
                    yield f"{name}.{inner_name}", inner
            else:
                yield name, setting

    @classmethod
    def parse(
        cls, values: Mapping[str, Any], origins: Mapping[str, str] | None = None, section: str = ""
    ) -> Self:
        """Validate `values`. `origins` tells, by dotted name, where the user wrote each."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(p for p in (section, *problem["loc"]) if p and isinstance(p, str))
            subject = f"{name} (from {origins[name]})" if origins and name in origins else name
            if problem["type"] == "extra_forbidden":
                hint = did_you_mean(name, dict(cls.settings()))
                raise UserError(f"Unknown setting {subject}.{hint}") from None
            if problem["type"] == "value_error":
                cause = str(problem["ctx"]["error"])
            elif problem["type"] == "missing":
                cause = "It has no default, so give it a value."
            else:
                cause = f"{problem['msg']}, not {problem['input']!r}."
            if len(cause) > _LONGEST_CAUSE:
                cause = textwrap.shorten(cause, _LONGEST_CAUSE)
            raise UserError(f"{subject}: {cause}" if subject else cause) from None


class OpenSection(Section):
    """A section that also holds its plug-ins' settings, which `plugins.complete` checks."""

    model_config = ConfigDict(extra="allow")

    @model_serializer(mode="wrap")
    def _without_credentials(self, serialise: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {
            name: redact_address(value)
            if name in self.plugin_settings and isinstance(value, str)
            else value
            for name, value in serialise(self).items()
        }

    @property
    def plugin_settings(self) -> dict[str, Any]:
        return self.model_extra or {}
