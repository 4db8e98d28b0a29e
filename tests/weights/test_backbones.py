"""Tests DINOv2, DINOv3, CLIP and SigLIP on their way from transformers and timm, and back."""

import json

import pytest
import timm
import torch
import transformers
import yaml
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.torch import load_file, save_file

import vitscale
from tests.support.backbones import BACKBONES, CLASSIFIERS, pooler_output, save_backbone, save_timm
from tests.support.commands import call, refusal, succeed
from tests.support.models import images, save_small_model
from vitscale import load_model

LIBRARIES = ["timm", "transformers"]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def exported(library, source, folder, pixels):
    """Export and load in `library`, with no tensor left over. Return the output and the model."""
    succeed("export", source, folder, "--format", library)
    if library == "timm":
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        return model(pixels), model
    config, has_text = (ours := load_model(folder)).config, bool(ours.text)
    auto, output_name = transformers.AutoModel, "pooler_output"
    if config.classes:
        auto, output_name = transformers.AutoModelForImageClassification, "logits"
    elif config.projection and not has_text:
        auto, output_name = transformers.CLIPVisionModelWithProjection, "image_embeds"
    model, loading = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    if has_text:
        return model.get_image_features(pixels).pooler_output, model
    return model(pixel_values=pixels)[output_name], model


@pytest.mark.parametrize("as_saved", [True, False], ids=["names on disk", "names in memory"])
@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_gives_transformers_pooler_output(name, as_saved, tmp_path):
    peer = save_backbone(tmp_path, name, save_original_format=as_saved)
    ours = load_model(tmp_path)
    pixels = images(3, ours.config.image_size)
    assert_close(ours(pixels), pooler_output(peer, pixels))
    assert ours.card.family == name.split()[0]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_round_trips_through_both_libraries(name, library, photograph, tmp_path):
    peer, ours = save_backbone(tmp_path / "in", name), load_model(tmp_path / "in")
    pixels = images(3, ours.config.image_size)
    output, model = exported(library, tmp_path / "in", tmp_path / "out", pixels)
    projection = getattr(peer, "visual_projection", torch.nn.Identity())
    assert_close(output, projection(pooler_output(peer, pixels)))
    assert_close(load_model(tmp_path / "out")(pixels, output="embedding"), output)
    assert load_model(tmp_path / "out").card.preprocessing == ours.card.preprocessing
    if library == "transformers":
        assert type(model).__name__[:6] == type(peer).__name__[:6]
        assert "Timm" not in type(model).__name__
        processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out")
        processed = processor(image := Image.open(photograph), return_tensors="pt").pixel_values
        assert_close(processed[0], ours.transform(image))


@pytest.mark.parametrize("name", ["dinov2", "dinov3", "clip", "siglip"])
def test_a_backbone_keeps_its_preprocessing(name, photograph, tmp_path):
    save_backbone(tmp_path, name)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    expected = processor(image := Image.open(photograph), return_tensors="pt").pixel_values[0]
    # transformers resizes with torchvision, which rounds differently from Pillow.
    torch.testing.assert_close(load_model(tmp_path).transform(image), expected, atol=0.04, rtol=0)


def test_embed_gives_what_clips_text_is_compared_with(photograph, tmp_path):
    peer = save_backbone(tmp_path / "clip", "clip projected")
    pixels = load_model(tmp_path / "clip").transform(Image.open(photograph))[None]
    for flags, expected in [
        ((), peer(pixels).image_embeds),
        (("--model.projection", "null", "--overwrite"), pooler_output(peer, pixels)),
    ]:
        succeed("embed", tmp_path / "clip", photograph.parent, "--output", tmp_path / "f", *flags)
        assert_close(load_file(tmp_path / "f")["features"], expected)


@pytest.mark.parametrize("name", ["clip", "siglip", "vit"])
def test_a_model_that_was_tuned_at_its_processors_size_runs_at_it(name, tmp_path):
    peer, pixels = save_backbone(tmp_path / "in", name, side=32), images(3, 32)
    expected = peer(pixel_values=pixels, interpolate_pos_encoding=True).pooler_output
    assert load_model(tmp_path / "in").config.input_size == (32, 32)
    assert_close(load_model(tmp_path / "in")(pixels), expected)
    assert_close(exported("transformers", tmp_path / "in", tmp_path / "out", pixels)[0], expected)


def test_an_export_without_a_head_has_no_random_pooler(tmp_path):
    ours = save_small_model(tmp_path / "in", None, num_classes=0)
    output, _ = exported("transformers", tmp_path / "in", tmp_path / "out", images())
    assert_close(output, ours(images()))
    assert_close(load_model(tmp_path / "out")(images()), output)


@pytest.mark.parametrize("name", ["dinov2", "clip"])
def test_a_processor_of_another_family_keeps_its_own_defaults(name, tmp_path):
    save_backbone(tmp_path, name)
    transformers.ViTImageProcessorPil(size=20).save_pretrained(tmp_path)
    found = load_model(tmp_path).card.preprocessing
    assert (found.center_crop, found.resize, found.mean) == (1, "squash", (0.5,) * 3)


