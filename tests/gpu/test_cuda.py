"""The branches that only CUDA takes. With --rehearse, the tests' own code runs on a CPU."""

import contextlib
import io
import traceback
import warnings
from pathlib import Path

import pytest
import torch

import vitscale
from tests.support.ranks import run_ranks
from tests.support.runs import (
    EVERYTHING_RANDOM,
    assert_same_run,
    at_step,
    column,
    shipped_with,
    tiny_config,
    train,
)
from vitscale.console import show_log
from vitscale.training.loop import pretrain

FLAGS = EVERYTHING_RANDOM | {"model.width": 64, "data.workers": 2, "optim.ema": 0.9}


@pytest.fixture
def device(request):
    if request.config.getoption("rehearse"):
        return "cpu"
    return "cuda" if torch.cuda.device_count() else pytest.skip("It needs a GPU.")


@pytest.fixture
def train_in_bf16(device, train_shards, tmp_path):
    """Gives the log, the number of compiled graphs, and what `prepare` returned."""

    def run(name, ds_config, flags, prepare=lambda: None):
        if device == "cpu" and "bf16" not in ds_config:
            ds_config = shipped_with(ds_config, tmp_path, torch_autocast={"enabled": True})
        config = tiny_config(
            train_shards, tmp_path / name, FLAGS | flags | {"ds_config": ds_config}
        )

        def rank():
            show_log()
            prepared = prepare()
            with contextlib.redirect_stdout(io.StringIO()) as log:
                pretrain(config)
            return log.getvalue(), torch._dynamo.utils.counters["stats"]["unique_graphs"], prepared

        return run_ranks(1, rank, accelerator=device)[0]

    return run


@pytest.mark.parametrize("ds_config", ["zero0", "zero2", "zero3", "zero2_bf16", "zero3_offload"])
def test_bf16_on_flash_compiles_once_and_stays_close_to_the_cpus_fp32(
    ds_config, train_in_bf16, device, train_shards, tmp_path
):
    log, graphs, _ = train_in_bf16("bf16", ds_config, {"model.attention": "flash"})
    assert all(words in log for words in ("kernel: flash", "bf16", f"on {device}"))
    assert graphs == (2 if device == "cuda" else 0)  # the last block, and all the others
    on_cpu = train(1, tiny_config(train_shards, tmp_path / "cpu", FLAGS), random_head=False)
    assert column(tmp_path / "bf16", "loss") == pytest.approx(column(on_cpu, "loss"), abs=0.02)


@pytest.mark.parametrize("ds_config", ["zero0", "zero2", "zero3"])
def test_a_deterministic_run_resumes_bit_for_bit(
    ds_config, train_in_bf16, few_val_shards, tmp_path
):
    flags = {"train.deterministic": True, "model.dropout": 0.1, "model.recompute": "cheap"}
    flags |= {"data.val": str(few_val_shards), "eval.every": 4}
    train_in_bf16("unbroken", ds_config, flags)
    train_in_bf16("broken", ds_config, flags | {"train.stop_at": 5})
    train_in_bf16("broken", ds_config, flags)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("ds_config", ["zero0", "zero2"])
def test_no_code_of_ours_waits_for_the_gpu_in_an_ordinary_step(ds_config, train_in_bf16, device):
    def watch_steps_5_to_7():
        waits = []

        def note(message, *_):
            if "synchronizing" in str(message):
                frames = traceback.extract_stack()[:-1]
                skipped = (warnings.__file__, str(Path(torch.__file__).parent))
                waits.append(next(f for f in frames[::-1] if not f.filename.startswith(skipped)))

        def begin():
            warnings.simplefilter("always")
            warnings.showwarning = note
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("warn")
                torch.ones(1, device=device).item()  # to show that the watch works
            else:
                warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

        at_step(5, begin)()
        at_step(8, lambda: warnings.simplefilter("ignore"))()
        return waits

    *_, waits = train_in_bf16("run", ds_config, {"log.every": 10}, watch_steps_5_to_7)
    assert waits[0].name == "begin"
    ours = str(Path(vitscale.__file__).parent)
    assert not [f"{f.filename}:{f.lineno}" for f in waits if f.filename.startswith(ours)]
