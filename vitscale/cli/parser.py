"""An argument parser that makes flags from the settings, and raises UserError for mistakes."""

import argparse
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from vitscale.config import Config
from vitscale.config.loading import plugins_of, read_layers
from vitscale.config.plugins import described_settings, import_plugins
from vitscale.config.section import shown_default
from vitscale.config.timm_flags import timm_advice
from vitscale.errors import UserError, did_you_mean

_NO_VALUE = "null", "none"
# --help lists these first.
_MOST_NEEDED = (
    "data.train", "data.val", "output", "init", "model.name", "model.image_size",
    "train.batch_size", "train.duration", "optim.lr", "ds_config",
)  # fmt: skip
_SOURCE_SETTINGS = (
    "model.image_size", "model.heads", "model.gelu", "model.norm_eps", "plugins",
    "model.pool", "model.positions", "model.head_activation", "model.antialias_positions",
    "data.mean", "data.std", "data.interpolation", "data.center_crop", "data.resize",
    "data.white_level", "data.short_side",
)  # fmt: skip
_INPUT_SETTINGS = (
    "data.labels", "data.label_column", "data.key_column", "data.label_field", "data.task",
    "data.image_field", "data.classes", "data.workers", "data.timeout", "data.retries",
    "data.val_list", "data.max_undecodable", "data.check_manifest", "train.micro_batch_size",
)  # fmt: skip


class Parser(argparse.ArgumentParser):
    def __init__(self, words: Sequence[str] = (), **options: Any) -> None:
        """`words` are the arguments to be parsed. Plug-ins that they name add their own flags."""
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)
        self._words = words

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse(self, args: Sequence[str]) -> dict[str, Any]:
        """Return the arguments' values by name. An unknown flag is an error, with a hint."""
        known, unknown = self.parse_known_args(list(map(self._with_underscores, args)))
        if unknown:
            flags = self._option_string_actions
            # Report a flag first: a command copied from timm's train.py starts with its data path.
            word = next((w for w in unknown if w.startswith("-")), unknown[0]).partition("=")[0]
            is_flag = word.startswith("-")
            hint = timm_advice(word) if is_flag and "--recipe" in flags else ""
            hint = hint or did_you_mean(word, flags) or f" See `{self.prog} --help`."
            raise UserError(f"Unknown {'flag' if is_flag else 'argument'} {word}.{hint}")
        return vars(known)

    def add_settings(self, settings: Iterable[tuple[str, FieldInfo]], title: str = "") -> None:
        """Add a flag for each setting. Values stay text until the config's schema reads them."""
        groups: dict[str, Any] = {}
        for name, field in settings:
            if (group := title or name.rpartition(".")[0] or "run") not in groups:
                groups[group] = self.add_argument_group(group)
            groups[group].add_argument(
                f"--{name}", default=argparse.SUPPRESS, **_argparse_options(field)
            )

    def parse_with_run(self, args: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """Add a run's flags and parse. Return the command's own options, and the run's flags."""
        options = [action.dest for action in self._actions if action.dest != "help"]
        self.add_run_settings()
        flags = self.parse(args)
        return argparse.Namespace(**{name: flags.pop(name) for name in options}), flags

    def add_run_settings(self) -> None:
        self.usage = self.usage or "%(prog)s [--recipe NAME|FILE] [--SECTION.SETTING VALUE] ..."
        self.add_argument(
            "--recipe",
            action="append",
            default=[],
            metavar="NAME|FILE",
            help="Repeatable. A later recipe wins over an earlier one, and a flag over both.",
        )
        self._import_plugins()
        settings = described_settings()
        self.add_settings([(name, settings.pop(name)) for name in _MOST_NEEDED], "most needed")
        self.add_settings(settings.items())

    def add_overwrite(self) -> None:
        self.add_argument("--overwrite", action="store_true", help="Replace an existing output.")

    def add_only(self) -> None:
        about = "Take just this kind of annotation, if the data has several."
        self.add_argument("--only", choices=("masks", "boxes", "captions"), help=about)

    def add_source_flags(self, reads_data: bool = False, *more: str) -> None:
        """Add SOURCE and the flags of a command that uses a model without training it."""
        self.add_argument("init", metavar="SOURCE", help=Config.model_fields["init"].description)
        self.add_argument(
            "--ema", dest="init_ema", action="store_true", help="Use its averaged weights."
        )
        self.add_model_flags(reads_data, *more)

    def add_model_flags(self, reads_data: bool, *more: str) -> None:
        """Add the settings that say how to use a model, any that read data, and `more`."""
        self._import_plugins()
        names = _SOURCE_SETTINGS + (_INPUT_SETTINGS if reads_data else ()) + more
        self.add_settings(each for each in described_settings().items() if each[0] in names)

    def _import_plugins(self) -> None:
        """Import the plug-ins that the flags and recipes name, so that their settings get flags."""
        pre_parser = Parser(prog=self.prog, add_help=False)
        pre_parser.add_argument("--recipe", action="append", default=[])
        pre_parser.add_argument("--plugins", nargs="+", action="extend", default=[])
        found, _ = pre_parser.parse_known_args(self._words)
        import_plugins(plugins_of(read_layers(found.recipe, {"plugins": found.plugins})))

    def _with_underscores(self, word: str) -> str:
        spelled = re.sub(r"(?<=^--)[^=]+", lambda name: name[0].replace("-", "_"), word)
        return spelled if spelled.partition("=")[0] in self._option_string_actions else word


def take_section(flags: dict[str, Any], section: str) -> dict[str, Any]:
    """Remove a section's flags from `flags`, and return them without the section's prefix."""
    names = [name for name in flags if name.startswith(f"{section}.")]
    return {name.removeprefix(f"{section}."): flags.pop(name) for name in names}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


class _ExtendOrClear(argparse.Action):
    """Adds a repeated flag's values to the earlier ones. A lone null takes those away."""

    def __call__(self, _: Any, found: argparse.Namespace, values: Any, __: Any = None) -> None:
        clears = len(values) == 1 and values[0].lower() in _NO_VALUE
        setattr(found, self.dest, [] if clears else [*getattr(found, self.dest, ()), *values])


def _argparse_options(field: FieldInfo) -> dict[str, Any]:
    kind, shown = field.annotation, shown_default(field)
    text = (field.description or "") + (f" Default: {shown}." if shown else "")
    options: dict[str, Any] = {"help": text.replace("%", "%%"), "metavar": "VALUE"}
    if Ellipsis in get_args(kind) or get_origin(kind) is list:  # The flag takes several values.
        return options | {"nargs": "+", "action": _ExtendOrClear}
    if type(None) in get_args(kind):
        options["type"] = lambda text: None if text.lower() in _NO_VALUE else text
    if bool in (kind, *get_args(kind)):
        options |= {"nargs": "?", "const": True, "metavar": "true|false"}
    if get_origin(kind) is Literal:
        options["metavar"] = "|".join(map(str, get_args(kind)))
    return options
