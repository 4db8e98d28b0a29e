import pytest


def slow(*values):
    """A case of a parametrised test that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
