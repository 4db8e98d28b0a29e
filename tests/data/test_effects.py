"""The device's augmentation, against Pillow's and against the pixels of a released version."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from torchvision.transforms.functional import adjust_hue

from tests.support.marks import slow
from tests.support.runs import tiny_config
from tests.support.shards import training_set
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.pipeline.device import device_batches
from vitscale.data.pipeline.effects import Effects, Stages, apply_effects, split_draws
from vitscale.data.pipeline.photometric import Photometric, apply_draws, turn_hue
from vitscale.data.pipeline.views import Augmentation, Order, crops_of

RELEASED = Path(__file__).parents[1] / "released" / "a84cd1c"
CPU = torch.device("cpu")
DEIT = {"three_augment": True, "color_jitter": 0.3}
EVERYTHING = DEIT | {"rand_augment": "rand-m9-n3-p0.9-mstd0.5", "erase": 0.5}


def in_workers_and_on_the_device(encoded, fields, seeds, size="48x64", interpolation="bicubic"):
    flags = {f"augment.{name}": value for name, value in fields.items()}
    flags |= {"model.image_size": size, "data.interpolation": interpolation}
    config = tiny_config("unused", flags=flags | {"data.mean": "0.2,0.4,0.6"})
    size = config.model.input_size
    augment = Augmentation(config.augment, config.data, size)
    views = crops_of(encoded, [Order(augment, seed) for seed in seeds])
    here, there = zip(*(split_draws(view.draws) for view in views), strict=True)
    begun = [apply_draws(view.pixels.copy(), d) for view, d in zip(views, here, strict=True)]
    effects = Effects.of(there, size, bool(config.augment.erase))
    finished = apply_effects(
        torch.from_numpy(np.stack(begun)), effects, Stages.of(config.augment, config.data)
    )
    in_workers = [apply_draws(view.pixels, view.draws) for view in views]
    return np.stack(in_workers), finished.numpy(), there


def assert_equal_but_for_rounding(actual, expected, most=4):
    """One level off in a stage can grow in those after it."""
    errors = np.abs(actual.astype(int) - expected)
    assert errors.max() <= most
    assert (errors > 0).mean() < 0.005


@pytest.mark.parametrize("fields", [{"three_augment": True}, {"color_jitter": 0.9}, {"erase": 0.7}])
def test_each_stage_gives_pillows_pixels(fields, photograph):
    expected, actual, _ = in_workers_and_on_the_device(photograph.read_bytes(), fields, range(90))
    assert_equal_but_for_rounding(actual, expected, most=1)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_rand_augments_warps_give_timms_pixels(interpolation, photograph):
    fields, encoded = {"rand_augment": "rand-m9-p1.0-mstd2"}, photograph.read_bytes()
    *pixels, drawn = in_workers_and_on_the_device(
        encoded, fields, range(150), "48x64", interpolation
    )
    assert len({operation.name for draws in drawn for operation in draws.operations}) == 5
    assert max(len(draws.operations) for draws in drawn) == 2
    assert_equal_but_for_rounding(*pixels, most=2)


@given(st.integers(0, 2**64), st.sampled_from(["4", "4x12", "24x8", "20"]))
def test_all_stages_together_at_any_size(photograph, seed, size):
    seeds = [seed + number for number in range(6)]
    *pixels, _ = in_workers_and_on_the_device(photograph.read_bytes(), EVERYTHING, seeds, size)
    assert np.abs(pixels[0].astype(int) - pixels[1]).max() <= 4


@pytest.mark.parametrize(
    ("on_device", "compiles"), [(False, False), (True, False), slow(True, True)]
)
def test_the_batches_are_those_of_a84cd1c(on_device, compiles):
    """Its loader made batches.safetensors from these settings: one rank's first 3 batches."""
    stored = load_file(RELEASED / "batches.safetensors")
    cases = json.loads((RELEASED / "batches.json").read_text())
    for name in ["everything"] if compiles else cases:
        config = tiny_config(RELEASED / "shards", flags=cases[name])
        batches = TrainBatches(training_set(config), config, BatchShard(0, 1, 12, 1), on_device)
        made = (batches[number] for number in range(3))
        finished = device_batches(made, config.data, CPU, batches.stages, compiles)
        pixels = torch.cat([127.5 * (batch.images + 1) for batch in finished]).round().numpy()
        assert_equal_but_for_rounding(pixels, stored[name], most=4 * on_device)


DINO = {"color_jitter": 0.4, "saturation_jitter": 0.2, "hue_jitter": 0.1, "jitter_probability": 0.8}
DINO |= {"grey": 0.2, "blur": 0.5, "solarise": 0.2}


def test_dinos_distortions_are_the_same_in_workers_and_on_the_device(photograph):
    here, there, _ = in_workers_and_on_the_device(photograph.read_bytes(), DINO, range(64))
    differences = np.abs(here.astype(int) - there)
    assert (differences > 2).mean() < 1e-3


def test_they_have_their_probabilities_and_torchvisions_hue():
    config = tiny_config("unused", flags={f"augment.{name}": value for name, value in DINO.items()})
    drawer = Photometric(config.augment, config.data, (16, 16))
    draws = [drawer.draw(random.Random(seed)) for seed in range(3000)]
    found = np.mean([[bool(part) for part in (d.jitter, *d.distortion)] for d in draws], axis=0)
    assert found == pytest.approx([0.8, 0.8, 0.2, 0.5, 0.2], abs=0.03)
    for name, most in ("Color", 1.2), ("Contrast", 1.4):
        assert max(dict(d.jitter).get(name, 0) for d in draws) == pytest.approx(most, abs=0.01)

    pixels = torch.randint(
        256, (40, 40, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    for turns in -0.5, -0.07, 0, 0.3:
        expected = 255 * adjust_hue(pixels.permute(2, 0, 1) / 255, turns).permute(1, 2, 0)
        assert (turn_hue(pixels, torch.tensor(turns)) - expected).abs().max() < 0.51