def test_a_whole_models_processor_and_an_old_one_are_read(tmp_path):
    save_backbone(tmp_path, "clip whole")
    (file := tmp_path / "preprocessor_config.json").unlink()
    assert load_model(tmp_path).card.preprocessing.mean[0] == 0.48145466
    old = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 25, "crop_size": 20}
    file.write_text(json.dumps(old))
    found = load_model(tmp_path).card.preprocessing
    assert (found.resize, found.center_crop) == ("crop", 0.8)
    file.unlink()
    nested = {"image_processor": old | {"image_mean": [0.1, 0.2, 0.3]}}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    assert load_model(tmp_path).card.preprocessing.mean == (0.1, 0.2, 0.3)


@pytest.mark.parametrize(
    ("name", "rule"),
    [("dinov2", "without antialiasing"), ("dinov2 registers", "with antialiasing"), ("dinov3", "")],
)
def test_dino_runs_at_its_processors_size_and_any_other_as_in_transformers(name, rule, tmp_path):
    peer = save_backbone(tmp_path / "in", name, side=12)
    ours, native = load_model(tmp_path / "in"), load_model(tmp_path / "in", image_size=20)
    assert (ours.config.image_size, native.config.image_size) == (12, 20)
    assert_close(ours(images(2, 12)), pooler_output(peer, images(2, 12)))
    for size in (20, 20), (12, 32):
        assert_close(native(pixels := torch.randn(2, 3, *size)), pooler_output(peer, pixels))
    with torch.enable_grad():  # With gradients, the positions are resized by matmuls.
        assert_close(native(pixels), pooler_output(peer, pixels))
    assert rule in succeed("export", tmp_path / "in", tmp_path / "out", "--format", "timm")


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_transformers_classifiers_keep_their_own_pooling(name, tmp_path):
    expected = save_backbone(tmp_path / "in", name)(pixel_values=images()).logits
    assert_close(load_model(tmp_path / "in")(images()), expected)
    assert load_model(tmp_path / "in").card.class_names == list("abcde")
    assert_close(exported("transformers", tmp_path / "in", tmp_path / "hf", images())[0], expected)
    if name.startswith("dinov2"):
        words = "export", tmp_path / "in", tmp_path / "timm", "--format", "timm"
        assert "timm has no pooling that joins the class token to the mean" in refusal(*words)
        succeed(*words, "--headless")
        with pytest.raises(vitscale.UserError, match="another width"):
            load_model(tmp_path / "in", pool="token")


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", ["dinov2", "dinov2 registers", "dinov3", "clip", "siglip"])
def test_a_backbone_with_a_head_exports_the_same_logits(name, library, tmp_path):
    save_backbone(tmp_path / "in", name)
    ours = load_model(tmp_path / "in", num_classes=5)
    torch.nn.init.normal_(ours.head.weight)
    vitscale.save_model(ours, tmp_path / "tuned")
    logits, model = exported(library, tmp_path / "tuned", tmp_path / "out", images())
    assert_close(logits, ours(images()))
    back = load_model(tmp_path / "out")
    assert_close(back(images()), logits)
    assert back.config.pool == ours.config.pool
    if library == "transformers":
        assert type(model).__name__.startswith("Dinov2" if "dinov2" in name else "TimmWrapper")


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("vit_small_patch14_dinov2", {}),
        ("vit_giant_patch14_reg4_dinov2", {}),
        ("vit_base_patch16_224", {"reg_tokens": 2, "qkv_bias": False, "proj_bias": False}),
        ("vit_base_patch16_224", {"reg_tokens": 2, "class_token": False, "global_pool": "avg"}),
        ("vit_base_patch16_224", {"pos_embed": "none", "final_norm": False}),
        ("vit_small_patch16_dinov3", {}),
        ("vit_small_plus_patch16_dinov3_qkvb", {"global_pool": "token", "img_size": (12, 20)}),
        ("vit_7b_patch16_dinov3", {"use_fc_norm": True}),
        ("vit_base_patch16_clip_224", {}),
        ("vit_base_patch16_clip_quickgelu_224", {}),
        ("vit_base_patch16_siglip_224", {}),
        ("vit_so400m_patch14_siglip_384", {"img_size": 22, "act_layer": "gelu_tanh"}),
        ("vit_base_patch16_siglip_gap_224", {}),
    ],
    ids=str,
)
def test_timms_folder_gives_its_logits(architecture, arguments, tmp_path):
    peer, ours = save_timm(tmp_path, architecture, **arguments), load_model(tmp_path)
    assert_close(ours(pixels := torch.randn(2, 3, *peer.patch_embed.img_size)), peer(pixels))
    assert ours.card.preprocessing.mean == tuple(peer.pretrained_cfg["mean"])


