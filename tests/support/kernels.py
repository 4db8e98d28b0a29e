"""A check of the Triton kernels that serves a real GPU and the null GPU alike."""

import random

import torch
import torch.nn.functional as F

from vitscale.model import operators


def assert_kernels_follow_their_definitions(seed, device="cuda"):
    """The shapes lie on both sides of the kernels' tiles."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rows, width = rng.choice([1, 37, 129, 300]), [24, 64, 200, 1280][seed % 4]

    def random_matrix(dtype):
        return (2 * torch.randn(rows, width, generator=generator)).to(dtype)

    def check(name, *inputs):
        on_gpu = [each.to(device) if torch.is_tensor(each) else each for each in inputs]
        results = getattr(operators.fused, name)(*on_gpu)
        for result, expected in zip(results, getattr(operators, name)(*inputs), strict=True):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            error = (result.cpu().float() - expected.float()).norm()
            # A value on the border between two narrow numbers may round either way.
            most = max(1e-5, torch.finfo(expected.dtype).eps / 8) * expected.float().norm()
            assert error <= most, (name, rows, width, error, most)

    for narrow, stream in (torch.bfloat16, torch.float32), (torch.float32, torch.float32):
        a, b, weight = random_matrix(narrow), random_matrix(narrow), random_matrix(stream)[0]
        rstd = torch.rand(rows, 1, generator=generator)
        check("norm_backward", a, b, rstd, weight, random_matrix(stream), narrow != stream)
        for gelu in "exact", "tanh", "quick":
            check("gelu_backward", a, b, gelu)
    a, b = random_matrix(torch.bfloat16), random_matrix(torch.bfloat16)
    for gelu in None, rng.choice(["exact", "tanh", "quick"]):
        # With these scales the largest values are clamped.
        check("to_fp8", None, b, gelu, torch.tensor(100.0), torch.float8_e4m3fn)
        check("to_fp8", a, b if gelu else None, gelu, torch.tensor(15000.0), torch.float8_e5m2)

    width, hidden = [(128, 256), (256, 128)][seed % 2]
    x, weight = random_matrix(torch.bfloat16), torch.randn(hidden, width, generator=generator) / 8
    slope = torch.rand(rows, hidden, generator=generator).bfloat16()
    for gelu in "exact", "tanh", "quick":
        check("linear_gelu", x, weight.bfloat16(), slope[0], gelu)
    check("hidden_gradient", x, weight.T.bfloat16(), slope)


def assert_attention_follows_torch(seed, device="cuda", shape=None):
    """The token counts lie on both sides of the tiles. Odd seeds make all logits very negative."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tokens, head_width = shape or (rng.choice([5, 37, 64, 70]), [32, 64, 80][seed % 3])
    qkv = torch.randn(2, tokens, 3, 2, head_width, generator=generator)
    if seed % 2:
        qkv[:, :, 0, :, 0], qkv[:, :, 1, :, 0] = 48, -32
    qkv = qkv.flatten(2).bfloat16()
    gradient = torch.randn(2, tokens, 2 * head_width, generator=generator).bfloat16()

    exact = qkv.double().requires_grad_()
    heads = exact.unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    expected = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    expected.backward(gradient.double())
    output, log_sums = operators.fused.attention(qkv.to(device), 2)
    inputs = gradient.to(device), qkv.to(device), output, log_sums
    grad_qkv, sums = operators.fused.attention_backward(*inputs)

    grad_q, grad_k, grad_v = exact.grad.chunk(3, dim=2)
    results = output, *grad_qkv.chunk(3, dim=2), *sums
    wanted = expected, grad_q, grad_k, grad_v, grad_q.sum(dim=(0, 1)), grad_v.sum(dim=(0, 1))
    for number, (result, right) in enumerate(zip(results, wanted, strict=True)):
        # The large constant in the keys magnifies the rounding of the queries' gradient.
        most = (0.1 if seed % 2 and number in (1, 4) else 0.01) * right.norm()
        assert (result.cpu() - right).norm() <= most, (number, tokens, head_width)
