"""The branches that only CUDA takes."""

import pytest
import torch

from tests.support.runs import (
    EVERYTHING_RANDOM,
    as_arguments,
    assert_same_run,
    column,
    command,
    tiny_config,
    tiny_flags,
    train,
)

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="It needs a GPU.")

FLAGS = EVERYTHING_RANDOM | {"model.width": 64, "data.workers": 2, "optim.ema": 0.9}


def train_on_gpu(shards, folder, flags):
    arguments = as_arguments(tiny_flags(shards, folder, FLAGS | flags))
    result = command("vitscale", "pretrain", *arguments, env={"DS_ACCELERATOR": "cuda"})
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.parametrize("ds_config", ["zero0", "zero2", "zero3", "zero2_bf16", "zero3_offload"])
def test_compiled_bf16_on_flash_stays_close_to_the_cpus_fp32(ds_config, train_shards, tmp_path):
    log = train_on_gpu(
        train_shards, tmp_path / "gpu", {"ds_config": ds_config, "model.attention": "flash"}
    )
    assert all(words in log for words in ("kernel: flash", "Compiled", "bf16", "on cuda"))
    on_cpu = train(1, tiny_config(train_shards, tmp_path / "cpu", FLAGS), random_head=False)
    assert column(tmp_path / "gpu", "loss") == pytest.approx(column(on_cpu, "loss"), abs=0.02)


@pytest.mark.parametrize("ds_config", ["zero0", "zero2", "zero3"])
def test_a_deterministic_run_resumes_bit_for_bit(ds_config, train_shards, few_val_shards, tmp_path):
    flags = {"ds_config": ds_config, "train.deterministic": True, "model.dropout": 0.1}
    flags |= {"data.val": few_val_shards, "eval.every": 4, "model.recompute": "cheap"}
    train_on_gpu(train_shards, tmp_path / "unbroken", flags)
    train_on_gpu(train_shards, tmp_path / "broken", flags | {"train.stop_at": 5})
    train_on_gpu(train_shards, tmp_path / "broken", flags)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
