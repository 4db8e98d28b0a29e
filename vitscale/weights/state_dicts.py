"""Finds a model's state dict in a file that a training script saved, without running its code."""

import pickle
import re
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from vitscale.errors import UserError
from vitscale.weights.sources import Tensors, listed, parts_of

# This matches each library's first layer. Whatever precedes the match is the model's prefix.
_FIRST_LAYER = re.compile(
    r"(?<![^.])(patch_embed\.proj|conv_proj|ln_pre|(?<!patch_embed\.backbone\.)stem\.conv"
    r"|((vit|dinov2|dinov2_with_registers|vision_model)\.)?"
    r"embeddings\.patch_embeddings?(\.projection)?)\.weight$"
)
_INNER_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|(checkpoint|fsdp)_wrapped_module)\.")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged", "shadow", "momentum", "target"}
_USUAL_PREFIXES = "state_dict.", "model."
_MAX_DEPTH = 8


class StateDict(NamedTuple):
    """One model's tensors from a file, without their common prefix."""

    tensors: Tensors
    is_averaged: bool
    notes: list[str]  # Lines for the log.
    prefix: str = ""
    siblings: Mapping[str, Tensor] = {}  # The other layers of the module that holds the model.


def read_state_dict(file: Path, hints: Mapping[str, Any]) -> StateDict:
    """Read the model in `file`. If it holds several, the hints `init_ema` and `init_key` choose."""
    tensors = read_tensors(file)
    if not tensors:
        raise UserError(f"{file} holds no state dict.")
    if any(not tensor.numel() for name, tensor in tensors.items() if _FIRST_LAYER.search(name)):
        raise UserError(
            f"{file} has empty tensors, as ZeRO-3 and FSDP leave them. Join the shards first, as "
            "DeepSpeed's zero_to_fp32.py does."
        )
    matches = filter(None, map(_FIRST_LAYER.search, tensors))
    prefixes = sorted({match.string[: match.start()] for match in matches}, key=len, reverse=True)
    if not prefixes:
        return StateDict(tensors, False, [])
    models: dict[str, Tensors] = {prefix: {} for prefix in prefixes}
    others = []
    for name, tensor in tensors.items():
        if (prefix := next(filter(name.startswith, prefixes), None)) is None:
            others.append(name)
        else:
            models[prefix][name.removeprefix(prefix)] = tensor
    chosen, is_averaged = _choose_model(file, models, hints)
    notes = [f"took     {chosen}*"] if chosen else []
    notes += [f"dropped  another model, {other}*" for other in models if other != chosen]
    notes += dropped_note(_diverging_prefix(chosen, name) for name in others)
    parent = re.sub(r"[^.]*\.$", "", chosen)
    siblings = {
        name.removeprefix(parent): tensors[name] for name in others if name.startswith(parent)
    }
    return StateDict(models[chosen], is_averaged, notes, chosen, siblings)


def dropped_note(names: Iterable[str]) -> list[str]:
    """Return a log line that lists these names as dropped, or no line if there are none."""
    return [f"dropped  {listed(unique)}"] if (unique := set(names)) else []


def _choose_model(
    file: Path, models: dict[str, Tensors], hints: Mapping[str, Any]
) -> tuple[str, bool]:
    """Return the prefix of the model to load, and whether its weights are an average."""
    key, wants_average = hints.get("init_key"), bool(hints.get("init_ema"))
    words = {prefix: set(map(str.lower, _WORD.findall(prefix))) for prefix in models}
    teachers = [prefix for prefix in models if "teacher" in words[prefix]]
    # DINO's teacher is the student's average, and the model to use. Other teachers are frozen.
    students = [prefix for prefix in models if "student" in words[prefix]]
    is_dino = len(teachers) == len(models) or any(
        _block_shapes(models[t]) == _block_shapes(models[s]) for t in teachers for s in students
    )
    dino_teachers = teachers if is_dino else []
    averaged = [prefix for prefix in models if words[prefix] & _AVERAGE_WORDS] + dino_teachers
    if any(prefix.startswith("current_model_state.") for prefix in models):  # Lightning's layout
        averaged += [prefix for prefix in models if prefix.startswith("state_dict.")]
    if key is not None:
        candidates = [prefix for prefix in models if prefix.removesuffix(".") == key]
        candidates = candidates or [prefix for prefix in models if f".{key}." in f".{prefix}"]
    elif wants_average:
        candidates = averaged
    else:
        plain = [prefix for prefix in models if prefix not in averaged + teachers]
        candidates = dino_teachers or plain or averaged
        for usual in _USUAL_PREFIXES:
            candidates = [prefix for prefix in candidates if prefix.startswith(usual)] or candidates
    if wants_average and not candidates and key is None:
        raise UserError(
            f"{file} has no averaged weights by name, as under state_dict_ema or model_ema."
        )
    if not candidates or not all(
        _are_equal(models[candidates[0]], models[p]) for p in candidates[1:]
    ):
        choices = (f"{file}#{prefix.removesuffix('.')}" for prefix in candidates or models)
        raise UserError(f"Choose one of the models in {file.name}: {listed(choices)}")
    return candidates[0], candidates[0] in averaged


