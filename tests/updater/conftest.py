import pytest

from raycluster_sdk import Cluster, FakeProvider


@pytest.fixture
def fake():
    return FakeProvider()


@pytest.fixture
async def connect(fake):
    """Makes clients that share the fake's nodes and nothing else."""
    made = []

    def connect(config, **options):
        made.append(Cluster(config, provider=fake, **options))
        return made[-1]

    yield connect
    for cluster in made:
        await cluster.close()


@pytest.fixture
def running(connect, fake):
    """Brings a cluster up, and returns a new client of it."""

    async def running(config, **options):
        await connect(config).up()
        fake.calls.clear()
        return connect(config, **options)

    return running
