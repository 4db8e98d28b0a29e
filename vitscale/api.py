"""The commands as functions, for scripts and notebooks. They leave the process as they found it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

from vitscale.config import Config
from vitscale.config.loading import dotted
from vitscale.config.plugins import find, names, registering
from vitscale.data.sources.map_style import MapStyle
from vitscale.engine.world import LOOPBACK_VARIABLES, leave_world
from vitscale.errors import UserError, explaining_failures
from vitscale.evaluation import embeddings, predicting, scoring, stored
from vitscale.evaluation import search as searching
from vitscale.evaluation.duplicates import Likeness, find_duplicates
from vitscale.evaluation.inference import launched_world
from vitscale.evaluation.logistic import ITERATIONS, PENALTY
from vitscale.evaluation.mislabelled import find_mislabelled
from vitscale.evaluation.outputs import claim_outputs
from vitscale.model import Network
from vitscale.model.network import count_hooks
from vitscale.objectives import Objective
from vitscale.optim.base import Optimizer
from vitscale.runtime.console import showing_log
from vitscale.runtime.launcher import placement
from vitscale.runtime.processes import one_command
from vitscale.store.atomic import new_folder
from vitscale.training.configuration import run_config, source_config
from vitscale.training.loop import Outcome, pretrain
from vitscale.weights import exporting, tensor_files
from vitscale.weights.loading import source_of
from vitscale.weights.sources import Source

PathLike = str | os.PathLike[str]
Settings = Mapping[str, Any] | None  # by dotted name, or nested as in a recipe

_PLACEMENT = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def train(
    recipe: PathLike | Sequence[PathLike] = (),
    settings: Settings = None,
    *,
    output: PathLike | None = None,
    init: PathLike | None = None,
    objective: type[Objective] | None = None,
    optimizer: type[Optimizer] | None = None,
    dataset: Any = None,
    val_dataset: Any = None,
    transform: Callable[..., Any] | None = None,
) -> Outcome:
    """Run `vitscale pretrain`, or with `init`, `vitscale finetune`. The same call again resumes.

    Under a launcher every rank calls it. It returns the run's `folder`, its latest `metrics`, and
    its `ending`: "finished", "stopped" or "interrupted".
    """
    if isinstance(init, Network):
        raise UserError("A run must be able to read its init again. Use save_model, and give that.")
    recipes = [recipe] if isinstance(recipe, str | os.PathLike) else recipe
    flags = _flags(settings, output=output, init=init) | {"recipe": list(map(str, recipes))}
    with _borrowing_the_process() as stack:
        objects = {"objective.name": objective, "optim.name": optimizer}
        for seam, plugin in (objects | {"augment.transform": transform}).items():
            if plugin is not None:
                flags[seam] = _name_of(seam, plugin, stack)
        flags |= _data_flags(stack, train=dataset, val=val_dataset)
        return pretrain(run_config(flags), owns_process=False)


def evaluate(
    model: Network | PathLike,
    data: Any,
    settings: Settings = None,
    *,
    ema: bool = False,
    predictions: PathLike | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Run `vitscale evaluate` on paths or a map-style dataset.

    Under a launcher every rank calls it. It returns the metrics, and under "classes" each class's
    name, samples and scores.
    """
    is_named = isinstance(data, str | os.PathLike) or (
        isinstance(data, list | tuple) and all(isinstance(each, str | os.PathLike) for each in data)
    )
    with _borrowing_the_process() as stack:
        flags = _flags({"data.val": data}) if is_named else _data_flags(stack, val=data)
        config, source = _open(model, ema, _flags(settings) | flags)
        files = [Path(each) if each else None for each in (predictions, report)]
        claim_outputs(config, files, overwrite)
        return scoring.score(config, source, *files).as_dict()


def predict(
    model: Network | PathLike,
    images: PathLike | Image.Image | Sequence[PathLike | Image.Image],
    settings: Settings = None,
    *,
    top: int = 5,
    classes: Sequence[str] | None = None,
    min_score: float | None = None,
    ema: bool = False,
) -> list[predicting.Prediction]:
    """Run `vitscale predict` on files, folders, shards or PIL images.

    An image-text model needs the names of the `classes`.
    """
    given = [images] if isinstance(images, str | os.PathLike | Image.Image) else images
    inputs = [each if isinstance(each, Image.Image) else os.fspath(each) for each in given]
    with _borrowing_the_process():
        config, source = predicting.with_classes(*_open(model, ema, _flags(settings)), classes)
        return list(predicting.predict(config, source, inputs, top, min_score=min_score))


def embed(
    model: Network | PathLike,
    data: PathLike | Sequence[PathLike],
    output: PathLike,
    settings: Settings = None,
    *,
    text: bool = False,
    ema: bool = False,
    overwrite: bool = False,
) -> None:
    """Run `vitscale embed`. Under a launcher every rank calls it.

    With `text`, the data is text files, and each line is embedded.
    """
    paths = [os.fspath(p) for p in ([data] if isinstance(data, str | os.PathLike) else data)]
    with _borrowing_the_process(), launched_world() as world:
        config, source = _open(model, ema, _flags(settings))
        claim_outputs(config, [Path(output)], overwrite, paths)
        write = embeddings.embed_texts if text else embeddings.embed
        write(config, source, paths, Path(output), world)


def search(
    model: Network | PathLike,
    file: PathLike,
    sentence: str,
    settings: Settings = None,
    *,
    top: int = 10,
    ema: bool = False,
) -> list[searching.Hit]:
    """Run `vitscale search` on a file from `embed`. Each hit has a key, a file and a cosine."""
    with _borrowing_the_process():
        config, source = _open(model, ema, _flags(settings))
        return searching.search(config, source, Path(file), [sentence], top)[0]


