"""DINO and DINOv2 on real ranks, against their losses written plainly for the whole batch."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.neighbors import KNeighborsClassifier

import vitscale
from tests.support.backbones import save_backbone
from tests.support.commands import refusal
from tests.support.marks import slow
from tests.support.models import saved_activations
from tests.support.peers import timm_twin
from tests.support.runs import (
    as_arguments,
    column,
    final_weights,
    saved_tensors,
    tiny_config,
    train,
    train_across_layouts,
)
from tests.support.shards import read_with_tarfile, training_set, write_files, write_labelled
from vitscale import UserError, load_model
from vitscale.data.io.images import decode
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.sample import Batch
from vitscale.model import RandomKey
from vitscale.objectives import create_objective
from vitscale.objectives.base import Ranks
from vitscale.objectives.dino import _cross_entropy
from vitscale.objectives.masking import block_masks
from vitscale.objectives.spec import views_of
from vitscale.training.configuration import run_config
from vitscale.training.spec import make_spec

DINO = {"objective.name": "dino", "objective.local_crops": 3, "objective.prototypes": 50}
DINO |= {
    "objective.teacher_momentum": 0.8,
    "objective.freeze_prototypes": 0.15,
    "model.num_classes": 0,
}
DINO |= {"objective.teacher_temperature": "0.04,0.07"}
IBOT = {"objective.ibot": 1, "objective.ibot_head": True, "objective.freeze_backbone": 0.1}
DINOV2 = {"objective.ibot": 1, "objective.koleo": 0.1, "objective.koleo_group": 4}
DINOV2 |= {"objective.sinkhorn": True, "objective.train_gain": True}


def logits_of(head, features):
    weight = head.last_layer.weight / head.last_layer.weight.norm(dim=1, keepdim=True)
    gain = 1 if head.last_gain is None else head.last_gain
    return F.normalize(head.mlp(features), dim=-1) @ weight.T * gain


def sinkhorn(logits):
    plan = logits.double().exp().T  # (prototypes, samples)
    plan /= plan.sum()
    for _ in range(3):
        plan /= plan.sum(dim=1, keepdim=True) * len(plan)
        plan /= plan.sum(dim=0, keepdim=True) * plan.shape[1]
    return (plan * plan.shape[1]).T.float()


def koleo(features):
    points = F.normalize(features, dim=1)
    distances = (points[:, None] - points + 1e-8).norm(dim=2) + 9 * torch.eye(len(points))
    return -(distances.min(dim=1).values + 1e-8).log().mean()


def tokens_of(model, images, masked=None, mask_token=None):
    model = model.requires_grad_(model.training)
    embed = model.patch_embed.proj(images).permute(0, 2, 3, 1)
    if masked is not None:
        embed = torch.where(masked.view(*embed.shape[:3], 1), mask_token, embed)
    model.dynamic_img_size = True
    return model.norm(model.blocks(model._pos_embed(embed)))


def plain_run(config):
    settings, steps = config.objective, 10
    torch.manual_seed(config.train.seed)
    ours = create_objective(config)
    student = torch.nn.ModuleDict({"model": timm_twin(ours.model), "heads": ours.heads})
    teacher, mask_token = copy.deepcopy(student).eval(), ours.mask_token
    named = dict(student.named_parameters()) | ({"mask": mask_token} if settings.ibot else {})
    optimizer = torch.optim.AdamW([{"params": [p], "name": n} for n, p in named.items()], eps=1e-5)
    batches = TrainBatches(training_set(config), config, BatchShard(0, 1, 12, 1), False, views_of)
    centres, losses = [0, 0], []

    def cosine(first, last, step, steps=steps):
        return last + (first - last) * (1 + np.cos(np.pi * step / steps)) / 2

    def targets_of(logits, kind, temperature):
        centre, centres[kind] = centres[kind], 0.9 * centres[kind] + 0.1 * logits.mean(dim=0)
        return (
            sinkhorn(logits / temperature)
            if settings.sinkhorn
            else ((logits - centre) / temperature).softmax(1)
        )

    for step in range(steps):
        batch, temperature = batches[step], np.interp(step, [0, 3], [0.04, 0.07])
        views = [p.permute(0, 3, 1, 2) / 127.5 - 1 for p in (view.pixels for view in batch.views)]
        masks = None
        if settings.ibot:
            drawn = block_masks(RandomKey(0, step, 0).fork("masks"), 24, (4, 4), 0.5, (0.1, 0.5))
            masks = torch.from_numpy(drawn).view(12, 2, 16).transpose(0, 1).flatten(0, 1)
        with torch.no_grad():
            taught = tokens_of(teacher.model, torch.cat(views[:2]))
            targets = targets_of(logits_of(teacher.heads[0], taught[:, 0]), 0, temperature).chunk(2)
        tokens = tokens_of(student.model, torch.cat(views[:2]), masks, mask_token)
        features = [*tokens[:, 0].chunk(2), *(tokens_of(student.model, v)[:, 0] for v in views[2:])]
        pairs = [(f, t) for v, f in enumerate(features) for g, t in enumerate(targets) if v != g]
        loss = sum(
            F.cross_entropy(logits_of(student.heads[0], f) / 0.1, t) for f, t in pairs
        ) / len(pairs)
        if settings.ibot:
            with torch.no_grad():
                targets = targets_of(
                    logits_of(teacher.heads[-1], taught[:, 1:][masks]), 1, temperature
                )
            each = F.cross_entropy(
                logits_of(student.heads[-1], tokens[:, 1:][masks]) / 0.1, targets, reduction="none"
            )
            loss += sum(crop.mean() for crop in each.split(masks.sum(1).tolist()) if len(crop)) / 24
        if settings.koleo:
            loss += 0.1 * sum(koleo(group) for crop in features[:2] for group in crop.split(4)) / 3
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        for group in optimizer.param_groups:
            name, lr = (
                group["name"],
                3e-3 * ((step + 1) / 3 if step < 3 else cosine(1, 0, step - 3, 7)),
            )
            is_frozen = ("last" in name and step < 2) or (
                name.startswith("model") and step < 10 * settings.freeze_backbone
            )
            decays = name.endswith("weight") and named[name].ndim > 1
            group.update(
                lr=0.0 if is_frozen else float(lr),
                weight_decay=float(cosine(0.1, 0.4, step)) * decays,
            )
        optimizer.step()
        for average, trained in zip(teacher.parameters(), student.parameters(), strict=True):
            average.data.lerp_(trained.data, 1 - cosine(0.8, 1, step))
        losses.append(loss.item())
    return losses, teacher.model.state_dict()


@pytest.mark.parametrize("flags", [slow({}), slow(IBOT), DINOV2], ids=["dino", "ibot", "dinov2"])
def test_stopped_in_stage_2_and_resumed_in_stage_3_it_follows_plain_torch(
    flags, train_shards, tmp_path
):
    """Micro-batches of 3 cut through KoLeo's groups, and the whole batch doesn't."""
    folder, config = train_across_layouts(train_shards, tmp_path, DINO | flags)
    losses, weights = plain_run(config)
    assert column(folder, "loss") == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(final_weights(folder), dict(weights), atol=5e-5, rtol=0)
    from_checkpoint = load_model(folder / "checkpoints" / "step-00000010").state_dict()
    torch.testing.assert_close(dict(from_checkpoint), final_weights(folder), atol=0, rtol=0)


@pytest.mark.parametrize("ranks", [3, slow(1)])
def test_its_neighbours_vote_as_scikit_learns(ranks, train_shards, val_shards, tmp_path):
    flags = DINO | {"data.val": str(val_shards), "train.duration": 2, "train.warmup": 0}
    flags["log.diagnostics"] = 2
    model = load_model(folder := train(ranks, tiny_config(train_shards, tmp_path, flags)))

    def features(shards):
        images, labels = zip(*read_with_tarfile(shards), strict=True)
        return model(
            torch.stack([model.transform(decode(each)) for each in images])
        ).detach().double(), labels

    voting = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    expected = 100 * voting.fit(*features(train_shards)).score(*features(val_shards))
    assert column(folder, "val_knn_top1") == [pytest.approx(expected)]
    assert column(folder, "attention_logit")[0] > 0  # of the network that gives the features


def test_unlabelled_photos_are_scored_by_a_bank_of_their_own(train_shards, val_shards, tmp_path):
    images, _ = zip(*read_with_tarfile(train_shards), strict=True)
    write_files(tmp_path / "photos", {f"{n}.png": image for n, image in enumerate(images[:24])})
    flags = DINO | {"data.val": str(val_shards), "train.duration": 2, "train.warmup": 0}
    flags["eval.knn_train"] = str(train_shards)
    folder = train(2, tiny_config(tmp_path / "photos", tmp_path / "run", flags))
    files = tmp_path / "bank.safetensors", tmp_path / "val.safetensors"
    for shards, file in zip((train_shards, val_shards), files, strict=True):
        vitscale.embed(folder, shards, file, {"data.workers": 0})
    expected = pytest.approx(vitscale.knn(*files)["top1"])
    assert column(folder, "val_knn_top1") == [expected]
    assert load_model(f"{folder}:best").card.training.evaluation["val_knn_top1"] == expected

    def spec(bank):
        own = flags | {"eval.knn_train": str(bank)}
        return make_spec(tiny_config(tmp_path / "photos", flags=own), 1, on_gpu=False)

    assert not spec(val_shards).yardstick.is_like(spec(train_shards).yardstick)
    with pytest.raises(UserError, match=r"both trained and validated on.*--eval\.seen knn"):
        spec(val_shards).check_data()
    with pytest.raises(UserError, match=r"in no class folder.*--eval\.knn_labels"):
        spec(tmp_path / "photos")


def test_labels_that_the_neighbours_cannot_use_are_refused(train_shards, tmp_path):
    flags = DINO | {"data.val": str(write_labelled(tmp_path / "0.tar", [0, 99_999]))}
    with pytest.raises(UserError, match=r"k-NN accuracy.*--eval\.knn 0"):
        make_spec(tiny_config(train_shards, flags=flags), 1, on_gpu=False)
    spec = make_spec(tiny_config(train_shards, flags=flags | {"eval.knn": 0}), 1, on_gpu=False)
    assert spec.evaluators == [spec.set_evaluators["val"]]


def test_the_signs_tell_collapse_from_health(train_shards):
    torch.manual_seed(0)
    objective = create_objective(
        tiny_config(train_shards, flags=DINO | {"objective.local_crops": 0})
    )
    for head in objective.teacher_heads:
        torch.nn.init.orthogonal_(head.mlp[0].weight, 20)

    def signs(images):
        batch = Batch([images, images], torch.zeros(64), 64)
        objective.centres.zero_()
        objective.after_step(1, objective(batch, RandomKey(0, 0, 0)).sums)
        metrics = objective(batch, RandomKey(0, 0, 0)).metrics
        return metrics["prototype_entropy"].item(), metrics["feature_spread"].item()

    torch.manual_seed(0)
    varied, alike = (
        signs(3 * torch.randn(64, 3, 1, 1).expand(-1, -1, 16, 16)),
        signs(torch.ones(64, 3, 16, 16)),
    )
    assert alike[1] == pytest.approx(0, abs=1e-5)
    assert (varied[0] > alike[0] + 0.1, varied[1] > 0.5) == (True, True)


def test_the_loss_in_parts_is_torchs_cross_entropy():
    torch.manual_seed(0)
    embeddings, prototypes = (torch.randn(n, 4, requires_grad=True) for n in (1100, 9))
    targets, weights = torch.rand(1100, 9), torch.rand(1100)
    results = [
        (losses, torch.autograd.grad(losses @ weights, [embeddings, prototypes]))
        for losses in (
            _cross_entropy(embeddings, prototypes, targets.__getitem__),
            F.cross_entropy(embeddings @ prototypes.T / 0.1, targets, reduction="none"),
        )
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_sinkhorn_stays_finite_at_a_low_temperature(train_shards):
    flags = DINO | {"objective.sinkhorn": True, "objective.teacher_temperature": "0.004,0.004"}
    objective = create_objective(tiny_config(train_shards, flags=flags))
    images = torch.randn(12, 3, 16, 16)
    with torch.no_grad():
        batch = Batch([images, images], torch.zeros(12), 12)
        (taught,) = objective([(batch, RandomKey(0, 0, 0))], Ranks())
    assert taught.biases[0].isfinite().all()


def test_only_masked_patches_have_logits(train_shards):
    objective = create_objective(
        tiny_config(train_shards, flags=DINO | IBOT | {"objective.local_crops": 0})
    )
    images, key = torch.randn(12, 3, 16, 16), RandomKey(0, 0, 0)
    saved = saved_activations(objective, Batch([images, images], torch.zeros(12), 12), key)
    masked = block_masks(key.fork("masks"), 24, (4, 4), 0.5, (0.1, 0.5)).sum()
    rows = sum(
        len(tensor) for tensor in saved if tensor.shape[1:] == (50,) and tensor.is_contiguous()
    )
    assert 24 + masked <= rows < 24 + masked + 12


def test_masks_are_rectangles_of_the_drawn_size_and_free_of_the_layout():
    masks = block_masks(RandomKey(0, 1, 0), 2000, (14, 14), 0.5, (0.1, 0.5))
    assert (block_masks(RandomKey(0, 1, 7), 5, (14, 14), 0.5, (0.1, 0.5)) == masks[7:12]).all()
    ratios = np.sort(masks.mean(axis=1)[masks.any(axis=1)])
    assert len(ratios) == pytest.approx(1000, rel=0.07)
    assert ratios == pytest.approx(np.linspace(0.1, 0.5, len(ratios)), abs=0.025)
    grids = masks.reshape(-1, 14, 14)
    assert (grids[:, :, 1:] & grids[:, :, :-1]).sum() > 0.75 * masks.sum()  # 0.32 by chance


@pytest.mark.slow
def test_it_goes_on_from_a_backbone_and_then_from_itself_with_its_heads(train_shards, tmp_path):
    save_backbone(tmp_path / "dinov3", "dinov3")
    flags = DINO | DINOV2 | {"data.train": str(train_shards), "data.workers": 0, "optim.lr": 0}
    flags |= {"train.batch_size": 12, "train.duration": 1, "train.warmup": 0}
    first = train(
        1, run_config(flags | {"init": str(tmp_path / "dinov3"), "output": str(tmp_path / "a")})
    )
    torch.testing.assert_close(
        final_weights(first), dict(load_model(tmp_path / "dinov3").state_dict())
    )
    del flags["objective.prototypes"], flags["objective.ibot"]
    second = train(
        1, run_config(flags | {"init": str(first), "output": str(tmp_path / "b"), "train.seed": 1})
    )
    name = "weights/heads.0.last_layer.weight"
    assert saved_tensors(second, 1)[name].equal(saved_tensors(first, 1)[name])


def test_its_schedules_tie_it_to_its_length(train_shards, tmp_path):
    flags = DINO | {"optim.schedule": "constant", "train.stop_at": 1}
    train(1, tiny_config(train_shards, tmp_path, flags))
    with pytest.raises(ValueError, match=r"train\.duration: 10 -> 20"):
        train(1, tiny_config(train_shards, tmp_path, flags | {"train.duration": 20}))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"optim.ema": 0.9}, "its teacher is the average"),
        ({"objective.local_size": 12}, "local_size"),
        ({"objective.ibot": 1, "model.patch_dropout": 0.5}, "patch_dropout"),
        ({"augment.mixup": 1}, "can't be mixed"),
        ({"augment.crop_padding": 4}, "would replace its crops"),
        ({"objective.global_scale": "1,0.4"}, "objective.global_scale whose larger end"),
    ],
)
def test_what_it_cannot_go_with_is_named(flags, named):
    assert named in refusal("pretrain", "--objective.name", "dino", *as_arguments(flags))
