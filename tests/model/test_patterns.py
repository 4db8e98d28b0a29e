"""Attention patterns, against their rules as dense masks and against transformers' ViTDet."""

import itertools
import json

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.commands import refusal, succeed
from tests.support.marks import slow
from tests.support.models import images, logits_and_gradients, save_small_model, small_model
from vitscale import UserError, create_model, load_model
from vitscale.config import ModelConfig, load_config
from vitscale.config.intent import without_idle_settings
from vitscale.model import RandomKey
from vitscale.model.attention import Attention
from vitscale.model.network import compile_blocks
from vitscale.objectives.spec import spec_of
from vitscale.planning.trace import run_flops

KINDS = "window", "strided", "neighbourhood", "rows", "columns", "global"
VITDET = {"block_attention": "window", "pad_windows": True, "decomposed_positions": True}


def sees(kind, size, grid, query, key):
    """The rule for two patches, each a row and a column."""
    pairs = list(zip(query, key, grid, strict=True))
    if kind == "window":
        return all(a // size == b // size for a, b, _ in pairs)
    if kind == "strided":
        return all((a - b) % size == 0 for a, b, _ in pairs)
    if kind == "neighbourhood":  # The nearest `size` places on each axis.
        return all(b in sorted(range(n), key=lambda c: abs(c - a))[:size] for a, b, n in pairs)
    return {"rows": query[0] == key[0], "columns": query[1] == key[1], "global": True}[kind]


def dense_mask(kind, size, grid, front=0, causal=False):
    """The rules are separable, so each axis is worked out alone."""
    rows = [
        [sees(kind, size, grid, (a, 0), (b, 0)) for b in range(grid[0])] for a in range(grid[0])
    ]
    across = range(grid[1])
    columns = [[sees(kind, size, grid, (0, a), (0, b)) for b in across] for a in across]
    mask = torch.kron(torch.tensor(rows), torch.tensor(columns))
    return F.pad(mask.tril() if causal else mask, (front, 0, front, 0), value=True)


def attention_layer(kind, size, grid, **fields):
    name = "axial" if kind in ("rows", "columns") else kind
    sizes = {"image_size": grid, "patch_size": 1, "depth": 2, "width": 8, "heads": 2}
    config = ModelConfig(**sizes, block_attention=name, window=size, pool="mean", **fields)
    torch.manual_seed(0)
    layer = Attention(config, block=kind == "columns").double()
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.5)
    return layer


def plain_attention(layer, x, mask, places=None):
    """Return the weights and the output. `places` are the last tokens' rows and columns."""
    q, k, v = layer.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    logits = q @ k.mT / 2
    if places is not None:
        front = x.shape[1] - len(places)
        for axis, table in enumerate((layer.rel_pos_h, layer.rel_pos_w)):
            offsets = places[:, None, axis] - places[None, :, axis] + len(table) // 2
            embeddings = table[offsets.clamp(0, len(table) - 1)]
            gains = torch.einsum("bhqd,qkd->bhqk", q[:, :, front:], embeddings)
            logits = logits + F.pad(gains, (front, 0, front, 0))
    weights = logits.masked_fill(~mask, -torch.inf).softmax(dim=-1)
    return weights, layer.proj((weights @ v).transpose(1, 2).flatten(2))


def assert_same_values_and_gradients(found, expected, leaves):
    torch.testing.assert_close(found, expected)
    direction = torch.randn_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, leaves, direction) for y in (found, expected))
    )


def places_on(grid):
    return torch.tensor(list(itertools.product(*map(range, grid))))


sides = st.integers(1, 9) | st.integers(14, 27)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(st.tuples(sides, sides), st.integers(2, 11), st.sampled_from([0, 1, 3, "causal"]))
@example((17, 25), 7, 1)
@example((19, 16), 3, "causal")
@example((3, 89), 9, 0)
def test_a_pattern_equals_its_rule_as_a_dense_mask(kind, grid, size, front):
    causal, front = front == "causal", 0 if front == "causal" else front
    size |= kind == "neighbourhood"
    layer = attention_layer(kind, size, grid, causal=causal)
    x = torch.randn(2, front + grid[0] * grid[1], 8, dtype=torch.float64, requires_grad=True)
    weights, expected = plain_attention(layer, x, dense_mask(kind, size, grid, front, causal))
    assert_same_values_and_gradients(layer(x), expected, [x, *layer.parameters()])
    torch.testing.assert_close(layer.weights(x, grid), weights)


