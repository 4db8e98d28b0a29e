"""EoMT's head, loss and schedules, against transformers'."""

import itertools
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import vitscale
from benchmarks.cases import plain_eomt
from tests.support.backbones import disturbed
from vitscale.config import load_config
from vitscale.errors import UserError
from vitscale.model.attention import Attention
from vitscale.objectives import create_objective
from vitscale.objectives.eomt import largest_classes
from vitscale.objectives.matching import UNMATCHED, match
from vitscale.objectives.point_loss import PointLoss

CLASSES, QUERIES, ACROSS, SIDE = 5, 7, 12, 48
KEY = vitscale.RandomKey(0, 0, 0)
REFERENCES = {
    "dinov2": ("Eomt", {}),
    "dinov2 g": ("Eomt", {"use_swiglu_ffn": True, "num_register_tokens": 0, "num_blocks": 3}),
    "dinov3": ("EomtDinov3", {"intermediate_size": 24, "pos_embed_rescale": None}),
}


def reference(name):
    kind, options = REFERENCES[name]
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "num_blocks": 2}
    sizes |= {"image_size": SIDE, "num_queries": QUERIES, "num_labels": CLASSES}
    # Our 21 x 21 candidates are not exactly three times the points.
    sizes |= {"train_num_points": ACROSS**2, "oversample_ratio": 21.01**2 / ACROSS**2}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**sizes | options)
    model = disturbed(getattr(transformers, f"{kind}ForUniversalSegmentation")(config))
    model.attn_mask_probs.zero_()
    return model


def loaded(theirs, folder):
    theirs.save_pretrained(folder)
    return vitscale.load_model(folder)


def objective_of(flags=(), total_steps=1000, like=None):
    small = {"name": "Ti/16", "depth": 3, "width": 16, "heads": 2, "image_size": SIDE}
    small |= {"num_classes": CLASSES, "queries": QUERIES, "recompute": "none"}
    given = {f"model.{name}": value for name, value in small.items()}
    given |= {"objective.points_across": ACROSS, "train.batch_size": 3} | dict(flags)
    config = load_config(["segment/eomt"], {k: v for k, v in given.items() if v is not None}, False)
    torch.manual_seed(0)
    if like is None:
        return create_objective(config, total_steps)
    config = config.model_copy(update={"model": like.config})
    return create_objective(config, total_steps, lambda m: m.load_state_dict(like.state_dict()))


def batch_of(values=(2, CLASSES, 3), size=(SIDE, SIDE)):
    """Return images whose masks are made of rectangles, each with values below its limit."""
    torch.manual_seed(1)
    coarse = torch.stack([torch.randint(limit, (1, 5, 4)) for limit in values]).byte()
    masks, count = F.interpolate(coarse, size)[:, 0], len(values)
    return vitscale.Batch(
        [torch.randn(count, 3, *size)], torch.zeros(count), count, {"mask": masks}
    )


def scored(objective, batch, key=KEY):
    (prepared,) = objective([(batch, key)], vitscale.Ranks())
    return objective(replace(batch, prepared=prepared), key)


def crossings(rows, columns):
    return torch.cartesian_prod(rows, columns).flip(1)


def our_draws(objective, key, theirs, images):
    """Yield our random numbers in the order and the form in which transformers draws its own."""
    cpu, blocks = torch.device("cpu"), objective.head.query_blocks
    fading = key.rand("masked queries", (images, blocks, QUERIES), cpu)
    yield from (fading[:, n] for n in range(blocks) if theirs.attn_mask_probs[n] < 1)
    for_matching = objective.point_loss.draw_for_matching(key, images, cpu)
    points = objective.point_loss.draw_for_loss(key, images, blocks + 1, cpu)
    for lines, is_even in zip(*points, strict=True):
        yield from (crossings(*each)[None] for each in for_matching)
        yield torch.stack([crossings(*each) for each in lines])
        yield torch.stack([crossings(*each) for each in lines[is_even].view(images, 2, -1)])


