"""The planner's bytes, against the tensors that the product really holds."""

from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.support.marks import slow
from tests.support.models import saved_activations
from tests.support.runs import shipped_with
from vitscale.config import load_config
from vitscale.data.sample import Batch
from vitscale.model import RandomKey
from vitscale.model.network import compile_blocks, networks_linears
from vitscale.objectives import create_objective
from vitscale.objectives.spec import spec_of
from vitscale.planning.memory import activation_bytes, predict_memory
from vitscale.planning.workload import Workload

SECTIONS = {"fp32": {}, "autocast": {"torch_autocast": {"enabled": True}}}
SECTIONS["autocast, fp32 Linears"] = SECTIONS["autocast"] | {"zero_optimization": {"stage": 0}}
SECTIONS["bf16"] = {"bf16": {"enabled": True}}


def predicted_and_saved(fields, precision, folder, compiled=False, mode=None):
    flags = {name if "." in name else f"model.{name}": value for name, value in fields.items()}
    flags |= {"train.batch_size": 16, "train.compile": compiled}
    flags["ds_config"] = shipped_with("zero2", folder, **SECTIONS[precision])
    config = load_config([], flags, demo=False)
    config = config if spec_of(config).needs_labels else config.with_model(num_classes=0)
    dtype, size = torch.bfloat16 if precision == "bf16" else None, config.model.image_size

    workload = Workload.of(config, 1, on_gpu=False)
    with mode or nullcontext():
        saved = really_saved(config, workload, dtype, size)
    return activation_bytes(workload), saved


def really_saved(config, workload, dtype, size):
    """Measure what the whole model saves, with every block, at the real batch size."""
    compiled, autocasts = workload.layout.compiles, workload.layout.precision == "bf16 autocast"
    torch.set_default_dtype(dtype or torch.float32)
    try:
        model = create_objective(config)
    finally:
        torch.set_default_dtype(torch.float32)
    for linear in networks_linears(model):
        for name, weight in linear.named_parameters() if workload.layout.has_bf16_linears else ():
            setattr(linear, name, torch.nn.Parameter(weight.bfloat16(), weight.requires_grad))
    if compiled:
        compile_blocks(model)
    with torch.autocast("cpu", enabled=autocasts):
        batch = Batch([torch.zeros(16, 3, size, size)], torch.zeros(16, dtype=torch.long), 16)
        tensors = saved_activations(model, batch, RandomKey(0, 0, 0))
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


DEIT = {"drop_path": 0.5, "layer_scale": 1e-4}


@pytest.mark.parametrize(
    ("precision", "fields"),
    [
        # The planner traces equal blocks once, so the cases differ in kind and seldom in size.
        ("autocast", {"name": "H/14", "recompute": "none"}),
        ("autocast", {"name": "B/16", "recompute": "mlp", "recompute_blocks": 5}),
        ("autocast", {"name": "B/16", "recompute": "none", "freeze": 8}),
        ("bf16", {"name": "B/16", "recompute": "full", **DEIT}),
        ("autocast", {"name": "B/16", "recompute": "none", "dropout": 0.1, "qk_norm": True}),
        ("autocast", {"name": "B/16", "recompute": "cheap", "patch_dropout": 0.5, "pool": "mean"}),
        ("autocast", {"name": "B/16", "positions": "relative", "objective.name": "masked_patch"}),
        ("autocast", {"name": "B/16", "recompute": "mlp", "objective.name": "mae"}),
        ("autocast", {"name": "R50+B/16", "recompute": "cheap"}),
        ("fp32", {"name": "R50x1", "recompute": "none", "freeze": 1}),
        ("fp32", {"name": "R50x1", "recompute": "full"}),
        ("autocast", {"name": "vit_small_plus_patch16_dinov3_qkvb", "patch_dropout": 0.5, **DEIT}),
        ("bf16", {"name": "vit_base_patch16_siglip_224", "recompute": "mlp"}),
        ("autocast, fp32 Linears", {"name": "vit_base_patch16_clip_quickgelu_224", **DEIT}),
        ("fp32", {"name": "B/16", "recompute": "none", "attention": "math"}),
        ("fp32", {"name": "B/16", "recompute": "cheap", **DEIT, "drop_path_by_depth": "linear"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_activations_of_full_sized_models(precision, fields, tmp_path):
    fake = FakeTensorMode(allow_non_fake_inputs=True)  # real shapes and types, but no arithmetic
    fields = {"recompute": "none"} | fields
    predicted, saved = predicted_and_saved(fields, precision, tmp_path, mode=fake)
    assert predicted == pytest.approx(saved, rel=0.05)


@pytest.mark.parametrize(
    "fields",
    [
        {"recompute": "none"},
        {"recompute": "cheap", **DEIT},
        slow({"recompute": "mlp"}),
        slow({"recompute": "none", "drop_path": 0.75}),
        slow({"recompute": "none", "positions": "rope", "mlp": "swiglu"}),
        slow({"recompute": "cheap", "gelu": "quick"}),
    ],
    ids=str,
)
def test_activations_that_the_compiler_chooses_to_keep(fields, tmp_path):
    torch.compiler.reset()
    small = {"name": "B/2", "image_size": 12, "width": 64, "heads": 1, "depth": 4, "pool": "mean"}
    with torch.compiler.set_stance(force_backend="aot_eager_decomp_partition"):
        fields = small | fields | {"num_classes": 5}
        predicted, saved = predicted_and_saved(fields, "autocast", tmp_path, compiled=True)
    assert predicted == pytest.approx(saved, rel=0.05)


def test_a_frozen_backbone_counts_with_its_copy_for_checkpoints():
    config = load_config([], {"model.name": "Ti/16", "model.freeze": "all"}, demo=False)
    workload = Workload.of(config, 2, on_gpu=True)
    model = create_objective(config).model
    copied = sum(p.nbytes for p in model.parameters() if not p.requires_grad)
    of_the_head = 12 * sum(p.numel() for p in model.head.parameters())
    assert predict_memory(workload).optimizer == (copied + of_the_head) // 2
