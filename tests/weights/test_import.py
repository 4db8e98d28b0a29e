"""Tests importing the files that timm, transformers and Google's code write."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.backbones import TIMM, disturbed, save_timm, timm_model
from tests.support.commands import succeed
from tests.support.models import images
from vitscale import UserError, load_model

TRANSFORMERS = {
    "image_size": 20,
    "patch_size": 4,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 50,
    "id2label": dict(enumerate("abcdefghijkl")),
}


def save_transformers(folder, options=None, **fields):
    config = transformers.ViTConfig(**TRANSFORMERS | fields)
    model = disturbed(transformers.ViTForImageClassification(config))
    model.save_pretrained(folder, **options or {})
    return model


def predicted(source, photograph):
    top = json.loads(succeed("predict", source, photograph, "--json", "--top", 99))["top"]
    return torch.tensor([guess["probability"] for guess in sorted(top, key=lambda g: g["index"])])


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("vit_base_patch16_224", {"safe": False}),
        ("deit3_base_patch16_224", {}),
        ("deit_base_patch16_224", {"qk_norm": True, "mlp_ratio": 1.7}),
        ("vit_base_patch16_224", {"global_pool": "avg", "act_layer": "gelu_tanh"}),
        ("vit_base_patch16_gap_224", {"img_size": (12, 20)}),
    ],
    ids=str,
)
def test_a_timm_folder_gives_timms_prediction(architecture, arguments, photograph, tmp_path):
    peer = save_timm(tmp_path, architecture, **arguments)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))
    pixels = transform(Image.open(photograph))[None]
    ours = load_model(tmp_path)
    torch.testing.assert_close(ours(pixels), peer(pixels))
    torch.testing.assert_close(predicted(tmp_path, photograph), peer(pixels)[0].softmax(0))
    assert ours.card.class_names == list("abcde")


@pytest.mark.parametrize(
    ("architecture", "arguments", "named"),
    [
        ("vit_base_patch16_224", {"act_layer": "relu"}, "activation ReLU"),
        ("vit_base_patch16_224", {"norm_layer": "rmsnorm"}, "norm RmsNorm"),
        ("vit_base_patch16_224", {"global_pool": "max"}, "max pooling"),
        ("vit_base_patch16_224", {"in_chans": 1}, "1 input channels"),
        ("vit_base_patch16_224", {"scale_attn_norm": True}, "attn.norm"),
        (
            "vit_base_patch16_224",
            {"pool_include_prefix": True, "global_pool": "avg"},
            "its pooling",
        ),
        ("vit_base_patch16_dinov3", {"global_pool": "map"}, "its pooling"),
        ("vit_base_patch16_dinov3", {"rope_grid_indexing": "xy"}, "another RoPE"),
        ("vit_base_patch16_dinov3", {"use_abs_pos_emb": True}, "learned positions beside"),
        ("vit_base_patch16_rope_224", {}, "another RoPE"),
        ("vit_base_patch16_rpn_224", {}, "ResPostBlock"),
        ("vit_giant_patch14_dinov2", {"act_layer": "gelu"}, "activation GELU"),
        ("deit_base_distilled_patch16_224", {}, "VisionTransformerDistilled"),
        ("eva02_base_patch14_224", {}, "eva02_base_patch14_224"),
    ],
    ids=str,
)
def test_what_timm_has_and_we_lack_is_refused_by_name(architecture, arguments, named, tmp_path):
    save_timm(tmp_path, architecture, **arguments)
    with pytest.raises(UserError, match=named):
        load_model(tmp_path)


@pytest.mark.parametrize("wrapper", [None, "state_dict", "model"])
def test_a_bare_state_dict_says_what_is_assumed(wrapper, tmp_path, caplog):
    peer = timm_model("deit3_base_patch16_224")
    tensors = {f"module.{name}": tensor for name, tensor in peer.state_dict().items()}
    torch.save({wrapper: tensors, "epoch": 3} if wrapper else tensors, tmp_path / "last.pth.tar")
    with pytest.raises(UserError, match="how many attention heads"):
        load_model(tmp_path / "last.pth.tar")
    ours = load_model(tmp_path / "last.pth.tar", heads=2)
    torch.testing.assert_close(ours(images()), peer(images()))
    assert "taken to have 2 heads, exact GELU" in caplog.text


def test_a_pickle_is_never_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"model": Touches()}, tmp_path / "a.pth")
    (tmp_path / "b.bin").write_bytes(pickle.dumps(Touches(), protocol=2))
    np.savez(tmp_path / "c.npz", **{"embedding/kernel": np.array([Touches()])})
    for name in "a.pth", "b.bin", "c.npz":
        with pytest.raises(UserError, match=name):
            load_model(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.safetensors", "a.pth", "a.npz", "config.json"])
@pytest.mark.parametrize("content", [b"", b"PK\3\4 cut short", b"<html>404</html>", b"[]"])
def test_a_damaged_file_is_named(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        load_model(tmp_path / name)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-3}, {"max_shard_size": 20_000}),
        ({"hidden_act": "quick_gelu", "qkv_bias": False}, {}),
        ({"image_size": [12, 20]}, {"save_original_format": False}),
    ],
    ids=str,
)
def test_a_transformers_folder_gives_its_logits(fields, options, tmp_path):
    peer, ours = save_transformers(tmp_path, options, **fields), load_model(tmp_path)
    pixels = torch.randn(2, 3, *ours.config.input_size)
    torch.testing.assert_close(ours(pixels), peer(pixels).logits)
    assert ours.card.class_names == list("abcdefghijkl")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 20, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}),
        ("ViT", {"size": 20, "do_normalize": False, "resample": 3}),
        ("DeiT", {"size": 24, "crop_size": 20}),
    ],
    ids=str,
)
def test_a_transformers_folder_keeps_its_preprocessing(kind, settings, photograph, tmp_path):
    peer = save_transformers(tmp_path)
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    logits = peer(**processor(Image.open(photograph), return_tensors="pt")).logits
    torch.testing.assert_close(predicted(tmp_path, photograph), logits[0].softmax(0))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hidden_act": "relu"}, "activation relu"),
        ({"qkv_bias": False}, "unexpected tensors.*key.bias"),
        ({"model_type": "swin"}, "model type swin"),
        ({"model_type": "siglip2"}, "NaFlex"),
        ({"num_hidden_layers": 1}, "unexpected tensors: encoder.layer.1"),
        ({"num_hidden_layers": 3}, "lacks tensors.*encoder.layer.2"),
        ({"intermediate_size": 51}, "wrong shape.*fc1"),
    ],
    ids=str,
)
def test_what_transformers_has_and_we_lack_is_refused_by_name(fields, named, tmp_path):
    save_transformers(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    with pytest.raises(UserError, match=named):
        load_model(tmp_path)


def test_half_precision_is_widened_and_an_unexpected_tensor_is_an_error(tmp_path):
    peer, file = save_timm(tmp_path).bfloat16().float(), tmp_path / "model.safetensors"
    save_file(in_bf16 := {name: t.bfloat16() for name, t in load_file(file).items()}, file)
    torch.testing.assert_close(load_model(tmp_path)(images()), peer(images()))
    save_file(in_bf16 | {"adapter.weight": torch.ones(1)}, file)
    with pytest.raises(UserError, match=r"unexpected tensors.*adapter.weight"):
        load_model(tmp_path)


def flax_arrays(is_big_vision):
    """Return random weights of TIMM's size, with the names and the axes of Google's files."""
    attention, mlp, second = (0, 0, 1) if is_big_vision else (1, 3, 2)
    positions = "pos_embedding" if is_big_vision else "Transformer/posembed_input/pos_embedding"
    shapes = {"cls": (1, 1, 32), positions: (1, 25 if is_big_vision else 26, 32)}
    modules = {"embedding": ((4, 4, 3), (32,)), "head": ((32,), (5,))}
    norms = ["Transformer/encoder_norm"]
    for block in "Transformer/encoderblock_0", "Transformer/encoderblock_1":
        norms += [f"{block}/LayerNorm_0", f"{block}/LayerNorm_{second}"]
        for part in "query", "key", "value":
            modules[f"{block}/MultiHeadDotProductAttention_{attention}/{part}"] = (32,), (2, 16)
        modules[f"{block}/MultiHeadDotProductAttention_{attention}/out"] = (2, 16), (32,)
        modules[f"{block}/MlpBlock_{mlp}/Dense_0"] = (32,), (128,)
        modules[f"{block}/MlpBlock_{mlp}/Dense_1"] = (128,), (32,)
    for name, (inputs, outputs) in modules.items():
        shapes |= {f"{name}/kernel": inputs + outputs, f"{name}/bias": outputs}
    shapes |= {f"{norm}/{part}": (32,) for norm in norms for part in ("scale", "bias")}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(("is_big_vision", "prefix"), [(0, ""), (0, "opt/target/"), (1, "params/")])
def test_googles_npz_loads_as_it_does_in_timm(is_big_vision, prefix, tmp_path):
    np.savez(
        tmp_path / "B_16.npz", **{prefix + n: a for n, a in flax_arrays(is_big_vision).items()}
    )
    peer = timm_model(act_layer="gelu_tanh", no_embed_class=bool(is_big_vision))
    peer.load_pretrained(str(tmp_path / "B_16.npz"))
    torch.testing.assert_close(load_model(tmp_path / "B_16.npz")(images()), peer(images()))


def test_an_npz_keeps_its_pre_logits_and_refuses_what_is_unknown(tmp_path):
    kernel, file = np.eye(32, k=1, dtype=np.float32), tmp_path / "B_16.npz"
    arrays = flax_arrays(False) | {"pre_logits/kernel": kernel, "pre_logits/bias": kernel[0]}
    np.savez(file, **arrays)
    assert load_model(file).pre_logits.fc.weight.tolist() == kernel.T.tolist()
    np.savez(file, **arrays | {"MAPHead_0/probe": kernel})
    with pytest.raises(UserError, match="MAPHead_0/probe"):
        load_model(file)


def test_a_hybrids_npz_loads_as_it_does_in_timm(tmp_path):
    peer = timm.create_model(
        "vit_small_r26_s32_224",
        num_classes=5,
        act_layer="gelu_tanh",
        **TIMM | {"img_size": 160, "patch_size": 1},
    )
    arrays, rng = flax_arrays(False), np.random.default_rng(1)
    names = {r"stem\.(\w+)": r"\1_root", r"downsample\.(\w+)": r"\1_proj", "norm": "gn"}
    for name, tensor in peer.patch_embed.backbone.state_dict().items():
        name = re.sub(
            r"stages.(\d).blocks.(\d)", lambda m: f"block{int(m[1]) + 1}/unit{int(m[2]) + 1}", name
        )
        for pattern, google in (
            names | {"weight": "kernel" if tensor.ndim > 1 else "scale"}
        ).items():
            name = re.sub(pattern, google, name)
        shape = tensor.permute(2, 3, 1, 0).shape if tensor.ndim > 1 else (1, 1, 1, len(tensor))
        arrays[name.replace(".", "/")] = rng.standard_normal(shape, np.float32)
    arrays["embedding/kernel"] = rng.standard_normal((1, 1, 2048, 32), np.float32)
    np.savez(tmp_path / "R26.npz", **arrays)
    peer.load_pretrained(str(tmp_path / "R26.npz"))
    pixels = images(1, 160)
    torch.testing.assert_close(load_model(tmp_path / "R26.npz")(pixels), peer(pixels))
