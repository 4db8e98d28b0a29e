from contextlib import closing

import pytest

from benchmarks import null_gpu
from tests.support.null_gpus import NullGpus


@pytest.fixture(scope="package", autouse=True)
def _needs_the_null_gpu():
    if not null_gpu.is_available():
        pytest.skip("It needs torch for CUDA 13.")


@pytest.fixture(scope="module")
def one_gpu():
    with closing(NullGpus(1)) as gpus:
        yield gpus


@pytest.fixture(scope="module")
def two_gpus():
    with closing(NullGpus(2)) as gpus:
        yield gpus


@pytest.fixture(scope="module")
def first_of_32():
    with closing(NullGpus(32, only_counts=True)) as gpus:
        yield gpus
