import sys

import pytest
import torch

from tests.support.models import images, save_small_model
from tests.support.processes import command
from vitscale import UserError, load_model


@pytest.fixture
def saved(tmp_path):
    fields = {"pre_logits": True, "layer_scale": 0.1, "gelu": "tanh", "dropout": 0.5}
    return save_small_model(tmp_path / "model", **fields)


@pytest.mark.parametrize("source", [".", "model", "model/model.safetensors"])
def test_a_saved_model_gives_the_same_logits(source, saved, tmp_path):
    assert torch.equal(load_model(tmp_path / source)(images()), saved(images()))


def test_colleagues_can_read_the_weights_as_they_can_any_other_file(saved, tmp_path):
    assert len({path.stat().st_mode for path in (tmp_path / "model").iterdir()}) == 1


def test_models_are_made_and_loaded_without_deepspeed(saved, tmp_path):
    script = (
        "import sys, vitscale; assert 'torch' not in sys.modules;"
        "vitscale.create_model('Ti/16', depth=1); vitscale.load_model(sys.argv[1]);"
        "assert 'deepspeed' not in sys.modules"
    )
    result = command(sys.executable, "-c", script, tmp_path)
    assert result.returncode == 0, result.stdout


def test_a_missing_damaged_or_newer_model_is_named(saved, tmp_path):
    with pytest.raises(UserError, match="No model at"):
        load_model(tmp_path / "elsewhere")
    (tmp_path / "model" / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        load_model(tmp_path)
    (tmp_path / "model" / "vitscale.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match=r"(?s)newer vitscale.*format_version"):
        load_model(tmp_path)


def test_spare_head_rows_are_named_unused(tmp_path):
    save_small_model(tmp_path / "model", names="123")
    assert load_model(tmp_path).card.class_names == ["1", "2", "3", "unused 3", "unused 4"]
