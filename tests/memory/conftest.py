import socket

import pytest

from raycluster_sdk import Cluster


@pytest.fixture
async def attach(fake):
    made = []

    async def attach(*args, **options):
        made.append(await Cluster.attach(*args, provider=fake, **options))
        return made[-1]

    yield attach
    for cluster in made:
        await cluster.close()


@pytest.fixture
def become(monkeypatch, tmp_path):
    """Go on as another user on another machine, in an empty folder."""

    def become(user):
        monkeypatch.setenv("LOGNAME", user)
        monkeypatch.setattr(socket, "gethostname", lambda: f"{user}s-laptop")
        (tmp_path / user).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / user)
        return tmp_path / user

    return become
