"""What becomes of a detector's head when it is loaded or fine-tuned with other settings."""

import pytest
import torch

import vitscale
from tests.support.detectors import DETECTORS, detector, detector_config
from vitscale.training.initial_weights import objective_from_init


def saved(name, folder):
    """Save a detector, none of whose head's tensors has the value that it starts with."""
    model = detector(name).model
    for weight in model.head.parameters():
        weight.data += torch.rand_like(weight)
    vitscale.save_model(model, folder)
    return model


def changed(model, old):
    """Return the names of the head's tensors that are not those of `old`."""
    tensors = old.head.state_dict()
    return {n for n, each in model.head.state_dict().items() if not torch.equal(each, tensors[n])}


@pytest.mark.parametrize(
    ("name", "options"), [("vit_frcnn", {"proposals": 7}), ("detr", {"head_dropout": 0.0})]
)
def test_a_setting_that_the_weights_dont_depend_on_keeps_them(tmp_path, name, options):
    old = saved(name, tmp_path / "old")
    assert not changed(vitscale.load_model(tmp_path / "old", **options), old)


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_loads_with_a_new_head_for_other_classes(tmp_path, name):
    saved(name, tmp_path / "old")
    model = vitscale.load_model(tmp_path / "old", num_classes=5, class_ids=())
    assert model(torch.randn(1, 3, 32, 32)).scores.isfinite().all()


@pytest.mark.parametrize("classes", [3, 5])
@pytest.mark.parametrize("name", DETECTORS)
def test_other_classes_replace_only_the_layers_that_have_a_row_for_each(tmp_path, name, classes):
    old = saved(name, tmp_path / "old")
    other = detector(name, {"model.num_classes": 4}).model.head.state_dict()
    by_class = {n for n, each in old.head.state_dict().items() if each.shape != other[n].shape}

    def start(choice):
        flags = {"init": str(tmp_path / "old"), "finetune.head": choice}
        flags |= {"model.num_classes": classes, "model.class_ids": list(range(10, 10 + classes))}
        return objective_from_init(detector_config(name, flags), None, 1).model

    assert changed(start("auto"), old) == by_class
    assert changed(start("new"), old) == set(other)
