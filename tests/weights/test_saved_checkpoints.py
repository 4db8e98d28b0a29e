"""Tests loading checkpoints as training scripts save them, and as models' authors publish them."""

import argparse
import collections
import datetime
import logging
import re
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from timm.models import eva, vision_transformer

import vitscale
from tests.support.backbones import disturbed, save_timm, timm_model
from tests.support.commands import refusal, succeed
from tests.support.models import images
from vitscale import UserError, load_model
from vitscale.training.configuration import run_config

IMAGENET = (0.485, 0.456, 0.406)
NORMALISATION_FLAGS = "--data.mean", "0.5,0.5,0.5", "--data.std", "0.5,0.5,0.5"
WEIGHTS = timm_model().state_dict()
OTHER = {name: -tensor for name, tensor in WEIGHTS.items()}
HEADLESS = {name: tensor for name, tensor in WEIGHTS.items() if "head" not in name}


@pytest.fixture
def saved(tmp_path, caplog):
    caplog.set_level(logging.INFO, "vitscale")

    def save(content, name="saved.pth", **options):
        torch.save(content, tmp_path / name, **options)
        return str(tmp_path / name)

    return save


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def renamed(tensors, names):
    for pattern, new in names.items():
        tensors = {re.sub(pattern, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def assert_loads(source, expected, **fields):
    found = load_model(source, heads=2, **fields).state_dict()
    torch.testing.assert_close(found, dict(expected), atol=0, rtol=0)


KEYS = st.sampled_from(["model", "state_dict", "model_state_dict", "net", "module", "weights", 0])
WRAPPERS = st.sampled_from(["module.", "_orig_mod.", "model.", "backbone.", "base_model.model."])


@given(st.lists(KEYS, max_size=3), st.lists(WRAPPERS, max_size=3), st.booleans())
def test_weights_are_found_under_any_keys_and_wrappers(
    tmp_path_factory, keys, wrappers, is_checkpointed
):
    inner = (
        {r"(blocks\.\d\.)": r"\1_checkpoint_wrapped_module._orig_mod."} if is_checkpointed else {}
    )
    content = prefixed("".join(wrappers), renamed(WEIGHTS, inner))
    for key in keys:
        content = {key: content, "epoch": 3, "optimizer": {"state": {0: {"step": torch.ones(1)}}}}
    torch.save(content, file := tmp_path_factory.getbasetemp() / "wrapped.pt")
    assert_loads(file, WEIGHTS)


@pytest.mark.parametrize("is_zip", [True, False])
def test_harmless_objects_beside_the_weights_are_ignored(is_zip, saved):
    beside = {
        "args": argparse.Namespace(out=Path("a"), data=PureWindowsPath("C:/b"), sizes=range(3)),
        "config": SimpleNamespace(began=datetime.datetime.now(datetime.UTC), tags={"a"}),
        "best": np.float64(0.9),
        "rng": np.random.get_state(),
        "history": collections.defaultdict(list, loss=[np.float32(1)]),
        "recent": collections.deque([1.0], maxlen=5),
        "version": torch.__version__,
        "device": torch.device("cpu"),
    }
    assert_loads(saved({"net": WEIGHTS} | beside, _use_new_zipfile_serialization=is_zip), WEIGHTS)


def test_any_other_object_is_refused_by_name(saved):
    with pytest.raises(UserError, match=r"holds a timm\.models\.vision_transformer\.VisionTr"):
        load_model(saved(timm_model()))


def test_a_list_that_holds_itself_many_times_over_is_read_at_once(saved):
    nest = [0]
    for _ in range(30):
        nest = [nest] * 30
    assert_loads(saved({"model": WEIGHTS, "nest": nest}), WEIGHTS)


@pytest.mark.parametrize(
    "content",
    [
        {"state_dict": WEIGHTS, "state_dict_ema": OTHER},
        {
            "model": WEIGHTS,
            "model_ema": prefixed("module.", OTHER) | {"n_averaged": torch.ones(())},
        },
        {"state_dict": prefixed("net.", WEIGHTS) | prefixed("ema_net.module.", OTHER)},
        {
            "state_dict": prefixed("module.base_encoder.", WEIGHTS)
            | prefixed("module.momentum_encoder.", OTHER)
        },
        {"encoder": WEIGHTS, "target_encoder": OTHER},
        {"model": WEIGHTS, "modelEMA": OTHER},
        {"current_model_state": WEIGHTS, "state_dict": OTHER},
    ],
    ids=["timm", "torchvision", "Lightning", "MoCo", "I-JEPA", "camel case", "WeightAveraging"],
)
def test_an_average_is_taken_when_it_is_asked_for(content, saved):
    assert_loads(saved(content), WEIGHTS)
    assert_loads(saved(content), OTHER, ema=True)


def test_no_average_is_made_up(saved, tmp_path):
    save_timm(tmp_path / "timm")
    for source in saved({"model": WEIGHTS, "model_ema": None}), tmp_path / "timm":
        with pytest.raises(UserError, match="no averaged weights"):
            load_model(source, ema=True, heads=2)


def test_dinos_teacher_is_its_model_and_any_other_is_chosen_by_key(saved, caplog):
    head = {"head.mlp.0.weight": torch.ones(2, 32), "head.last_layer.weight_v": torch.ones(2, 2)}
    student, teacher = prefixed("backbone.", HEADLESS), {n: -t for n, t in HEADLESS.items()}
    file = saved(
        {
            "student": prefixed("module.", student | head),
            "teacher": prefixed("backbone.", teacher) | head,
        }
    )
    assert_loads(file, teacher)
    assert "dropped  another model, student.module.backbone.*" in caplog.text
    assert "teacher.head" in caplog.text
    assert load_model(file, heads=2).card.preprocessing.mean == IMAGENET
    assert_loads(f"{file}#student", HEADLESS)

    with_mask = HEADLESS | {"masked_embed": torch.ones(1, 32)}  # as in iBOT
    assert_loads(saved({"student": with_mask, "teacher": teacher}), teacher, ema=True)


def test_a_frozen_teacher_is_not_taken_for_the_model(saved):
    assert_loads(saved({"student": WEIGHTS, "teacher": timm_model(depth=1).state_dict()}), WEIGHTS)
    assert_loads(
        saved({"state_dict": prefixed("model.", WEIGHTS) | prefixed("teacher.", OTHER)}), WEIGHTS
    )


@pytest.mark.parametrize("first", ["", "backbone."])
def test_each_model_that_the_message_offers_can_be_loaded(first, saved):
    with pytest.raises(UserError, match="Choose one of the models") as refused:
        load_model(saved(prefixed(first, WEIGHTS) | prefixed("ref.backbone.", OTHER)), heads=2)
    choices = str(refused.value).partition(": ")[2].split(", ")
    for choice, expected in zip(choices, (WEIGHTS, OTHER), strict=True):
        assert_loads(choice, expected)


@pytest.mark.parametrize("head", ["head.", "fc.", "classifier.1."])
def test_a_linear_head_beside_the_backbone_is_kept(head, saved, photograph):
    head_tensors = {head + part: WEIGHTS[f"head.{part}"] for part in ("weight", "bias")}
    head_tensors["criterion.weight"] = torch.ones(5)
    assert_loads(saved(HEADLESS | head_tensors), WEIGHTS)
    assert_loads(saved({"state_dict": prefixed("backbone.", HEADLESS) | head_tensors}), WEIGHTS)
    file = saved(
        prefixed("backbone.", HEADLESS) | head_tensors | {"neck.weight": torch.ones(32, 32)}
    )
    assert "neck" in refusal("predict", file, photograph, "--model.heads", 2, *NORMALISATION_FLAGS)


@pytest.mark.parametrize(("rows", "classes"), [(3, 3), (512, 0)])
def test_only_a_projections_size_makes_a_bare_head_a_projection(rows, classes, saved):
    tensors = timm_model("vit_base_patch16_clip_224", num_classes=rows).state_dict()
    file = saved(tensors | {"head.bias": torch.zeros(rows)})
    with pytest.raises(UserError, match=r"which GELU.*model\.gelu"):
        load_model(file, heads=2)
    config = load_model(file, heads=2, gelu="exact").config
    assert (config.classes, config.projection) == (classes, None if classes else rows)


@pytest.mark.filterwarnings("ignore")
def test_what_torch_cannot_read_safely_is_named(saved, tmp_path):
    with pytest.raises(UserError, match="pickle protocol 4"):
        load_model(saved(WEIGHTS, pickle_protocol=4))
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "ViT-B-32.pt")
    with pytest.raises(UserError, match="TorchScript program"):
        load_model(tmp_path / "ViT-B-32.pt")


def test_a_recipe_or_an_unrelated_config_leaves_the_gelu_alone(saved, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "clip"}')
    flags = {"init": saved(WEIGHTS), "model.heads": 2, "recipe": ["big_vision/s16"]}
    assert run_config(flags, demo=False).model.gelu == "exact"


def test_unneeded_tensors_are_dropped_and_logged(saved, caplog):
    unneeded = (
        "mask_token",
        "decoder_blocks.0.norm1.weight",
        "decoder_pred.weight",
        "head.0.weight",
        "head.3.weight",
    )
    assert_loads(saved(HEADLESS | dict.fromkeys(unneeded, torch.ones(2))), HEADLESS)
    assert "dropped  decoder_blocks, decoder_pred, head.0, head.3, mask_token" in caplog.text
    assert (
        load_model(saved(HEADLESS | {unneeded[2]: torch.ones(2)}), heads=2).preprocessing.mean
        == IMAGENET
    )


def test_a_head_behind_dropout_is_kept(saved):
    assert_loads(saved(renamed(WEIGHTS, {r"^head\.": "head.1."})), WEIGHTS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (WEIGHTS | {"dist_token": torch.ones(1)}, "a distillation token"),
        (WEIGHTS | {"blocks.0.attn.qkv.lora_A.weight": torch.ones(1)}, "lora_A"),
        ({"conv1.weight": torch.ones(1), "layer1.0.bn1.weight": torch.ones(1)}, "no ViT.*layer1"),
        (timm_model(in_chans=1).state_dict(), "3 channels"),
        (timm_model(img_size=(12, 24)).state_dict(), "19 positions.*HEIGHTxWIDTH"),
        ({n: t for n, t in WEIGHTS.items() if n != "pos_embed"}, "no pos_embed"),
        ({n: t for n, t in WEIGHTS.items() if n != "norm.bias"}, "lacks tensors.*norm.bias"),
        ({"module": dict.fromkeys(WEIGHTS, torch.zeros(0))}, "zero_to_fp32"),
        (timm_model("vit_base_patch16_rope_reg1_gap_256").state_dict(), "no other, such as"),
        (timm_model("vit_pe_core_base_patch16_224").state_dict(), "Perception Encoder"),
        ({"epoch": 3}, "no state dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(content, cause, saved):
    with pytest.raises(UserError, match=cause):
        load_model(saved(content), heads=2)


@pytest.mark.parametrize("size", [(12, 20), (8, 32), (12, 24)])
def test_a_grid_that_is_not_square_comes_from_the_flags_or_the_recipe(
    size, saved, tmp_path, caplog
):
    """The first two sizes have as many positions as a square grid would."""
    peer = timm_model(img_size=size)
    file, pixels = saved(peer.state_dict()), torch.randn(2, 3, *size)
    torch.testing.assert_close(load_model(file, heads=2, image_size=size)(pixels), peer(pixels))
    (recipe := tmp_path / "mine.yaml").write_text(f"model: {{heads: 2, image_size: {list(size)}}}")
    assert run_config({"recipe": [str(recipe)], "init": file}, demo=False).model.has_class_position
    assert f"a grid of {size[0] // 4}x{size[1] // 4}" in caplog.text


@pytest.mark.parametrize(
    ("flags", "mean", "is_logged"),
    [
        ({}, (0.5,) * 3, True),
        ({"recipe": ["mae/b16_finetune"]}, IMAGENET, False),
        ({"data.mean": "0.1,0.1,0.1"}, (0.1,) * 3, True),
        ({"data.mean": "0.1,0.1,0.1", "data.std": "1,1,1"}, (0.1,) * 3, False),
    ],
    ids=str,
)
def test_a_run_says_which_normalisation_it_trains_a_bare_file_for(
    flags, mean, is_logged, saved, caplog
):
    flags = flags | {"init": saved(HEADLESS), "model.heads": 2}
    assert run_config(flags, demo=False).data.mean == mean
    assert (f"trains it for data.mean {mean}" in caplog.text) == is_logged


def test_a_recipes_normalisation_gives_way_to_one_that_is_stated(tmp_path, caplog):
    save_timm(tmp_path)
    config = run_config({"init": str(tmp_path), "recipe": ["mae/b16_finetune"]}, demo=False)
    assert (config.data.mean, "assumed" in caplog.text) == ((0.5,) * 3, False)


def test_a_normalisation_that_is_unknown_is_never_guessed(saved, photograph, tmp_path):
    file, heads = saved(WEIGHTS), ("--model.heads", 2)
    for words in (
        ("predict", file, photograph),
        ("embed", file, photograph.parent, "--output", tmp_path / "features"),
        ("evaluate", "--init", file, "--data.val", photograph.parent),
        ("inspect", file, photograph, "--output", tmp_path / "figures"),
        ("export", file, tmp_path / "out", "--format", "timm"),
    ):
        advice = refusal(*words, *heads).partition("ImageNet's:")[2].split()
        assert advice[::2] == ["--data.mean", "--data.std"]
    succeed(*words, *heads, *advice)
    assert load_model(tmp_path / "out").pretrained_cfg["mean"] == IMAGENET

    vitscale.save_model(load_model(file, heads=2), tmp_path / "saved")
    with pytest.raises(UserError, match="mean= and std="):
        _ = load_model(tmp_path / "saved").transform
    assert (
        load_model(tmp_path / "saved", mean=IMAGENET, std=IMAGENET).pretrained_cfg["std"]
        == IMAGENET
    )


def test_a_sharded_checkpoint_is_refused_with_a_fix(tmp_path):
    from torch.distributed.checkpoint import format_utils, save

    save({"model": WEIGHTS}, checkpoint_id=tmp_path / "999", no_dist=True)
    for source in tmp_path / "999", tmp_path / "999" / "__0_0.distcp":
        with pytest.raises(UserError, match=f"dcp_to_torch {tmp_path}/999 weights.pth"):
            load_model(source)
    format_utils.dcp_to_torch_save(tmp_path / "999", tmp_path / "weights.pth")
    assert_loads(tmp_path / "weights.pth", WEIGHTS)


def test_the_pooling_of_a_bare_head_can_be_given(saved, photograph, tmp_path):
    peer = timm_model(global_pool="avg", fc_norm=False)
    flags = "--model.heads", 2, "--model.pool", "mean", "--format", "timm", *NORMALISATION_FLAGS
    succeed("export", saved(peer.state_dict()), tmp_path / "out", *flags)
    torch.testing.assert_close(load_model(tmp_path / "out")(images()), peer(images()))
    assert "comes with the head" in refusal(
        "predict", tmp_path / "out", photograph, "--model.pool", "token"
    )


@pytest.mark.parametrize("pre_logits", [None, 32])
def test_torchvisions_vit_gives_its_logits(pre_logits, saved):
    sizes = {"num_classes": 5, "representation_size": pre_logits}
    peer = disturbed(torchvision.models.VisionTransformer(20, 4, 2, 2, 32, 48, **sizes))
    as_published = {r"mlp\.0": "mlp.linear_1", r"mlp\.3": "mlp.linear_2"}
    for tensors in peer.state_dict(), renamed(peer.state_dict(), as_published):
        ours = load_model(saved(tensors), heads=2)
        torch.testing.assert_close(ours(images()), peer(images()))
        assert ours.card.preprocessing.mean == IMAGENET


@pytest.mark.parametrize(
    "architecture",
    [
        *("vit_giant_patch14_reg4_dinov2", "vit_small_plus_patch16_dinov3_qkvb"),
        *("vit_7b_patch16_dinov3", "vit_base_patch16_clip_224", "vit_base_patch16_siglip_224"),
        "vit_medium_patch16_reg4_gap_256",
    ],
)
def test_timms_state_dict_alone_gives_its_logits(architecture, tmp_path):
    peer, gelu = timm_model(architecture), {"gelu": "exact"} if "clip" in architecture else {}
    save_file(peer.state_dict(), tmp_path / "last.safetensors")
    ours = load_model(tmp_path / "last.safetensors", heads=2, **gelu)
    torch.testing.assert_close(ours(images()), peer(images()))


# These tests use the authors' tensor names, with timm's converters as the reference.


def through_timm(module, model, tensors):
    model.load_state_dict(module.checkpoint_filter_fn(dict(tensors), model))
    return model(images())


@pytest.mark.parametrize("registers", [0, 4])
def test_dinov2s_own_files(registers, saved):
    tensors = timm_model("vit_giant_patch14_dinov2", num_classes=0).state_dict()
    tensors = renamed(tensors, {"fc1": "w12", "fc2": "w3"}) | {"mask_token": torch.ones(1, 32)}
    tensors |= {"register_tokens": torch.randn(1, 4, 32)} if registers else {}
    peer = timm_model(f"vit_giant_patch14{'_reg4' if registers else ''}_dinov2", num_classes=0)
    expected = through_timm(vision_transformer, peer, tensors)
    ours = load_model(saved(tensors, "dinov2_vitg14_pretrain.pth"), heads=2)
    torch.testing.assert_close(ours(images()), expected)
    assert (ours.card.preprocessing.mean, ours.config.antialias_positions) == (
        IMAGENET,
        bool(registers),
    )
    assert ours.card.origin.licence == {"license": "apache-2.0"}

    in_chunks = renamed(tensors, {r"blocks\.(\d)": r"blocks.\1.\1"})
    trained = {
        "teacher": prefixed("backbone.", in_chunks) | {"dino_head.mlp.0.bias": torch.ones(1)}
    }
    ours = load_model(saved(trained), heads=2)
    torch.testing.assert_close(ours(images()), expected)
    assert not ours.card.origin.licence


@pytest.mark.parametrize(
    ("data", "mean"), [("lvd1689m", IMAGENET), ("sat493m", (0.43, 0.411, 0.296))]
)
def test_dinov3s_own_files(data, mean, saved):
    peer = timm_model("vit_small_plus_patch16_dinov3_qkvb", num_classes=0, global_pool="token")
    names = {
        "fc1_g": "w1",
        "fc1_x": "w2",
        "fc2": "w3",
        r"gamma_(\d)": r"ls\1.gamma",
        "reg_token": "storage_tokens",
    }
    tensors = {n: t for n, t in renamed(peer.state_dict(), names).items() if "_bias" not in n}
    for block in "blocks.0.attn.qkv", "blocks.1.attn.qkv":
        tensors[f"{block}.bias"] = torch.randn(96)
        tensors[f"{block}.bias_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(32)
    tensors |= {"mask_token": torch.ones(1, 32), "local_cls_norm.weight": torch.ones(32)}
    tensors["rope_embed.periods"] = peer.rope.periods.bfloat16()
    ours = load_model(saved(tensors, f"dinov3_vits16plus_pretrain_{data}-0123abcd.pth"))
    torch.testing.assert_close(ours(images()), through_timm(eva, peer, tensors))
    assert ours.card.preprocessing.mean == mean
    assert ours.card.origin.licence["license_name"] == "dinov3-license"


def test_openclips_file(saved, caplog):
    peer = timm_model("vit_base_patch16_clip_quickgelu_224")
    names = {"patch_embed.proj": "conv1", "^blocks": "transformer.resblocks", "norm_pre": "ln_pre"}
    names |= {
        r"^norm\.": "ln_post.",
        r"norm(\d)": r"ln_\1",
        r"qkv\.": "in_proj_",
        "attn.proj": "attn.out_proj",
    }
    tensors = renamed(peer.state_dict(), names | {"fc1": "c_fc", "fc2": "c_proj"})
    tensors |= {
        "class_embedding": tensors.pop("cls_token")[0, 0],
        "positional_embedding": tensors.pop("pos_embed")[0],
    }
    tensors["proj"] = tensors.pop("head.weight").T
    del tensors["head.bias"]
    whole = prefixed("visual.", tensors) | {"token_embedding.weight": torch.ones(2, 2)}
    through_timm(vision_transformer, peer, whole)
    ours = load_model(saved(whole), heads=2, gelu="quick")
    torch.testing.assert_close(ours(images()), peer.forward_features(images())[:, 0])
    assert "dropped  token_embedding" in caplog.text
