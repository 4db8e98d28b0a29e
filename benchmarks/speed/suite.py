"""Measure speed and memory beside timm, one factor at a time. `report` draws the results."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.harness import Row, Settings, SpeedResults
from benchmarks.loader import worker_memory
from benchmarks.sample_data import pack_photographs
from benchmarks.speed import levers, passes, runs
from benchmarks.speed.passes import Variant, Work
from vitscale.training.devices import peak_flops


@dataclass(frozen=True)
class Model:
    name: str
    drop_path: float  # DeiT III's rate for this model
    micro_batch_size: int
    with_drop_path: int  # the micro-batch size with drop path
    overrides: Settings = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        name = {} if self.overrides else {"model.name": self.name}
        return {**name, "model.num_classes": 1000, **self.overrides}


@dataclass(frozen=True)
class Sizes:
    """How much work each case is. The toy size only shows that the code runs."""

    models: tuple[Model, ...]
    rounds: int
    slow_rounds: int  # for drop path's larger micro-batch, and for whole steps
    steps_per_repeat: int
    photographs: int = 8192
    index_shard_size: int = 20_000
    index_shards: tuple[int, ...] = (1, 700, 7000)
    index_batches: int = 150
    compiler: str = "inductor"
    lever_turn_seconds: float = 1.0
    lever_settings: Settings = field(default_factory=dict)  # changes to each recipe


_TOY = {"model.image_size": 32, "model.patch_size": 8, "model.depth": 2}
TOY_MODEL = Model("toy", 0.5, 8, 8, {**_TOY, "model.width": 64, "model.heads": 2})

SIZES = {
    "gpu": Sizes(
        (Model("H/14", 0.6, 64, 128), Model("B/16", 0.2, 256, 256), Model("L/16", 0.45, 128, 128)),
        rounds=5,
        slow_rounds=3,
        steps_per_repeat=40,  # The warm-up must use up the batches that workers made ahead.
    ),
    "cpu": Sizes(
        (Model("B/16", 0.2, 4, 8), Model("L/16", 0.45, 2, 8), Model("H/14", 0.6, 1, 8)),
        rounds=3,
        slow_rounds=2,
        steps_per_repeat=1,
    ),
    "toy": Sizes(
        (TOY_MODEL,),
        rounds=2,
        slow_rounds=2,
        steps_per_repeat=2,
        photographs=16,
        index_shard_size=300,
        index_shards=(1, 10),
        index_batches=1,
        lever_turn_seconds=0,
        lever_settings=TOY_MODEL.overrides | {"train.batch_size": 8},
        compiler="aot_eager_decomp_partition",  # It traces and partitions, but builds no kernels.
    ),
}


PAIR = Variant("vitscale", "by block"), Variant("timm", "by block")
EAGER_PAIR = Variant("vitscale"), Variant("timm")


@dataclass
class Suite:
    """Each public method measures one group of cases, and saves its rows."""

    sizes: Sizes
    results: SpeedResults
    scratch: Path
    on_gpu = torch.cuda.is_available()

    @cached_property
    def _photographs(self) -> Path:
        return pack_photographs(self.scratch, self.sizes.photographs)

    def _work(self, model: Model, drop_path: bool = False) -> Work:
        settings = model.settings | {"model.drop_path": model.drop_path if drop_path else 0.0}
        size = model.with_drop_path if drop_path else model.micro_batch_size
        return Work(settings, size, self.on_gpu, self.sizes.compiler)

    def passes(self, model: Model) -> None:
        """Time forward and backward by compilation, recomputation and attention kernel."""
        usual = PAIR[0] if self.on_gpu else EAGER_PAIR[0]  # A run compiles only on a GPU.
        kernels = ("flash", "cudnn", "efficient", "math") if self.on_gpu else ("math",)
        variants = [
            *PAIR,
            *EAGER_PAIR,
            *(replace(usual, recompute=level) for level in ("cheap", "mlp", "full")),
            *(replace(peer, recompute="full") for _, peer in (PAIR, EAGER_PAIR)),
            *(replace(usual, attention=kernel) for kernel in kernels),
        ]
        if model.name == "B/16":  # Compiling a larger model whole takes minutes.
            variants.append(Variant("timm", "whole"))
        rows = passes.compare(self._work(model), variants, self.sizes.rounds, self.scratch)
        self.results.add("passes", model.name, rows)

    def drop_path(self, model: Model) -> None:
        """Time forward and backward at DeiT III's rate of drop path."""
        # On a CPU all variants are in memory at once, and four of H/14 would need 24 GiB.
        is_crowded = model.name == "H/14" and not self.on_gpu
        variants = (PAIR[1:] if is_crowded else PAIR) + EAGER_PAIR
        work = self._work(model, drop_path=True)
        rows = passes.compare(work, variants, self.sizes.slow_rounds, self.scratch)
        self.results.add("drop_path", model.name, rows)

    def levers(self, works: list[str]) -> Iterator[str]:
        """Time the engine's step with each lever. Yield each work's name once it is saved."""
        sizes = self.sizes
        amounts = sizes.slow_rounds, sizes.lever_turn_seconds, self.scratch
        for work, rows in levers.compare(works, sizes.lever_settings, *amounts):
            self.results.add("levers", work, rows)
            yield work

    def whole_run(self, name: str) -> None:
        """Train by a work's recipe from JPEG shards, with all else at its default."""
        work = levers.WORKS[name]
        settings = work.settings | self.sizes.lever_settings | {"model.recompute": "none"}
        settings |= {"model.num_classes": 1000, "data.train": str(self._photographs)}
        settings |= {"log.every": self.sizes.steps_per_repeat}
        amounts = self.on_gpu, self.sizes.slow_rounds, self.scratch
        row = runs.measure(settings, 1, *amounts, recipes=[work.recipe])
        self.results.add("run", work.title, [row])

    def overhead(self, model: Model) -> None:
        """Time vitscale's run beside a bare DeepSpeed loop, twice each in opposite orders."""
        scripts = {"vitscale": runs.PRODUCT, "bare loop": runs.BARE_LOOP}
        model = replace(model, micro_batch_size=model.with_drop_path)
        rows: dict[str, Row] = {}
        for name in [*scripts, *reversed(scripts)]:
            row = self._steps(model, "zero2", 1, scripts[name])
            if name in rows and "failure" not in rows[name] | row:
                row["images_per_s"] = rows[name]["images_per_s"] + row["images_per_s"]
            rows[name] = {"library": name, **row}
        self.results.add("overhead", model.name, list(rows.values()))

    def layouts(self, model: Model) -> None:
        """Time runs in each ZeRO stage on all devices, and in stage 2 on fewer."""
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
        """Time runs in fp32, with bf16 autocast, and in bf16."""
        zero = {"zero_optimization": {"stage": 2, "overlap_comm": True}}
        configs = self.scratch / "fp32.json", self.scratch / "autocast.json"
        for config, autocast in zip(configs, (False, True), strict=True):
            config.write_text(json.dumps(zero | {"torch_autocast": {"enabled": autocast}}))
        rows = [self._steps(model, str(config), 1) for config in (*configs, "zero2_bf16")]
        self.results.add("precision", model.name, [row | {"ds_config": "zero2"} for row in rows])

    def index(self) -> None:
        """Measure a loader worker's memory as the dataset grows."""
        sizes = self.sizes
        amounts = sizes.index_shard_size, sizes.index_batches, self.scratch
        rows = [worker_memory(shards, *amounts) for shards in sizes.index_shards]
        self.results.add("index", "worker", rows)

    def _steps(self, model: Model, ds_config: str, ranks: int, script: Path = runs.PRODUCT) -> Row:
        settings = model.settings | {
            "ds_config": ds_config,
            "model.recompute": "none",
            "data.train": str(self._photographs),
            "train.batch_size": ranks * model.micro_batch_size,
            "train.micro_batch_size": model.micro_batch_size,
            "log.every": 20 if model is TOY_MODEL else self.sizes.steps_per_repeat,
        }
        repeats = self.sizes.slow_rounds
        return runs.measure(settings, ranks, self.on_gpu, repeats, self.scratch, script)


@contextmanager
def open_suite(size: str, output: Path | None) -> Iterator[Suite]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    peak = max(peak_flops(device, in_bf16=True) for _ in range(10 if size == "toy" else 200))
    results = SpeedResults(output, size, peak_flops=peak)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VITSCALE_CACHE"] = str(Path(scratch, "cache"))
        yield Suite(SIZES[size], results, Path(scratch))


def speed(
    size: str | None, only: Sequence[str], models: Sequence[str] | None, output: Path | None
) -> None:
    """Measure the kinds of group in `only`, for the named models or for all."""
    with open_suite(size or ("gpu" if Suite.on_gpu else "cpu"), output) as suite:
        chosen = [model for model in suite.sizes.models if not models or model.name in models]
        subjects = {
            "overhead": [model for model in chosen if model.name in ("B/16", "toy")],
            "precision": chosen if suite.on_gpu else [TOY_MODEL],  # Most CPUs crawl in bf16.
        }
        for kind in only:
            if kind == "index":
                suite.index()
                continue
            for model in subjects.get(kind, chosen):
                getattr(suite, kind)(model)
    print(f"The results are in {suite.results.path}")
