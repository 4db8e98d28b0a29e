"""vitscale's Triton kernels against their definitions in plain torch, in Triton's interpreter."""

import pytest

from tests.support.kernels import (
    assert_attention_follows_torch,
    assert_kernels_follow_their_definitions,
)

pytestmark = pytest.mark.xdist_group("values")


@pytest.mark.parametrize("seed", range(4))
def test_each_kernel_gives_its_definitions_values(seed, one_gpu):
    one_gpu.run(assert_kernels_follow_their_definitions, seed)


@pytest.mark.parametrize("seed", range(6))
def test_attention_gives_torchs_values(seed, one_gpu):
    one_gpu.run(assert_attention_follows_torch, seed)
