import pytest


def slow_but(values, *quick):
    """Return parameters of which `make test` runs only the `quick` ones, and `make test-slow` the others."""
    assert all(each in values for each in quick)
    return [each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in values]