@settings(max_examples=30)
@given(
    st.sampled_from(["window", "global"]),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.integers(2, 6),
    st.integers(0, 2),
    st.booleans(),
)
def test_decomposed_positions_and_padding_equal_a_dense_bias(kind, grid, size, front, pads):
    layer = attention_layer(kind, size, grid, decomposed_positions=True, pad_windows=pads)
    x = torch.randn(2, front + grid[0] * grid[1], 8, dtype=torch.float64, requires_grad=True)
    whole = [n + -n % size for n in grid] if pads and kind == "window" else grid
    ends = 0, 0, 0, whole[1] - grid[1], 0, whole[0] - grid[0]
    padded = torch.cat(
        [x[:, :front], F.pad(x[:, front:].unflatten(1, grid), ends).flatten(1, 2)], 1
    )
    is_real = F.pad((places_on(whole) < torch.tensor(grid)).all(dim=1), (front, 0), value=True)
    mask = dense_mask(kind, size, whole, front)
    mask[:front] = is_real
    weights, expected = plain_attention(layer, padded, mask, places_on(whole))
    assert_same_values_and_gradients(layer(x), expected[:, is_real], [x, *layer.parameters()])
    among_real = F.normalize(weights[:, :, is_real][..., is_real], p=1, dim=-1, eps=0)
    torch.testing.assert_close(layer.weights(x, grid), among_real)


def test_a_heads_queries_keep_their_own_mask():
    layer, x = attention_layer("window", 2, (3, 3)), torch.randn(2, 12, 8, dtype=torch.float64)
    attn_mask = torch.rand(2, 2, 9) < 0.5
    mask = dense_mask("window", 2, (3, 3), front=3).repeat(2, 1, 1, 1)
    mask[:, 0, :2, 3:] = attn_mask
    torch.testing.assert_close(layer(x, attn_mask=attn_mask), plain_attention(layer, x, mask)[1])


@pytest.mark.parametrize("kind", ["neighbourhood", "strided", "global"])
def test_the_largest_logit_is_among_the_pairs_that_are_seen(kind):
    layer = attention_layer(kind, 3, (17, 4), causal=True)
    x, layer.largest_logit = torch.randn(1, 68, 8).double(), torch.tensor(-torch.inf).double()
    layer(x)
    q, k, _ = layer.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    seen = (q @ k.mT / 2)[..., dense_mask(kind, 3, (17, 4), causal=True)]
    torch.testing.assert_close(layer.largest_logit, seen.max())


@pytest.mark.parametrize(("built_for", "size"), [(28, 28), ((20, 36), (20, 36)), (16, 28)])
def test_vitdets_variant_equals_transformers(built_for, size):
    from transformers import VitDetConfig, VitDetModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
    windows = {"window_size": 3, "window_block_indices": [0, 1], "pretrain_image_size": 16}
    torch.manual_seed(0)
    theirs = VitDetModel(
        VitDetConfig(
            **sizes, **windows, image_size=built_for, use_relative_position_embeddings=True
        )
    ).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    fields = {"window": 3, "global_blocks": -1, "pool": "mean", "final_norm": False}
    fields |= {"num_classes": 0, "antialias_positions": False, "image_size": built_for}
    ours = small_model(**VITDET, **fields)

    def our_name(name):
        name = name.replace("encoder.layer", "blocks").replace("attention", "attn")
        return name.replace("embeddings.projection", "patch_embed.proj")

    shared = {our_name(n): p for n, p in theirs.named_parameters() if "position_emb" not in n}
    table = theirs.embeddings.get_absolute_positions(
        theirs.embeddings.position_embeddings, True, *ours.config.grid
    )
    ours.load_state_dict(shared | {"pos_embed": table.flatten(1, 2)})
    pixels = torch.randn(2, 3, *(size if isinstance(size, tuple) else (size, size)))
    (found,), expected = ours.feature_maps(pixels), theirs(pixels).last_hidden_state
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    direction = torch.randn_like(found)
    gradients = torch.autograd.grad(found, [ours.get_parameter(n) for n in shared], direction)
    wanted = torch.autograd.grad(expected, list(shared.values()), direction)
    torch.testing.assert_close(gradients, wanted, atol=3e-4, rtol=1e-4)


