"""Zero-shot classification, retrieval and search, against transformers' outputs."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import vitscale
from tests.support.captions import (
    as_input,
    draw_bars,
    save_pair,
    tokens_of,
    write_captioned,
    write_classes,
)
from tests.support.commands import evaluate, refusal, rows_of, succeed
from tests.support.models import save_small_model
from vitscale.evaluation.evaluators.retrieval import _places

PROMPTS = "a photo of a {}.", "the {} thing"
NAMES = ["blue", "green", "grey", "red"]


@pytest.fixture(scope="module", params=["clip", "siglip"])
def pair(request, tmp_path_factory):
    folder, (pixels, colours, captions) = tmp_path_factory.mktemp("pair"), draw_bars(12)
    model = save_pair(folder / "model", request.param).requires_grad_(False)
    return SimpleNamespace(
        family=request.param,
        path=folder / "model",
        run=lambda texts, **options: model(tokens_of(texts), as_input(pixels), **options),
        model=model,
        pixels=pixels,
        captions=captions,
        labels=torch.tensor(list(map(NAMES.index, colours))),
        photos=write_classes(folder / "photos", pixels, colours),
    )


def zero_shot_logits(pair, names):
    outputs = pair.run([prompt.format(name) for name in names for prompt in PROMPTS])
    classes = F.normalize(outputs.text_embeds.view(len(names), 2, -1).mean(dim=1))
    bias = getattr(pair.model, "logit_bias", 0)
    return pair.model.logit_scale.exp() * outputs.image_embeds @ classes.T + bias


def test_zero_shot_scores_and_their_report(pair, tmp_path):
    logits = zero_shot_logits(pair, NAMES)
    files = "--report", tmp_path / "report.html", "--predictions", tmp_path / "rows.csv"
    scores = evaluate(
        1, "--init", pair.path, "--data.val", pair.photos, *files, "--eval.prompts", *PROMPTS
    )
    assert scores["val_top1"] == pytest.approx(
        100 * (logits.argmax(1) == pair.labels).float().mean()
    )
    assert scores["val_loss"] == pytest.approx(
        F.cross_entropy(logits, pair.labels).item(), rel=1e-5
    )
    assert [row["name"] for row in scores["classes"]] == NAMES
    assert {row["label"] for row in rows_of(tmp_path / "rows.csv")} == set(NAMES)


def test_classes_with_only_ids_need_their_names(pair, tmp_path):
    photos = write_classes(tmp_path / "ids", pair.pixels, [f"n0{n}" for n in pair.labels.tolist()])
    settings = {"eval.prompts": PROMPTS, "data.workers": 0}
    with pytest.raises(vitscale.UserError, match=r"only ids.*--eval\.class_names FILE"):
        vitscale.evaluate(pair.path, photos, settings)
    expected = F.cross_entropy(zero_shot_logits(pair, NAMES), pair.labels).item()
    for text in "\n\n".join(NAMES), "id,name\nn03,red\nn02 grey\nn01\tgreen\nn00;blue":
        (file := tmp_path / "names.txt").write_text(text)
        scores = vitscale.evaluate(pair.path, photos, settings | {"eval.class_names": file})
        assert scores["val_loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(vitscale.UserError, match=r"no \.txt.*--eval\.prompts"):
        vitscale.evaluate(pair.path, photos)


def test_retrieval_counts_all_of_an_images_captions(pair, tmp_path):
    captions = [own[: 1 + number % 2] for number, own in enumerate(pair.captions)]
    owners = torch.tensor([number for number, own in enumerate(captions) for _ in own])
    logits = pair.run([text for own in captions for text in own]).logits_per_image
    shard = write_captioned(tmp_path / "val.tar", pair.pixels, captions)
    scores = evaluate(2, "--init", pair.path, "--data.val", shard, "--train.micro_batch_size", 5)
    for k in 1, 5, 10:
        texts = (owners[logits.topk(k).indices] == torch.arange(12)[:, None]).any(dim=1)
        images = (logits.T.topk(k).indices == owners[:, None]).any(dim=1)
        assert scores[f"val_image_to_text_r{k}"] == pytest.approx(100 * texts.float().mean())
        assert scores[f"val_text_to_image_r{k}"] == pytest.approx(100 * images.float().mean())
    loss = pair.run([own[0] for own in captions], return_loss=True).loss.item()
    assert scores["val_loss"] == pytest.approx(loss, rel=1e-5)


def test_collapsed_or_broken_embeddings_find_nothing_by_a_tie():
    same, ids = torch.ones(20, 3), torch.arange(20)
    assert _places(same, ids, same, ids).tolist() == list(range(20))
    assert _places(same * torch.nan, ids, same, ids).min() >= 10


def test_predict_takes_class_names(pair, tmp_path):
    names, photo = ["red", "a_thing {0}", "top"], pair.photos / "green" / "0001.png"
    logits = zero_shot_logits(pair, ["red", "a thing x x x", "top"])[1]
    expected = logits.softmax(dim=0) if pair.family == "clip" else logits.sigmoid()
    (found,) = vitscale.predict(pair.path, photo, {"eval.prompts": PROMPTS}, classes=names)
    by_name = {guess.label: guess.probability for guess in found.top}
    assert [by_name[name] for name in names] == pytest.approx(expected.tolist(), rel=1e-4)

    (tmp_path / "classes.txt").write_text("\n".join(names))
    flags = "--data.classes", tmp_path / "classes.txt", "--output", tmp_path / "rows.csv"
    succeed("predict", pair.path, pair.photos, *flags)
    assert {row["class_1"] for row in rows_of(tmp_path / "rows.csv")} <= set(names)
    assert "--classes cat dog" in refusal("predict", pair.path, photo)
    save_small_model(tmp_path / "classifier")
    assert "no text tower" in refusal(
        "predict", tmp_path / "classifier", photo, "--classes", *names
    )


def test_texts_are_embedded_and_images_are_searched(pair, tmp_path):
    texts = ["a red bar", "the left is blue"]
    outputs = pair.run(texts)
    (tmp_path / "texts.txt").write_text("a red bar\r\n\r\n the left  is blue\n")
    succeed("embed", pair.path, tmp_path / "texts.txt", "--text", "--output", tmp_path / "texts")
    found = F.normalize(load_file(tmp_path / "texts")["features"])
    torch.testing.assert_close(found, outputs.text_embeds)
    assert vitscale.search(pair.path, tmp_path / "texts", texts[1])[0].key == texts[1]

    vitscale.embed(pair.path, pair.photos, stored := tmp_path / "photos")
    printed = succeed("search", pair.path, stored, *texts, "--top", 3, "--json").splitlines()
    for line, cosines in zip(printed, outputs.text_embeds @ outputs.image_embeds.T, strict=True):
        hits, best = json.loads(line)["hits"], cosines.topk(3)
        assert [int(hit["key"][-8:-4]) for hit in hits] == best.indices.tolist()
        assert [hit["cosine"] for hit in hits] == pytest.approx(best.values.tolist(), abs=1e-5)
    assert len(vitscale.search(pair.path, stored, texts[0], top=50)) == 12
    assert "another model" in refusal("search", pair.path, stored, "a", "--model.image_size", 32)
