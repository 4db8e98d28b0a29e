import gc
import os

import pytest
import skimage.data
import torch
from hypothesis import settings
from PIL import Image

from tests.support.servers import ISOLATED
from tests.support.shards import write_random_shards

# Only tests/gpu, which starts processes of its own, may train on a GPU.
os.environ["DS_ACCELERATOR"] = "cpu"
os.environ.update(ISOLATED)

# The tests' processes fill the cores, so threads that spin and pools of compilers only slow them.
os.environ.update(OMP_WAIT_POLICY="passive", TORCHINDUCTOR_COMPILE_THREADS="1")
torch.set_num_threads(1)
gc.set_threshold(50_000)  # Importing and tracing make many objects, and little garbage.

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="Run tests/gpu on the CPU.")


@pytest.hookimpl(tryfirst=True)  # xdist reads the marks in the same hook.
def pytest_collection_modifyitems(items):
    """Send the tests that share a module's fixtures to one process, so that it makes them once."""
    for item in items:
        scopes = {defs[-1].scope for defs in item._fixtureinfo.name2fixturedefs.values()}
        if "module" in scopes and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks the imported libraries again


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["VITSCALE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def train_shards(tmp_path_factory):
    """100 samples of 7 classes."""
    return write_random_shards(tmp_path_factory.mktemp("train"), [37, 13, 50])


@pytest.fixture(scope="session")
def val_shards(tmp_path_factory):
    """103 samples in uneven shards."""
    return write_random_shards(tmp_path_factory.mktemp("val"), [1, 60, 0, 11, 31], seed=1)


@pytest.fixture(scope="session")
def few_val_shards(tmp_path_factory):
    return write_random_shards(tmp_path_factory.mktemp("few"), [11], seed=2)


@pytest.fixture(scope="session")
def photograph(tmp_path_factory):
    """A JPEG of a cat, 451 x 300, which scikit-image ships."""
    path = tmp_path_factory.mktemp("photograph") / "cat.jpg"
    Image.fromarray(skimage.data.chelsea()).save(path, quality=95)
    return path
