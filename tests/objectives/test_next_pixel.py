"""iGPT, against transformers' ImageGPT and scikit-learn's k-means."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vitscale
from tests.support.commands import call, evaluate, refusal, succeed
from tests.support.models import save_small_model, small_model
from tests.support.ranks import run_ranks
from tests.support.runs import as_arguments, column, final_weights, shipped_with, train
from vitscale import UserError, load_model
from vitscale.config import load_config
from vitscale.data.sample import Batch
from vitscale.model import RandomKey
from vitscale.model.pixels import even_palette, fit_palette, nearest_colours
from vitscale.objectives import create_objective
from vitscale.objectives.spec import spec_of
from vitscale.weights.sources import shapes_of

SIZES = {"image_size": 6, "depth": 2, "width": 16, "heads": 2, "palette": 12}
TINY = {f"model.{name}": value for name, value in SIZES.items()}
IGPT = load_config(["igpt/s"], TINY).model.model_dump() | {"num_classes": 0, "recompute": "none"}


def photographs(count=3, size=(6, 6)):
    """Return PIL images, and the same as a model's input."""
    levels = np.random.default_rng(0).integers(0, 256, (count, *size, 3), np.uint8)
    pixels = torch.from_numpy(levels).permute(0, 3, 1, 2) / 127.5 - 1
    return list(map(Image.fromarray, levels)), pixels


def shifted(ids):
    return F.pad(ids[:, :-1], (1, 0), value=12)


def save_theirs(folder, kind="ImageGPTForCausalImageModeling", biases=True, **fields):
    import transformers

    sizes = {"vocab_size": 13, "n_positions": 36, "n_embd": 16, "n_layer": 3, "n_head": 2}
    torch.manual_seed(0)
    model = getattr(transformers, kind)(transformers.ImageGPTConfig(**sizes | fields)).eval()
    for name, parameter in model.named_parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (biases or "bias" not in name)
    clusters = (2 * torch.rand(12, 3) - 1).tolist()
    processor = transformers.ImageGPTImageProcessor(clusters, size={"height": 6, "width": 6})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor(photographs()[0], return_tensors="pt").input_ids


@pytest.mark.parametrize("biases", [False, True])
def test_transformers_imagegpt_loads_and_gives_its_logits_and_features(biases, tmp_path):
    theirs, ids = save_theirs(tmp_path, biases=biases)
    older = load_file(tmp_path / "model.safetensors")
    older["transformer.h.0.attn.bias"] = torch.ones(1, 1, 36, 36, dtype=torch.uint8).tril()
    save_file(older, tmp_path / "model.safetensors")
    ours, (pictures, pixels) = load_model(tmp_path), photographs()
    assert (ours.config.qkv_bias, ours.config.proj_bias) == (biases, biases)
    torch.testing.assert_close(ours.transform(pictures[0]), pixels[0])
    assert torch.equal(ours(pixels, output="colours"), ids)
    expected = theirs(shifted(ids), output_hidden_states=True)
    torch.testing.assert_close(ours(pixels, output="pixels"), expected.logits)
    middle = theirs.transformer.ln_f(expected.hidden_states[2]).mean(dim=1)
    torch.testing.assert_close(ours(pixels, output="features", block=1), middle)


def test_transformers_classifier_loads(tmp_path):
    theirs, ids = save_theirs(tmp_path, "ImageGPTForImageClassification", num_labels=4)
    torch.testing.assert_close(load_model(tmp_path)(photographs()[1]), theirs(ids).logits)


