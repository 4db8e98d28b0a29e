"""Finding a model's state dict in whatever a training script saved, and running nothing in it."""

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

# The first layer, as each library names it. What comes before that name is a key or a wrapper.
_FIRST_LAYER = re.compile(
    r"(?<![^.])(patch_embed\.proj|conv_proj|ln_pre|(?<!patch_embed\.backbone\.)stem\.conv"
    r"|((vit|dinov2|dinov2_with_registers|vision_model)\.)?"
    r"embeddings\.patch_embeddings?(\.projection)?)\.weight$"
)
_INNER_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|(checkpoint|fsdp)_wrapped_module)\.")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_AVERAGED = {"ema", "swa", "avg", "average", "averaged", "shadow", "momentum", "target"}
_USUAL_KEYS = "state_dict.", "model."
_DEEPEST = 8


class StateDict(NamedTuple):
    tensors: Tensors
    is_averaged: bool
    notes: list[str]  # for the log
    prefix: str = ""
    beside: Mapping[str, Tensor] = {}  # the other layers of the module that holds it


def read_state_dict(file: Path, hints: Mapping[str, Any]) -> StateDict:
    """The hints `init_ema` and `init_key` choose among several models."""
    tensors = _read_tensors(file)
    if not tensors:
        raise UserError(f"{file} holds no state dict.")
    if any(not tensor.numel() for name, tensor in tensors.items() if _FIRST_LAYER.search(name)):
        raise UserError(
            f"{file} has empty tensors, as ZeRO-3 and FSDP leave them. Join the shards first, as "
            "DeepSpeed's zero_to_fp32.py does."
        )
    firsts = filter(None, map(_FIRST_LAYER.search, tensors))
    prefixes = sorted({first.string[: first.start()] for first in firsts}, key=len, reverse=True)
    if not prefixes:
        return StateDict(tensors, False, [])
    models: dict[str, Tensors] = {prefix: {} for prefix in prefixes}
    others = []
    for name, tensor in tensors.items():
        if (prefix := next(filter(name.startswith, prefixes), None)) is None:
            others.append(name)
        else:
            models[prefix][name.removeprefix(prefix)] = tensor
    chosen, is_averaged = _choose(file, models, hints)
    notes = [f"took     {chosen}*"] if chosen else []
    notes += [f"dropped  another model, {other}*" for other in models if other != chosen]
    notes += dropping(_beside(chosen, name) for name in others)
    parent = re.sub(r"[^.]*\.$", "", chosen)
    beside = {
        name.removeprefix(parent): tensors[name] for name in others if name.startswith(parent)
    }
    return StateDict(models[chosen], is_averaged, notes, chosen, beside)


def dropping(names: Iterable[str]) -> list[str]:
    return [f"dropped  {listed(unique)}"] if (unique := set(names)) else []


def _choose(file: Path, models: dict[str, Tensors], hints: Mapping[str, Any]) -> tuple[str, bool]:
    """A prefix, and whether its weights are an average."""
    key, wants_average = hints.get("init_key"), bool(hints.get("init_ema"))
    words = {prefix: set(map(str.lower, _WORD.findall(prefix))) for prefix in models}
    teachers = [prefix for prefix in models if "teacher" in words[prefix]]
    # In DINO the teacher is the student's average, and the model. Any other is a frozen guide.
    students = [prefix for prefix in models if "student" in words[prefix]]
    is_dino = len(teachers) == len(models) or any(
        _block_shapes(models[t]) == _block_shapes(models[s]) for t in teachers for s in students
    )
    averaged = [prefix for prefix in models if words[prefix] & _AVERAGED] + teachers * is_dino
    if any(prefix.startswith("current_model_state.") for prefix in models):  # Lightning's layout
        averaged += [prefix for prefix in models if prefix.startswith("state_dict.")]
    if key is not None:
        fitting = [prefix for prefix in models if prefix.removesuffix(".") == key]
        fitting = fitting or [prefix for prefix in models if f".{key}." in f".{prefix}"]
    elif wants_average:
        fitting = averaged
    else:
        plain = [prefix for prefix in models if prefix not in averaged + teachers]
        fitting = teachers * is_dino or plain or averaged
        for usual in _USUAL_KEYS:
            fitting = [prefix for prefix in fitting if prefix.startswith(usual)] or fitting
    if wants_average and not fitting and key is None:
        raise UserError(
            f"{file} has no averaged weights by name, as under state_dict_ema or model_ema."
        )
    if not fitting or not all(_are_equal(models[fitting[0]], models[p]) for p in fitting[1:]):
        choices = (f"{file}#{prefix.removesuffix('.')}" for prefix in fitting or models)
        raise UserError(f"Choose one of the models in {file.name}: {listed(choices)}")
    return fitting[0], fitting[0] in averaged


def _block_shapes(model: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.items() if re.search(r"\.\d+\.", name)}


def _are_equal(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(t.equal(second[n]) for n, t in first.items())


def _beside(prefix: str, name: str) -> str:
    """`name`, up to the first part in which it leaves `prefix`."""
    parts = name.split(".")
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(parts, prefix.split("."), strict=False))
    return ".".join(parts[: len(list(shared)) + 1])


def _read_tensors(file: Path) -> Tensors:
    """All of them, by the keys that lead to each."""
    if file.name.endswith(".index.json"):
        parts = (_read_tensors(file.with_name(part)) for part in parts_of(file))
        return {name: tensor for part in parts for name, tensor in part.items()}
    try:
        content = load_file(file) if file.suffix.lower() == ".safetensors" else _unpickle(file)
    except pickle.UnpicklingError as error:
        if "Unsupported operand 149" in str(error):  # the frame that such a pickle starts with
            raise UserError(
                f"{file} has pickle protocol 4 or later, which torch can't read safely. Save it "
                "with torch.save's default, or with safetensors."
            ) from error
        named = re.search(r"GLOBAL ([\w.]{1,200})", str(error))
        cause = f"holds a {named[1]}" if named else "is no weights file, or holds more than tensors"
        raise UserError(
            f"{file} {cause}, which could run code. Save its state dict alone, with safetensors."
        ) from error
    except Exception as error:  # torch.load fails in a new way for each kind of damage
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
        elif isinstance(value, dict | list | tuple) and depth < _DEEPEST and id(value) not in seen:
            seen.add(id(value))  # a pickle can hold one list any number of times
            items = value.items() if isinstance(value, dict) else enumerate(value)
            named_items = ((key, inner) for key, inner in items if isinstance(key, str | int))
            waiting += ((f"{path}.{key}", inner, depth + 1) for key, inner in named_items)
    return tensors


# What scripts save beside their weights. None of it is needed, so stand-ins take its place, and
# not even these names' own code runs.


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
_HARMLESS = {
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
        for stand_in, by_module in _HARMLESS.items()
        for modules, names in by_module.items()
        for module in modules.split()
        for name in names.split()
    ]
    with torch.serialization.safe_globals(allowed):
        return torch.load(file, map_location="cpu", weights_only=True)
