import contextlib

import pytest

from raycluster_sdk import Cluster
from raycluster_sdk.updater.decide.resolve import Layout
from tests.support.rack import Rack
from tests.support.slurm import Slurm


@pytest.fixture(scope="session")
def _slurm_rack():
    with Rack(3, shared_home=True) as rack:
        yield rack


@pytest.fixture
def slurm(_slurm_rack, request):
    """A login node and two compute nodes, each with 4 CPUs, 8000 MB and 2 GPUs.

    An indirect parameter holds options for `Slurm`.
    """
    with _slurm_rack.lent(), Slurm(_slurm_rack, **getattr(request, "param", {})) as slurm:
        yield slurm


@pytest.fixture
async def client():
    """Makes clusters with providers of their own, as on different machines."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda config, **options: _closed_by(stack, Cluster(config, **options))


@pytest.fixture
def hold(client):
    """Gets machines for some nodes, as a caller does that dies before it starts anything."""

    async def hold(config, *names, force=False):
        cluster, layout = client(config), Layout(config)
        await cluster.__aenter__()
        await cluster.provider._source.acquire([layout.spec(name) for name in names], force=force)
        return cluster

    return hold


def _closed_by(stack, cluster):
    stack.push_async_callback(cluster.close)
    return cluster
