"""Registers, RoPE, SwiGLU, attention pooling and the rest, in training, against timm's models."""

import copy

import onnxruntime
import pytest
import timm
import torch
from timm.layers import RotaryEmbeddingDinoV3
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.backbones import timm_model
from tests.support.marks import slow
from tests.support.models import images, logits_and_gradients, saved_activations, small_model
from tests.support.peers import mask_branches
from vitscale import UserError, create_model
from vitscale.evaluation.inspection import follow_attention
from vitscale.model import RandomKey
from vitscale.model.patches import choose_visible
from vitscale.model.positions import rope_table

KEY = RandomKey(0, 3, 0)
# Each is a timm architecture with its arguments. Our settings follow from the name.
TWINS = {
    "vit_giant_patch14_reg4_dinov2": {"mlp_ratio": 3},
    "vit_small_plus_patch16_dinov3_qkvb": {
        "mlp_ratio": 1.5,
        "global_pool": "token",
        "swiglu_align_to": 0,
    },
    "vit_base_patch16_clip_quickgelu_224": {
        "mlp_ratio": 1.5,
        "qkv_bias": False,
        "proj_bias": False,
        "init_values": 0.5,
    },
    "vit_base_patch16_siglip_224": {"mlp_ratio": 1.5, "act_layer": "gelu_tanh"},
}
GATED, DINOV3, CLIP, SIGLIP = TWINS


def twins(name, **fields):
    reference = timm_model(name, depth=3, **TWINS[name]).train()
    fields |= {"qkv_bias": False, "proj_bias": False, "layer_scale": 0.5} if name == CLIP else {}
    ours = small_model(name=name, mlp_size=48, **fields)
    ours.load_state_dict(with_our_names(reference.state_dict()))
    return ours, reference


def with_our_names(tensors):
    return {
        n.replace("gamma_1", "ls1.gamma").replace("gamma_2", "ls2.gamma"): t
        for n, t in tensors.items()
    }


class Visible(torch.nn.Module):
    """Stands in for timm's patch dropout, with our draws."""

    def __init__(self, config, returns_indices):
        super().__init__()
        visible = torch.from_numpy(choose_visible(KEY, 6, config.patches, config.visible_patches))
        prefix = torch.arange(config.prefix_tokens).expand(6, -1)
        self.tokens = torch.cat([prefix, visible + config.prefix_tokens], dim=1)
        self.indices = visible if returns_indices else None

    def forward(self, x):
        x = x.take_along_dim(self.tokens[..., None], dim=1)
        return x if self.indices is None else (x, self.indices)


@pytest.mark.parametrize(
    "name",
    [
        *("vit_giant_patch14_reg4_dinov2", "vit_small_patch14_dinov2", "vit_7b_patch16_dinov3"),
        *("vit_huge_plus_patch16_dinov3_qkvb", "vit_small_plus_patch16_dinov3"),
        *("vit_so400m_patch14_siglip_384", "vit_giantopt_patch16_siglip_256"),
        "vit_large_patch14_clip_quickgelu_336",
    ],
)
def test_the_sizes_have_timms_parameters(name):
    with torch.device("meta"):
        models = create_model(name, num_classes=0), timm.create_model(name, num_classes=0)
    ours, reference = (sum(p.numel() for p in model.parameters()) for model in models)
    assert ours == reference
    assert models[0].config.heads == models[1].blocks[0].attn.num_heads


