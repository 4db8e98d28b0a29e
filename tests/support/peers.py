"""The independent answers: timm's model, and a plain torch loop around it."""

import io
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import f1_score, recall_score
from timm.data import create_transform
from timm.models.vision_transformer import VisionTransformer
from timm.optim import Lamb, param_groups_layer_decay

from tests.support.runs import final_weights, metrics, objective_with_random_head
from tests.support.shards import read_with_tarfile, training_set
from vitscale import load_model
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.model import RandomKey
from vitscale.model.drop_path import keep_mask
from vitscale.model.patches import choose_visible


def timm_twin(model):
    config = model.config
    twin = VisionTransformer(
        img_size=config.image_size,
        patch_size=config.patch_size,
        num_classes=config.classes,
        embed_dim=config.width,
        depth=config.depth,
        num_heads=config.heads,
        qk_norm=config.qk_norm,
        init_values=config.layer_scale,
        act_layer=partial(torch.nn.GELU, approximate="tanh" if config.gelu == "tanh" else "none"),
        global_pool="token" if config.pool == "token" else "avg",
        class_token=config.has_class_token,
        no_embed_class=not config.class_position,
        fc_norm=config.fc_norm,
    )
    twin.load_state_dict(model.state_dict())
    return twin


class Masked(torch.nn.Module):
    """Drop path as everyone else does it: compute all, then multiply."""

    def __init__(self, factors):
        super().__init__()
        self.factors = torch.tensor(factors, dtype=torch.float32)[:, None, None]

    def forward(self, x):
        return x * self.factors


def mask_branches(twin, rates, key, count):
    """`rates` has one for each block."""
    keep = 1 - np.repeat(rates, 2)
    factors = keep_mask(key, count, keep) / keep[:, None]
    for block, (attn, mlp) in zip(twin.blocks, factors.reshape(len(rates), 2, -1), strict=True):
        block.drop_path1, block.drop_path2 = Masked(attn), Masked(mlp)


