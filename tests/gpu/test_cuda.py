"""The branches that only CUDA takes. With --rehearse, the tests' own code runs on a CPU."""

import contextlib
import copy
import io
import json
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import boxed_scenes
from tests.support.captions import on_bars
from tests.support.commands import call, succeed
from tests.support.detectors import DETECTORS, detector_config
from tests.support.kernels import assert_kernels_follow_their_definitions
from tests.support.models import images, save_small_model, small_model
from tests.support.ranks import run_ranks
from tests.support.runs import (
    EVERYTHING_RANDOM,
    assert_same_run,
    at_step,
    column,
    metrics,
    poison,
    randomise_heads,
    self_checks,
    shipped_with,
    tiny_config,
    train,
)
from tests.support.scenes import SMALL, as_data, draw_scenes
from tests.support.shards import CLASSES, training_set
from vitscale.config import load_config
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.pipeline.device import device_batches
from vitscale.engine.world import leave_world
from vitscale.errors import Failure
from vitscale.model import RandomKey
from vitscale.model.tuning import Tuning, tune
from vitscale.runtime.console import show_log
from vitscale.training.loop import pretrain

FLAGS = EVERYTHING_RANDOM | {"model.width": 64, "data.workers": 2, "optim.ema": 0.9}
MAE = {"objective.name": "mae", "model.positions": "sincos", "objective.smoothing": None}
DINOV2 = {"objective.name": "dino", "objective.local_crops": 2, "objective.prototypes": 64}
DINOV2 |= {"objective.ibot": 1, "objective.sinkhorn": True, "optim.ema": None}
DINOV2 |= {"objective.smoothing": None, "model.patch_dropout": 0, "model.num_classes": 0}
DINOV2 |= {"augment.mixup": 0, "augment.cutmix": 0}
DINOV3 = {"model.positions": "rope", "model.mlp": "swiglu", "model.registers": 2}
DINOV3 |= {"optim.name": "muon"}
IGPT = {"objective.name": "next_pixel", "model.image_size": 8, "model.patch_size": 1}
IGPT |= {"model.palette": 16, "model.start_token": True, "model.causal": True, "model.norm": "rms"}
IGPT |= {"model.pool": "mean", "objective.smoothing": None, "model.patch_dropout": 0}
IGPT |= {"augment.mixup": 0, "augment.cutmix": 0}
HEADS = {
    "linear": {"from_scratch": True},
    "setr_pup": {"model.head_width": 16},
    "setr_mla": {"model.head_width": 16},
    "eomt": {"model.query_blocks": 2, "model.queries": 5, "objective.points_across": 8},
}


@pytest.fixture
def device(request):
    if request.config.getoption("rehearse"):
        return "cpu"
    return "cuda" if torch.cuda.device_count() else pytest.skip("It needs a GPU.")


@pytest.fixture
def train_in_bf16(device, train_shards, tmp_path):
    """Gives the log, the number of compiled graphs, and what `prepare` returned."""

    def run(name, ds_config, flags, prepare=lambda: None, ranks=1, **sections):
        is_emulated = device == "cpu" and "bf16" not in ds_config
        autocast = {"torch_autocast": {"enabled": True}} if is_emulated else {}
        ds_config = shipped_with(ds_config, tmp_path, **autocast, **sections)
        config = tiny_config(
            train_shards, tmp_path / name, FLAGS | flags | {"ds_config": ds_config}
        )

        def rank():
            show_log()
            randomise_heads()
            prepared = prepare()
            with contextlib.redirect_stdout(io.StringIO()) as log:
                pretrain(config)
            leave_world()
            return log.getvalue(), torch._dynamo.utils.counters["stats"]["unique_graphs"], prepared

        result = run_ranks(ranks, rank, accelerator=device)[0]
        assert not [each for check in self_checks(tmp_path / name) for each in check["fallbacks"]]
        return result

    return run


