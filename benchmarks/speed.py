"""Measure speed and memory beside timm, one factor at a time. report.py then draws the results."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import torch
from cases import index_memory, levers, passes, steps
from cases.passes import Variant, Work
from cases.photographs import pack_photographs
from results_file import ResultsFile
from sizes import SIZES, TOY_MODEL, Model, Sizes

from vitscale.training.devices import peak_flops

PAIR = Variant("vitscale", "by block"), Variant("timm", "by block")
EAGER_PAIR = Variant("vitscale"), Variant("timm")
KINDS = ("passes", "drop_path", "overhead", "layouts", "precision", "index")


@dataclass
class Suite:
    """Each public method measures one kind of group, for one subject."""

    sizes: Sizes
    results: ResultsFile
    scratch: Path
    on_gpu = torch.cuda.is_available()

    @cached_property
    def _photographs(self) -> Path:
        return pack_photographs(self.scratch, self.sizes.photographs)

    def work(self, model: Model, drop_path: bool = False) -> Work:
        settings = model.settings | {"model.drop_path": model.drop_path * drop_path}
        size = model.with_drop_path if drop_path else model.micro_batch_size
        return Work(settings, size, self.on_gpu, self.sizes.compiler)

    def passes(self, model: Model) -> None:
        usual = PAIR[0] if self.on_gpu else EAGER_PAIR[0]  # whether a run compiles by default
        kernels = ("flash", "cudnn", "efficient", "math") if self.on_gpu else ("math",)
        variants = [
            *PAIR,
            *EAGER_PAIR,
            *(replace(usual, recompute=level) for level in ("cheap", "mlp", "full")),
            *(replace(timms, recompute="full") for _, timms in (PAIR, EAGER_PAIR)),
            *(replace(usual, attention=kernel) for kernel in kernels),
            *([Variant("timm", "whole")] if model.name == "B/16" else []),  # larger take minutes
        ]
        rows = passes.compare(self.work(model), variants, self.sizes.rounds, self.scratch)
        self.results.add("passes", model.name, rows)

    def drop_path(self, model: Model) -> None:
        # On a CPU all of them are in memory at once, and four of H/14 would need 24 GiB.
        is_crowded = model.name == "H/14" and not self.on_gpu
        variants = *(PAIR[1:] if is_crowded else PAIR), *EAGER_PAIR
        work = self.work(model, drop_path=True)
        rows = passes.compare(work, variants, self.sizes.slow_rounds, self.scratch)
        self.results.add("drop_path", model.name, rows)

    def levers(self, works: list[str]) -> Iterator[str]:
        """Yield each work's name once its rows are saved."""
        sizes = self.sizes
        amounts = sizes.slow_rounds, sizes.seconds_a_turn, self.scratch
        for work, rows in levers.compare(works, sizes.of_levers, *amounts):
            self.results.add("levers", work, rows)
            yield work

    def whole_run(self, name: str) -> None:
        """Train by a work's recipe from JPEG shards, with all else at its default."""
        work = levers.WORKS[name]
        settings = work.settings | self.sizes.of_levers | {"model.recompute": "none"}
        settings |= {"model.num_classes": 1000, "data.train": str(self._photographs)}
        settings |= {"log.every": self.sizes.steps_a_repeat}
        amounts = self.on_gpu, self.sizes.slow_rounds, self.scratch
        row = steps.measure(settings, 1, *amounts, recipes=[work.recipe])
        self.results.add("run", name.rpartition(",")[0], [row])

    def overhead(self, model: Model) -> None:
        """The product's run and a bare loop, started in turn."""
        scripts = {"vitscale": steps.PRODUCT, "bare loop": steps.BARE_LOOP}
        model = replace(model, micro_batch_size=model.with_drop_path)
        rows: dict[str, dict] = {}
        for number in range(2):
            for name in list(scripts)[:: -1 if number % 2 else 1]:
                row = self._steps(model, "zero2", 1, scripts[name])
                if name in rows and "failure" not in rows[name] | row:
                    row["images_per_s"] = rows[name]["images_per_s"] + row["images_per_s"]
                rows[name] = {"library": name, **row}
        self.results.add("overhead", model.name, list(rows.values()))

    def layouts(self, model: Model) -> None:
        most = torch.cuda.device_count() or 2
        cases = [(f"zero{stage}", most) for stage in range(4)]
        cases += [("zero2", 2**power) for power in range((most - 1).bit_length())]
        rows = []
        # On a CPU each rank has one core, so that more ranks are more hardware.
        with patch.dict(os.environ, {} if self.on_gpu else {"OMP_NUM_THREADS": "1"}):
            for ds_config, ranks in cases:
                rows.append(self._steps(model, ds_config, ranks))
                self.results.add("layouts", model.name, rows)

    def precision(self, model: Model) -> None:
        zero = {"zero_optimization": {"stage": 2, "overlap_comm": True}}
        configs = self.scratch / "fp32.json", self.scratch / "autocast.json"
        for config, autocast in zip(configs, (False, True), strict=True):
            config.write_text(json.dumps(zero | {"torch_autocast": {"enabled": autocast}}))
        rows = [self._steps(model, str(config), 1) for config in (*configs, "zero2_bf16")]
        self.results.add("precision", model.name, [row | {"ds_config": "zero2"} for row in rows])

    def index(self) -> None:
        sizes = self.sizes
        amounts = sizes.index_shard_size, sizes.index_batches, self.scratch
        rows = [index_memory.measure(shards, *amounts) for shards in sizes.index_shards]
        self.results.add("index", "worker", rows)

    def _steps(
        self, model: Model, ds_config: str, ranks: int, script: Path = steps.PRODUCT
    ) -> dict:
        settings = model.settings | {
            "ds_config": ds_config,
            "model.recompute": "none",
            "data.train": str(self._photographs),
            "train.batch_size": ranks * model.micro_batch_size,
            "train.micro_batch_size": model.micro_batch_size,
            "log.every": 20 if model is TOY_MODEL else self.sizes.steps_a_repeat,
        }
        repeats = self.sizes.slow_rounds
        return steps.measure(settings, ranks, self.on_gpu, repeats, self.scratch, script)


@contextmanager
def open_suite(size: str, output: Path | None) -> Iterator[Suite]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    peak = max(peak_flops(device, in_bf16=True) for _ in range(10 if size == "toy" else 200))
    results = ResultsFile(output, size, peak_flops=peak)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VITSCALE_CACHE"] = str(Path(scratch, "cache"))
        yield Suite(SIZES[size], results, Path(scratch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="gpu" if Suite.on_gpu else "cpu")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS, metavar="KIND")
    parser.add_argument("--models", nargs="+", choices=["B/16", "L/16", "H/14"], metavar="NAME")
    parser.add_argument("--output", type=Path, help="Default: results/speed-DEVICE.json.")
    options = parser.parse_args()

    with open_suite(options.size, options.output) as suite:
        models = [m for m in suite.sizes.models if m.name in (options.models or [m.name])]
        subjects = {
            "overhead": [model for model in models if model.name in ("B/16", "toy")],
            "precision": models if suite.on_gpu else [TOY_MODEL],  # bf16 crawls on most CPUs
        }
        for kind in options.only:
            if kind == "index":
                suite.index()
                continue
            for subject in subjects.get(kind, models):
                getattr(suite, kind)(subject)
    print(f"The results are in {suite.results.path}")


if __name__ == "__main__":
    main()
