"""Opens weights from a run, a checkpoint, a folder, a file or a Hugging Face id as a `Source`."""

import logging
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitscale.config import ModelConfig
from vitscale.config.loading import to_sections
from vitscale.config.model import Size
from vitscale.config.plugins import find, names
from vitscale.config.text import TextConfig
from vitscale.data.io.tokenizer import Tokenizer
from vitscale.errors import Unreachable, UserError, is_out_of_memory
from vitscale.model import new_network
from vitscale.model.lora import TERMS, merged
from vitscale.model.text import TEXT_PREFIX
from vitscale.store.json_files import parse_json, read_limited
from vitscale.store.run_folder import BEST, Divergence, RunFolder, RunInfo
from vitscale.weights.best import best_of_run, has_better_average
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import (
    BUFFER,
    HEADER,
    Checkpoint,
    checkpoint_path,
    list_checkpoints,
    read_headers,
    step_of,
)
from vitscale.weights.licences import LICENCE_FILES, README
from vitscale.weights.tensor_files import (
    CARD,
    WEIGHTS,
    not_finite,
    read_card,
    read_checked,
    read_terms,
    read_weights,
)

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
PROJECTION = "projection.weight"


@dataclass(frozen=True)
class Source:
    """A model's card, and a way to read its weights under vitscale's tensor names."""

    name: str
    card: ModelCard
    read: Callable[[], Tensors]  # It is lazy, since a run needs the card long before the weights.
    assumptions: str = ""  # A warning about the settings that had to be guessed.
    # These are a self-supervised objective's settings and tensors, such as a decoder's.
    objective: Mapping[str, Any] = field(default_factory=dict)
    read_objective: Callable[[], Tensors] = dict
    notes: Sequence[str] = ()  # Log lines on what was taken from the files and what was dropped.
    is_pool_guessed: bool = False
    unknown_gelu: str = ""  # The error message, if model.gelu must be given before it is used.
    unfinished: str = ""  # The error message, if the weights are those of an unfinished run.
    image_size: Size | None = None  # The preprocessing's size, which the positions may not match.
    is_averaged: bool = False
    library: str | None = None  # It is the name of the format, unless vitscale wrote the weights.
    read_terms: Callable[[], Tensors] = dict  # LoRA's, which `read` gives merged in.

    @property
    def model_fields(self) -> dict[str, Any]:
        """The source's `model.` settings, which are the defaults for those that a user gives."""
        model = self.card.model
        fields = model.model_dump() | {"class_token": model.has_class_token or None}
        if self.image_size:
            is_uneven = any(side % model.patch_size for side in self.image_size)
            fields |= {"image_size": self.image_size, "drop_remainder": is_uneven}
        return fields

    def require_finished(self, flag: str = "") -> None:
        """Raise if the source is an unfinished run. `flag` is the option that named it."""
        if self.unfinished:
            raise UserError(
                f"{self.unfinished} Finish the run or, if these weights are meant, give the "
                f"checkpoint itself: {f'{flag} {shlex.quote(self.name)}'.lstrip()}"
            )

    def require_head(self) -> None:
        if self.card.text:
            raise UserError(
                f"{self.name} classifies by the names of the classes. Give them, as --classes cat "
                "dog, or in a file as --data.classes."
            )
        if not (self.card.model.classes or self.card.model.head):
            dropped = [note.removeprefix("dropped  ") for note in self.notes if "dropped" in note]
            detail = f" These were dropped: {'; '.join(dropped)}." if dropped else ""
            raise UserError(
                f"{self.name} has no head, so it can't classify. Fine-tune it first.{detail}"
            )

    def require_text(self) -> None:
        if not self.card.text:
            dropped = (
                note.removeprefix("dropped  ") for note in self.notes if "text tower" in note
            )
            detail = next((f" This was dropped: {note}." for note in dropped), "")
            raise UserError(
                f"{self.name} has no text tower. Give an image-text model, such as "
                f"google/siglip-base-patch16-224.{detail}"
            )

    def tensors(self, with_text: bool = False) -> Tensors:
        """Read the weights in fp32. Raise unless they are finite and match the card's model."""
        tensors = self.read()
        expected = shapes_of(self.card.model, self.card.text if with_text else None)
        if self.card.text and not with_text:
            tensors = {name: t for name, t in tensors.items() if not name.startswith(TEXT_PREFIX)}
        misshapen = [n for n in expected if n in tensors and tensors[n].shape != expected[n]]
        for found, fault in (
            (tensors.keys() - expected.keys(), "has unexpected tensors"),
            (expected.keys() - tensors.keys(), "lacks tensors"),
            (misshapen, "has tensors of the wrong shape"),
            ([n for n, t in tensors.items() if not t.is_floating_point()], "has quantised tensors"),
        ):
            if found:
                raise UserError(f"{self.name} {fault}, so it can't be loaded: {listed(found)}.")
        tensors = {name: tensors[name].detach().float().contiguous() for name in expected}
        if found := not_finite(tensors):
            raise UserError(
                f"{self.name} has weights that are not finite: {listed(found)}. It is damaged, or "
                "its training diverged. Use an earlier checkpoint."
            )
        return tensors


