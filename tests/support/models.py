"""Small models whose every weight matters."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from vitscale import create_model
from vitscale.config import Config, DataConfig
from vitscale.weights.card import describe_model
from vitscale.weights.tensor_files import write_model

SMALL = {"image_size": 20, "patch_size": 4, "depth": 3, "width": 32, "heads": 2, "num_classes": 5}
WHOLE = {"center_crop": 1.0}  # so that an image of the model's size is its input


def small_model(**fields):
    torch.manual_seed(0)
    model = create_model(**{"name": "B/16"} | SMALL | fields)
    for name, parameter in model.named_parameters():
        parameter.data += (0.01 if "backbone" in name else 0.1) * torch.randn_like(parameter)
    return model


def images(count=6, size=20):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(1))


def logits_and_gradients(model, *inputs):
    model.zero_grad()
    logits = model(*inputs)
    logits.square().mean().backward()
    return logits, {name: p.grad for name, p in model.named_parameters()}


def saved_activations(model, *inputs):
    """The tensors that the backward pass holds on to, weights aside, one for each storage."""
    weights = {StorageWeakRef(p.untyped_storage()) for p in model.parameters()}
    saved = {}

    def note(tensor):
        saved[StorageWeakRef(tensor.untyped_storage())] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(*inputs)
    return [tensor for storage, tensor in saved.items() if storage not in weights]


def save_small_model(folder, names=tuple("abcde"), data=None, **fields):
    """As a run leaves it. Returns the model."""
    model = small_model(**fields).eval()
    config = Config(model=model.config, data=DataConfig(**data or {}))
    write_model(folder, model.state_dict(), describe_model(config, names and list(names)))
    return model
