"""The model in other people's code: wrappers, hooks, and timm's helpers."""

import copy

import onnxruntime
import pytest
import timm
import torch
import torch._dynamo.testing
from timm.optim import create_optimizer_v2
from torch import nn

from tests.support.models import images, logits_and_gradients, small_model
from vitscale import create_model

LAYERS = ["patch_embed.proj", "attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"]


def twins(**fields):
    ours = small_model(layer_scale=0.5, **fields)
    sizes = {"img_size": 20, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2}
    reference = timm.models.VisionTransformer(**sizes, num_classes=5, init_values=0.5)
    reference.load_state_dict(ours.state_dict())
    return ours, reference


@pytest.mark.parametrize("recompute", ["none", "cheap", "full"])
def test_lora_through_peft_trains_as_in_timm(recompute):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=2, target_modules=LAYERS, init_lora_weights=False)
    ours, reference = (get_peft_model(m, copy.deepcopy(lora)) for m in twins(recompute=recompute))
    reference.load_state_dict(ours.state_dict())
    found, expected = (logits_and_gradients(model, images()) for model in (ours, reference))
    torch.testing.assert_close(found, expected)
    assert all(g.any() for name, g in found[1].items() if "lora" in name)


def test_a_peft_adapter_is_saved_loaded_and_merged(tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    lora = LoraConfig(r=2, target_modules=LAYERS, init_lora_weights=False)
    adapted = get_peft_model(small_model().eval(), lora)
    adapted.save_pretrained(tmp_path)
    expected = adapted(images())
    for model in PeftModel.from_pretrained(small_model(), tmp_path), adapted.merge_and_unload():
        torch.testing.assert_close(model(images()), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_onnx_takes_another_size_without_gradients(tmp_path):
    model, pixels = small_model(registers=2).eval(), images(2, 32)
    with torch.no_grad():
        torch.onnx.export(model, (pixels,), tmp_path / "m.onnx", input_names=["x"], dynamo=False)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": pixels.numpy()})
    torch.testing.assert_close(torch.tensor(logits), model(pixels), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [*LAYERS, "patch_embed", "attn", "mlp", "ls2", "blocks.2", "norm"])
def test_a_hook_sees_and_changes_what_it_would_in_timm(name):
    results = []
    for model in twins():
        shapes = []
        layer = [
            module for path, module in model.named_modules() if f".{path}".endswith(f".{name}")
        ][-1]
        layer.register_forward_hook(
            lambda _, __, out, seen=shapes: seen.append(out.shape) or 2 * out
        )
        results.append((logits_and_gradients(model, images()), list(map(tuple, shapes))))
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_gives_timms_logits():
    ours, reference = (
        torch.ao.quantization.quantize_dynamic(m.eval(), {nn.Linear}) for m in twins()
    )
    torch.testing.assert_close(
        ours(images()), reference(images()), atol=0.06, rtol=0
    )  # a few steps of int8


def test_compiled_blocks_take_any_number_of_batch_sizes():
    torch.compiler.reset()
    model, eager = small_model(), small_model()
    model.compile_blocks()
    counter = torch._dynamo.testing.CompileCounter()
    with torch.compiler.set_stance(force_backend=counter):
        for count in range(2, 12):
            torch.testing.assert_close(model(images(count)), eager(images(count)))
    assert counter.frame_count <= 4


def test_other_image_sizes_are_as_in_timm():
    ours = small_model()
    sizes = {"img_size": 20, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2}
    reference = timm.models.VisionTransformer(**sizes, num_classes=5, dynamic_img_size=True)
    reference.load_state_dict(ours.state_dict())
    for size in 8, 32:
        torch.testing.assert_close(ours(images(size=size)), reference(images(size=size)))


def test_timms_helpers_treat_it_as_their_own():
    def groups(model):
        optimizer = create_optimizer_v2(model, "adamw", lr=1, weight_decay=0.1, layer_decay=0.5)
        names = {parameter: name for name, parameter in model.named_parameters()}
        return {
            names[p]: (group["lr_scale"], group["weight_decay"])
            for group in optimizer.param_groups
            for p in group["params"]
        }

    ours, reference = twins()
    assert groups(ours) == groups(reference)
    assert ours.num_features == reference.num_features
    for pre_logits in False, True:
        found, expected = (
            m.forward_head(m.forward_features(images()), pre_logits) for m in (ours, reference)
        )
        torch.testing.assert_close(found, expected)
    ours.reset_classifier(9)
    assert ours(images()).shape == (6, 9)


@pytest.mark.parametrize(
    "name",
    [
        "vit_large_patch16_224",
        "vit_small_patch32_384",
        "deit3_huge_patch14_224",
        "vit_base_r50_s16_224",
    ],
)
def test_timms_names_give_timms_models(name):
    with torch.device("meta"):
        ours, reference = create_model(name, num_classes=3), timm.create_model(name, num_classes=3)
    assert {n: p.shape for n, p in ours.named_parameters()} == {
        n: p.shape for n, p in reference.named_parameters()
    }
    assert ours.config.heads == reference.blocks[0].attn.num_heads
