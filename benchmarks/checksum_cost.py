"""What the checksums add to saving and loading, beside safetensors alone on the same tensors."""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from harness import record
from safetensors.torch import load_file

from vitscale.config import Config, ModelConfig
from vitscale.weights import tensor_files
from vitscale.weights.card import describe_model
from vitscale.weights.checkpoint import Checkpoint, Header
from vitscale.weights.sources import shapes_of

KINDS = "weights", "exp_avg", "exp_avg_sq", "ema"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="L/16")
    parser.add_argument("--scratch", help="A folder on the storage to measure.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)  # as in one rank's writer
    config = Config(model=ModelConfig(name=options.model))
    card, shapes = describe_model(config, None), shapes_of(config.model)
    state = {kind: {name: torch.rand(shape) for name, shape in shapes.items()} for kind in KINDS}
    by_key = {f"{kind}/{name}": t for kind in KINDS for name, t in state[kind].items()}
    header = Header(
        step=1,
        optimizer_steps=1,
        settings={},
        data={"train": "1 samples"},
        card=card,
        score=None,
        branched_from=None,
        shapes=shapes,
    )

    def save_checkpoint(folder: Path) -> None:
        tensor_files.not_finite(state["weights"])
        header.tensors = tensor_files.write_tensors(folder / "part", state)
        Checkpoint(folder, header).write_header()

    def load_checkpoint(folder: Path) -> None:
        """As a resume does: verify all, and then read."""
        checkpoint = Checkpoint.open(folder)
        for key in by_key:
            tensor_files.read_checked(checkpoint, *key.split("/"))
        for key, tensor in by_key.items():
            tensor.copy_(tensor_files.read_mapped(checkpoint, *key.split("/")))

    def save_model(folder: Path) -> None:
        tensor_files.not_finite(state["weights"])
        tensor_files.write_model(folder, state["weights"], card)

    def load_model(folder: Path) -> None:
        tensor_files.not_finite(weights := tensor_files.read_weights(folder))
        into(state["weights"], weights)

    def into(tensors: dict[str, torch.Tensor], read: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            tensor.copy_(read[name])

    def plain(tensors: dict[str, torch.Tensor]) -> tuple[Callable[[Path], None], ...]:
        return (
            lambda folder: tensor_files.write_tensor_file(folder / "part", tensors),
            lambda folder: into(tensors, load_file(folder / "part")),
        )

    cases = {
        "checkpoint": (save_checkpoint, load_checkpoint),
        "checkpoint, safetensors alone": plain(by_key),
        "model": (save_model, load_model),
        "model, safetensors alone": plain(state["weights"]),
    }
    seconds: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory(dir=options.scratch) as temporary:
        for name, actions in options.rounds * list(cases.items()):
            (folder := Path(temporary, "case")).mkdir()
            for what, action in zip(("save", "load"), actions, strict=True):
                began = time.perf_counter()
                action(folder)
                seconds.setdefault(f"{what} {name}", []).append(time.perf_counter() - began)
            shutil.rmtree(folder)
    figures = {
        name: [round(of(each), 2) for of in (statistics.median, min, max)]
        for name, each in seconds.items()
    }
    record("checksum_cost", {"model": options.model, "median_min_max_seconds": figures})


if __name__ == "__main__":
    main()
