import pytest


@pytest.fixture
def running(connect, fake):
    """Brings a cluster up, and returns a new client of it."""

    async def running(config, **options):
        await connect(config).up()
        fake.calls.clear()
        return connect(config, **options)

    return running