def test_each_block_gets_its_pattern():
    def patterns(**fields):
        model = small_model(depth=6, **fields)
        return " ".join(block.attn.pattern.kind for block in model.blocks)

    assert patterns(block_attention="axial", global_blocks="1,-1") == (
        "rows global columns rows columns global"
    )
    assert patterns(block_attention="window,strided") == " ".join(["window strided"] * 3)
    listed = "global window neighbourhood strided window global"
    assert patterns(block_attention=listed.split()) == listed


PATTERNS = {
    "window": {"block_attention": "window", "window": 2, "registers": 2, "positions": "rope"},
    "strided": {"block_attention": "strided", "window": 2, "qk_norm": True},
    "neighbourhood": {"block_attention": "neighbourhood", "window": 3},
    "axial": {"block_attention": "axial", "pool": "mean"},
    "vitdet": VITDET | {"window": 3, "global_blocks": 1, "qkv_bias": "qv", "qk_norm": True},
}


@pytest.mark.parametrize("name", PATTERNS)
def test_recomputation_and_the_last_blocks_shortcut_change_nothing(name):
    fields, key = PATTERNS[name] | {"drop_path": 0.4}, RandomKey(0, 1, 0)
    plain = small_model(**fields)
    plain.norm.register_forward_hook(lambda *_: None)  # The last block then computes all tokens.
    expected = logits_and_gradients(plain, images(), key)
    for level in "none", "cheap", "full":
        found = logits_and_gradients(small_model(**fields, recompute=level), images(), key)
        torch.testing.assert_close(found, expected)


def test_the_fused_backward_pass_counts_the_padding_in_the_keys_bias():
    fields = {"block_attention": "window", "window": 3, "pad_windows": True, "pool": "mean"}
    fused = small_model(**fields)
    for block in fused.blocks:
        block.fused = True
    expected = logits_and_gradients(small_model(**fields), images())
    torch.testing.assert_close(logits_and_gradients(fused, images()), expected)


@pytest.mark.parametrize("name", [slow(name) for name in PATTERNS])
def test_compiled_blocks_give_the_same(name):
    fields = PATTERNS[name] | {"drop_path": 0.4, "recompute": "cheap", "image_size": "20x68"}
    pixels, key, compiled = torch.randn(6, 3, 20, 68), RandomKey(0, 1, 0), small_model(**fields)
    compile_blocks(compiled)
    expected = logits_and_gradients(small_model(**fields), pixels, key)
    torch.testing.assert_close(logits_and_gradients(compiled, pixels, key), expected)


@pytest.mark.parametrize("name", PATTERNS)
def test_only_neighbourhoods_get_a_mask_and_no_call_has_all_pairs(name):
    calls = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            if "flash_attention" in op.__name__:
                calls.append((args[0].shape[2] * args[1].shape[2], kwargs.get("attn_mask")))
            return op(*args, **kwargs or {})

    model = small_model(**PATTERNS[name] | {"global_blocks": ()}, image_size=132)
    with Spy():
        model(images(1, 132), output="tokens")
    assert len(calls) >= 3
    assert max(pairs for pairs, _ in calls) < 33**4 / 12
    assert any(mask is not None for _, mask in calls) == (name == "neighbourhood")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"block_attention": "window", "patch_dropout": 0.5},
            "window needs all patches. Set patch",
        ),
        ({"block_attention": "axial", "positions": "relative"}, "positions: relative"),
        ({"block_attention": "neighbourhood", "window": 4}, "must be odd"),
        ({"block_attention": "window,strided"}, "2 patterns for 3 blocks"),
        ({"block_attention": "window", "global_blocks": 3}, "numbered 0 to 2"),
        ({"block_attention": "local"}, "'neighbourhood' or 'axial'"),
        ({"block_attention": "strided", "decomposed_positions": True}, "not strided"),
        (VITDET | {"positions": "rope"}, "no angles for the padding"),
        ({"causal": True}, "would see no patch"),
    ],
)
def test_what_cant_be_combined_is_refused_by_name(fields, message):
    with pytest.raises(UserError, match=message):
        small_model(**fields)


