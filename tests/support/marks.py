import pytest

# A process keeps the planner's traces of full-sized models, and each takes seconds to make.
shares_traces = pytest.mark.xdist_group("traces")
# Each process has its own cache, so it would draw the demo's images again.
shares_the_demo = pytest.mark.xdist_group("demo")


def slow(*values):
    """A case of a parametrised test that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
