"""The real CUDA path, compiled and in bf16, on a driver that counts. No value is computed here."""

from functools import cache

import pytest

from benchmarks.null_gpu.measure import measure
from benchmarks.speed.engine_step import configure, workload_of
from tests.support.marks import slow
from tests.support.runs import as_arguments, shipped_with
from tests.support.shards import write_noise
from vitscale.planning.hardware import GPUS
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import exchanged_bytes, roofline_seconds

pytestmark = pytest.mark.xdist_group("null GPU")  # so that each kernel is compiled once

RANKS, DEPTH = 64, 8
H14 = {"model.depth": DEPTH, "train.batch_size": 32 * RANKS, "train.cuda_graphs": False}
DINOV3 = {"model.name": "vit_huge_plus_patch16_dinov3_qkvb", "model.depth": 3}
DINOV3 |= {"model.drop_path_by_depth": "constant"}
STAGES = [slow("zero0"), slow("zero1"), "zero2", "zero3"]


@cache
def step(recipe="deit3/h14", **settings):
    """Return what the null GPU counts in a step, and the planner's view of the same work."""
    workload = workload_of(configure(recipe, H14 | settings), RANKS)
    return measure("engine", RANKS, recipe=recipe, settings=H14 | settings, steps=8), workload


@pytest.mark.parametrize("stage", STAGES)
def test_a_step_neither_waits_for_the_gpu_nor_compiles_again(stage):
    counted, _ = step(ds_config=stage)
    assert counted["syncs"] == counted["compiled_graphs"] == 0
    assert counted["compiled_graphs_in_all"] == 2  # the last block, and all the others
    kernels = {"_scaled_dot_product_cudnn_attention_backward", "vitscale_tile"}
    assert kernels | {"_scaled_dot_product_flash_attention"} <= counted["kernels_ms"].keys()


@pytest.mark.parametrize(
    ("stage", "bytes_each"), [slow("zero0", 8), slow("zero1", 6), ("zero2", 6), ("zero3", 8)]
)
def test_gradients_go_to_their_owners_in_fp32_and_weights_come_back_in_bf16(stage, bytes_each):
    counted, workload = step(ds_config=stage)
    parameters = counted["parameters"]
    reduction = "all_reduce" if stage == "zero0" else "reduce_scatter"
    rounds = 2 if stage == "zero0" else 1
    assert counted[f"{reduction} torch.float32"] / parameters == pytest.approx(4 * rounds, rel=0.01)
    planned = exchanged_bytes(workload) * RANKS / (RANKS - 1)
    assert planned / parameters == pytest.approx(bytes_each, rel=0.01)
    # Stage 3 keeps a model this shallow gathered between its passes.
    assert counted["sent"] / parameters == pytest.approx(min(bytes_each, 6 * rounds), rel=0.01)


@pytest.mark.parametrize("stage", STAGES)
def test_the_planner_knows_the_roofline_and_the_memory(stage):
    counted, workload = step(ds_config=stage)
    roofline = 1e3 * roofline_seconds(workload, GPUS["h100"])
    assert roofline == pytest.approx(counted["roofline_ms"], rel=0.1)
    assert 1 <= predict_memory(workload).total / counted["peak_bytes"] <= 1.5


@pytest.mark.parametrize("stage", [slow("zero2"), "zero3"])
def test_by_default_graphs_replay_every_block_and_no_kernel_escapes_the_capture(stage):
    ordinary = step(ds_config=stage)[0]
    graphed, workload = step(ds_config=stage, **{"train.cuda_graphs": "auto"})
    assert graphed["replays"] == 2 * DEPTH
    assert graphed["captured_in_all"] > 20 * DEPTH
    assert graphed["escaped_in_all"] == graphed["syncs"] == graphed["compiled_graphs"] == 0
    assert graphed["launches"] < ordinary["launches"] - 20 * DEPTH
    assert graphed["sent"] == ordinary["sent"]
    assert graphed["roofline_ms"] == pytest.approx(ordinary["roofline_ms"], rel=0.02)
    assert 1 <= predict_memory(workload).total / graphed["peak_bytes"] <= 1.5


@pytest.mark.slow
def test_stage_3_frees_each_blocks_weights_after_its_pass(tmp_path):
    at_once = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    ds_config = shipped_with("zero3", tmp_path, zero_optimization=at_once)
    (freed, workload), (kept, _) = step(ds_config=ds_config), step(ds_config="zero3")
    block = 2 * workload.trace.calls[0].kernels
    assert kept["peak_bytes"] - freed["peak_bytes"] > (DEPTH - 4) * block
    # Only the last block is still there for its backward pass.
    assert freed["sent"] / freed["parameters"] == pytest.approx(8 - 2 / DEPTH, rel=0.01)


@pytest.mark.slow
def test_the_planner_knows_a_step_without_drop_path_in_fp8_and_with_dropout():
    plain = {"model.dropout": 0.0, "train.batch_size": 64 * RANKS}
    for levers in {}, {"train.fp8": True}, {"model.dropout": 0.1}:
        counted, workload = step("vit/h14", **plain | levers)
        assert "vitscale_norm_backward" in counted["kernels_ms"]
        roofline = 1e3 * roofline_seconds(workload, GPUS["h100"])
        assert roofline == pytest.approx(counted["roofline_ms"], rel=0.1)


