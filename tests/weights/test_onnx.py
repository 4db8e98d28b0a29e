"""An export to ONNX gives the model's outputs in onnxruntime, for each task and any batch size."""

import json
import re
import subprocess
import sys
from unittest.mock import patch

import onnxruntime
import pytest
import torch
from PIL import Image

import vitscale
from tests.support.backbones import disturbed
from tests.support.commands import call
from tests.support.detectors import DETECTORS, detector
from tests.support.marks import slow
from tests.support.models import images, save_small_model
from tests.support.processes import REPOSITORY

SIZES = {"depth": 2, "width": 16, "heads": 2, "patch_size": 4, "image_size": 16}


def exported(model, folder, **options):
    vitscale.export(model, folder, "onnx", **options)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    return lambda x: list(map(torch.from_numpy, session.run(None, {"images": x.numpy()}))), about


@pytest.mark.parametrize(
    ("task", "fields"),
    [
        ("embedding", {"num_classes": 0, "positions": "rope", "registers": 2, "projection": 6}),
        ("segmentation", {"head": "segment_linear", "image_size": (16, 24)}),
        slow("segmentation", {"head": "eomt", "queries": 30}),
        slow("segmentation", {"head": "setr_pup"}),
        slow("segmentation", {"head": "setr_mla"}),
        slow(
            "classification",
            {"pool": "attention", "block_attention": "axial,neighbourhood", "window": 3},
        ),
        slow(
            "classification", {"resnet_stages": "1", "resnet_width": 0.5, "positions": "relative"}
        ),
    ],
    ids=lambda value: str(value)[:30],
)
@torch.no_grad()
def test_onnxruntime_gives_the_models_outputs(task, fields, tmp_path):
    model = disturbed(vitscale.create_model("Ti/4", **SIZES | {"num_classes": 3} | fields))
    run, about = exported(model, tmp_path / "out")
    assert (about["task"], about["preprocessing"]["size"]) == (task, list(model.config.input_size))
    for count in 1, 5:
        pixels = torch.randn(count, 3, *model.config.input_size)
        expected = model(pixels, output="embedding" if task == "embedding" else "logits")
        torch.testing.assert_close(run(pixels), [expected], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["small", *map(slow, list(DETECTORS)[1:])])
@torch.no_grad()
def test_onnxruntime_finds_the_detectors_boxes(name, tmp_path):
    model = disturbed(detector(name, {"model.max_detections": 20} if name != "detr" else {}).model)
    run, about = exported(model, tmp_path / "out")
    assert about["task"] == "detection"
    for count in 1, 5:
        (boxes, scores, classes), expected = run(pixels := images(count, 32)), model(pixels)
        is_found = expected.scores > 0
        assert is_found.any(dim=1).all()
        torch.testing.assert_close(scores, expected.scores, atol=1e-4, rtol=0)
        torch.testing.assert_close(boxes[is_found], expected.boxes[is_found], atol=1e-2, rtol=0)
        assert classes[is_found].equal(expected.classes[is_found])


@torch.no_grad()
def test_the_guides_lines_serve_a_classifier_without_torch(photograph, tmp_path):
    save_small_model(tmp_path / "model", list("abcde"), num_classes=5)
    settings = {"data.center_crop": 0.875, "data.mean": "0.4,0.5,0.6"}
    _, about = exported(tmp_path / "model", tmp_path / "served", settings=settings)
    assert (about["class_names"], about["activation"]) == (list("abcde"), "softmax")
    assert str(REPOSITORY).encode() not in (tmp_path / "served" / "model.onnx").read_bytes()

    guide = (REPOSITORY / "docs" / "guides" / "serving.md").read_text()
    lines = re.search(r"(?s)```python\n(.*?)```", guide)[1]
    assert len([line for line in lines.splitlines() if line]) <= 10
    Image.open(photograph).save(tmp_path / "photo.jpg")
    script = f"{lines}\nimport sys; assert 'torch' not in sys.modules\n"
    script += "print(session.run(None, {'images': images})[0].tolist())"
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    (expected,) = vitscale.predict(tmp_path / "model", tmp_path / "photo.jpg", settings)
    name, logits = shown.splitlines()
    assert name == expected.top[0].label
    best = torch.tensor(json.loads(logits)).softmax(dim=-1).max().item()
    assert best == pytest.approx(expected.top[0].probability, abs=1e-5)


@slow
def test_a_graph_that_computes_otherwise_is_not_handed_over(tmp_path):
    save_small_model(tmp_path / "model", None, num_classes=5)
    right = onnxruntime.InferenceSession.run
    with patch.object(
        onnxruntime.InferenceSession, "run", lambda *args: [1.01 * x for x in right(*args)]
    ):
        status, _, err = call("export", tmp_path / "model", tmp_path / "out", "--format", "onnx")
    assert (status, "fails its check" in err) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