def test_timms_dinov3_without_a_head_gives_the_class_token(tmp_path):
    peer = save_timm(tmp_path, "vit_small_patch16_dinov3", num_classes=0)
    assert_close(load_model(tmp_path)(images()), peer.forward_features(images())[:, 0])


@pytest.mark.parametrize(("tag", "gelu"), [("openai", "quick"), ("laion2b", "exact")])
def test_timms_clip_keeps_its_projection_and_gets_the_gelu_of_its_weights(tag, gelu, tmp_path):
    save_timm(tmp_path, f"vit_base_patch16_clip_224.{tag}", num_classes=512)
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file(tensors | {"head.bias": torch.zeros(512)}, file)
    ours = load_model(tmp_path)
    assert (ours.num_classes, ours.config.projection, ours.config.gelu) == (0, 512, gelu)
    assert not ours.card.origin.licence  # timm's default tag
    assert load_model(tmp_path, gelu="exact").config.gelu == "exact"


ROPE = {"positions": "rope"}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "fields",
    [
        {"registers": 2, "pool": "mean", "class_token": True},
        {"registers": 2, "pool": "mean", "positions": "sincos"},
        {"mlp": "swiglu", "mlp_size": 50, "qkv_bias": "qv", "gelu": "quick"},
        {"mlp": "swiglu", "num_classes": 0},
        {"pre_norm": True, "layer_scale": 0.5, "proj_bias": False, "num_classes": 0},
        {"pre_norm": True, "image_size": (12, 20), "num_classes": 0},
        {"pool": "attention", "class_token": True, "registers": 1, "fc_norm": True},
        {"pool": "attention", "patch_bias": False, "qkv_bias": False, "num_classes": 0},
        ROPE | {"pool": "attention", "mlp": "swiglu", "pre_norm": True, "patch_bias": False},
        ROPE | {"pool": "mean", "num_classes": 0, "norm_eps": 1e-5},
        ROPE | {"qk_norm": True, "proj_bias": False, "patch_bias": False},
        ROPE | {"pool": "mean", "fc_norm": True, "qkv_bias": "qv", "norm_eps": 1e-5},
        ROPE | {"mlp": "swiglu", "rope_base": 7, "image_size": (12, 20), "num_classes": 0},
    ],
    ids=str,
)
def test_any_mixture_of_settings_round_trips(fields, library, tmp_path):
    ours = save_small_model(tmp_path / "model", None, **fields)
    pixels = torch.randn(2, 3, *ours.config.input_size)
    assert_close(exported(library, tmp_path / "model", tmp_path / "out", pixels)[0], ours(pixels))
    assert_close(load_model(tmp_path / "out")(pixels), ours(pixels))


@pytest.mark.parametrize(
    ("fields", "lack"),
    [
        (ROPE | {"gelu": "tanh"}, "timm has no tanh GELU with RoPE"),
        (ROPE | {"pool": "token_and_mean"}, "timm has no pooling that joins"),
        ({"pool": "attention", "mlp": "swiglu"}, "timm has no attention pooling after SwiGLU"),
    ],
    ids=str,
)
def test_a_refused_export_names_what_the_library_lacks(fields, lack, tmp_path):
    save_small_model(tmp_path / "model", **fields)
    for library in LIBRARIES:
        message = refusal("export", tmp_path / "model", tmp_path / "out", "--format", library)
        assert lack in message
    assert "transformers' " in message


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_export_carries_the_licence_and_its_text(library, tmp_path):
    save_backbone(source := tmp_path / "in", "dinov3")
    stated = {"license": "other", "license_name": "dinov3-license", "license_link": "LICENSE.md"}
    readme = f"\ufeff---\n{yaml.safe_dump(stated)}---\nlicense: mit\n"
    (source / "README.md").write_text(readme, newline="\r\n")
    _, out, err = call("export", source, tmp_path / "bare", "--format", library)
    assert "Add a copy" in out + err

    (source / "LICENSE.md").write_bytes(text := "© The terms.\r\n".encode())
    vitscale.save_model(load_model(source, num_classes=3), tmp_path / "tuned")
    succeed("export", tmp_path / "tuned", tmp_path / "once", "--format", library)
    succeed("export", tmp_path / "once", tmp_path / "twice", "--format", "timm")
    for folder in tmp_path / "once", tmp_path / "twice":
        assert ModelCard.load(folder / "README.md").data.to_dict().items() >= stated.items()
        assert (folder / "LICENSE.md").read_bytes() == text
    pretrained_cfg = json.loads((folder / "config.json").read_text())["pretrained_cfg"]
    assert pretrained_cfg["license"] == "dinov3-license"


def test_timms_tag_is_the_licence_unless_the_readme_states_one(tmp_path):
    save_timm(tmp_path, "vit_base_patch16_clip_224.metaclip_2pt5b")
    assert load_model(tmp_path).card.origin.licence == {"license": "cc-by-nc-4.0"}
    (tmp_path / "README.md").write_text("---\ntags: [a]\nlicense:\n- 'mit'\n---\n")
    assert load_model(tmp_path).card.origin.licence == {"license": "mit"}
