import pytest

from tests.autoscale.tools import WatchedFake


@pytest.fixture
def fake():
    return WatchedFake()


@pytest.fixture
def heard():
    """The events of the clients that `running` returns."""
    return []


@pytest.fixture
def running(connect, fake, heard):
    """Brings a cluster up, and returns a new client of it."""

    async def running(config):
        await connect(config).up()
        fake.calls.clear()
        return connect(config, on_event=heard.append)

    return running