class Gathered(torch.nn.Module):
    """Patch dropout as timm does it: embed all, then pick."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens = torch.from_numpy(tokens)

    def forward(self, x):
        return torch.stack([sample[kept] for sample, kept in zip(x, self.tokens, strict=True)])


def drop_patches(twin, config, key, count):
    visible = choose_visible(key, count, config.patches, config.visible_patches)
    with_class_token = np.pad(visible + 1, ((0, 0), (1, 0)))
    twin.patch_drop = Gathered(with_class_token if config.pool == "token" else visible)


def plain_run(config, skip=(), after_step=None, model=None, other=None, rows=None, loss=None):
    """Losses, gradient norms and final weights, with no DeepSpeed and no vitscale model.

    `rows` are each sample's targets, in place of its class, for the function `loss`.
    """
    criterion = loss or partial(F.cross_entropy, label_smoothing=config.objective.smoothing)
    optim, size, steps = config.optim, config.train.batch_size, config.train.duration
    torch.manual_seed(config.train.seed)
    model = model or timm_twin(objective_with_random_head(config).model)
    optimizer = plain_optimizer(model, optim, other)
    batches = TrainBatches(training_set(config), config, BatchShard(0, 1, size, 1))

    warmup = config.train.warmup
    cosine = (1 + np.cos(np.pi * np.arange(steps - warmup) / (steps - warmup))) / 2
    rates = optim.lr * np.concatenate([np.arange(1, warmup + 1) / warmup, cosine])
    losses, norms = [], []
    for step, lr in enumerate(rates):
        if step + 1 in skip:
            continue
        epoch, start = batches.order.locate(step)
        own = None if rows is None else rows[batches.order.samples_at(epoch, start + np.r_[:size])]
        images, targets = plain_batch(batches[step], config.model.classes, own)
        drop_rates = [config.model.drop_path] * config.model.depth
        mask_branches(model, drop_rates, RandomKey(config.train.seed, step, 0), size)
        is_dropping = step < (config.train.patch_dropout_until or steps)
        now = {"image_size": images.shape[2:]} | ({} if is_dropping else {"patch_dropout": 0})
        drop_patches(
            model, config.with_model(**now).model, RandomKey(config.train.seed, step, 0), size
        )
        loss = criterion(model(images), targets)
        optimizer.zero_grad()
        loss.backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip or 1e30)))
        for group in optimizer.param_groups:
            group["lr"] = float(lr) * group["lr_scale"]
        optimizer.step()
        losses.append(loss.item())
        if after_step:
            after_step(model, optimizer)
    return losses, norms, model.state_dict()


def plain_optimizer(model, optim, other=None):
    # The final norm goes with the head, as in BEiT and MAE. timm gives it the last block's rate.
    layers = {"stem": r"^cls_token|pos_embed|patch_embed", "blocks": r"^blocks\.(\d+)"}
    model.group_matcher = lambda coarse: layers
    groups = param_groups_layer_decay(
        model, optim.weight_decay, model.no_weight_decay(), layer_decay=optim.layer_decay
    )
    if optim.head_lr_scale != 1:
        head = set(model.head.parameters())
        groups = [
            group
            | {"params": [p], "lr_scale": optim.head_lr_scale if p in head else group["lr_scale"]}
            for group in groups
            for p in group["params"]
        ]
    if other:
        return other(groups, {"lr": 0})
    if optim.name == "lamb":  # its own clipping would come on top of the loop's
        return Lamb(groups, eps=optim.eps, max_grad_norm=None)
    if optim.name == "adamw":
        return torch.optim.AdamW(groups, eps=optim.eps)
    return torch.optim.SGD(groups, momentum=0.9)


def assert_follows_plain_torch(folder, config, skip=(), model=None, atol=2e-5, other=None):
    losses, norms, weights = plain_run(config, skip, model=model, other=other)
    applied = [line for line in metrics(folder, "loss") if line["step"] not in skip]
    assert [line["loss"] for line in applied] == pytest.approx(losses, abs=atol)
    assert [line["grad_norm"] for line in applied] == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(final_weights(folder), dict(weights), atol=atol, rtol=0)


def plain_batch(batch, classes, rows=None):
    """Normalise to [-1, 1], then mix one sample at a time."""
    images = batch.pixels.permute(0, 3, 1, 2) / 127.5 - 1
    targets = F.one_hot(batch.labels, classes).float() if rows is None else rows
    if batch.mixes is None:
        return images, targets
    mixed_images, mixed_targets = [], []
    for i, (j, blend, (left, top, right, bottom)) in enumerate(zip(*batch.mixes, strict=True)):
        image = blend * images[i] + (1 - blend) * images[j]
        image[:, top:bottom, left:right] = images[j][:, top:bottom, left:right]
        own = blend * (1 - (right - left) * (bottom - top) / images[i][0].numel())
        mixed_images.append(image)
        mixed_targets.append(own * targets[i] + (1 - own) * targets[j])
    return torch.stack(mixed_images), torch.stack(mixed_targets)


def plain_evaluation(folder, shards):
    transform = create_transform(16, crop_pct=0.875, mean=(0.5,) * 3, std=(0.5,) * 3)
    encoded, labels = zip(*read_with_tarfile(shards), strict=True)
    images = torch.stack([transform(Image.open(io.BytesIO(each))) for each in encoded])
    logits, labels = timm_twin(load_model(folder))(images), torch.tensor(labels)
    better = (logits > logits.gather(1, labels[:, None])).sum(1)
    of_those_present = {"labels": labels.unique(), "average": "macro", "zero_division": 0}
    return {
        "val_top1": 100 * (better < 1).sum().item() / len(labels),
        "val_top5": 100 * (better < 5).sum().item() / len(labels),
        "val_mean_class_top1": 100 * recall_score(labels, logits.argmax(1), **of_those_present),
        "val_macro_f1": 100 * f1_score(labels, logits.argmax(1), **of_those_present),
        "val_loss": F.cross_entropy(logits, labels).item(),
        "val_samples": len(labels),
    }