@pytest.mark.parametrize("ds_config", ["zero0", "zero2", "zero3", "zero2_bf16", "zero3_offload"])
def test_bf16_on_flash_compiles_once_and_stays_close_to_the_cpus_fp32(
    ds_config, train_in_bf16, device, train_shards, tmp_path
):
    log, graphs, _ = train_in_bf16("bf16", ds_config, {"model.attention": "flash"})
    assert all(words in log for words in ("kernel: flash", "bf16", f"on {device}"))
    assert graphs == (2 if device == "cuda" else 0)  # the last block, and all the others
    on_cpu = train(1, tiny_config(train_shards, tmp_path / "cpu", FLAGS))
    for name, tolerance in ("loss", 0.05), ("grad_norm", 0.1):
        assert column(tmp_path / "bf16", name) == pytest.approx(column(on_cpu, name), rel=tolerance)


@pytest.mark.parametrize(
    ("ds_config", "flags"),
    [
        ("zero2", {"train.micro_batch_size": 6, "model.recompute": "cheap"}),
        ("zero3", {"model.drop_path": 0}),
        ("zero0", {"train.early_sizes": "8", "train.deterministic": True}),
        ("zero1", MAE | {"model.patch_dropout": 0}),
    ],
    ids=str,
)
def test_cuda_graphs_follow_the_ordinary_run(
    ds_config, flags, train_in_bf16, few_val_shards, tmp_path
):
    flags = flags | {"data.val": str(few_val_shards), "eval.every": 4}
    train_in_bf16("ordinary", ds_config, flags | {"train.cuda_graphs": False})
    log, _, _ = train_in_bf16("graphs", ds_config, flags | {"train.cuda_graphs": True})
    assert "CUDA graphs" in log
    for name in "loss", "grad_norm", "val_loss":
        expected = column(tmp_path / "ordinary", name)
        assert column(tmp_path / "graphs", name) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("lever", ["FP8 matmuls", "reduced in bf16"])
def test_what_trades_precision_stays_close_to_the_cpus_fp32(
    lever, train_in_bf16, device, train_shards, tmp_path
):
    is_fp8 = "FP8" in lever
    if is_fp8 and device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("This GPU has no FP8.")
    wire = {} if is_fp8 else {"communication_data_type": "bf16"}
    assert lever in train_in_bf16("run", "zero2", {"train.fp8": is_fp8}, **wire)[0]
    on_cpu = train(1, tiny_config(train_shards, tmp_path / "cpu", FLAGS))
    assert column(tmp_path / "run", "loss") == pytest.approx(column(on_cpu, "loss"), rel=0.1)


@pytest.mark.parametrize(
    ("ds_config", "flags"),
    [
        ("zero2", {"optim.name": "lamb"}),
        ("zero3_offload", {"optim.name": "lamb"}),
        ("zero0", {"optim.layer_decay": 0.7}),
        ("zero3", {"optim.layer_decay": 0.7, "optim.name": "sgd", "model.freeze": 1}),
        ("zero3", {"model.resnet_stages": "1", "model.resnet_width": 0.5, "optim.name": "sgd"}),
    ],
    ids=str,
)
def test_optimisers_frozen_blocks_and_hybrids_stay_close_to_the_cpus(
    ds_config, flags, train_in_bf16, train_shards, tmp_path
):
    train_in_bf16("bf16", ds_config, flags | {"train.compile": False})
    on_cpu = train(1, tiny_config(train_shards, tmp_path / "cpu", FLAGS | flags))
    assert column(tmp_path / "bf16", "loss") == pytest.approx(column(on_cpu, "loss"), rel=0.05)


@pytest.mark.parametrize(
    ("ds_config", "flags"),
    [
        ("zero2", {"model.positions": "relative"}),
        ("zero3", MAE),
        ("zero2_bf16", {"objective.name": "masked_patch", "objective.smoothing": None}),
    ],
    ids=str,
)
def test_the_studies_stay_close_to_the_cpus_with_deterministic_fused_kernels(
    ds_config, flags, train_in_bf16, device, train_shards, few_val_shards, tmp_path
):
    flags = flags | {"model.patch_dropout": 0, "data.val": str(few_val_shards), "eval.every": 4}
    flags |= {"fewshot.every": "100%", "fewshot.shots": "2", "train.deterministic": True}
    log, _, _ = train_in_bf16("bf16", ds_config, flags)
    assert device == "cpu" or "kernel: math" not in log
    on_cpu = train(1, tiny_config(train_shards, tmp_path / "cpu", FLAGS | flags))
    for name in "loss", "val_loss":
        assert column(tmp_path / "bf16", name) == pytest.approx(column(on_cpu, name), rel=0.05)
    assert len(column(tmp_path / "bf16", "fewshot_2")) == 1


