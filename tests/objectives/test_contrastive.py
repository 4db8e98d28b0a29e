"""The image-text loss and its gradients, against autograd on the whole matrix of logits."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.support.captions import CONTEXT, END, PAIR, VOCABULARY
from vitscale import Batch, RandomKey, Ranks, UserError
from vitscale.config import load_config
from vitscale.objectives import create_objective, pair_loss
from vitscale.objectives.spec import fitted_to_objective


@given(st.integers(2, 9), st.integers(1, 90), st.booleans(), st.sampled_from([1.0, 14.0, 100.0]))
def test_the_loss_and_its_gradients_are_autograds_in_any_block_size(count, most, is_sigmoid, scale):
    torch.manual_seed(count)
    images, texts = (F.normalize(torch.randn(count, 5).double()).requires_grad_() for _ in "ab")
    scale, bias = (torch.tensor([v]).double().requires_grad_() for v in (scale, -2.0 * is_sigmoid))
    logits, own = scale * images @ texts.T + bias, torch.arange(count)
    if is_sigmoid:
        losses = -F.logsigmoid((2 * torch.eye(count) - 1) * logits).sum(dim=1)
    else:
        losses = (
            sum(F.cross_entropy(each, own, reduction="none") for each in (logits, logits.T)) / 2
        )
    expected = torch.autograd.grad(losses.sum(), [images, texts, scale, bias])

    with patch.object(pair_loss, "_LOGITS_AT_A_TIME", most):
        found = pair_loss.pair_loss(images, texts, scale, bias, is_sigmoid, Ranks())
    torch.testing.assert_close(found.losses, losses.detach())
    of_scalars = [each.sum(dim=0, keepdim=True) for each in found[4:]]
    torch.testing.assert_close([*found[2:4], *of_scalars], list(expected))
    assert found.hits.tolist() == (logits.argmax(dim=1) == own).tolist()


def objective_of(flags):
    flags = PAIR | {"text.vocabulary": VOCABULARY, "text.end_token": END} | flags
    torch.manual_seed(0)
    return create_objective(fitted_to_objective(load_config(["clip/b16"], flags, demo=False)))


def micro_batches(sizes):
    torch.manual_seed(1)
    images, tokens = torch.randn(12, 3, 16, 16), torch.randint(VOCABULARY, (12, CONTEXT))
    tokens[:, -1] = END
    parts = zip(images.split(sizes), tokens.split(sizes), range(0, 12, sizes), strict=True)
    return [
        (Batch([x], torch.zeros(sizes), sizes, {"captions": t}), RandomKey(0, 0, first))
        for x, t, first in parts
    ]


@pytest.mark.parametrize(
    ("flags", "size", "passes"),
    [({}, 12, (1, 1)), ({}, 4, (6, 6)), ({"model.freeze": "all"}, 4, (3, 6))],
    ids=["one micro-step", "cached", "frozen images"],
)
def test_a_tower_runs_twice_only_if_it_trains_and_accumulates(flags, size, passes):
    objective, calls = objective_of(flags), []
    objective.model.register_forward_hook(lambda *_: calls.append("images"))
    objective.model.text.register_forward_hook(lambda *_: calls.append("texts"))
    parts = micro_batches(size)
    with torch.no_grad():
        prepared = objective(parts, Ranks())
    for (batch, key), each in zip(parts, prepared, strict=True):
        objective(Batch(**vars(batch) | {"prepared": each}), key).losses.mean().backward()
    assert (calls.count("images"), calls.count("texts")) == passes
    assert all(p.grad is not None for p in objective.parameters() if p.requires_grad)


@pytest.mark.parametrize("causal", [True, False])
def test_the_last_text_block_computes_one_token_to_the_same_effect(causal):
    tower = objective_of({"text.causal": causal}).model.text.double()
    tokens, shapes = micro_batches(12)[0][0].fields["captions"], []
    tokens[0, 0] = END
    short = tower(tokens)
    gradients = torch.autograd.grad(short.square().sum(), tower.token_embed.weight)
    tower.blocks[-1].register_forward_hook(lambda _, __, output: shapes.append(output.shape[1]))
    whole = tower(tokens)
    assert shapes == [CONTEXT]
    torch.testing.assert_close(short, whole)
    expected = torch.autograd.grad(whole.square().sum(), tower.token_embed.weight)
    torch.testing.assert_close(gradients, expected)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"text.depth": 0}, "Give a text tower"),
        ({"augment.repeats": 2}, "negatives"),
        ({"augment.mixup": 0.2}, "can't follow mixed images"),
        ({"text.heads": 5}, "multiple of heads"),
        ({"eval.prompts": ["a photo"]}, "has no {}"),
    ],
)
def test_what_would_change_the_loss_is_refused(flags, words):
    with pytest.raises(UserError) as refusal:
        objective_of(flags)
    assert words in str(refusal.value)
