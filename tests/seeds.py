"""Sharing a test's seeds between `make test` and `make test-slow`."""

import pytest


def seeds(count, quick):
    """Returns so many seeds as parameters, of which all but the first `quick` are marked slow."""
    return [pytest.param(n, marks=() if n < quick else pytest.mark.slow) for n in range(count)]