def test_a_run_refuses_hidden_patches_and_settings_without_an_effect():
    with pytest.raises(UserError, match=r"mae doesn't go with model\.block_attention axial"):
        spec_of(load_config(["mae/b16"], {"model.block_attention": "axial"}))
    with pytest.raises(UserError, match="needs all patches"):
        small_model(block_attention="axial")(images(1), visible=torch.arange(4)[None])
    with pytest.raises(UserError, match=r"model\.window has no effect without model\.block_att"):
        without_idle_settings(load_config([], {"model.window": 14}), {})


def test_any_backbone_takes_a_pattern_which_then_travels_with_it(tmp_path):
    plain = save_small_model(tmp_path / "plain")
    # Tables of zeros, and a window as large as the grid, change nothing.
    same = load_model(tmp_path / "plain", **VITDET, window=5)
    torch.testing.assert_close(same(images()), plain(images()))

    saved = save_small_model(tmp_path / "vitdet", **PATTERNS["vitdet"])
    assert torch.equal(load_model(tmp_path / "vitdet")(images()), saved(images()))
    larger = load_model(tmp_path / "vitdet", image_size=28)
    assert [len(block.attn.rel_pos_h) for block in larger.blocks] == [5, 13, 5]
    torch.testing.assert_close(larger(images(2, 28)), saved(images(2, 28)))
    assert not create_model("Ti/16", depth=1, **VITDET).blocks[0].attn.rel_pos_w.any()


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_an_export_that_cant_express_the_pattern_is_refused(library, tmp_path):
    save_small_model(tmp_path / "model", block_attention="axial")
    words = "export", tmp_path / "model", tmp_path / "out", "--format", library
    assert "can't express model.block_attention axial" in refusal(*words)
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PATTERNS)
def test_onnx_takes_any_batch_size(name, tmp_path):
    model, file = small_model(**PATTERNS[name], image_size="12x68").eval(), tmp_path / "m.onnx"
    pixels, options = torch.randn(3, 3, 12, 68), {"dynamic_axes": {"x": [0]}, "dynamo": False}
    torch.onnx.export(model, (pixels[:2],), file, input_names=["x"], **options)
    (logits,) = onnxruntime.InferenceSession(file).run(None, {"x": pixels.numpy()})
    torch.testing.assert_close(torch.tensor(logits), model(pixels), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["strided", "vitdet"])
def test_blocks_that_a_user_compiles_take_any_batch_and_grid(name):
    torch.compiler.reset()
    model, eager = small_model(**PATTERNS[name]), small_model(**PATTERNS[name])
    model.compile_blocks()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for count, size in (2, 20), (3, 20), (4, 28):
            torch.testing.assert_close(model(images(count, size)), eager(images(count, size)))


def test_inspect_shows_that_a_window_attends_only_nearby(tmp_path):
    save_small_model(tmp_path / "model", block_attention="window", window=2, global_blocks=1)
    Image.effect_noise((20, 20), 64).save(tmp_path / "noise.png")
    succeed("inspect", tmp_path / "model", tmp_path / "noise.png", "--output", tmp_path / "out")
    distances = json.loads((tmp_path / "out" / "inspection.json").read_text())["attention_distance"]
    assert max(distances[0] + distances[2]) < 4 * 2**0.5 < min(distances[1])


@pytest.mark.parametrize("kind", ["window", "strided", "axial"])
def test_the_planner_counts_only_the_pairs_that_are_seen(kind):
    def flops(**fields):
        sizes = {"image_size": "5x7", "patch_size": 1, "depth": 2, "width": 8, "heads": 2}
        fields = sizes | {"pool": "mean", "registers": 1} | fields
        return run_flops(load_config([], {f"model.{name}": v for name, v in fields.items()}))

    kinds = ("rows", "columns") if kind == "axial" else (kind, kind)
    hidden = sum(int((~dense_mask(each, 3, (5, 7))).sum()) for each in kinds)
    assert flops() - flops(block_attention=kind, window=3) == 3 * 4 * 8 * hidden