@pytest.mark.slow
def test_bf16_reduction_sends_four_bytes_a_parameter(tmp_path):
    counted, _ = step(ds_config=shipped_with("zero2", tmp_path, communication_data_type="bf16"))
    assert counted["sent"] / counted["parameters"] == pytest.approx(4, rel=0.01)
    assert counted["syncs"] == 0


@pytest.mark.parametrize(
    ("recipe", "settings", "graphs"),
    [
        slow(
            "deit3/h14",
            {"train.micro_batch_size": 32, "train.batch_size": 4096, "optim.ema": 0.9},
            2,
        ),
        slow("deit3/h14", {"model.drop_path_by_depth": "linear"}, 3),
        slow("deit3/h14", {"train.fp8": True, "model.depth": 2}, 2),
        slow("dinov3/finetune", DINOV3, 2),
        slow(
            "dinov3/finetune", DINOV3 | {"train.cuda_graphs": True, "model.patch_dropout": 0.5}, 2
        ),
        slow("siglip/finetune", DINOV3 | {"model.name": "vit_so400m_patch14_siglip_224"}, 1),
        slow("deit3/h14", {"optim.name": "muon"}, 2),
        slow("deit3/h14", {"model.freeze": 2, "from_scratch": True, "ds_config": "zero3"}, 4),
        slow("dinov2/l14_21k", {"model.depth": 2}, 4),
        slow("dinov2/l14_21k", {"model.depth": 2, "ds_config": "zero3"}, 4),
        slow("dino/b16", {"model.depth": 2, "model.drop_path": 0, "train.cuda_graphs": True}, 6),
        slow("mae/l16", {"train.cuda_graphs": True, "model.depth": 2}, 3),
    ],
    ids=str,
)
def test_other_recipes_and_levers_neither_wait_nor_compile_again(recipe, settings, graphs):
    counted, _ = step(recipe, **settings)
    assert counted["syncs"] == counted["compiled_graphs"] == counted["escaped_in_all"] == 0
    assert counted["compiled_graphs_in_all"] == graphs
    assert any("cudnn_attention" in kernel for kernel in counted["kernels_ms"])
    assert ("_scaled_mm" in counted["kernels_ms"]) == ("train.fp8" in settings)


def test_a_whole_run_waits_only_to_report(train_shards, tmp_path):
    flags = {"recipe": "deit3/h14", "data.train": train_shards, "output": tmp_path}
    flags |= {"model.depth": 3, "train.batch_size": 64, "data.workers": 1, "log.every": 15}
    flags |= {"log.diagnostics": 15}  # it must leave nothing behind that slows the next steps
    counted = measure("run", 2, flags=as_arguments(flags), first=16, last=30)
    assert counted["syncs"] == counted["compiled_graphs"] == 0
    assert counted["compiled_graphs_in_all"] == 3  # two for the blocks, and the augmentation
    assert counted["replays"] == 2 * 3
    assert "compiled, fused kernels, cudnn attention, CUDA graphs" in counted["log"]
    assert "Predicted at 154 px: a step of" in counted["log"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["multi_label", "regression"])
def test_rows_as_labels_make_no_step_wait(task, tmp_path):
    write_noise(tmp_path / "photos", [f"{n}.png" for n in range(128)])
    (tmp_path / "t.csv").write_text("".join(f"{n}.png;[{n % 3}, {n % 5}]\n" for n in range(128)))
    flags = {"recipe": "deit3/h14", "data.train": tmp_path / "photos", "output": tmp_path / "run"}
    flags |= {"model.depth": 3, "train.batch_size": 64, "data.workers": 1, "log.every": 100}
    flags |= {"data.labels": tmp_path / "t.csv", "data.task": task, "objective.class_weights": 1}
    flags |= {"optim.ema": 0.99, "optim.ema_warmup": True}
    counted = measure("run", 2, flags=as_arguments(flags), first=4, last=10)
    assert counted["syncs"] == counted["compiled_graphs"] == 0


@pytest.mark.slow
def test_a_new_resolution_is_compiled_and_captured_once(train_shards, tmp_path):
    flags = {"recipe": "deit3/h14", "data.train": train_shards, "output": tmp_path}
    flags |= {"model.depth": 3, "train.batch_size": 64, "data.workers": 1, "log.every": 100}
    flags |= {"train.early_sizes": "84 112", "train.early_sizes_until": "4 500"}
    flags |= {"train.cuda_graphs": True}
    counted = measure("run", 2, flags=as_arguments(flags), first=8, last=16)
    assert counted["syncs"] == counted["compiled_graphs"] == counted["escaped_in_all"] == 0
    assert (counted["compiled_graphs_in_all"], counted["replays"]) == (2 * 3, 2 * 3)


@pytest.mark.slow
def test_warps_and_erasing_take_few_launches_and_compile_once(train_shards):
    settings = {"data.train": str(train_shards), "train.batch_size": 32}
    counted = measure("input", 1, recipe="mae/h14_finetune", settings=settings)
    assert (counted["syncs"], counted["compiled_graphs_in_all"]) == (0, 1)
    assert counted["launches"] < 20
