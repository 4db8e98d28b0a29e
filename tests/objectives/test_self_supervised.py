import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import ViTMAEConfig, ViTMAEForPreTraining

from tests.support.models import SMALL, images
from tests.support.peers import timm_twin
from vitscale import UserError
from vitscale.config import Config, load_config
from vitscale.data.sample import Batch
from vitscale.model import RandomKey
from vitscale.model.patches import shuffle_patches
from vitscale.model.positions import sincos_positions
from vitscale.objectives import create_objective
from vitscale.objectives.masked_patch import choose_corruption
from vitscale.objectives.spec import spec_of
from vitscale.training.configuration import run_config
from vitscale.training.initial_weights import objective_from_init

KEY = RandomKey(3, 5, 0)


def objective(name, **settings):
    model = SMALL | {"num_classes": 0}
    return create_objective(Config(model=model, objective={"name": name, **settings}))


def batch(pixels):
    return Batch([pixels], -torch.ones(len(pixels), dtype=torch.long), len(pixels))


@pytest.mark.parametrize("normalise", [False, True])
def test_maes_loss_and_gradients_are_transformers(normalise, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2}
    halves = {f"decoder_{k}": v // 2 if "size" in k else v for k, v in sizes.items()}
    settings = {"image_size": 20, "patch_size": 4, "mask_ratio": 0.6, "initializer_range": 0.2}
    theirs = ViTMAEForPreTraining(
        ViTMAEConfig(**sizes | halves | settings, norm_pix_loss=normalise)
    )
    # A new one of theirs has zeros here. The published weights' test holds the table to MAE's.
    theirs.decoder.decoder_pos_embed.data[:, 1:] = sincos_positions((5, 5), 16, endpoint=False)
    theirs.save_pretrained(tmp_path)
    config = run_config({"init": str(tmp_path), "objective.name": "mae"}, demo=False)
    ours = objective_from_init(config.with_model(num_classes=0), None, 1)

    noise = torch.from_numpy(shuffle_patches(KEY, 6, 25).argsort()).float()
    losses = ours(batch(images()), KEY).losses.mean(), theirs(images(), noise=noise).loss
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    for own, peers in (
        (ours.model.cls_token, theirs.vit.embeddings.cls_token),
        (ours.decoder.mask_token, theirs.decoder.mask_token),
    ):
        assert (own.grad - peers.grad).norm() < 1e-4 * peers.grad.norm()


def test_maes_encoder_sees_the_visible_quarter_only():
    mae, seen = objective("mae"), []
    mae.model.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    scores = mae(batch(images()), KEY)
    hidden = scores.pictures()[..., :20]
    assert (seen, (hidden == 0).sum()) == ([1 + 6], 6 * 3 * 19 * 16)
    assert torch.equal(mae(batch(hidden), KEY).outputs, scores.outputs)


def test_a_perfect_prediction_is_drawn_as_the_image():
    mae, pixels = objective("mae"), images()
    masked = torch.from_numpy(shuffle_patches(KEY, 6, 25)[:, 6:, None])
    patches = F.unfold(pixels, 4, stride=4).view(6, 3, 16, 25).permute(0, 3, 2, 1).flatten(2)
    perfect = ((patches - patches.mean(2, True)) / patches.std(2, keepdim=True)).take_along_dim(
        masked, 1
    )
    mae.decoder.register_forward_hook(lambda *_: perfect)
    pictures = mae(batch(pixels), KEY).pictures()
    torch.testing.assert_close(pictures[..., 20:], torch.cat([pixels, pixels], dim=3))


def test_half_the_patches_are_corrupted_80_10_10():
    chosen, stand_ins = choose_corruption(KEY, 400, 50, 25)
    replaced = np.take_along_axis(stand_ins, chosen, axis=1)
    assert (stand_ins != np.arange(50)).sum() == (replaced != chosen).sum()
    assert all(len(set(row)) == 25 for row in chosen)
    shares = (replaced == 50).mean(), (replaced == chosen).mean()
    assert shares == pytest.approx((0.8, 0.1), abs=0.015)
    later = choose_corruption(KEY._replace(first=397), 3, 50, 25)
    np.testing.assert_array_equal(later[1], stand_ins[397:])


def test_masked_patch_prediction_equals_a_plain_one():
    ours, colours = objective("masked_patch"), torch.randint(0, 8, (2, 3, 5, 5)) * 32
    pixels = colours.repeat_interleave(4, 2).repeat_interleave(4, 3) / 127.5 - 1  # on levels' edges
    chosen, stand_ins = choose_corruption(KEY, 2, 25, 13)
    twin = timm_twin(ours.model)

    def corrupt(_, __, embedded):
        rows = zip(embedded, stand_ins, strict=True)
        return torch.stack([torch.cat([each, ours.mask_token[0]])[taken] for each, taken in rows])

    twin.patch_embed.register_forward_hook(corrupt)
    logits = ours.colour_head(twin.forward_features(pixels)[:, 1:])
    red, green, blue = (colours.flatten(2) // 32).unbind(1)
    expected = [
        F.cross_entropy(logits[i, chosen[i]], (64 * red + 8 * green + blue)[i, chosen[i]])
        for i in range(2)
    ]
    torch.testing.assert_close(ours(batch(pixels), KEY).losses, torch.stack(expected))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model.resnet_stages": "1"}, "a ResNet"),
        ({"model.pre_logits": True}, "pre_logits"),
        ({"model.positions": "relative"}, "relative positions"),
        ({"model.patch_dropout": 0.5}, "mask_ratio"),
        ({"objective.decoder_heads": 5}, "its 5 heads"),
    ],
    ids=str,
)
def test_what_mae_cannot_train_is_refused(flags, message):
    with pytest.raises(UserError, match=f"mae doesn't go with .*{message}"):
        spec_of(load_config([], flags | {"objective.name": "mae"}))