@pytest.mark.parametrize(
    ("fields", "processor", "message"),
    [
        ({"scale_attn_by_inverse_layer_idx": True}, {}, "another scale"),
        ({}, {"clusters": None}, "has no palette"),
        ({}, {"size": 8}, "36 positions, but a processor for 8x8 px"),
        ({}, {"do_normalize": False}, "doesn't run from -1 to 1"),
    ],
)
def test_an_imagegpt_that_would_compute_otherwise_is_refused(fields, processor, message, tmp_path):
    save_theirs(tmp_path, **fields)
    file = tmp_path / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | processor))
    with pytest.raises(UserError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize("size", [(6, 6), (4, 7)])
def test_an_export_gives_the_same_logits_in_transformers(size, tmp_path):
    from transformers import AutoImageProcessor, ImageGPTForCausalImageModeling

    fields, out = IGPT | {"image_size": size}, tmp_path / "out"
    ours = save_small_model(tmp_path / "ours", None, {"center_crop": 1.0}, **fields)
    succeed("export", tmp_path / "ours", out, "--format", "transformers")
    theirs, report = ImageGPTForCausalImageModeling.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    pictures, pixels = photographs(size=size)
    ids = AutoImageProcessor.from_pretrained(out)(pictures, return_tensors="pt").input_ids
    expected = ours(pixels, output="pixels")
    torch.testing.assert_close(theirs(shifted(ids)).logits, expected)
    torch.testing.assert_close(load_model(out).state_dict(), ours.state_dict(), rtol=0, atol=0)

    pictures[0].save(tmp_path / "photo.png")
    code = (out / "README.md").read_text().split("```python")[1].split("```")[0]
    code = code.replace("FOLDER", str(out)).replace("photo.jpg", str(tmp_path / "photo.png"))
    exec(code, names := {})
    torch.testing.assert_close(names["outputs"].logits, expected[:1])


@pytest.mark.parametrize(
    ("fields", "library", "message"),
    [
        ({}, "timm", "can't express model.causal"),
        ({"block_attention": "axial"}, "transformers", "can't express model.block_attention"),
        ({"positions": "rope"}, "transformers", "can't express model.positions rope"),
        ({"pixel_head": False, "num_classes": 3}, "transformers", "Add --headless"),
        ({"pixel_head": False, "causal": False}, "timm", "has a model.palette"),
    ],
)
def test_an_export_that_would_compute_otherwise_is_refused(fields, library, message, tmp_path):
    save_small_model(tmp_path / "ours", None, **IGPT | fields)
    assert message in refusal("export", tmp_path / "ours", tmp_path / "out", "--format", library)


def test_the_recipes_have_the_published_sizes():
    for name, millions in ("s", 77), ("m", 455), ("l", 1362):
        shapes = shapes_of(load_config([f"igpt/{name}"], {"model.num_classes": 0}).model)
        assert round(sum(shape.numel() for shape in shapes.values()) / 1e6) == millions


def test_the_loss_is_in_nats_over_all_pixels(tmp_path):
    theirs, ids = save_theirs(tmp_path)
    config = load_config(["igpt/s"], TINY | {"model.num_classes": 0})
    objective, batch = create_objective(config), Batch([photographs()[1]], torch.zeros(3), 3)
    untrained = objective(batch, RandomKey(0, 0, 0)).losses
    assert untrained.tolist() == pytest.approx([math.log(12)] * 3)
    objective.model = load_model(tmp_path)
    odds = theirs(shifted(ids)).logits.softmax(dim=2).gather(2, ids[..., None])
    losses = objective(batch, RandomKey(0, 0, 0)).losses
    torch.testing.assert_close(losses, -odds.log().sum(dim=(1, 2)) / 36)


VARIANTS = [
    {},
    {"block_attention": "axial", "positions": "rope"},
    {"block_attention": "neighbourhood,strided", "window": 3, "pre_norm": True},
]


@pytest.mark.parametrize("fields", VARIANTS)
def test_no_pixel_is_predicted_from_itself_or_a_later_one(fields):
    model, pixels = small_model(**IGPT | fields), photographs(1)[1]
    changed = pixels.clone()
    changed.flatten(2)[:, :, 20:] *= -1
    before, after = (model(each, output="pixels")[0] for each in (pixels, changed))
    assert torch.equal(before[:21], after[:21])
    assert not torch.allclose(before[21], after[21])


@pytest.mark.parametrize("fields", VARIANTS)
def test_a_completion_draws_each_pixel_from_the_whole_models_odds(fields):
    model, pixels, key = small_model(**IGPT | fields).eval(), photographs()[1], RandomKey(0, 1, 0)
    model.pixel_head.weight.data *= 10
    model.palette.data = (127.5 * (even_palette(12) + 1)).round() / 127.5 - 1
    completed = model(pixels, key, output="completed")
    drawn = model(completed, output="colours")
    assert torch.equal(drawn[:, :18], model(pixels, output="colours")[:, :18])
    cumulative = model(completed, output="pixels").softmax(dim=2).cumsum(dim=2)
    draws = key.rand("completions", drawn.shape, drawn.device)
    assert torch.equal(drawn[:, 18:], torch.searchsorted(cumulative, draws[..., None])[:, 18:, 0])


@settings(max_examples=15)
@given(st.integers(2, 70), st.integers(1, 300), st.sampled_from([2, 6, 256]))
def test_a_palette_has_distinct_colours_and_the_same_tokens_in_bf16(count, pixels, levels):
    values = np.random.default_rng(pixels).integers(0, levels, (pixels, 3))
    values = torch.from_numpy(values * (255 // (levels - 1))).byte()
    palette = fit_palette(values, count)
    assert len(palette.unique(dim=0)) == len(palette) == count
    image = (values / 127.5 - 1).T[None, :, None]
    colours = nearest_colours(image, palette)[0]
    distances = torch.cdist(image[0, :, 0].T.double(), palette.double())
    torch.testing.assert_close(distances[range(pixels), colours], distances.amin(dim=1))
    assert torch.equal(nearest_colours(image.bfloat16(), palette.bfloat16())[0], colours)
    if len(values.unique(dim=0)) <= count:  # Nothing is lost.
        assert torch.equal((127.5 * (palette[colours] + 1)).round().byte(), values)


def test_the_palette_fits_a_photograph_as_well_as_scikit_learns():
    from sklearn.cluster import KMeans
    from sklearn.datasets import load_sample_image

    values = torch.tensor(load_sample_image("china.jpg")[::6, ::6]).flatten(0, 1)
    points = values.double() / 127.5 - 1
    ours = torch.cdist(points, fit_palette(values, 64).double()).amin(dim=1).square().sum()
    assert ours < 1.08 * KMeans(64, n_init=1, random_state=0).fit(points.numpy()).inertia_


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model.causal": False, "model.pixel_head": False}, "It needs model.causal"),
        ({"model.start_token": False}, "would see its answer"),
        ({"model.patch_size": 2}, "Set patch_size to 1"),
        ({"data.mean": "0.4,0.4,0.4"}, "Set data.mean and data.std"),
        ({"model.patch_dropout": 0.5}, "model.causal needs all patches"),
        ({"eval.block": 24}, "the model has 24 blocks"),
    ],
)
def test_settings_that_would_spoil_the_prediction_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        spec_of(load_config(["igpt/s"], flags))


def test_a_run_is_scored_probed_inspected_and_fine_tuned(train_shards, few_val_shards, tmp_path):
    flags = {"data.train": str(train_shards), "data.val": str(few_val_shards), "data.workers": 0}
    flags |= {"train.batch_size": 12, "train.duration": 4, "train.warmup": 1, "log.every": 1}
    own = {"eval.every": 2, "eval.knn": 3, "eval.block": 0, "output": str(tmp_path / "run")}
    own |= {"ds_config": shipped_with("zero3", tmp_path), "model.freeze": 1, "from_scratch": True}
    run = train(1, load_config(["igpt/s"], TINY | flags | own))
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [(e.step, e.width) for e in board.Images("completions")] == [(2, 8 * 20), (4, 8 * 20)]
    palette = final_weights(run)["palette"]
    assert not torch.equal(palette, even_palette(12))
    scored = evaluate(1, "--init", run, "--data.val", few_val_shards)
    assert scored["val_loss"] == pytest.approx(column(run, "val_loss")[-1])
    assert scored["val_loss"] < math.log(12)

    files = {}
    for name, data, block in ("bank", train_shards, 0), ("val", few_val_shards, 0):
        files[name] = tmp_path / f"{name}.safetensors"
        succeed("embed", run, data, "--output", files[name], "--eval.block", block)
    assert vitscale.knn(*files.values(), k=3)["top1"] == pytest.approx(
        column(run, "val_knn_top1")[-1]
    )
    vitscale.embed(run, few_val_shards, last := tmp_path / "last.safetensors")
    assert not torch.allclose(load_file(last)["features"], load_file(files["val"])["features"])
    assert "from different blocks" in refusal("probe", files["bank"], last)
    words = "fewshot", "--init", run, "--fewshot.shots", 1, "--eval.block", 0, "--features"
    data = as_arguments({name: value for name, value in flags.items() if "data." in name})
    assert run_ranks(1, call, *words, tmp_path / "few.safetensors", *data)[0].status == 0
    torch.testing.assert_close(
        load_file(tmp_path / "few.safetensors")["val_features"], load_file(files["val"])["features"]
    )

    photographs()[0][0].save(tmp_path / "photo.png")
    succeed("inspect", run, tmp_path / "photo.png", "--output", tmp_path / "figures")
    assert (tmp_path / "figures" / "rollout.png").exists()

    tuning = flags | {"init": run, "output": tmp_path / "tuned", "recipe": "finetune"}
    status, out, err = run_ranks(1, call, "finetune", *as_arguments(tuning))[0]
    assert (status, "dropped  pixel_head.weight" in out) == (0, True), err
    tuned = load_model(tmp_path / "tuned")
    assert (tuned.config.classes, tuned.config.causal) == (7, True)
    assert torch.equal(tuned.palette, palette)
    assert tuned.head.weight.any()
    succeed(
        "export", tmp_path / "tuned", tmp_path / "out", "--format", "transformers", "--headless"
    )
    pixels = photographs()[1]
    torch.testing.assert_close(
        load_model(tmp_path / "out")(pixels), tuned(pixels, output="features")
    )