@pytest.mark.parametrize(
    ("recompute", "dropped"), [("none", 0), ("cheap", 0.4), ("mlp", 0), ("full", 0.4)]
)
@pytest.mark.parametrize("name", TWINS)
def test_gradients_equal_timms_with_drop_path_and_only_the_flash_kernel(name, recompute, dropped):
    ours, reference = twins(name, drop_path=0.4, patch_dropout=dropped, recompute=recompute)
    mask_branches(reference, [0.4] * 3, KEY, 6)
    if dropped:
        reference.patch_drop = Visible(ours.config, returns_indices=name == DINOV3)
    logits, gradients = logits_and_gradients(reference, images())
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        found = logits_and_gradients(ours, images(), KEY)
    torch.testing.assert_close(found, (logits, with_our_names(gradients)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", TWINS)
def test_feature_maps_at_another_size_equal_timms(name):
    (ours, reference), pixels = twins(name), torch.randn(2, 3, 12, 32)
    reference.set_input_size((12, 32))
    expected = reference.forward_intermediates(pixels, [0, 2], norm=True, intermediates_only=True)
    torch.testing.assert_close(ours.feature_maps(pixels, [0, 2], norm=True), expected)
    attending = follow_attention(ours.eval(), images(2))
    assert attending.rollout.shape == (2, 5, 5)
    assert 0.5 < attending.rollout.sum() / 2 <= 1 + 1e-5 or ours.config.pool == "token"


@pytest.mark.parametrize("name", [DINOV3, slow(SIGLIP), slow(CLIP)])
def test_blocks_compile_once(name):
    torch.compiler.reset()
    counters.clear()
    eager, _ = twins(name, drop_path=0.6, patch_dropout=0.3, recompute="cheap", rope_rescale=2)
    compiled = copy.deepcopy(eager)
    compiled.compile_blocks()
    for step in range(6):
        key = RandomKey(0, step, 2)
        with torch.compiler.set_stance(force_backend="aot_eager"):
            found = logits_and_gradients(compiled, images(4), key)
        torch.testing.assert_close(found, logits_and_gradients(eager, images(4), key))
    assert counters["stats"]["unique_graphs"] == 1 + (eager.config.pool == "token")
    assert not counters["graph_break"]


def test_ropes_rescaling_is_one_log_uniform_factor_for_each_step():
    config, cpu = small_model(positions="rope", rope_rescale=2).config, torch.device("cpu")
    sines = RotaryEmbeddingDinoV3(16).get_embed([5, 5])[:, :8]
    torch.testing.assert_close(rope_table(config, None, cpu)[1:, 8:], sines)

    def factor(key):  # of the slowest frequency, which stays under a quarter turn
        return rope_table(config, key, cpu)[1, 11].asin() / sines[0, 3].asin()

    assert factor(RandomKey(0, 1, 0)) == factor(RandomKey(0, 1, 64))
    logs = torch.stack([factor(RandomKey(0, step, 0)) for step in range(400)]).log2()
    torch.testing.assert_close(logs.sort().values, torch.linspace(-1, 1, 400), atol=0.15, rtol=0)
    model = small_model(positions="rope", rope_rescale=2)
    assert not model(images(), KEY).equal(model.eval()(images(), KEY))
    assert model(images(), KEY).equal(small_model(positions="rope")(images()))


def test_rope_saves_no_more_than_its_table():
    def saved(**fields):
        tensors = saved_activations(small_model(pool="mean", **fields), images(8))
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    assert saved(positions="rope") == pytest.approx(saved(), rel=0.01)


def test_the_new_layers_decay_and_freeze_with_their_neighbours():
    model = small_model(registers=2, pre_norm=True, pool="attention", freeze=3)
    assert [model.layer_of(n) for n in ("reg_token", "norm_pre.bias", "attn_pool.q.bias")] == [
        0,
        0,
        4,
    ]
    trained = {name.split(".")[0] for name, p in model.named_parameters() if p.requires_grad}
    assert trained == {"norm", "attn_pool", "head"}
    assert {"reg_token", "attn_pool.latent"} <= model.no_weight_decay()
    # Otherwise they would stay alike.
    assert create_model("Ti/16", registers=2).reg_token.std() > 0.01


@pytest.mark.parametrize("name", [DINOV3, SIGLIP])
def test_a_wrapped_layer_changes_nothing(name):
    ours, reference = twins(name)
    for layer in (module for module in ours.modules() if isinstance(module, torch.nn.Linear)):
        layer.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(ours(images()), reference(images()))


@pytest.mark.parametrize("name", [DINOV3, SIGLIP, slow(GATED), slow(CLIP)])
def test_torch_export_leaves_the_batch_free(name):
    ours, reference = (twin.eval() for twin in twins(name))
    free = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(ours, (images(2),), dynamic_shapes=free).module()
    for count in 1, 5:
        torch.testing.assert_close(program(images(count)), reference(images(count)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [(DINOV3, False), (SIGLIP, False), slow(GATED, False), *(slow(name, True) for name in TWINS)],
)
def test_onnx_export_leaves_the_batch_free(name, dynamo, tmp_path):
    (ours, reference), file = (twin.eval() for twin in twins(name)), tmp_path / "model.onnx"
    free = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(ours, (images(2),), file, input_names=["x"], dynamo=dynamo, **free)
    for count in 1, 5:
        (logits,) = onnxruntime.InferenceSession(file).run(None, {"x": images(count).numpy()})
        torch.testing.assert_close(
            torch.tensor(logits), reference(images(count)), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"positions": "rope", "width": 36}, "multiple of 4, not 18"),
        ({"image_size": 22}, "multiple of patch_size"),
        ({"image_size": 3, "drop_remainder": True}, "multiple of patch_size"),
        ({"pool": "token_and_mean", "fc_norm": True}, "fc_norm"),
        ({"registers": 10**6}, "over the limit"),
    ],
)
def test_what_cannot_go_together_is_named(fields, message):
    with pytest.raises(UserError, match=message):
        small_model(**fields)
