import copy

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

from tests.support.marks import slow
from tests.support.models import images, logits_and_gradients, saved_activations, small_model
from tests.support.peers import timm_twin
from vitscale.model import RandomKey
from vitscale.model.tuning import Tuning, tune


@pytest.mark.parametrize("blocks", [None, 2])
@pytest.mark.parametrize("level", ["cheap", "mlp", "full"])
def test_recomputation_changes_no_bit(level, blocks):
    fields = {"dropout": 0.2, "drop_path": 0.3, "layer_scale": 0.5, "qk_norm": True}
    results = []
    for extra in {}, {"recompute": level, "recompute_blocks": blocks}:
        model = small_model(**fields, **extra)
        results.append(logits_and_gradients(model, images()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def saved_widths(**fields):
    """Return what the blocks save, in units of one (batch, tokens, width) tensor."""

    def saved(depth):
        model = small_model(pool="mean", depth=depth, **fields)
        tensors = saved_activations(model, images(8), RandomKey(0, 0, 0))
        return sum(t.untyped_storage().nbytes() for t in tensors) / (8 * 25 * 32 * 4)

    return saved(3) - saved(2)


@pytest.mark.parametrize(
    ("level", "widths"), [("none", 16), ("cheap", 10), ("mlp", 6), ("full", 1)]
)
def test_each_level_saves_what_it_should(level, widths):
    assert saved_widths(recompute=level) == pytest.approx(widths, abs=0.25)


def test_dropped_samples_are_not_saved():
    assert saved_widths(drop_path=0.5) == pytest.approx(8, abs=0.25)


def test_only_the_first_blocks_recompute():
    model = small_model(recompute="mlp", recompute_blocks=2)
    assert [block.recompute for block in model.blocks] == ["mlp", "mlp", "none"]


def test_layer_scale_saves_no_activations():
    gamma = 1 / (8 * 25)
    assert saved_widths(layer_scale=0.5) == pytest.approx(saved_widths() + 2 * gamma)
    assert saved_widths(layer_scale=0.5, recompute="full") == pytest.approx(1 + gamma)


@pytest.mark.parametrize("gamma", [0.0, 1e-6, -1e-20])
def test_a_layer_scale_near_zero_has_timms_gradient(gamma):
    model = small_model(layer_scale=0.5)
    for block in model.blocks:
        block.ls1.gamma.data[::2] = block.ls2.gamma.data[1::2] = gamma
    expected = logits_and_gradients(timm_twin(model), images())
    torch.testing.assert_close(logits_and_gradients(model, images()), expected)


@pytest.mark.parametrize("compiled", [False, slow(True)], ids=["eager", "compiled"])
@pytest.mark.parametrize(("level", "squares"), [("cheap", 0), ("mlp", 4), ("full", 8)])
def test_no_more_is_recomputed_than_the_level_says(level, squares, compiled):
    """`squares` counts width x width products: qkv has 3, proj 1, and fc1 and fc2 4 each."""
    torch.compiler.reset()
    fields = {"layer_scale": 0.5, "drop_path": 0.5, "attention": "math"}
    model = small_model(pool="mean", depth=1, recompute=level, **fields)
    if compiled:
        model.compile_blocks()
    with torch.compiler.set_stance(force_backend="aot_eager_decomp_partition"):
        loss = model(images(8), RandomKey(0, 0, 0)).sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    counts = counter.get_flop_counts()["Global"]
    flops = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)

    in_block = 2 * 4 * 25 * 32**2 * (2 * 12 + squares)  # two gradients for each product
    at_ends = 2 * 8 * 32 * (25 * 48 + 2 * 5)
    assert flops == in_block + at_ends


@pytest.mark.parametrize(
    "fields",
    [
        slow({"recompute": "none", "attention": "flash"}),
        {"recompute": "cheap", "dropout": 0.1},
        slow({"recompute": "mlp", "qk_norm": True}),
        slow({"recompute": "full", "dropout": 0.1, "layer_scale": 0.5}),
    ],
    ids=str,
)
def test_blocks_compile_once_whatever_drop_path_keeps(fields):
    # Tracing and partitioning are tested here; tests/distributed generates the code as well.
    torch.compiler.reset()
    counters.clear()
    eager = small_model(drop_path=0.6, **fields)
    compiled = copy.deepcopy(eager)
    compiled.compile_blocks()

    for step in range(12):  # from none to all of the 4 samples are kept
        key = RandomKey(0, step, 2)
        with torch.compiler.set_stance(force_backend="aot_eager"):
            logits, gradients = logits_and_gradients(compiled, images(4), key)
        torch.testing.assert_close((logits, gradients), logits_and_gradients(eager, images(4), key))
    assert counters["stats"]["unique_graphs"] == 2  # the last block, and all the others
    assert not counters["graph_break"]


@pytest.mark.parametrize("is_tuned", [False, True])
def test_recomputation_repeats_the_draws_of_a_users_dropout(is_tuned):
    results = []
    for level in "none", "full":
        model = small_model(recompute=level)
        model(images())  # A call before the change must not hide the new layer.
        model.blocks[0].mlp.drop = torch.nn.Dropout(0.5)
        if is_tuned:
            tune(model, Tuning())
        torch.manual_seed(0)
        results.append(logits_and_gradients(model, images()))
    torch.testing.assert_close(*results, atol=0, rtol=0)
