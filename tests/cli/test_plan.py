import json
import shlex

import pytest

from benchmarks.report import planned
from tests.support.marks import shares_traces
from tests.support.processes import REPOSITORY
from vitscale.cli import main

pytestmark = shares_traces

H14 = "--model.name H/14 --train.batch_size 4096 --train.duration 90ep"


@pytest.fixture
def plan(capsys):
    def run(flags):
        main(["plan", *shlex.split(flags)])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


def test_it_needs_no_gpu_and_no_data(plan):
    assert "632,045,800 parameters" in plan(H14)


def test_the_figures_for_h14(plan):
    result = plan(f"{H14} --gpus 64 --gpu H100 --utilisation 0.5 --json")
    zero0, zero1, zero2, zero3 = (option["memory_bytes"] for option in result["options"])
    whole = 4 * 632_045_800
    assert (zero0["weights"], zero0["gradients"], zero0["optimizer"]) == (whole, whole, 2 * whole)
    assert zero1["optimizer"] == pytest.approx(3 * whole / 64)
    assert zero2["gradients"] == pytest.approx(whole / 64)
    assert zero3["weights"] == pytest.approx(whole / 2 / 64, rel=0.01)  # nearly all are in bf16
    assert zero0["total"] == sum(zero0.values()) / 2

    kernels = result["recommended"]["milliseconds"]["kernels"]
    assert 64_000 / kernels == pytest.approx(0.5 * 989e12 / 1003.8e9, rel=0.03)
    assert result["images_per_s"] == pytest.approx(
        4096e3 / result["recommended"]["milliseconds"]["step"]
    )
    assert result["steps"] == 90 * (1_281_167 // 4096)
    assert result["gpu_hours"] == pytest.approx(
        64 * 90 * 1_281_167 / result["images_per_s"] / 3600, rel=0.01
    )
    assert result["storage_bytes_per_s"] == result["images_per_s"] * 110_000
    assert result["recommended"] == result["options"][2]


@pytest.mark.parametrize(
    ("flags", "limit", "lift"),
    [
        ("--gpus 8", "kernels", "More of them"),
        ("--gpus 64 --train.cuda_graphs false", "host", "--train.cuda_graphs true"),
        ("--gpus 64 --network_gbps 100", "network", "communication_data_type"),
        ("--gpus 8 --cpus_per_gpu 2", "loader", "more CPU cores"),
    ],
)
def test_a_step_takes_the_longest_of_its_parts_and_the_plan_says_what_lifts_it(
    flags, limit, lift, plan
):
    result = plan(f"--recipe deit3/h14 {flags} --json")
    times = result["recommended"]["milliseconds"]
    assert result["limit"] == limit == max(("kernels", "host", "network", "loader"), key=times.get)
    assert times[limit] - 1e-9 <= times["step"] <= times[limit] + times["kernels"]
    assert lift in result["advice"]
    assert result["recommended"]["stage"] > 0 or limit in ("loader", "host")


def test_phases_are_timed_each_on_its_own_and_fitted_to_the_last(plan):
    run = "--recipe deit3/l16 --gpus 8 --train.micro_batch_size 128 --model.recompute none --json"
    small, large = plan(f"{run} --model.image_size 128 --model.patch_dropout 0.5"), plan(run)
    early = "--train.early_sizes 128 --train.early_sizes_until 75%"
    both = plan(f"{run} {early} --model.patch_dropout 0.5 --train.patch_dropout_until 75%")
    for name in "hours", "flops_per_image":
        assert both[name] == pytest.approx(0.75 * small[name] + 0.25 * large[name], rel=0.002)
    assert both["recommended"]["memory_bytes"] == large["recommended"]["memory_bytes"]
    assert [phase["steps"] for phase in both["recommended"]["phases"]] == [375_000, 125_000]


def test_the_loader_is_cheaper_with_repeats_small_files_and_the_devices_help(plan):
    flags = "", "--augment.repeats 1", "--data.augment_on workers", "--image_kb 25"
    results = (plan(f"--recipe deit3/h14 {each} --json") for each in flags)
    usual, *slower, packed = (each["recommended"]["milliseconds"]["loader"] for each in results)
    assert 1.5 * packed < usual < min(slower) / 1.5


def test_a_smaller_gpu_needs_a_higher_stage_and_a_tiny_one_is_told_so(plan):
    g14 = "--model.name G/14 --train.batch_size 4096 --gpus 64"
    result = plan(f"{g14} --gpu_memory_gib 24 --json")
    assert [option["fits"] for option in result["options"]] == [False, True, True, True]
    assert result["recommended"]["stage"] >= 2
    assert "Nothing fits" in plan(f"{g14} --gpu_memory_gib 3")


def test_a_batch_that_is_spread_too_thin_is_pointed_out(plan):
    assert "lower utilisation" in plan(f"{H14} --gpus 1024")
    assert "lower utilisation" not in plan(f"{H14} --gpus 64")


def test_the_recommended_flags_give_the_recommended_layout(plan):
    g14 = "--model.name G/14 --gpu_memory_gib 24"
    (line,) = [line for line in plan(g14).splitlines() if line.startswith("Recommended: ")]
    assert "--model.recompute_blocks" in line
    again = plan(f"{g14} {line.removeprefix('Recommended: ')} --json")
    assert plan(f"{g14} --json")["recommended"] in again["options"]


def test_ones_own_deepspeed_config_and_data_are_planned_for(plan, train_shards):
    flags = f"--ds_config zero2_bf16 --data.train {train_shards} --train.batch_size 16"
    result = plan(f"{flags} --train.duration 10ep --json")
    assert (result["options"][-1]["precision"], result["steps"]) == ("bf16", 60)
    assert result["parameters"] == 86_567_656 - 769 * (1000 - 7)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 7", "doesn't divide among 7 ranks"),
        ("--gpu v100", "h100"),
        ("--utilisation 40", "fraction of the peak"),
        ("--gpu_tflops nan", "not a number from"),
        ("--gpu_memory_gib 1e308", "not a number from"),
        ("--samples 10", "fewer than train.batch_size"),
        ("--data.train nowhere", "nowhere: No such file"),
    ],
)
def test_mistakes_are_named(flags, message, plan, capsys):
    with pytest.raises(SystemExit, match="2"):
        plan(flags)
    assert message in capsys.readouterr().err


def test_the_manuals_table_is_what_the_planner_says(capsys):
    planned()
    table = capsys.readouterr().out
    assert table.count("G/14") > 1
    assert table in (REPOSITORY / "docs" / "reference" / "benchmarks.md").read_text()
