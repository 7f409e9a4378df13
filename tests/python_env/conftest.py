import os

import pytest

from tests.support.wheels import Wheels


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """An index with two releases of `demo`. uv can reach no other."""
    for name in [name for name in os.environ if name.startswith(("UV_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_OFFLINE", "1")
    wheels = Wheels(tmp_path / "the wheels, all")
    wheels.add("demo", "1.0")
    wheels.add("demo", "2.0")
    return wheels
