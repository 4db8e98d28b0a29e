"""A check of the Triton kernels that serves a real GPU and the null GPU alike."""

import random

import torch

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
