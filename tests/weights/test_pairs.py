"""transformers' CLIP and SigLIP, loaded whole and exported whole."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

import vitscale
from tests.support.captions import WORDS, as_input, draw_bars, save_pair, save_tokenizer, tokens_of
from tests.support.commands import refusal, succeed
from vitscale import UserError

TEXTS = ["a red bar", "The TOP is blue.", "zebra", "a bar " * 20]


def outputs_of(model, images):
    embeddings = model(images, output="embedding"), model.text(model.text.tokenize(TEXTS))
    return [*map(torch.nn.functional.normalize, embeddings), model.text.logits(*embeddings)]


def their_outputs(model, images, tokens):
    outputs = model(tokens, images)
    return [outputs.image_embeds, outputs.text_embeds, outputs.logits_per_image]


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_both_towers_and_the_tokenizer_go_in_and_out(family, tmp_path):
    images = as_input(draw_bars(3)[0])
    expected = their_outputs(save_pair(tmp_path / "pair", family), images, tokens_of(TEXTS))
    vitscale.save_model(vitscale.load_model(tmp_path / "pair"), tmp_path / "ours")
    shutil.rmtree(tmp_path / "pair")
    torch.testing.assert_close(outputs_of(vitscale.load_model(tmp_path / "ours"), images), expected)

    succeed("export", tmp_path / "ours", exported := tmp_path / "out", "--format", "transformers")
    theirs, report = transformers.AutoModel.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    tokens = tokenizer(TEXTS, padding="max_length", max_length=9, truncation=True).input_ids
    torch.testing.assert_close(their_outputs(theirs, images, torch.tensor(tokens)), expected)
    torch.testing.assert_close(outputs_of(vitscale.load_model(exported), images), expected)

    Image.fromarray(draw_bars(1)[0][0]).save(tmp_path / "photo.png")
    code = (exported / "README.md").read_text().split("```python")[1].split("```")[0]
    code = code.replace("FOLDER", str(exported)).replace("photo.jpg", str(tmp_path / "photo.png"))
    exec(code, results := {})
    assert results["logits"].shape == (1, 1)


def test_an_early_clip_config_pools_at_the_highest_id(tmp_path):
    save_pair(tmp_path, "clip")
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["eos_token_id"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokens = tokens_of(["a red bar . a", "thing ."])  # The full stop has the highest id.
    expected = transformers.CLIPModel.from_pretrained(tmp_path).get_text_features(tokens)
    torch.testing.assert_close(vitscale.load_model(tmp_path).text(tokens), expected.pooler_output)


def test_the_image_tower_can_be_had_alone(tmp_path):
    save_pair(pair := tmp_path / "pair", "clip")
    for fields in {"text": False}, {"num_classes": 3}:
        model = vitscale.load_model(pair, **fields)
        assert (model.text, model.card.text, model.card.tokenizer) == (None, None, None)
    said = succeed("export", pair, tmp_path / "timm", "--format", "timm")
    assert "image tower alone" in said
    succeed("export", pair, tmp_path / "alone", "--format", "transformers", "--headless")
    assert (
        type(transformers.AutoModel.from_pretrained(tmp_path / "alone")).__name__
        == "CLIPVisionModel"
    )


def test_a_text_tower_that_cannot_be_represented_leaves_the_image_tower_usable(tmp_path):
    save_pair(tmp_path, "clip")
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["hidden_act"] = "relu"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert vitscale.load_model(tmp_path).text is None
    assert "activation relu" in refusal("predict", tmp_path, "x.jpg", "--classes", "a", "b")


def test_a_missing_damaged_or_unfit_tokenizer_is_named(tmp_path):
    save_pair(pair := tmp_path / "pair", "clip")
    vitscale.save_model(vitscale.load_model(pair), tmp_path / "ours")
    stored = tmp_path / "ours" / "tokenizer" / "tokenizer.json"
    stored.write_text(stored.read_text().replace('"red"', '"rot"'))
    with pytest.raises(UserError, match="tokenizer is damaged"):
        vitscale.load_model(tmp_path / "ours").text.tokenize(["red"])

    Image.new("RGB", (16, 16)).save(photo := tmp_path / "photo.png")
    words = "predict", pair, photo, "--classes", "red", "blue", "--text.tokenizer"
    larger = save_tokenizer(tmp_path / "larger", [*WORDS, "more"])
    assert "trained with another tokenizer" in refusal(*words, larger)
    for file in pair.glob("tokenizer*"):
        file.unlink()
    assert "has no tokenizer" in refusal(*words[:-1])
    assert "text.vocabulary" in refusal(*words, larger)
    assert "with no token" in refusal(*words, save_tokenizer(tmp_path / "open", has_end=False))
    assert "red" in succeed(*words, save_tokenizer(tmp_path / "right"))


@pytest.mark.slow
@pytest.mark.xdist_group("hub")
@pytest.mark.parametrize("name", ["siglip-base-patch16-224", "siglip2-base-patch16-224"])
def test_a_published_pair_gives_transformers_logits(name, photograph, tmp_path):
    name, texts = f"google/{name}", ["A photo of a Cat.", "A dog/wolf <on> a beach!"]
    ours = vitscale.load_model(name)
    images = ours.transform(Image.open(photograph))[None]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer([text.lower() for text in texts], padding="max_length", max_length=64)
    assert ours.text.tokenize(texts).tolist() == tokens.input_ids
    assert ours.text.tokenize([tokenizer.eos_token])[0, 0] != tokenizer.eos_token_id
    with torch.no_grad():
        found = ours.text.logits(
            ours(images, output="embedding"), ours.text(ours.text.tokenize(texts))
        )
        theirs = transformers.AutoModel.from_pretrained(name)
        expected = theirs(torch.tensor(tokens.input_ids), images).logits_per_image
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert found[0, 0] > found[0, 1]
    ours.text.tokenizer.store_in(tmp_path)
    assert type(ours.text.tokenizer).stored_in(tmp_path)(texts, 64).tolist() == tokens.input_ids
