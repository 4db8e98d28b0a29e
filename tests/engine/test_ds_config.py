import json

import pytest

from vitscale import UserError
from vitscale.config import load_config
from vitscale.engine.ds_config import resolve_layout

MUON = {"type": "Muon", "params": {"muon_lr": 0.02, "adam_lr": 2e-3, "momentum": 0.95}}
AS_DEEPSPEEDS = {"optim.name": "muon", "optim.muon_scale": "original", "optim.muon_lr": 10}


@pytest.fixture
def layout(tmp_path):
    def resolve(content, flags=None, ranks=2, on_gpu=False):
        name = content
        if not isinstance(content, str):
            name = tmp_path / "ds.json"
            name.write_bytes(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )
        config = load_config(["demo"], {"ds_config": str(name)} | (flags or {}))
        return resolve_layout(config, ranks, on_gpu, warmup_steps=30, total_steps=300)

    return resolve


@pytest.mark.parametrize(
    ("name", "stage"),
    [("zero0", 0), ("zero1", 1), ("zero2", 2), ("zero3", 3), ("zero3_offload", 3)],
)
def test_shipped_configs_give_autocast_on_a_gpu_and_fp32_on_a_cpu(name, stage, layout):
    on_gpu, on_cpu = layout(name, on_gpu=True), layout(name)
    assert (on_gpu.stage, on_gpu.precision, on_cpu.precision) == (stage, "bf16 autocast", "fp32")
    assert on_gpu.deepspeed["torch_autocast"] == {
        "enabled": True,
        "dtype": "bfloat16",
        "lower_precision_safe_modules": [],
    }
    assert on_gpu.deepspeed["timers"] == {"throughput": {"enabled": False}}


def test_a_config_written_for_the_transformers_trainer(layout):
    auto = dict.fromkeys
    content = {
        "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
        "bf16": {"enabled": "auto"},
        "optimizer": {
            "type": "AdamW",
            "params": auto(["lr", "betas", "eps", "weight_decay"], "auto"),
        },
        "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": "auto"}},
        "zero_optimization": {"stage": 3, "sub_group_size": 1e9, "reduce_bucket_size": "auto"},
        "steps_per_print": 2000,
        **auto(["train_batch_size", "gradient_accumulation_steps", "gradient_clipping"], "auto"),
    }
    resolved = layout(content, on_gpu=True)
    assert (resolved.stage, resolved.precision) == (3, "bf16 autocast")
    assert 'auto"' not in json.dumps(resolved.deepspeed)