def test_the_commands_that_measure_give_the_cpus_results(
    device, few_val_shards, photograph, tmp_path
):
    save_small_model(tmp_path, None, num_classes=7, positions="sincos")

    def results():
        report = succeed("evaluate", "--init", tmp_path, "--data.val", few_val_shards, "--json")
        best = json.loads(succeed("predict", tmp_path, photograph, "--json"))["top"][0]
        succeed("inspect", tmp_path, photograph, "--output", tmp_path / "figures", "--overwrite")
        measured = json.loads((tmp_path / "figures" / "inspection.json").read_text())
        sets = "--data.train", few_val_shards, "--data.val", few_val_shards
        sets += "--eval.seen", "val", "--overwrite"
        succeed("fewshot", "--init", tmp_path, *sets, "--features", tmp_path / "features")
        size = load_file(tmp_path / "features")["val_features"].norm().item()
        distance = measured["attention_distance"][0][0]
        return json.loads(report)["val_loss"], best["probability"], distance, size

    expected = run_ranks(1, results)[0]
    assert run_ranks(1, results, accelerator=device)[0] == pytest.approx(expected, rel=0.03)


def test_a_rough_run_on_two_ranks_stays_close_to_the_cpus(
    train_in_bf16, train_shards, few_val_shards, tmp_path
):
    """It accumulates, skips a step, is profiled, and resumes in other stages, with an EMA."""
    flags = {"train.micro_batch_size": 3, "train.compile": False, "train.duration": 6}
    flags |= {"data.val": str(few_val_shards), "eval.every": 2, "data.workers": 0}
    for ds_config, stop_at in ("zero1", 2), ("zero3_offload", 4), ("zero2", None):
        leg = {"train.stop_at": stop_at, "log.profile": "5"}
        train_in_bf16("bf16", ds_config, flags | leg, poison([3]), ranks=2)
    on_cpu = train(1, tiny_config(train_shards, tmp_path / "cpu", FLAGS | flags), poison([3]))
    assert [line["step"] for line in metrics(tmp_path / "bf16", "skipped")] == [3]
    for name in "val_loss", "ema_loss":
        assert column(tmp_path / "bf16", name) == pytest.approx(column(on_cpu, name), rel=0.05)
    assert any((tmp_path / "bf16" / "profiles").iterdir())


@pytest.mark.parametrize("ds_config", ["zero2", "zero3"])
def test_the_default_path_on_two_ranks_stays_close_to_the_cpus(
    ds_config, train_in_bf16, train_shards, tmp_path
):
    flags = {"train.duration": 6, "data.workers": 0}
    train_in_bf16("bf16", ds_config, flags, ranks=2)
    on_cpu = train(1, tiny_config(train_shards, tmp_path / "cpu", FLAGS | flags))
    for name, tolerance in ("loss", 0.05), ("grad_norm", 0.1):
        assert column(tmp_path / "bf16", name) == pytest.approx(column(on_cpu, name), rel=tolerance)


@pytest.mark.parametrize("task", ["dinov2", "distill", "dinov3", "igpt"])
def test_other_objectives_and_backbones_stay_close_to_the_cpus(
    task, train_in_bf16, train_shards, tmp_path
):
    save_small_model(tmp_path / "teacher", None, num_classes=CLASSES)
    distill = {"objective.name": "distill", "objective.teacher": str(tmp_path / "teacher")}
    flags = {"dinov2": DINOV2, "distill": distill, "dinov3": DINOV3, "igpt": IGPT}[task]
    train_in_bf16("bf16", "zero2", flags)
    on_cpu = train(1, tiny_config(train_shards, tmp_path / "cpu", FLAGS | flags))
    assert column(tmp_path / "bf16", "loss") == pytest.approx(column(on_cpu, "loss"), rel=0.05)