def shapes_of(config: ModelConfig, text: TextConfig | None = None) -> dict[str, torch.Size]:
    """Return the shape of each of the model's parameters, without allocating any."""
    with torch.device("meta"):
        return {name: p.shape for name, p in new_network(config, text).named_parameters()}


def model_part(tensors: Tensors, module: str = "model") -> Tensors:
    """Return the state dict of one submodule, from the state dict of an objective."""
    prefix = f"{module}."
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def listed(names: Iterable[str], most: int = 6) -> str:
    """Join the sorted names for a message, as in "a, b and 3 more"."""
    ordered = sorted(names)
    more = f" and {len(ordered) - most:,} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + more


# Opening what the user names.


def open_source(name: str, ema: bool, hints: Mapping[str, Any]) -> Source:
    """Open the weights that `name` points at, or their average if `ema`.

    `hints` are the user's model settings, which fill in what a bare weights file doesn't say.
    FILE#KEY chooses one of several models in a file, and ADAPTER#BASE the base of a peft adapter.
    """
    path = Path(name).expanduser()
    file_name, _, key = name.rpartition("#")
    if not name or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long name)
        if file_name and os.path.exists(file := Path(file_name).expanduser()):  # noqa: PTH110
            path, hints = file, {**hints, "init_key": key}
        elif _match_hub_id(file_name):
            path, hints = _download(file_name), {**hints, "init_key": key}
        elif name.endswith(BEST):
            return _open_best(Path(name.removesuffix(BEST)).expanduser(), ema)
        else:
            path = _download(name)
    if hints.get("init_key") and path.is_dir() and not (path / ADAPTER_CONFIG).is_file():
        raise UserError(f"No model at {name}: a # may follow only a file or a peft adapter.")
    if native := _open_native(path, ema):
        return native
    source = _open_foreign(name, path, {**hints, "init_ema": True} if ema else hints)
    if ema and not source.is_averaged:
        raise UserError(f"{name} has no averaged weights: only a run or a checkpoint can.")
    return source


def _open_best(run: Path, ema: bool) -> Source:
    """Open a run's best checkpoint, with the averaged weights if they made the best score."""
    folder = RunFolder(run).checkpoints
    if not (saved := list_checkpoints(folder)):
        raise Unreachable(f"No model at {run}{BEST}: {run} is no run folder with a checkpoint.")
    headers = read_headers(folder, aloud=False)
    if unread := [path for path in saved if step_of(path) not in headers and path.exists()]:
        raise UserError(
            f"{unread[0]} can't be read, and may be the best. Restore it or move it away, or name "
            "the checkpoint to use."
        )
    if not (best := best_of_run(headers)):
        raise UserError(
            f"{run} has no best checkpoint. That takes a validation split and a metric: for a run "
            "without a classifier, set eval.best_by, as to loss."
        )
    checkpoint = Checkpoint(checkpoint_path(folder, best.step), best)
    return checkpoint_source(checkpoint, ema or best.score_is_ema)


def in_own_units(tensors: Tensors, settings: Mapping[str, Any], undo: bool = False) -> Tensors:
    """Rescale a regression head from standardised targets to the data's units, or back if `undo`.

    Training uses standardised targets, but a saved model predicts in the data's units.
    """
    if not settings.get("data.target_mean"):
        return tensors
    mean, std = (torch.tensor(settings[f"data.target_{name}"]) for name in ("mean", "std"))
    gain, offset = (1 / std, -mean / std) if undo else (std, mean)
    head = {name: tensor for name, tensor in tensors.items() if name.startswith("head.")}
    return tensors | {
        name: t * gain + offset if t.ndim == 1 else t * gain.view(-1, *[1] * (t.ndim - 1))
        for name, t in head.items()
    }