@pytest.mark.parametrize(
    ("content", "flags", "split"),
    [
        ({}, {}, (48, 1)),
        ({}, {"train.micro_batch_size": 3}, (3, 16)),
        ({"train_micro_batch_size_per_gpu": 8}, {}, (8, 6)),
        ({"gradient_accumulation_steps": 4}, {}, (12, 4)),
        ({"train_batch_size": 96, "gradient_clipping": 1}, {}, (48, 1)),
        (b'\xef\xbb\xbf{\r\n"optimizer": {"params": {"lr": 2e-3}}}\r\n', {}, (48, 1)),
    ],
)
def test_accumulation_is_derived(content, flags, split, layout):
    resolved = layout(content, flags)
    assert (resolved.micro_batch_size, resolved.accumulation) == split


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ({"train_batch_size": 64}, {}, "is 64 in .*ds.json, but train.batch_size gives 96"),
        ({"gradient_clipping": 0}, {}, "gradient_clipping is 0 .* optim.clip gives 1"),
        ({"optimizer": {"type": "Lamb"}}, {}, "optimizer.type is Lamb .* set optim.name to lamb"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, {}, "decoupled"),
        ({"optimizer": {"params": {"momentum": 0.9}}}, {}, "adamw has no momentum"),
        ({"optimizer": MUON}, {"optim.name": "muon"}, "optim.muon_scale to original"),
        ({"optimizer": MUON}, AS_DEEPSPEEDS | {"optim.muon_lr": 3}, "optim.lr times optim.muon_lr"),
        ({"optimizer": {"params": {"betas": [0.9, 0.95]}}}, {}, "optim.betas"),
        ({"optimizer": {"params": {"amsgrad": True}}}, {}, "optimizer.params.amsgrad"),
        ({"scheduler": {"type": "WarmupLR"}}, {}, "WarmupLR .* optim.schedule cosine"),
        ({"scheduler": {"params": {"warmup_num_steps": 5}}}, {}, "train.warmup gives 30"),
        ({"train_micro_batch_size_per_gpu": 8}, {"train.micro_batch_size": 4}, "is 8 .* gives 4"),
        ({"gradient_accumulation_steps": 2}, {"train.micro_batch_size": 4}, "is 2 .* gives 12"),
        ({"train_micro_batch_size_per_gpu": 5}, {}, "micro-batch of 5 .*ds.json.* doesn't divide"),
        ({"train_micro_batch_size_per_gpu": 0}, {}, "whole number above 0"),
        ({}, {"train.batch_size": 97}, "97 doesn't divide among 2 ranks"),
        ({"fp16": {"enabled": True}}, {}, "fp16.enabled .* diverge"),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, {}, "dtype .* diverge"),
        ({"torch_autocast": {"enable": True}}, {}, "Did you mean enabled"),
        ({"bf16": {"enabled": True}, "torch_autocast": {"enabled": True}}, {}, "both"),
        ({"bf16": {"enabled": True, "check_grad_overflow": False}}, {}, "check_grad_overflow"),
        ({"zero_optimisation": {}}, {}, "Did you mean zero_optimization"),
        ({"zero_optimization": {"stge": 2}}, {}, "zero_optimization.stge"),
        ({"zero_optimization": {"stage": 4}}, {}, "zero_optimization.stage"),
        ({"zero_optimization": True}, {}, "JSON object"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, {}, "stage 3"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, {}, "device .* refused"),
        ({"activation_checkpointing": {}}, {}, "--model.recompute"),
        (b'{"bf16": {},}', {}, "Can't read .* line 1"),
        (b'{"bf16": {}, "bf16": {}}', {}, "bf16 is given twice"),
        ("zero4", {}, "No DeepSpeed config zero4"),
    ],
)
def test_conflicts_and_mistakes_are_named(content, flags, message, layout):
    with pytest.raises(UserError, match=message):
        layout(content, flags)


def test_the_keys_of_deepspeeds_optimisers_mean_what_they_mean_there(layout):
    for params in {}, {"adam_w_mode": True, "torch_adam": True, "bias_correction": True}:
        assert layout({"optimizer": {"type": "Adam", "params": params}}) == layout({})
    assert layout({"optimizer": MUON}, AS_DEEPSPEEDS) == layout({}, AS_DEEPSPEEDS)


SAVED = """{
  "zero_optimization": {"stage": 2, "reduce_bucket_size": 50000000},
  "gradient_clipping": 1.0
}
"""


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + SAVED.replace("\n", "\r\n").encode(),
        SAVED.encode("utf-16"),
        SAVED.replace("50000000", "5e7").replace("1.0", "1000e-3").encode(),
        SAVED.replace(": 2", ': "2"').replace("  ", "\t").encode(),
        SAVED.replace("50000000", "null").encode(),
    ],
)
def test_a_config_as_people_save_it(saved, layout):
    assert layout(saved) == layout(SAVED.encode())


def test_null_is_the_same_as_leaving_a_key_out(layout):
    assert layout({"zero_optimization": {"stage": None}}) == layout({})


def test_one_attempt_names_every_conflict(layout):
    content = {
        "train_batch_size": 8,
        "optimizer": {"params": {"lr": 0.0007, "betas": [0.85, 0.99], "weight_decay": 0.002}},
        "scheduler": {"type": "WarmupLR"},
        "fp16": {"enabled": True},
        "zero_optimization": {"stge": 2},
        "steps_per_print": "often",
    }
    with pytest.raises(UserError) as refused:
        layout(content)
    assert {line.split()[0] for line in str(refused.value).splitlines()} == {
        *("train_batch_size", "scheduler.type", "fp16.enabled", "zero_optimization.stge"),
        *(f"optimizer.params.{key}" for key in ("lr", "betas", "weight_decay")),
        "steps_per_print",
    }


@pytest.mark.parametrize("never", [b'"inf"', b"Infinity"])
def test_accelerates_way_to_print_never(never, layout):
    assert layout(b'{"steps_per_print": %s}' % never) == layout({})
