import math

import pytest
import timm
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.marks import slow
from tests.support.models import images, logits_and_gradients, saved_activations, small_model
from tests.support.peers import timm_twin
from vitscale import UserError, create_model
from vitscale.model.sdpa import kernel_in_use


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("Ti/16", 5_717_416),
        ("S/16", 22_050_664),
        ("B/16", 86_567_656),
        ("L/16", 304_326_632),
        ("H/14", 632_045_800),
        ("g/14", 1_012_611_432),
        ("G/14", 1_844_440_680),
    ],
)
def test_parameter_counts_are_timms(name, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in create_model(name).parameters()) == count


@pytest.mark.slow
def test_b16_is_interchangeable_with_timms():
    ours, reference = create_model("B/16").eval(), timm.create_model("vit_base_patch16_224").eval()
    ours.load_state_dict(reference.state_dict())
    assert list(ours.state_dict()) == list(reference.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours(images(1, 224)), reference(images(1, 224)))


@pytest.mark.parametrize(
    "fields",
    [
        *({}, {"pool": "mean"}, {"layer_scale": 0.5}, {"qk_norm": True}, {"gelu": "tanh"}),
        *({"depth": 1}, {"class_position": False}),
        {"pool": "mean", "class_token": True, "fc_norm": True},
    ],
    ids=str,
)
def test_logits_gradients_and_features_equal_timms(fields):
    model = small_model(**fields)
    twin = timm_twin(model)
    torch.testing.assert_close(
        logits_and_gradients(model, images()), logits_and_gradients(twin, images())
    )
    torch.testing.assert_close(model.forward_features(images()), twin.forward_features(images()))


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("size", [(20, 20), (12, 32)])
def test_feature_maps_at_any_size_equal_timms(size, norm):
    model, pixels = small_model(), torch.randn(2, 3, *size)
    twin = timm_twin(model)
    twin.set_input_size(size)
    expected = twin.forward_intermediates(pixels, [0, 2], norm=norm, intermediates_only=True)
    torch.testing.assert_close(model.feature_maps(pixels, [-1, 0], norm), expected[::-1])
    with pytest.raises(UserError, match="0 to 2"):
        model.feature_maps(pixels, [3])


def test_sincos_positions_are_big_visions():
    """Check the formula for the patch in row 1 and column 3 of a grid of 2 by 5."""
    angles = [10_000 ** -(k / 7) for k in range(8)]
    expected = [f(place * a) for place in (3, 1) for f in (math.sin, math.cos) for a in angles]
    model = small_model(positions="sincos", image_size="8x20")
    assert model.pos_embed[0, 8].tolist() == pytest.approx(expected, abs=1e-6)
    assert "pos_embed" not in model.state_dict()


def test_pre_logits_is_linear_then_tanh():
    model = small_model(pre_logits=True)
    token = model.forward_features(images())[:, 0]
    torch.testing.assert_close(model(images()), model.head(model.pre_logits.fc(token).tanh()))


def test_initialisation_is_the_papers():
    torch.manual_seed(0)
    weights = create_model("Ti/16", pre_logits=True).state_dict()
    bounds = {
        "blocks.0.attn.qkv.weight": math.sqrt(6 / (192 + 192)),  # q, k and v each on their own
        "blocks.5.mlp.fc1.weight": math.sqrt(6 / (192 + 768)),
        "patch_embed.proj.weight": math.sqrt(6 / (768 + 192)),
        "pre_logits.fc.weight": math.sqrt(6 / (192 + 192)),
    }
    for name, bound in bounds.items():
        assert weights[name].abs().max() == pytest.approx(bound, rel=1e-3)
        assert weights[name].std() == pytest.approx(bound / math.sqrt(3), rel=0.02)
    assert weights["pos_embed"].std() == pytest.approx(0.02, rel=0.02)
    zero = [name for name in weights if name.endswith("bias")] + ["cls_token", "head.weight"]
    assert not any(weights[name].any() for name in zero)


@pytest.mark.parametrize(
    "fields", [{}, slow({"qk_norm": True, "dropout": 0.1, "drop_path": 0.2})], ids=str
)
def test_the_model_trains_with_only_the_flash_kernel_allowed(fields):
    model, labels = small_model(**fields), torch.arange(6) % 5
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for _ in range(40):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images()), labels).backward()
            optimizer.step()
    assert model.eval()(images()).argmax(1).tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("kernel", "saves_maps"), [("auto", False), ("flash", False), ("math", True)]
)
def test_only_the_math_kernel_saves_a_tokens_by_tokens_tensor(kernel, saves_maps):
    model = small_model(attention=kernel)
    shapes = [tensor.shape[-2:] for tensor in saved_activations(model, images())]
    assert ((26, 26) in shapes) == saves_maps
    in_use = kernel_in_use(model.config, torch.device("cpu"), "fp32")
    assert in_use == ("math" if saves_maps else "flash")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_kernel_that_cannot_run_is_refused():
    with pytest.raises(UserError, match="cudnn attention kernel can't run"):
        kernel_in_use(small_model(attention="cudnn").config, torch.device("cpu"), "fp32")


def test_mistakes_are_named():
    with pytest.raises(UserError, match=r"Unknown setting dept\. Did you mean depth"):
        create_model("B/16", dept=2)
    with pytest.raises(UserError, match="Unknown name 'X/16'"):
        create_model("X/16")
    with pytest.raises(ValueError, match=r"\(batch, 3, height, width\) .* multiples of 4, but got"):
        small_model()(images(size=21))