def checkpoint_source(checkpoint: Checkpoint, ema: bool = False) -> Source:
    """Return a checkpoint as a source of its weights, or of their average if `ema`."""
    kind = "ema" if ema else "weights"
    if ema and kind not in checkpoint.kinds:
        raise UserError(f"{checkpoint.path} has no averaged weights: its run had no optim.ema.")

    header, card = checkpoint.header, checkpoint.header.card_of(kind)
    prefix = f"{header.result}."

    def read(is_model: bool, ending: tuple[str, ...] = ("",)) -> Tensors:
        names = (
            n for n in header.shapes if n.startswith(prefix) == is_model and n.endswith(ending)
        )
        kinds = {n: "weights" if f"weights/{n}" in checkpoint.shared else kind for n in names}
        # The tensors are copied out of their files, which a live run may delete.
        return {
            name.removeprefix(prefix): read_checked(checkpoint, its_kind, name).clone()
            for name, its_kind in kinds.items()
        }

    def read_model() -> Tensors:
        tensors = in_own_units(read(True), header.settings)
        return merged(tensors, card.lora.alpha / card.lora.rank) if card.lora else tensors

    def read_objective() -> Tensors:
        buffers = (n for n in checkpoint.buffers if not n.startswith(("model.", "optim/")))
        return read(False) | {n: read_checked(checkpoint, BUFFER, n).clone() for n in buffers}

    source = _native_source(checkpoint.path, card, read_model, read_objective)
    return replace(source, read_terms=partial(read, True, TERMS))


def _native_source(
    path: Path, card: ModelCard, read: Callable[[], Tensors], read_objective: Callable[[], Tensors]
) -> Source:
    objective = to_sections(card.training.settings).get("objective", {}) if card.training else {}
    if objective.get("loss") in ("sigmoid", "bce") and not card.model.head_activation:
        model = card.model.model_copy(update={"head_activation": "sigmoid"})
        card = card.model_copy(update={"model": model})
    return Source(str(path), card, read, objective=objective, read_objective=read_objective)


def _open_native(path: Path, ema: bool) -> Source | None:
    """Open a run, checkpoint or model folder that vitscale wrote. Return None for anything else.

    A run folder gives the better of its final models or, if it has none yet, its newest checkpoint.
    """
    run = RunFolder(path)
    has_both = not ema and (run.model / CARD).is_file() and run.ema_model.is_dir()
    if has_both and has_better_average(read_card(run.model)):
        log.info(
            "The averaged weights scored better, so they are taken. %s has the others.", run.model
        )
        ema = True
    final_folders = [run.ema_model] if ema else [run.model, path]
    for folder in [path.parent] if path.name == WEIGHTS and not ema else final_folders:
        # In a run, a lone card or weights file is damage. Elsewhere it may be another tool's file.
        is_in_run = folder.name in ("model", "model_ema") and RunFolder(folder.parent).holds_a_run
        files_found = (folder / WEIGHTS).is_file(), (folder / CARD).is_file()
        if all(files_found) or (is_in_run and any(files_found)):
            card = read_card(folder)
            read_objective = partial(_read_final_objective, folder, card)
            source = _native_source(folder, card, partial(read_weights, folder), read_objective)
            return replace(source, read_terms=partial(read_terms, folder))
    if (path / HEADER).is_file() or any(path.glob("part-*.safetensors")):
        return checkpoint_source(Checkpoint.open(path), ema)
    if run.divergence.is_file():
        raise UserError(f"{path} has no model. {Divergence.read(run.divergence).message}")
    if not (saved := list_checkpoints(run.checkpoints)):
        return None
    checkpoint, info = Checkpoint.open(saved[-1]), RunInfo.read_if_sound(run.info)
    source, step = checkpoint_source(checkpoint, ema), checkpoint.header.step
    if info and step >= info.total_steps:
        return source
    of_total = f" of {info.total_steps:,}" if info else ""
    unfinished = f"{path} has not finished: its newest checkpoint is of step {step:,}{of_total}."
    return replace(source, notes=[unfinished], unfinished=unfinished)


def _read_final_objective(folder: Path, card: ModelCard) -> Tensors:
    """Read the objective's tensors from the run's last checkpoint, since a final model has none."""
    if card.training is None:
        return {}
    path = checkpoint_path(folder.parent / "checkpoints", card.training.step)
    if not (path / HEADER).is_file():
        return {}
    return checkpoint_source(Checkpoint.open(path), card.training.is_ema).read_objective()


# Other libraries' weights. What can't be represented exactly is refused.


