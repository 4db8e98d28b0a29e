"""An argument parser whose mistakes are UserErrors, and flags made from config sections."""

import argparse
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from vitscale.config import Config
from vitscale.config.section import Section
from vitscale.errors import UserError, did_you_mean


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse(self, args: Sequence[str]) -> dict[str, Any]:
        known, unknown = self.parse_known_args(args)
        if unknown:
            word = unknown[0].partition("=")[0]
            hint = did_you_mean(word, self._option_string_actions) or f" See `{self.prog} --help`."
            raise UserError(
                f"Unknown {'flag' if word.startswith('-') else 'argument'} {word}.{hint}"
            )
        return vars(known)

    def add_settings(
        self, schema: type[Section], prefix: str = "", only: Sequence[str] = ()
    ) -> None:
        """A flag for each setting. Values stay text until the schema reads them."""
        groups: dict[str, Any] = {"": self}
        for name, field in schema.settings():
            if only and name not in only:
                continue
            name = prefix + name
            section = name.rpartition(".")[0]
            if section not in groups:
                groups[section] = self.add_argument_group(section)
            groups[section].add_argument(f"--{name}", default=argparse.SUPPRESS, **_options(field))

    def parse_with_run(self, args: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """The values of the arguments so far, and apart from them the flags of a run."""
        own = [action.dest for action in self._actions if action.dest != "help"]
        self.add_run_settings()
        flags = self.parse(args)
        return argparse.Namespace(**{name: flags.pop(name) for name in own}), flags

    def add_run_settings(self) -> None:
        self.usage = self.usage or "%(prog)s [--recipe NAME|FILE] [--SECTION.SETTING VALUE] ..."
        self.add_argument(
            "--recipe",
            action="append",
            default=[],
            metavar="NAME|FILE",
            help="Repeatable. A later recipe wins over an earlier one, and a flag over both.",
        )
        self.add_settings(Config)


def take_section(flags: dict[str, Any], section: str) -> dict[str, Any]:
    """Remove its flags from `flags`, and return them by their short names."""
    names = [name for name in flags if name.startswith(f"{section}.")]
    return {name.removeprefix(f"{section}."): flags.pop(name) for name in names}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _options(field: FieldInfo) -> dict[str, Any]:
    kind, default = field.annotation, field.default
    shown = ",".join(f"{x:.4g}" for x in default) if isinstance(default, tuple) else default
    text = f"{field.description}" + ("" if shown in (None, "") else f" Default: {shown}.")
    options: dict[str, Any] = {"help": text.replace("%", "%%"), "metavar": "VALUE"}
    if Ellipsis in get_args(kind):  # a tuple of any length
        return options | {"nargs": "+", "action": "extend"}
    if type(None) in get_args(kind):
        options["type"] = lambda text: None if text.lower() in ("null", "none") else text
    if bool in (kind, *get_args(kind)):
        options |= {"nargs": "?", "const": True, "metavar": "true|false"}
    if get_origin(kind) is Literal:
        options["metavar"] = "|".join(get_args(kind))
    return options
