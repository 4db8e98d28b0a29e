"""The hand-written backward passes, on their plain operators, against timm and torchao."""

import copy

import pytest
import torch
from torch import nn

from tests.support.models import images, logits_and_gradients, small_model
from tests.support.peers import timm_twin
from vitscale.model import RandomKey
from vitscale.model.fp8 import Fp8Linear, fp8_mlp
from vitscale.model.tuning import Tuning, tune


def fused(model):
    model = copy.deepcopy(model)
    tune(model, Tuning(fused_kernels=True))
    return model


def operators_in(model, *inputs):
    with torch.profiler.profile() as profile:
        results = logits_and_gradients(model, *inputs)
    names = (event.name for event in profile.events())
    return results, {name[10:] for name in names if name.startswith("vitscale::")}


@pytest.mark.parametrize("fields", [{}, {"layer_scale": 0.5, "qk_norm": True}], ids=str)
def test_the_gradients_are_timms(fields):
    model = small_model(**fields)
    results, used = operators_in(fused(model), images())
    assert used == {"norm_backward", "gelu_backward", "split_linear_backward"}
    torch.testing.assert_close(results, logits_and_gradients(timm_twin(model), images()))


@pytest.mark.parametrize(
    "fields",
    [
        {"gelu": "tanh", "dropout": 0.2, "pool": "mean"},
        {"gelu": "quick", "proj_bias": False, "qkv_bias": False},
        {"gelu": "quick", "positions": "rope", "registers": 2},
        {"mlp": "swiglu", "qkv_bias": "qv", "positions": "relative"},
        {"drop_path": 0.4, "drop_path_by_depth": "linear", "layer_scale": 0.5},
        {"recompute": "cheap", "dropout": 0.2},
        {"recompute": "full", "freeze": 1},
    ],
    ids=str,
)
def test_fused_gradients_equal_plain_ones_in_every_variant(fields):
    model, results = small_model(**fields), []
    for variant in fused(model), model:
        torch.manual_seed(0)
        results.append(logits_and_gradients(variant, images(), RandomKey(0, 0, 0)))
    torch.testing.assert_close(*results)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"layer_scale": 0.5}], ids=str)
@pytest.mark.parametrize("fp8", [False, True])
def test_tracing_keeps_the_fused_gradients(fp8, fields):
    eager = small_model(depth=1, pool="mean", **fields)
    tune(eager, tuning := Tuning(fused_kernels=True, fp8=fp8))
    tune(compiled := copy.deepcopy(eager), tuning._replace(compiled=True))
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        results = logits_and_gradients(compiled, images())
    torch.testing.assert_close(results, logits_and_gradients(eager, images()))


@pytest.mark.parametrize("name", ["norm1", "attn.qkv", "attn.proj", "mlp.fc1", "mlp.act", "drop"])
def test_a_hooked_layer_is_still_called(name):
    model = small_model(pool="mean")
    model.blocks[1].get_submodule(name).register_forward_hook(lambda *given: 2 * given[2])
    torch.testing.assert_close(*(logits_and_gradients(m, images()) for m in (fused(model), model)))


def with_gradients(function, x, parameters):
    x = x.clone().requires_grad_()
    output = function(x)
    return output, *torch.autograd.grad(output.square().sum(), [x, *parameters])


@pytest.mark.parametrize("rows", [16, 37])
def test_fp8_rounds_as_torchao_does(rows):
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    torch.manual_seed(rows)
    ours, x = Fp8Linear(32, 48), torch.randn(rows, 32)
    peer = Float8Linear.from_float(copy.deepcopy(ours), Float8LinearConfig(emulate=True))
    results = [with_gradients(layer, x, layer.parameters()) for layer in (ours, peer)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert not results[0][0].allclose(nn.Linear.forward(ours, x), atol=1e-3)
    assert ours.eval()(x).equal(nn.Linear.forward(ours, x))


@pytest.mark.parametrize("gelu", ["exact", "tanh", "quick"])
def test_casts_that_are_fused_with_gelu_give_the_layers_values(gelu):
    block, x = small_model(gelu=gelu).blocks[0], torch.randn(3, 7, 32)
    tune(block, Tuning(fp8=True))
    mlp = block.mlp
    both = (with_gradients(f, x, mlp.parameters()) for f in (lambda x: fp8_mlp(x, mlp), mlp))
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)
