"""Finding plug-ins by name, and checking their settings. A built-in is imported on first use.

Only a user's flags and recipes name a module. Stored files hold a plug-in's short name alone.
"""

import copy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from pydantic.fields import FieldInfo

from vitscale.config.built_in import BUILT_IN
from vitscale.config.run import Config
from vitscale.config.section import OpenSection, Section
from vitscale.errors import Failure, UserError, did_you_mean

T = TypeVar("T")

SEAMS_WITH_SETTINGS = ("model.head", "objective.name", "optim.name", "data.source", "log.sinks")

registered: dict[str, dict[str, Any]] = {seam: {} for seam in BUILT_IN}
_copies: list[Path] = []  # A job imports its plug-ins from copies made at submission.


class Plugin:
    seam: ClassVar[str]  # This setting, such as objective.name, chooses among plug-ins of its kind.
    Settings: ClassVar[type[Section]] = Section  # Its fields join the section of the seam.

    @classmethod
    def settings_in(cls, section: OpenSection) -> Any:
        given = section.plugin_settings
        values = {name: given[name] for name in cls.Settings.model_fields if name in given}
        return cls.Settings.parse(values, section=cls.seam.partition(".")[0])


def register(name: str) -> Callable[[T], T]:
    """A decorator that makes a plug-in class, or a transform, available under `name`."""

    def add(plugin: Any) -> Any:
        if isinstance(plugin, type) and not issubclass(plugin, Plugin):
            raise UserError(
                f"{plugin.__name__} must subclass vitscale.Objective, Head, Optimizer, DataSource, "
                "Sink or WeightFormat."
            )
        seam = _seam_of(plugin)
        if name in BUILT_IN[seam]:
            raise UserError(f"{seam} {name} is built in. Give your own another name.")
        if seam in SEAMS_WITH_SETTINGS:
            section = seam.partition(".")[0]
            core_settings = type(getattr(Config(), section)).model_fields
            if taken := core_settings.keys() & plugin.Settings.model_fields:
                raise UserError(f"{name} declares {section}.{min(taken)}, which exists already.")
        registered[seam][name] = plugin
        return plugin

    if not isinstance(name, str):
        raise UserError('Give the plug-in a name, as in @vitscale.register("mine").')
    return add


@contextmanager
def registering(name: str, plugin: Any) -> Iterator[None]:
    """Register a plug-in for the length of a `with` block."""
    table = registered[_seam_of(plugin)]
    earlier = table.get(name)
    register(name)(plugin)
    try:
        yield
    finally:
        del table[name]
        if earlier:
            table[name] = earlier


def _seam_of(plugin: Any) -> str:
    return getattr(plugin, "seam", "augment.transform")


def names(seam: str) -> list[str]:
    return list({**registered[seam], **BUILT_IN[seam]})


def find(seam: str, name: str) -> Any:
    if name in registered[seam]:
        return registered[seam][name]
    if name not in BUILT_IN[seam]:
        raise UserError(
            f"Unknown {seam} {name!r}. Known: {', '.join(names(seam)) or 'none'}."
            f"{did_you_mean(name, names(seam))} For one of your own, give its file as --plugins, "
            "or pass it to vitscale.train."
        )
    module, _, attribute = BUILT_IN[seam][name].target.partition(":")
    return getattr(import_module(f"vitscale.{module}"), attribute)


def chosen(config: Config, seam: str) -> dict[str, Any]:
    """Return the plug-ins that `config` chooses for a seam, by name."""
    section, _, selector = seam.partition(".")
    choice = getattr(getattr(config, section), selector) or ()
    return {name: find(seam, name) for name in ([choice] if isinstance(choice, str) else choice)}


def objective_class(config: Config) -> Any:
    return find("objective.name", config.objective.name)


# Importing users' modules.


def module_name(entry: str) -> str:
    return Path(entry).stem if entry.endswith(".py") else entry