def knn(
    train: PathLike, val: PathLike, k: int = 20, max_undecodable: float | None = None
) -> dict[str, float]:
    """Run `vitscale knn` on two files from `embed`."""
    return stored.knn(Path(train), Path(val), [k], max_undecodable)[k]


def linear_probe(
    train: PathLike,
    val: PathLike,
    penalty: float = PENALTY,
    iterations: int = ITERATIONS,
    max_undecodable: float | None = None,
) -> dict[str, float]:
    """Run `vitscale probe` on two files from `embed`."""
    return stored.linear_probe(Path(train), Path(val), penalty, iterations, max_undecodable)


def mislabelled(
    data: PathLike,
    output: PathLike,
    settings: Settings = None,
    *,
    model: Network | PathLike | None = None,
    with_images: bool = True,
    overwrite: bool = False,
) -> dict[str, dict[str, Any]]:
    """Run `vitscale mislabelled` on a file from `embed`, or on images that `model` embeds."""
    with _borrowing_the_process():
        config, source = _open_for_sets(model, data, settings)
        return find_mislabelled(config, source, Path(output), overwrite, with_images)


def duplicates(
    data: PathLike,
    output: PathLike,
    settings: Settings = None,
    *,
    model: Network | PathLike | None = None,
    with_images: bool = True,
    overwrite: bool = False,
    **likeness: float,
) -> dict[str, Any]:
    """Run `vitscale duplicates` in the same way. `likeness` is its `cosine` and `correlation`."""
    with _borrowing_the_process():
        config, source = _open_for_sets(model, data, settings)
        thresholds = Likeness(**likeness)
        return find_duplicates(config, source, Path(output), overwrite, thresholds, with_images)


def export(
    model: Network | PathLike,
    folder: PathLike,
    format: str,
    settings: Settings = None,
    *,
    headless: bool = False,
    ema: bool = False,
    overwrite: bool = False,
) -> None:
    """Run `vitscale export`, which writes the model in another library's format."""
    with _borrowing_the_process():
        config, source = _open(model, ema, _flags(settings))
        exporting.export(source, config, Path(folder), format, headless, overwrite)


def save_model(model: Network, folder: PathLike, *, overwrite: bool = False) -> None:
    """Write a new model folder, which `load_model` and every command take."""
    source = source_of(model)
    path = new_folder(Path(folder), overwrite)
    tensor_files.write_model(path, source.tensors(with_text=True), source.card, overwrite)


def _flags(settings: Settings, **given: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    flags = dict(dotted(dict(settings or {}))) | {k: v for k, v in given.items() if v is not None}
    return {name: plain(value) for name, value in flags.items()}


def _open(model: Network | PathLike, ema: bool, flags: dict[str, Any]) -> tuple[Config, Source]:
    """Open a model's settings and weights. One in memory is built again from them."""
    if isinstance(model, str | os.PathLike):
        return source_config(flags | {"init": os.fspath(model), "init_ema": ema})
    if ema:
        raise UserError("A model in memory has no averaged weights. Give its run instead.")
    source = source_of(model)
    if hooked := [name for name, layer in model.named_modules() if count_hooks(layer)]:
        raise UserError(
            f"The hooks on {hooked[0] or 'the model'} would not run. Remove them first."
        )
    return source_config(flags, source)


def _open_for_sets(
    model: Network | PathLike | None, data: PathLike, settings: Settings
) -> tuple[Config, Source | None]:
    flags = _flags(settings, **{"data.train": data})
    return (run_config(flags, demo=False), None) if model is None else _open(model, False, flags)


def _name_of(seam: str, plugin: Any, stack: ExitStack) -> str:
    """Return the name that a plug-in is registered under, registering it if need be."""
    is_class = isinstance(plugin, type)
    if seam != "augment.transform" and not (is_class and getattr(plugin, "seam", "") == seam):
        kind = "Objective" if seam == "objective.name" else "Optimizer"
        raise UserError(f"Give a subclass of vitscale.{kind}, not {plugin!r}. The run builds it.")
    if known := next((name for name in names(seam) if find(seam, name) is plugin), None):
        return known
    name = getattr(plugin, "__name__", type(plugin).__name__)
    stack.enter_context(registering(name, plugin))
    return name


def _data_flags(stack: ExitStack, **datasets: Any) -> dict[str, Any]:
    called = {"train": "dataset", "val": "val_dataset"}
    given = {role: each for role, each in datasets.items() if each is not None}
    if not given:
        return {}
    by_name = {called[role]: each for role, each in given.items()}
    stack.enter_context(registering("python", type("Objects", (MapStyle,), {"datasets": by_name})))
    return {"data.source": "python"} | {f"data.{role}": called[role] for role in given}


@contextmanager
def _borrowing_the_process() -> Iterator[ExitStack]:
    """Restore the process's environment, generators, threads and logging after a command."""
    with explaining_failures(), one_command(), ExitStack() as stack:
        variables = *_PLACEMENT, *LOOPBACK_VARIABLES
        stack.callback(_restore_variables, {name: os.environ.get(name) for name in variables})
        if dist.is_initialized():  # torch's spawn starts a group but sets no variables.
            os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
            device = torch.cuda.current_device() if torch.cuda.is_available() else 0
            os.environ.setdefault("LOCAL_RANK", str(device))
        local_rank = placement().local_rank
        gpus = [local_rank] if local_rank < torch.cuda.device_count() else []
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(showing_log())
        stack.callback(leave_world)
        yield stack


def _restore_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
