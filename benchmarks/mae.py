"""A step of MAE on B/16, with AdamW, beside one of transformers' ViTMAEForPreTraining."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from itertools import count

import torch
from cases.turns import Clock, Row, Turn, alternate
from harness import record

from vitscale.config import load_config
from vitscale.data.pipeline.device import Batch
from vitscale.model import RandomKey
from vitscale.objectives import create_objective

LIBRARIES = "vitscale", "transformers"


def prepare(library: str, batch_size: int) -> Turn:
    on_gpu = torch.cuda.is_available()
    images = torch.randn(batch_size, 3, 224, 224, device="cuda" if on_gpu else "cpu")
    model, loss = (_ours if library == "vitscale" else _theirs)(images)
    optimizer = torch.optim.AdamW(model.to(images.device).parameters(), 1e-4, fused=True)

    def turn(clock: Clock) -> Row:
        start, steps = clock(), 10 if on_gpu else 1
        for _ in range(steps):
            with torch.autocast(images.device.type, torch.bfloat16, enabled=on_gpu):
                value = loss()
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
        value.item()  # waits for the GPU
        return {"images_per_s": steps * batch_size / (clock() - start)}

    return turn


def _ours(images: torch.Tensor) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    model = create_objective(load_config(["mae/b16"], demo=False).with_model(num_classes=0))
    batch, steps = Batch(images, torch.zeros(len(images)), len(images)), count()
    return model, lambda: model(batch, RandomKey(0, next(steps), 0)).losses.mean()


def _theirs(images: torch.Tensor) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    model = ViTMAEForPreTraining(ViTMAEConfig(norm_pix_loss=True, attn_implementation="sdpa"))
    return model, lambda: model(images).loss


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch_size", type=int, default=256 if on_gpu else 8)
    size = parser.parse_args().batch_size
    rows = alternate([partial(prepare, name, size) for name in LIBRARIES], 9, in_slices=not on_gpu)
    ratios = [a / b for a, b in zip(*(row["images_per_s"] for row in rows), strict=True)]
    results = {"batch_size": size, "transformers_version": version("transformers")}
    results |= {"median_ratio": statistics.median(ratios), "ratios": ratios}
    record("mae", results | dict(zip(LIBRARIES, rows, strict=True)))


if __name__ == "__main__":
    main()