def _open_foreign(name: str, path: Path, hints: Mapping[str, Any]) -> Source:
    _refuse_distributed_checkpoint(name, path)
    file = _find_weights(path) if path.is_dir() else path
    if file is None:
        raise UserError(
            f"No model at {name}. Give a run folder, a checkpoint, a model's folder, a weights "
            "file or a Hugging Face id."
        )
    formats = ((library, find("format", library)()) for library in names("format"))
    try:
        library, reader = next(each for each in formats if each[1].detect(file))
        return replace(reader.open(name, file, hints), library=library)
    except UserError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
    ) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"Can't make sense of {name}: {error!r}") from error


def _refuse_distributed_checkpoint(name: str, path: Path) -> None:
    """Refuse a distributed checkpoint by its file names, opening no pickle."""
    folder = path if path.is_dir() else path.parent
    is_part = path.suffix == ".distcp" or path.name == ".metadata"
    if is_part or (path.is_dir() and not _find_weights(path) and any(path.glob("*.distcp"))):
        raise UserError(
            f"{name} is of a torch.distributed.checkpoint, whose index could run code. If you "
            "trust it, convert it, and give the result: "
            "python -m torch.distributed.checkpoint.format_utils "
            f"dcp_to_torch {shlex.quote(str(folder))} weights.pth"
        )


# Other libraries' files.

CONFIG, PREPROCESSOR, PROCESSOR = "config.json", "preprocessor_config.json", "processor_config.json"
ADAPTER_CONFIG, ADAPTER_CARD = "adapter_config.json", "vitscale_adapter.json"
ADAPTER_FILES = "adapter_model.safetensors", "adapter_model.bin"
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    *ADAPTER_FILES,
)


def _find_weights(folder: Path) -> Path | None:
    return next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)


def read_json(path: Path) -> dict[str, Any] | None:
    """Read a JSON object, or return None if the file doesn't exist."""
    try:
        return dict(parse_json(read_limited(path)))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Can't read {path}: {error}") from error


def parts_of(index: Path) -> list[str]:
    """Return the file names in a sharded checkpoint's index. The files must be beside the index."""
    return sorted({Path(part).name for part in (read_json(index) or {})["weight_map"].values()})


# A model's files from the Hugging Face Hub, through its cache.

_HUB_ID = re.compile(r"(?:hf[-_]hub:|hf://)?(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)


def _match_hub_id(name: str) -> re.Match[str] | None:
    """Match ORG/MODEL[@REVISION], unless ORG is a local folder, as in a mistyped runs/name."""
    match = _HUB_ID.fullmatch(name)
    return match if match and not Path(name).parent.is_dir() else None


def public_name(name: str) -> str:
    """Return a name that is safe to publish: a Hugging Face id, or the last part of a path."""
    parts = (part if _match_hub_id(part) else Path(part).name for part in name.split("#"))
    return "#".join(parts)


def tokenizer_of(name: str, folder: Path) -> Tokenizer | None:
    """Return the tokenizer that comes with the weights in `folder`. The Hub's is fetched on use."""
    if (match := _match_hub_id(name)) and not Path(name).exists():
        return Tokenizer(match[1], revision=match[2])
    return Tokenizer(str(folder)) if any(folder.glob("tokenizer*.json")) else None


def _download(name: str) -> Path:
    """Download a model's files from the Hub, and return the cache folder that holds them."""
    match = _match_hub_id(name)
    if not match:
        raise Unreachable(f"No model at {name}: there is no such file or folder.")

    from huggingface_hub import errors, hf_hub_download

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(match[1], file, revision=match[2]))

    try:
        try:
            folder = fetch(CONFIG).parent
        except errors.EntryNotFoundError as lack:
            try:
                folder = fetch(ADAPTER_CONFIG).parent
            except errors.EntryNotFoundError:
                raise lack from None
        for file in PREPROCESSOR, PROCESSOR, README, *LICENCE_FILES:
            with suppress(errors.EntryNotFoundError):
                fetch(file)
        for file in _WEIGHT_FILES:
            with suppress(errors.EntryNotFoundError):
                weights = fetch(file)
                break
        else:
            raise UserError(f"{name} has none of {', '.join(_WEIGHT_FILES)} on the Hub.")
        for part in parts_of(weights) if weights.suffix == ".json" else ():
            fetch(part)
        if weights.name in ADAPTER_FILES:
            fetch(ADAPTER_CONFIG)
            with suppress(errors.EntryNotFoundError):
                fetch(ADAPTER_CARD)
    except UserError:
        raise
    except Exception as error:  # Both the client and its HTTP library raise their own types.
        reason = str(error).partition("\n")[0]
        raise Unreachable(
            f"No model at {name}: it is no file or folder, and the Hugging Face Hub says: {reason}"
        ) from error
    return folder
