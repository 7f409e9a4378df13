"""What a test needs from the machine."""

import os

import pytest


def require(available, reason):
    """Skip where something is missing; in CI, where everything is installed, fail."""
    if available:
        return
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
