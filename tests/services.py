"""Fixtures for the real services that tests run against."""

import os

import pytest


def unavailable(reason):
    """Skip the test on a developer's machine; in CI, where everything is installed, fail it."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