def import_plugins(entries: Iterable[str]) -> None:
    """Import each file or module. Installed packages come before its folder or the working one."""
    for entry in entries:
        file = Path(entry).expanduser().resolve() if entry.endswith(".py") and not _copies else None
        if file and not file.is_file():
            raise UserError(f"There is no plug-in file {entry}.")
        if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
            sys.path.append(folder)
        try:
            module = import_module(module_name(entry))
        except Failure:
            raise
        except Exception as error:
            raise UserError(f"Can't import the plug-in {entry}: {where_raised(error)}") from error
        if file and Path(module.__file__ or "").resolve() != file:
            raise UserError(f"The plug-in {entry} has the name of {module!r}. Rename the file.")


def import_copies_from(folder: Path) -> None:
    _copies.append(folder)
    sys.path.insert(0, str(folder))


def where_raised(error: BaseException) -> str:
    """Describe the error, with the last line outside the installed packages that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    users = [frame for frame in frames if not frame.filename.startswith(libraries)]
    location = f" ({users[-1].filename}, line {users[-1].lineno})" if users else ""
    return f"{type(error).__name__}: {error}{location}"


# The plug-ins' settings.


class Declared(NamedTuple):
    field: FieldInfo
    seam: str
    owners: list[str]


def declared_settings() -> dict[str, Declared]:
    """Return the settings of all plug-ins, by dotted name."""
    found: dict[str, Declared] = {}
    for seam in SEAMS_WITH_SETTINGS:
        for owner in names(seam):
            plugin = registered[seam].get(owner)
            settings = plugin.Settings if plugin else BUILT_IN[seam][owner].settings
            for name, field in settings.model_fields.items():
                dotted = f"{seam.partition('.')[0]}.{name}"
                found.setdefault(dotted, Declared(field, seam, [])).owners.append(owner)
    return found


def described_settings() -> dict[str, FieldInfo]:
    """Return all settings, the plug-ins' too, by section. Their help names the plug-ins."""
    fields = dict(Config.settings())
    texts = {
        seam: f"{fields[seam].description} Choose from {', '.join(names(seam))}."
        for seam in SEAMS_WITH_SETTINGS
        if names(seam)
    }
    for name, (field, _, owners) in declared_settings().items():
        fields[name], texts[name] = field, f"For {' and '.join(owners)}. {field.description or ''}"
    for name, text in texts.items():
        fields[name] = copy.copy(fields[name])
        fields[name].description = text
    sections = list(dict.fromkeys(name.rpartition(".")[0] for name in fields))
    return dict(sorted(fields.items(), key=lambda each: sections.index(each[0].rpartition(".")[0])))


def complete(config: Config, origins: Mapping[str, str] | None = None) -> Config:
    """Import the plug-ins, check their settings and fill in the defaults.

    A setting of a plug-in that isn't chosen is refused if the user gave it, and otherwise dropped.
    """
    import_plugins(config.plugins)
    chosen(config, "augment.transform")
    for seam in SEAMS_WITH_SETTINGS:
        name = seam.partition(".")[0]
        section = getattr(config, name)
        given, parsed = section.plugin_settings, dict[str, Any]()
        for plugin in (in_use := chosen(config, seam)).values():
            values = {key: given[key] for key in plugin.Settings.model_fields if key in given}
            parsed |= dict(plugin.Settings.parse(values, origins, name))
        for key in given.keys() - parsed.keys():
            _refuse_if_meant(config, seam, f"{name}.{key}", given[key], list(in_use))
        core = {key: getattr(section, key) for key in type(section).model_fields}
        completed = type(section).model_construct(section.model_fields_set, **core, **parsed)
        config = config.model_copy(update={name: completed})
    return config


def _refuse_if_meant(config: Config, seam: str, name: str, value: Any, chosen: list[str]) -> None:
    """Refuse a setting of a plug-in that isn't chosen, if the user gave it a value."""
    if value is None or not config.origins.shows_intent(name, seam):
        return
    declared = declared_settings()[name]
    raise UserError(
        f"{name} has no effect with {seam} {' '.join(chosen) or 'null'}. Set {declared.seam} to "
        f"{' or '.join(declared.owners)}, or leave --{name} out."
    )