@pytest.mark.parametrize("name", REFERENCES)
def test_a_folder_of_transformers_gives_its_scores(name, tmp_path):
    theirs, images = reference(name), batch_of().images
    ours, outputs = loaded(theirs, tmp_path), theirs(images)
    expected = transformers.EomtImageProcessor().post_process_semantic_segmentation(
        outputs, [(SIDE, SIDE)] * 3, {"shortest_edge": SIDE, "longest_edge": SIDE}, True
    )
    expected = torch.stack([each.segmentation_scores for each in expected])
    with patch("vitscale.model.heads.eomt._QUERIES_AT_A_TIME", 2):
        torch.testing.assert_close(ours(images), expected)
    probabilities = ours.head.probabilities(F.pad(expected, (0, 1)))
    torch.testing.assert_close(probabilities[..., :-1], expected / expected.sum(1, keepdim=True))
    assert probabilities[..., -1].allclose(torch.tensor(1 / CLASSES))


def test_a_folder_that_needs_masks_in_inference_is_refused(tmp_path):
    (theirs := reference("dinov2")).attn_mask_probs[-1] = 0.5
    with pytest.raises(UserError, match="masked attention in inference"):
        loaded(theirs, tmp_path)


@pytest.mark.parametrize(
    ("name", "step"), [("dinov2", 0), ("dinov2", 999), ("dinov2 g", 500), ("dinov3", 300)]
)
def test_the_loss_and_all_gradients_are_transformers(name, step, tmp_path):
    theirs, batch, key = reference(name), batch_of(), vitscale.RandomKey(3, step, 0)
    objective = objective_of(like=loaded(theirs, tmp_path / "weights"))
    loss = scored(objective, batch, key).losses.mean()
    loss.backward()

    one_hot, labels = plain_eomt.targets(batch.fields["mask"], CLASSES)
    theirs.attn_mask_probs[:] = torch.tensor(objective.masked_fractions(step + 1))
    draws, counts = our_draws(objective, key, theirs, 3), torch.tensor(list(map(len, labels)))

    def rand(*shape, device):
        values = next(draws)
        is_for_each_mask = len(shape) == 3 and shape[0] > 1
        values = values.repeat_interleave(counts, dim=0) if is_for_each_mask else values
        assert values.shape == shape
        return values

    with patch("torch.rand", rand):
        expected = theirs.train()(batch.images, [m.float() for m in one_hot], labels).loss
    torch.testing.assert_close(loss, expected)

    expected.backward()
    for parameter in theirs.parameters():  # Reading them as weights gives them our names.
        parameter.data = parameter.grad
    theirs.attn_mask_probs.zero_()
    wanted = loaded(theirs, tmp_path / "gradients").state_dict()
    found = {name: p.grad for name, p in objective.model.named_parameters()}
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)


def test_the_benchmarks_plain_network_and_loss_are_transformers(tmp_path):
    theirs, batch = reference("dinov2"), batch_of()
    sizes = {"img_size": SIDE, "embed_dim": 16, "depth": 3, "num_heads": 2, "patch_size": 16}
    vit = timm.create_model("vit_small_patch14_reg4_dinov2", **sizes)
    vit.load_state_dict(loaded(theirs, tmp_path).state_dict(), strict=False)
    plain = plain_eomt.Eomt(vit, CLASSES, QUERIES, blocks=2, points=ACROSS**2)
    parts = theirs.query, theirs.class_predictor, theirs.mask_head, theirs.upscale_block
    weights = (parameter for part in parts for parameter in part.parameters())
    for parameter, weight in zip(plain.head.parameters(), weights, strict=True):
        parameter.data = weight.data
    theirs.attn_mask_probs[:], theirs.criterion.oversample_ratio = 1, 3
    one_hot, labels = plain_eomt.targets(batch.fields["mask"], CLASSES)

    def rand(count, *shape, device):  # The two order an image's masks differently.
        return torch.empty(shape).uniform_().expand(count, *shape).clone()

    with patch("torch.rand", rand):
        torch.manual_seed(0)
        expected = theirs.train()(batch.images, [m.float() for m in one_hot], labels).loss
        torch.manual_seed(0)
        torch.testing.assert_close(plain.loss(plain(batch.images), one_hot, labels), expected)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 5), st.lists(st.booleans(), min_size=1, max_size=5), st.integers(0, 99))
