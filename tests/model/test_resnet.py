import pytest
import timm
import torch

from tests.support.models import images, logits_and_gradients, small_model
from vitscale import UserError, create_model


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("R50+B/16", "vit_base_r50_s16_224"), ("R50x1", "resnetv2_50x1_bit")],
)
@torch.no_grad()
def test_a_resnet_equals_timms_with_the_same_weights(name, architecture):
    ours = create_model(name).eval()
    reference = timm.create_model(architecture, num_classes=1000).eval()
    ours.load_state_dict(reference.state_dict())
    torch.testing.assert_close(ours(images(1, 224)), reference(images(1, 224)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("R50+L/32", "vit_large_r50_s32_224"), ("resnetv2_152x4_bit", "resnetv2_152x4_bit")],
)
def test_larger_ones_have_timms_tensors(name, architecture):
    with torch.device("meta"):
        models = create_model(name), timm.create_model(architecture, num_classes=1000)
    ours, reference = ({n: p.shape for n, p in model.named_parameters()} for model in models)
    assert ours == reference


def test_recomputation_changes_no_gradient():
    plain, recomputing = (small_model(resnet_stages=2, recompute=r) for r in ("none", "cheap"))
    results = [logits_and_gradients(model, images()) for model in (plain, recomputing)]
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_resnets_feature_maps_are_its_stages():
    maps = create_model("R26x1", resnet_width=0.5).feature_maps(images(1, 64), [0, 2])
    assert [stage.shape[1:] for stage in maps] == [(128, 16, 16), (512, 4, 4)]


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("R50+B/8", {}, "multiple of 16"),
        ("R50x1", {"drop_path": 0.1}, r"Set drop_path to 0\.$"),
        ("R50x1", {"block_attention": "window"}, r"Set block_attention to global\.$"),
        ("R50x1", {"depth": 2}, "depth can't be 2"),
        ("B/16", {"depth": 0}, "depth can't be 0"),
        ("R51+B/16", {}, "Unknown name"),
    ],
)
def test_what_does_not_apply_is_refused(name, fields, message):
    with pytest.raises(UserError, match=message):
        create_model(name, **fields)
