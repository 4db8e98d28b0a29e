"""vitscale's Triton kernels against their definitions in plain torch, in Triton's interpreter."""

import pytest

from tests.support.kernels import assert_kernels_follow_their_definitions

pytestmark = pytest.mark.xdist_group("values")


@pytest.mark.parametrize("seed", range(4))
def test_each_kernel_gives_its_definitions_values(seed, one_gpu):
    one_gpu.run(assert_kernels_follow_their_definitions, seed)