def test_no_pairing_costs_less_than_the_matching(queries, is_target, seed):
    costs = torch.randn(2, queries, len(is_target), generator=torch.manual_seed(seed))
    targets = np.flatnonzero(is_target).tolist()
    choices = targets + [UNMATCHED] * (queries - len(targets))
    for problem, slots in zip(costs, match(costs, torch.tensor(is_target)), strict=True):
        table = F.pad(problem, (0, 1)).numpy()
        totals = {
            p: table[range(queries), p].sum() for p in itertools.permutations(choices, queries)
        }
        assert totals[tuple(slots)] == min(totals.values())


def test_costs_that_are_not_finite_are_matched_last():
    costs = torch.tensor([[torch.nan, torch.inf], [1, 2], [1, 5]])
    assert match(costs, torch.tensor([True, True])).tolist() == [UNMATCHED, 1, 0]


def test_ignored_pixels_add_nothing_to_the_costs_the_loss_or_its_gradient():
    loss, masks = PointLoss(CLASSES, ACROSS, 5, 5), batch_of([3]).fields["mask"]
    masks[:, :, SIDE // 2 :], cpu = CLASSES, torch.device("cpu")
    points, lines = loss.draw_for_loss(KEY, 1, 1, cpu), loss.draw_for_matching(KEY, 1, cpu)
    classes = torch.arange(3)[None]

    def results(logits):
        arguments = np.ones((1, 1, 3), bool), classes[None], masks, points, lambda f: f
        losses = loss.of_matched(logits.requires_grad_(), *arguments)
        costs = loss.costs(logits[0].detach(), lines, *loss.labels_at(masks, classes, lines))
        return losses, torch.autograd.grad(losses.sum(), logits)[0], costs

    logits = torch.randn(1, 1, 3, 12, 12)
    uncertain_there = logits.where(torch.arange(12) < 7, 0)
    torch.testing.assert_close(results(logits), results(uncertain_there))
    gradient = results(logits)[1]
    assert gradient[..., :6].any()
    assert not gradient[..., 7:].any()


def test_an_image_with_no_labelled_pixel_changes_nothing():
    objective, batch = objective_of(), batch_of()
    (masks := batch.fields["mask"])[2] = CLASSES
    losses = scored(objective, batch).losses
    without = vitscale.Batch([batch.images[:2]], torch.zeros(2), 2, {"mask": masks[:2]})
    torch.testing.assert_close(losses, F.pad(scored(objective, without).losses, (0, 1)))

    masks[:] = CLASSES
    losses = scored(objective, batch).losses
    gradients = torch.autograd.grad(losses.mean(), list(objective.parameters()))
    assert not losses.any()
    assert not any(gradient.any() for gradient in gradients)


def test_the_largest_classes_get_the_queries_if_these_are_too_few():
    masks = torch.tensor([[[4, 4, 5, 5, 5, 1, 0, 3, 3, 3]], [[2] * 9 + [5]]], dtype=torch.uint8)
    assert largest_classes(masks, 5, 3).tolist() == [[3, 4, 0], [2, 5, 5]]
    assert scored(objective_of({"model.queries": 1}), batch_of()).losses.isfinite().all()


def test_pairs_beyond_one_calls_size_are_scored_too():
    objective, batch = objective_of(), batch_of()
    expected = scored(objective, batch).losses
    with patch("vitscale.objectives.point_loss._PAIRS_FOR_EACH_IMAGE", 1):
        torch.testing.assert_close(scored(objective, batch).losses, expected)


NOISY = {"model.drop_path": 0.4, "model.dropout": 0.2}
BACKBONES = {
    "patch 14": {"model.patch_size": 14, "model.image_size": 28, "model.registers": 2},
    "patch 2": {"model.patch_size": 2, "model.image_size": 8, "model.depth": 1},
    "no class token": {"model.pool": "mean", "model.fc_norm": True, "model.positions": "sincos"},
    "rope": {"model.positions": "rope", "model.rope_rescale": 2, "model.recompute": "full"},
    "relative": {"model.positions": "relative", "model.recompute": "cheap"},
    "frozen": {"model.freeze": "all", "model.layer_scale": 0.5, "model.attention": "flash"},
    "no masks": {"objective.mask_fading": "0,0", "model.image_size": "32x48"},
}


@pytest.mark.parametrize("backbone", BACKBONES)
def test_on_any_vit_a_sample_has_the_same_loss_in_any_micro_batch(backbone):
    objective, key = objective_of(BACKBONES[backbone] | NOISY), vitscale.RandomKey(1, 400, 0)
    batch = batch_of(size=(size := objective.model.config.input_size))
    state, losses = torch.get_rng_state(), scored(objective, batch, key).losses
    assert torch.get_rng_state().equal(state)
    assert losses.mean().item() == pytest.approx(objective.untrained_loss, rel=0.25)
    trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    assert all(each.isfinite().all() for each in torch.autograd.grad(losses.mean(), trained))

    parts = [
        (vitscale.Batch([image], torch.zeros(1), 1, {"mask": mask}), key._replace(first=first))
        for first, image, mask in zip(
            range(3), batch.images.split(1), batch.fields["mask"].split(1), strict=True
        )
    ]
    pairs = zip(parts, objective(parts, vitscale.Ranks()), strict=True)
    apart = [objective(replace(part, prepared=each), key).losses for (part, key), each in pairs]
    torch.testing.assert_close(torch.cat(apart), losses)
    assert objective.model.eval()(batch.images).shape == (3, CLASSES, *size)


def test_a_mask_goes_with_relative_positions():
    config = objective_of(BACKBONES["relative"]).model.config
    attention, x = disturbed(Attention(config)), torch.randn(2, 2 + config.tokens, 16)
    mask = torch.rand(2, 2, config.patches) < 0.5
    weights = attention.weights(x, config.grid).detach()
    weights[:, :, :2, -config.patches :] *= mask[:, None]
    values = attention.project(x, None)[2].unflatten(2, (2, -1))
    expected = torch.einsum("bhqk,bkhd->bqhd", F.normalize(weights, p=1, dim=3), values)
    torch.testing.assert_close(attention(x, attn_mask=mask), attention.proj(expected.flatten(2)))


def test_the_schedules_are_the_papers_on_ade20k():
    objective = objective_of({"model.depth": 24}, total_steps=6 * 6520)
    for step in 1, 6520, 9000, 13040, 20000, 32599, 32600, 39120:
        progress = np.clip(step / 6520 - np.arange(1, 5), 0, 1)
        assert objective.masked_fractions(step) == pytest.approx((1 - progress) ** 0.9, abs=1e-9)
    shares = {"head.queries": 1, "norm.weight": 1, "blocks.23.norm1.bias": 1}
    shares |= {"blocks.22.norm1.bias": 0.8, "blocks.0.norm1.bias": 0.8**23, "cls_token": 0.8**23}
    for (name, share), step in itertools.product(shares.items(), (1, 500, 1000, 1500, 9000)):
        warmth = 1 if name.startswith("head") else np.clip((step - 500) / 1000, 0, 1)
        options = objective.param_options(f"model.{name}", torch.empty(1), step)
        assert options.lr_scale == pytest.approx(share * warmth, rel=0.01)


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_a_short_run_ends_unmasked(steps):
    objective = objective_of({"objective.mask_fading": "0.9,1"}, steps)
    metrics = scored(objective, batch_of(), KEY._replace(step=steps - 1)).metrics
    assert metrics["masked_attention"] == 0


def test_the_queries_blocks_follow_the_depth():
    objectives = (objective_of({"model.depth": depth}) for depth in (1, 12, 24, 40))
    assert [objective.head.query_blocks for objective in objectives] == [1, 3, 4, 5]


RESNET = {"model.name": "R26x1", "model.depth": None, "model.width": None, "model.heads": None}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (RESNET | {"model.resnet_width": 0.5}, "a ResNet has none"),
        ({"model.query_blocks": 4}, "must not exceed the 3 blocks"),
        ({"model.patch_dropout": 0.5}, "takes whole feature maps"),
        ({"objective.mask_fading": "0.5,0.2"}, "after its end"),
        ({"eval.patience": 2}, "still relies on masked attention"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        objective_of(flags)
