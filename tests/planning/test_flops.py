import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.models import images, small_model
from vitscale.config import Config, ModelConfig, load_config
from vitscale.data.sample import Batch
from vitscale.model import RandomKey
from vitscale.objectives import create_objective
from vitscale.objectives.spec import spec_of
from vitscale.planning.hardware import bf16_peak
from vitscale.planning.trace import run_flops, trace_of


def nominal_flops(model):
    """The papers count every token in the last block, and a gradient for the pixels."""
    pixels = 2 * 3 * 224**2 * model.width
    return run_flops(Config(model=model).with_model(pool="mean", class_token=True)) + pixels


@pytest.mark.parametrize(
    ("name", "gflop", "digits"),
    [
        ("S/16", 27.6, 1),
        ("B/16", 105.4, 1),
        ("L/16", 369.3, 1),
        ("H/14", 1003.8, 1),
        ("g/14", 1602, 0),
        ("G/14", 2902, 0),
    ],
)
def test_flops_for_one_image(name, gflop, digits):
    assert round(nominal_flops(ModelConfig(name=name)) / 1e9, digits) == gflop


@pytest.mark.parametrize(
    ("name", "epochs", "exaflops"), [("B/16", 7, 224), ("L/16", 7, 783), ("H/14", 14, 4262)]
)
def test_the_papers_table_6(name, epochs, exaflops):
    total = nominal_flops(ModelConfig(name=name)) * 303e6 * epochs
    assert total / 1e18 == pytest.approx(exaflops, rel=0.003)


@pytest.mark.parametrize(
    "fields",
    [
        *({}, {"pool": "mean", "pre_logits": True}, {"drop_path": 0.75}, {"patch_dropout": 0.4}),
        *({"freeze": 1}, {"freeze": "all"}),
        {
            "positions": "rope",
            "mlp": "swiglu",
            "registers": 2,
            "patch_dropout": 0.4,
            "drop_path": 0.5,
        },
    ],
    ids=str,
)
def test_executed_flops_are_what_torch_counts(fields):
    model = small_model(attention="math", **fields)
    with FlopCounterMode(display=False) as counter:
        model(images(8)).sum().backward()
    assert counter.get_total_flops() == 8 * run_flops(Config(model=model.config))


def test_peaks_by_the_names_that_cuda_reports():
    assert bf16_peak("NVIDIA H100 80GB HBM3") == 989e12
    assert bf16_peak("NVIDIA A100-SXM4-40GB") == 312e12
    assert bf16_peak("NVIDIA H100 PCIe") == 756e12
    assert bf16_peak("NVIDIA A10") is bf16_peak("NVIDIA RTX A1000") is None


@pytest.mark.parametrize(
    "flags",
    [
        {"objective.name": "mae", "objective.decoder_width": 16},
        {"objective.name": "masked_patch", "model.positions": "relative"},
        {"objective.name": "masked_patch", "model.registers": 3, "model.pre_norm": True},
        {"model.resnet_stages": "2,1", "model.positions": "2d"},
        {"model.name": "R26x1", "model.image_size": "30x50"},
        {"model.name": "R26x1", "model.freeze": 0},
    ],
    ids=str,
)
def test_the_flops_and_parameters_of_objectives_and_resnets(flags):
    config = load_config([], flags | ({} if "model.name" in flags else {"model.attention": "math"}))
    config = config.with_model(num_classes=5 * spec_of(config).needs_labels)
    objective = create_objective(config)
    batch = Batch([torch.rand(2, 3, *config.model.input_size)], torch.zeros(2).long(), 2)
    with FlopCounterMode(display=False) as counter:
        objective(batch, RandomKey(0, 0, 0)).losses.sum().backward()
    assert counter.get_total_flops() == pytest.approx(2 * run_flops(config))
    assert trace_of(config).parameters == sum(p.numel() for p in objective.parameters())
    assert trace_of(config).trained == sum(
        p.numel() * p.requires_grad for p in objective.parameters()
    )