def _block_shapes(model: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.items() if re.search(r"\.\d+\.", name)}


def _are_equal(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(t.equal(second[n]) for n, t in first.items())


def _diverging_prefix(prefix: str, name: str) -> str:
    """Return `name` up to and including the first dotted part in which it differs from `prefix`."""
    parts = name.split(".")
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(parts, prefix.split("."), strict=False))
    return ".".join(parts[: len(list(shared)) + 1])


def read_tensors(file: Path) -> Tensors:
    """Return every tensor in the file, named by the dotted keys that lead to it."""
    if file.name.endswith(".index.json"):
        parts = (read_tensors(file.with_name(part)) for part in parts_of(file))
        return {name: tensor for part in parts for name, tensor in part.items()}
    try:
        content = load_file(file) if file.suffix.lower() == ".safetensors" else _unpickle(file)
    except pickle.UnpicklingError as error:
        if "Unsupported operand 149" in str(error):  # Such a pickle starts with opcode 149, FRAME.
            raise UserError(
                f"{file} has pickle protocol 4 or later, which torch can't read safely. Save it "
                "with torch.save's default, or with safetensors."
            ) from error
        named = re.search(r"GLOBAL ([\w.]{1,200})", str(error))
        cause = f"holds a {named[1]}" if named else "is no weights file, or holds more than tensors"
        raise UserError(
            f"{file} {cause}, which could run code. Save its state dict alone, with safetensors."
        ) from error
    except Exception as error:  # torch.load raises another type for each kind of damage.
        if "TorchScript" in str(error):
            raise UserError(
                f"{file} is a TorchScript program, which could run code. If you trust it, save "
                "torch.jit.load(FILE).state_dict(), and give that."
            ) from error
        raise UserError(f"Can't read the weights in {file}: {error}") from error

    tensors, waiting, seen = {}, deque([("", content, 0)]), set()
    while waiting:
        path, value, depth = waiting.popleft()
        if isinstance(value, Tensor) and path:
            tensors[_INNER_WRAPPERS.sub("", path[1:])] = value
        elif (
            isinstance(value, dict | list | tuple) and depth < _MAX_DEPTH and id(value) not in seen
        ):
            seen.add(id(value))  # A pickle can refer to one list any number of times.
            items = value.items() if isinstance(value, dict) else enumerate(value)
            named_items = ((key, inner) for key, inner in items if isinstance(key, str | int))
            waiting += ((f"{path}.{key}", inner, depth + 1) for key, inner in named_items)
    return tensors


# Scripts save these types beside their weights. None is needed, so each is unpickled as a
# stand-in, and the real type's code never runs.


class _Ignored:
    def __new__(cls, *_: object) -> "_Ignored":
        return super().__new__(cls)

    def __setstate__(self, _: object) -> None:
        pass


class _Dict:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _List:
    def __new__(cls, *_: object) -> Any:
        return []


_PATHS = "Path PosixPath WindowsPath PurePosixPath PureWindowsPath"
_STAND_INS = {
    _Ignored: {
        "argparse": "Namespace",
        "types": "SimpleNamespace",
        "builtins": "bool dict float frozenset int list object range slice str tuple",
        "datetime": "date datetime timedelta timezone",
        "decimal": "Decimal",
        "uuid": "UUID",
        "typing": "Any",
        "pathlib pathlib._local": _PATHS,
        "torch.torch_version": "TorchVersion",
        "torchvision.transforms.functional": "InterpolationMode",
        "numpy": "dtype ndarray float32 float64 int32 int64",
        "numpy.core.multiarray numpy._core.multiarray": "_reconstruct scalar",
        "omegaconf.base": "ContainerMetadata Metadata",
        "omegaconf.dictconfig": "DictConfig",
        "omegaconf.listconfig": "ListConfig",
        "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode PathNode StringNode",
        "ml_collections.config_dict.config_dict": "ConfigDict",
    },
    _Dict: {
        "collections": "defaultdict",
        "easydict": "EasyDict",
        "yacs.config": "CfgNode",
        "lightning.fabric.utilities.data lightning_fabric.utilities.data": "AttributeDict",
        "lightning.pytorch.utilities.parsing pytorch_lightning.utilities.parsing": "AttributeDict",
    },
    _List: {"collections": "deque"},
}


def _unpickle(file: Path) -> Any:
    allowed: list[Any] = [
        (stand_in, f"{module}.{name}")
        for stand_in, by_module in _STAND_INS.items()
        for modules, names in by_module.items()
        for module in modules.split()
        for name in names.split()
    ]
    with torch.serialization.safe_globals(allowed):
        return torch.load(file, map_location="cpu", weights_only=True)