@pytest.mark.parametrize(
    "flags",
    [
        {"model.block_attention": "neighbourhood,strided", "model.pool": "mean"},
        {"model.block_attention": "window", "model.pad_windows": True}
        | {"model.decomposed_positions": True},
    ],
    ids=["neighbourhood and strided", "vitdet"],
)
def test_attention_patterns_stay_close_to_the_cpus(flags, train_in_bf16, train_shards, tmp_path):
    flags = flags | {"model.window": 3, "model.patch_dropout": 0, "train.duration": 6}
    train_in_bf16("bf16", "zero2", flags)
    on_cpu = train(1, tiny_config(train_shards, tmp_path / "cpu", FLAGS | flags))
    for name, tolerance in ("loss", 0.05), ("grad_norm", 0.1):
        assert column(tmp_path / "bf16", name) == pytest.approx(column(on_cpu, name), rel=tolerance)


@pytest.mark.parametrize("head", ["linear", "setr_pup", "setr_mla", "eomt"])
def test_segmentation_gives_the_cpus_losses_and_scores(head, device, tmp_path):
    data = as_data(draw_scenes(tmp_path / "train", 8), draw_scenes(tmp_path / "val", 2))
    flags = SMALL | data | {"model.width": 64, "train.batch_size": 4, "train.duration": 3}
    flags |= HEADS[head]

    def config(name):
        return load_config([f"segment/{head}"], flags | {"output": str(tmp_path / name)})

    found = train(1, config("device"), accelerator=device)
    expected = train(1, config("cpu"))
    assert not [each for check in self_checks(found) for each in check["fallbacks"]]
    for name, tolerance in {"loss": 0.02, "val_loss": 0.03, "grad_norm": 0.15}.items():
        assert column(found, name) == pytest.approx(column(expected, name), rel=tolerance)


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_gives_the_cpus_losses_and_resumes_bit_for_bit(name, device, tmp_path):
    sets = (boxed_scenes.draw_boxed_scenes(tmp_path / str(n), n, empty=[0]) for n in (12, 3))
    flags = boxed_scenes.as_data(*sets) | {"model.width": 64, "train.duration": 3}
    flags |= {"train.deterministic": True, "eval.every": 3}

    def run(folder, stop_at=None, accelerator=device):
        own = {"output": str(tmp_path / folder), "train.stop_at": stop_at}
        return train(1, detector_config(name, flags | own), accelerator=accelerator)

    found, expected = run("device"), run("cpu", accelerator="cpu")
    assert not [each for check in self_checks(found) for each in check["fallbacks"]]
    for metric in "loss", "val_loss":
        assert column(found, metric) == pytest.approx(column(expected, metric), rel=0.05)
    run("broken", stop_at=1)
    assert_same_run(run("broken"), found)


@pytest.mark.parametrize(("recipe", "micro"), [("clip/b16", 4), ("siglip/b16", 12)])
def test_a_pair_gives_the_cpus_losses_and_resumes_bit_for_bit(recipe, micro, device, tmp_path):
    flags = on_bars(tmp_path) | {"model.width": 64, "text.width": 32, "train.duration": 3}
    flags |= {"train.deterministic": True, "train.micro_batch_size": micro, "model.drop_path": 0.3}

    def run(folder, stop_at=None, accelerator=device):
        own = {"output": str(tmp_path / folder), "train.stop_at": stop_at}
        return train(1, load_config([recipe], flags | own), accelerator=accelerator)

    found, expected = run("device"), run("cpu", accelerator="cpu")
    assert not [each for check in self_checks(found) for each in check["fallbacks"]]
    for metric in "loss", "val_loss":
        assert column(found, metric) == pytest.approx(column(expected, metric), rel=0.05)
    run("broken", stop_at=1)
    assert_same_run(run("broken"), found)


