"""An argument parser whose mistakes are UserErrors, and flags made from the settings."""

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

_MOST_NEEDED = (
    *("data.train", "data.val", "output", "init", "model.name", "model.image_size"),
    *("train.batch_size", "train.duration", "optim.lr", "ds_config"),
)
_OF_A_SOURCE = (
    *("model.image_size", "model.heads", "model.gelu", "model.norm_eps", "plugins"),
    *("model.pool", "model.positions", "model.head_activation", "model.antialias_positions"),
    *("data.mean", "data.std", "data.interpolation", "data.center_crop", "data.resize"),
    "data.white_level",
)
_OF_INPUTS = (
    *("data.labels", "data.label_column", "data.key_column", "data.label_field", "data.task"),
    *("data.image_field", "data.classes", "data.workers", "data.timeout", "data.retries"),
    *("data.val_list", "data.max_undecodable", "data.check_manifest", "train.micro_batch_size"),
)


class Parser(argparse.ArgumentParser):
    def __init__(self, words: Sequence[str] = (), **options: Any) -> None:
        """`words` are those that it will parse. The plug-ins that they name add flags."""
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)
        self._words = words

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse(self, args: Sequence[str]) -> dict[str, Any]:
        known, unknown = self.parse_known_args(list(map(self._with_underscores, args)))
        if unknown:
            flags = self._option_string_actions
            # timm's train.py takes its data as the first argument, so a flag says more.
            word = next((w for w in unknown if w.startswith("-")), unknown[0]).partition("=")[0]
            is_flag = word.startswith("-")
            hint = timm_advice(word) if is_flag and "--recipe" in flags else ""
            hint = hint or did_you_mean(word, flags) or f" See `{self.prog} --help`."
            raise UserError(f"Unknown {'flag' if is_flag else 'argument'} {word}.{hint}")
        return vars(known)

    def add_settings(self, settings: Iterable[tuple[str, FieldInfo]], title: str = "") -> None:
        """A flag for each. Values stay text until the schema reads them."""
        groups: dict[str, Any] = {}
        for name, field in settings:
            if (group := title or name.rpartition(".")[0] or "run") not in groups:
                groups[group] = self.add_argument_group(group)
            groups[group].add_argument(f"--{name}", default=argparse.SUPPRESS, **_options(field))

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
        self._import_plugins()
        settings = described_settings()
        self.add_settings([(name, settings.pop(name)) for name in _MOST_NEEDED], "most needed")
        self.add_settings(settings.items())

    def add_overwrite(self) -> None:
        self.add_argument("--overwrite", action="store_true", help="Replace an existing output.")

    def add_source_flags(self, reads_data: bool = False, *more: str) -> None:
        """For a command that uses a model as it is."""
        self.add_argument("init", metavar="SOURCE", help=Config.model_fields["init"].description)
        self.add_argument(
            "--ema", dest="init_ema", action="store_true", help="Its averaged weights."
        )
        self._import_plugins()
        names = *_OF_A_SOURCE, *_OF_INPUTS * reads_data, *more
        self.add_settings(each for each in Config.settings() if each[0] in names)

    def _import_plugins(self) -> None:
        first = Parser(prog=self.prog, add_help=False)
        first.add_argument("--recipe", action="append", default=[])
        first.add_argument("--plugins", nargs="+", action="extend", default=[])
        found, _ = first.parse_known_args(self._words)
        import_plugins(plugins_of(read_layers(found.recipe, {"plugins": found.plugins})))

    def _with_underscores(self, word: str) -> str:
        ours = re.sub(r"(?<=^--)[^=]+", lambda name: name[0].replace("-", "_"), word)
        return ours if ours.partition("=")[0] in self._option_string_actions else word


def take_section(flags: dict[str, Any], section: str) -> dict[str, Any]:
    """Remove its flags from `flags`, and return them by their short names."""
    names = [name for name in flags if name.startswith(f"{section}.")]
    return {name.removeprefix(f"{section}."): flags.pop(name) for name in names}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _options(field: FieldInfo) -> dict[str, Any]:
    kind, shown = field.annotation, shown_default(field)
    text = (field.description or "") + f" Default: {shown}." * bool(shown)
    options: dict[str, Any] = {"help": text.replace("%", "%%"), "metavar": "VALUE"}
    if Ellipsis in get_args(kind) or get_origin(kind) is list:  # any number of values
        return options | {"nargs": "+", "action": "extend"}
    if type(None) in get_args(kind):
        options["type"] = lambda text: None if text.lower() in ("null", "none") else text
    if bool in (kind, *get_args(kind)):
        options |= {"nargs": "?", "const": True, "metavar": "true|false"}
    if get_origin(kind) is Literal:
        options["metavar"] = "|".join(map(str, get_args(kind)))
    return options
