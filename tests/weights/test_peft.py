"""peft's adapters are read, and a LoRA run's is written, as peft itself computes them."""

import json

import peft
import pytest
import timm
import torch
import transformers

import vitscale
from tests.support.backbones import disturbed, save_backbone, save_timm
from tests.support.commands import refusal
from tests.support.marks import slow
from tests.support.models import images
from tests.support.runs import train
from vitscale import UserError, load_model
from vitscale.training.configuration import run_config

pytestmark = pytest.mark.xdist_group("peft")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def adapted(model, folder, **settings):
    """Save an adapter whose terms, and any layers that it trains whole, have moved."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **settings)).eval()
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["qkv"]},
        {"target_modules": ["qkv", "proj", "fc1"], "modules_to_save": ["head"], "bias": "all"},
        {"target_modules": ["fc2", "head"], "use_rslora": True, "rank_pattern": {"fc2": 2}},
        {"target_modules": ["qkv", "fc1"], "alpha_pattern": {r"1\.mlp\.fc1": 20}},
    ],
)
def test_an_adapter_of_a_timm_model_gives_pefts_logits(settings, tmp_path):
    model = save_timm(tmp_path / "base")
    if "modules_to_save" in settings:
        model.reset_classifier(3)
    peer = adapted(model, tmp_path / "adapter", **settings)
    with pytest.raises(UserError, match="doesn't name the model that it adapts"):
        load_model(tmp_path / "adapter")
    ours = load_model(f"{tmp_path}/adapter#{tmp_path}/base")
    assert_close(ours(pixels := images(3, ours.config.image_size)), peer(pixels))
    assert bool(ours.card.class_names) != ("modules_to_save" in settings)


@pytest.mark.parametrize("name", ["vit", "dinov2", "clip", "siglip"])
@pytest.mark.parametrize(
    "targets", [r".*\.(q_proj|v_proj|query|value)", r".*layers?\.\d.*(_proj|fc\d|dense)"]
)
def test_an_adapter_of_a_transformers_model_gives_pefts_logits(name, targets, tmp_path):
    save_backbone(tmp_path / "base", name)
    model = transformers.AutoModel.from_pretrained(tmp_path / "base")
    head = {}
    if name in ("vit", "dinov2"):
        auto, head = (
            transformers.AutoModelForImageClassification,
            {"modules_to_save": ["classifier"]},
        )
        model = auto.from_pretrained(tmp_path / "base", num_labels=4)
    peer = adapted(model, tmp_path / "adapter", target_modules=targets, **head)
    for source in tmp_path / "adapter", tmp_path / "adapter" / "adapter_model.safetensors":
        ours = load_model(source)
        outputs = peer(pixel_values=(pixels := images(3, ours.config.image_size)))
        assert_close(ours(pixels), outputs.logits if head else outputs.pooler_output)


def test_an_adapter_that_would_be_read_wrongly_is_refused(tmp_path):
    def load(name, base="base", **settings):
        adapted(save_timm(tmp_path / "base"), tmp_path / name, target_modules=["qkv"], **settings)
        return load_model(f"{tmp_path / name}#{tmp_path / base}")

    save_timm(tmp_path / "wide", embed_dim=24)
    with pytest.raises(UserError, match="use_dora"):
        load("dora", use_dora=True)
    with pytest.raises(UserError, match="a base model that pissa has changed"):
        load("pissa", init_lora_weights="pissa")
    with pytest.raises(UserError, match=r"doesn't fit .*wide, in blocks"):
        load("plain", "wide")
    file = tmp_path / "plain" / "adapter_config.json"
    looping = {"base_model_name_or_path": str(file.parent)}
    file.write_text(json.dumps(json.loads(file.read_text()) | looping))
    with pytest.raises(UserError, match="leads back to itself"):
        load_model(file.parent)
    assert "has no adapter" in refusal(
        "export", tmp_path / "base", tmp_path / "out", "--format", "peft"
    )


@pytest.mark.parametrize("name", ["dinov2", "timm", slow("vit"), slow("siglip")])
def test_an_exported_adapter_loads_in_peft_as_its_readme_says(
    name, train_shards, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    base = tmp_path / "base"
    save_timm(base) if name == "timm" else save_backbone(base, name)
    flags = {"init": str(base), "model.lora_rank": 2, "data.train": str(train_shards)}
    flags |= {"train.duration": 3, "train.warmup": 0, "train.batch_size": 12, "optim.lr": 0.02}
    flags |= {"optim.lora_lr_scale": 1}
    flags |= {"model.image_size": 12} if name in ("dinov2", "siglip") else {}
    run = train(1, run_config(flags | {"recipe": [], "output": "run", "data.workers": 0}))
    ours = load_model(run)
    expected = ours(pixels := images(3, ours.config.image_size))
    vitscale.export(run, "FOLDER", "peft")
    files = list((tmp_path / "FOLDER").iterdir())
    assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in files)

    usage, found = (tmp_path / "FOLDER" / "README.md").read_text().split("```")[1], {}
    exec(usage.removeprefix("python"), found)
    assert ("transformers" in usage) == (name in ("vit", "dinov2"))
    outputs = found["model"].eval()(pixels)
    assert_close(getattr(outputs, "logits", outputs), expected)
    if name == "timm":
        model = timm.create_model("local-dir:base", pretrained=True, num_classes=ours.num_classes)
        assert_close(peft.PeftModel.from_pretrained(model, "FOLDER").eval()(pixels), expected)

    again = load_model("FOLDER")
    assert_close(again(pixels), expected)
    assert again.card.preprocessing == ours.card.preprocessing
    assert again.config.input_size == ours.config.input_size
    if name == "timm":
        disturbed(model := load_model(base))
        vitscale.save_model(model, "other")
        with pytest.raises(UserError, match="not the model that the adapter was trained on"):
            load_model("FOLDER#other")