@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_lora_gives_the_cpus_losses_and_resumes_bit_for_bit(stage, device, train_shards, tmp_path):
    flags = {"model.lora_rank": 4, "from_scratch": True, "model.width": 64, "train.duration": 4}
    flags |= {"train.deterministic": True, "ds_config": shipped_with(stage, tmp_path)}
    flags |= {"optim.lora_lr_scale": 1}

    def run(folder, stop_at=None, accelerator=device):
        config = tiny_config(train_shards, tmp_path / folder, flags | {"train.stop_at": stop_at})
        return train(1, config, accelerator=accelerator)

    found, expected = run("device"), run("cpu", accelerator="cpu")
    assert not [each for check in self_checks(found) for each in check["fallbacks"]]
    assert column(found, "loss") == pytest.approx(column(expected, "loss"), rel=0.05)
    run("broken", stop_at=1)
    assert_same_run(run("broken"), found)


def test_the_devices_augmentation_gives_the_workers_pixels(device, train_shards):
    flags = FLAGS | {"augment.three_augment": True, "augment.color_jitter": 0.3}
    config = tiny_config(train_shards, flags=flags | {"model.image_size": 64})

    def images(on_device, place):
        batches = TrainBatches(training_set(config), config, BatchShard(0, 1, 12, 1), on_device)
        made = (batches[number] for number in range(8))
        finished = device_batches(made, config.data, torch.device(place), batches.stages, True)
        return 127.5 * torch.cat([batch.images.cpu() for batch in finished])

    errors = (images(True, device) - images(False, "cpu")).abs()
    assert errors.max() < 5
    assert (errors > 0.01).float().mean() < 0.02


def test_running_out_of_memory_says_what_to_change(train_in_bf16, device):
    greedy = at_step(1, lambda: torch.empty(2**50, dtype=torch.uint8, device=device))
    with pytest.raises(Failure, match=r"Out of memory on .*\n.*--train\.micro_batch_size"):
        train_in_bf16("run", "zero0", {"data.workers": 0}, greedy)


def test_the_doctor_finds_a_fused_kernel_on_the_device(device):
    report = json.loads(run_ranks(1, call, "doctor", "--json", accelerator=device)[0].out)
    (facts,) = report["ranks"]
    assert ("fused kernels" in report["self_check"]) == (device == "cuda")
    assert facts["on_gpu"] == ("nccl" in facts["versions"]) == (device == "cuda")
    assert facts["kernel"] in ("flash", "cudnn")


@pytest.mark.parametrize("seed", range(8))
def test_each_triton_kernel_gives_its_definitions_values(seed, device):
    assert_kernels_follow_their_definitions(seed, device)


def test_a_full_sized_block_compiles_once_and_has_the_eager_gradients(device):
    """The kept counts lie on both sides of the sizes at which the compiler changes kernels."""
    size = {"image_size": 224, "patch_size": 14, "width": 1280, "heads": 16}
    fields = {"drop_path": 0.5, "layer_scale": 0.5, "recompute": "cheap", "pool": "mean"}
    eager = small_model(**fields | (size if device == "cuda" else {}), depth=1).to(device)
    with torch.no_grad():
        for kernel in filter(lambda parameter: parameter.ndim == 2, eager.parameters()):
            kernel.normal_(std=0.02)
    compiled = copy.deepcopy(eager)
    compiled.compile_blocks()
    tune(compiled, Tuning(compiled=True, fused_kernels=True))
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()

    backend = None if device == "cuda" else "aot_eager_decomp_partition"
    batch = images(31, eager.config.image_size).to(device)
    for step in range(8):
        with torch.compiler.set_stance(force_backend=backend):
            results = [bf16_gradients(m, batch, RandomKey(0, step, 3)) for m in (compiled, eager)]
        for name, expected in results[1].items():
            assert (results[0][name] - expected).norm() < 0.05 * expected.norm(), name
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def bf16_gradients(model, batch, key):
    model.zero_grad()
    with torch.autocast(batch.device.type, torch.bfloat16):
        loss = model(batch, key).float().square().mean()
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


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


@pytest.mark.parametrize("ds_config", ["zero0", "zero1", "zero2"])
def test_nothing_waits_for_the_gpu_in_an_ordinary_step(ds_config, train_in_bf16, device):
    def watch_steps_5_to_7():
        waits = []

        def note(message, *_):
            if "called a synchronizing" in str(message):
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
    assert not [f"{frame.filename}:{frame.lineno}" for frame in waits[1:]]
